// What a HIP source needs in place of ROCm's headers.
#include "stamp.h"

#define __global__ __attribute__((global))
#define __shared__ __attribute__((shared))
#define TID __builtin_amdgcn_workitem_id_x()

// What the compiler's host stubs call.
struct dim3 {
	unsigned x, y, z;
};
extern "C" int hipLaunchKernel(const void *, dim3, dim3, void **, unsigned long, struct ihipStream_t *);
