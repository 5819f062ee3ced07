/* What the HSA workloads share: agents, memory, code objects, queues and packets. */
#ifndef SOFTGPU_HSA_KIT_H
#define SOFTGPU_HSA_KIT_H

#include "common.h"

#include <hsa/hsa.h>
#include <hsa/hsa_ext_amd.h>

/* hsa_resources.c */

extern hsa_agent_t cpu, gpus[MAX_GPUS];
extern int ngpus;

struct kernel {
	char *name; /* escaped for JSON */
	uint64_t object;
	uint32_t group_size, private_size;
};

/* A code object on one GPU. Its kernels are in the order of kernel_names[], or else its own. */
struct module {
	int gpu, count;
	hsa_code_object_reader_t reader;
	hsa_executable_t executable;
	struct kernel *kernels;
};

struct queue {
	hsa_queue_t *hsa;
	int gpu;
	uint32_t size;
	char *ring;
	char *kernargs; /* one block per ring slot */
};
#define KERNARG_BYTES 512 /* room for the hidden arguments */

void runtime_start(void);
#define HOST (-1)
void *allocate(int gpu, size_t size);
void module_load(struct module *m, int gpu, const char *path);
void module_load_memory(struct module *m, int gpu, const void *image, size_t size);
void module_unload(struct module *m);
void queue_create(struct queue *q, int gpu, uint32_t size);
void queue_destroy(struct queue *q);

/* hsa_packets.c */

enum doorbell { DOORBELL_STORE, DOORBELL_SILENT, DOORBELL_DIRECT };
extern enum doorbell doorbell;

union packet {
	hsa_kernel_dispatch_packet_t dispatch;
	hsa_barrier_and_packet_t barrier;
	uint32_t words[16];
};

uint16_t packet_header(hsa_packet_type_t type);
uint64_t reserve(struct worker *w, struct queue *q, long packets);
union packet dispatch_packet(struct queue *q, uint64_t index, const struct kernel *k,
			     const struct launch *l, hsa_signal_t signal);
void write_body(struct queue *q, uint64_t index, const union packet *p);
void publish(struct queue *q, uint64_t index, const union packet *p);
void ring_doorbell(struct queue *q, uint64_t index);
uint64_t submit(struct worker *w, struct queue *q, const union packet *p);
void send(struct worker *w, struct queue *q, const struct module *m, long count);
void wait_signal(struct worker *w, hsa_signal_t signal);
void wait_read_index(struct worker *w, struct queue *q, int64_t index);
void drain(struct worker *w, struct queue *q);

/* hsa_rig.c: one queue and one code object on the first GPU, which is all that most need. */

extern struct rig {
	struct module module;
	struct queue queue;
} rig;

void rig_send(struct worker *w, long count);
void rig_open(uint32_t queue_size);
int rig_run(void (*body)(struct worker *));

#endif
