/* What the HIP workloads share. */
#ifndef SOFTGPU_HIP_KIT_H
#define SOFTGPU_HIP_KIT_H

#include "common.h"

#define __HIP_PLATFORM_AMD__
#include <hip/hip_runtime_api.h>

/* A stream, and the ordinal of its GPU. */
struct lane {
	int gpu;
	hipStream_t stream;
};

/* The host function of kernel i of the fat binary. */
const void *kernel_stub(int i);

static inline dim3 to_dim3(const uint32_t *v)
{
	return (dim3){ v[0], v[1], v[2] };
}

struct lane lane_open(int gpu, bool load_kernels);
int lane_close(struct lane lane);
void record_launch(struct lane lane, const struct launch *l, const char *via);
void launch(struct lane lane, const struct launch *l);
void launch_kernel(struct lane lane, int kernel, double slower);
void synchronize(struct worker *w, struct lane lane);

#endif
