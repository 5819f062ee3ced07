/* AMD's vendor-specific AQL packets, which older headers lack. */
#ifndef SOFTGPU_PACKETS_H
#define SOFTGPU_PACKETS_H

#include <stdint.h>

/* Byte 2 of a vendor packet. */
enum { VENDOR_PM4 = 1, VENDOR_BARRIER_VALUE = 2, VENDOR_EXTENDED_DISPATCH = 3 };

struct vendor_packet {
	uint16_t header;
	uint8_t format, pad[5];
	/* VENDOR_BARRIER_VALUE waits until (signal & mask) <condition> value. */
	uint64_t signal;
	int64_t value, mask;
	uint32_t condition;
};

/* Its grid is clusters x cluster_size x workgroup. Bytes 24 to 47 are a plain dispatch's. */
struct extended_dispatch {
	uint16_t header;
	uint8_t format, setup;
	uint16_t workgroup[3], reserved;
	uint32_t clusters_x;
	uint16_t clusters_y, clusters_z;
	uint8_t cluster_size[3], hint;
	uint32_t private_size, group_size;
	uint64_t kernel_object, kernarg, dependency, completion_signal;
};
_Static_assert(sizeof(struct extended_dispatch) == 64, "layout");

#endif
