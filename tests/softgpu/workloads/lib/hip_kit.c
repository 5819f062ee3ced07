/* Streams and launches. */
#include "hip_kit.h"

/* Makes a stream, on the GPU that `gpu` gives once it is wrapped round. HIP loads the fat binary
 * at first launch, unless it is asked about a kernel before that. */
struct lane lane_open(int gpu, bool load_kernels)
{
	hipFuncAttributes attributes;
	struct lane lane;
	int ngpus;

	CALL(hipGetDeviceCount, &ngpus);
	lane.gpu = gpu % ngpus;
	CALL(hipSetDevice, lane.gpu);
	if (load_kernels)
		CALL(hipFuncGetAttributes, &attributes, kernel_stub(0));
	CALL(hipStreamCreateWithFlags, &lane.stream, hipStreamNonBlocking);
	return lane;
}

/* The end of a workload with one stream. Returns main's result. */
int lane_close(struct lane lane)
{
	CALL(hipStreamDestroy, lane.stream);
	record_calls("teardown");
	return 0;
}

void record_launch(struct lane lane, const struct launch *l, const char *via)
{
	char extra[64];

	if (opt.quiet)
		return;
	snprintf(extra, sizeof(extra), ",\"gpu\":%d,\"stream\":%" PRIuPTR, lane.gpu,
		 (uintptr_t)lane.stream);
	record_dispatch(l, kernel_names[l->kernel], via, extra);
}

void launch(struct lane lane, const struct launch *l)
{
	struct kernel_args values = { .stamp = l->stamp };
	void *args[] = { &values.stamp, &values.data };

	record_launch(lane, l, "hipLaunchKernel");
	CALL(hipLaunchKernel, kernel_stub(l->kernel), to_dim3(l->blocks), to_dim3(l->workgroup), args,
	     l->dynamic_lds, lane.stream);
}

/* Launches one of the kernels, in the same shape every time, as a step of a model does. */
void launch_kernel(struct lane lane, int kernel, double slower)
{
	static uint64_t launched;
	struct launch l = plan_launch(&(struct worker){ 0 }, kernel);

	l.stamp.tag = __atomic_add_fetch(&launched, 1, __ATOMIC_RELAXED);
	l.stamp.ns = opt.kernel_us * 1000 * (kernel + 1) * slower;
	launch(lane, &l);
}

void synchronize(struct worker *w, struct lane lane)
{
	uint64_t start = now_ns();

	CALL(hipStreamSynchronize, lane.stream);
	w->blocked_ns += now_ns() - start;
}
