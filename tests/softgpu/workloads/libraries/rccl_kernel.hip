// The one kernel that RCCL runs every collective with, under its real name.
#include "kernel.h"

template <unsigned long Bytes> struct ncclDevKernelArgsStorage {
	stamp first;
	float *data;
};

__global__ void ncclDevKernel_Generic_1(ncclDevKernelArgsStorage<4096> args)
{
	args.data[0] += args.data[TID];
}

extern "C" const void *collective_stub()
{
	return (const void *)ncclDevKernel_Generic_1;
}
