/* hip-markers: steps of kernels under every kind of roctx marker. */
#include "hip_kit.h"
#include "roctx.h"

#include <dlfcn.h>
#include <pthread.h>

enum { OLD, SDK };

static int flavour;
static bool pausing;
static const char *prefix = "";

static const struct option_spec options[] = {
	PACING_OPTIONS,
	{ "roctx", 'c', &flavour, "old|sdk: libroctx64, or the SDK's, which also names things" },
	{ "pause", 'b', &pausing, "with the SDK's, pause the profiler except in odd steps" },
	{ "text", 's', &prefix, "what the text of every marker starts with" },
	{ 0 },
};

static void *library;
static struct lane lane;

#define ROCTX(fn, ...)                                                                             \
	({                                                                                         \
		static typeof(fn) *found_;                                                         \
		if (!found_ && !(found_ = dlsym(library, #fn)))                                    \
			fail("%s", dlerror());                                                     \
		found_(__VA_ARGS__);                                                               \
	})

/* Logged when it ends. `start_ns` is before its first call, and `ns` after its last. */
struct marker {
	const char *type;
	char *text;
	uint64_t start_ns, id;
	int tid;
};

static struct marker earlier_push, earlier_start;

static struct marker begin(const char *type, const char *name, uint64_t step)
{
	struct marker m = { .type = type, .tid = gettid(), .start_ns = now_ns() };

	if (asprintf(&m.text, "%s%s %" PRIu64, prefix, name, step) < 0)
		fail("out of memory");
	return m;
}

static void record_marker(struct marker *m, bool ended)
{
	char *text = json_escape(m->text);

	if (!opt.quiet)
		record("\"ev\":\"marker\",\"type\":\"%s\",\"text\":\"%s\",\"tid\":%d,\"ended\":%s,"
		       "\"start_ns\":%" PRIu64, m->type, text, m->tid, ended ? "true" : "false", m->start_ns);
	free(text);
	free(m->text);
}

static struct marker push(const char *name, uint64_t step)
{
	struct marker m = begin("thread-range", name, step);

	ROCTX(roctxRangePushA, m.text);
	return m;
}

static void pop(struct marker *m)
{
	ROCTX(roctxRangePop);
	record_marker(m, true);
}

static struct marker start(const char *name, uint64_t step)
{
	struct marker m = begin("process-range", name, step);

	m.id = ROCTX(roctxRangeStartA, m.text);
	return m;
}

static void *stop(void *marker)
{
	ROCTX(roctxRangeStop, ((struct marker *)marker)->id);
	record_marker(marker, true);
	return NULL;
}

static void set_paused(bool paused)
{
	uint64_t before = now_ns();

	if (paused)
		ROCTX(roctxProfilerPause, 0);
	else
		ROCTX(roctxProfilerResume, 0);
	record("\"ev\":\"%s\",\"start_ns\":%" PRIu64, paused ? "pause" : "resume", before);
}

static void step(struct worker *w, uint64_t n)
{
	struct marker whole = push("step", n), loading = start("load", n);
	struct marker mark = begin("mark", "batch", n), inner;
	pthread_t other;

	ROCTX(roctxMarkA, mark.text);
	record_marker(&mark, true);
	inner = push("forward", n);
	launch_kernel(lane, 2, 1);
	pop(&inner);
	if (pthread_create(&other, NULL, stop, &loading) || pthread_join(other, NULL))
		fail("cannot run a thread");
	launch_kernel(lane, 1, 1);
	synchronize(w, lane);
	pop(&whole);
}

static void work(struct worker *w)
{
	if (flavour == SDK) {
		ROCTX(roctxNameOsThread, "trainer");
		ROCTX(roctxNameHipDevice, "first device", lane.gpu);
		ROCTX(roctxNameHipStream, "compute stream", lane.stream);
	}
	pop(&earlier_push);
	stop(&earlier_start);
	if (pausing)
		set_paused(true);
	for (; next_batch(w); w->sent++) {
		if (pausing && w->sent % 2)
			set_paused(false);
		step(w, w->sent);
		if (pausing && w->sent % 2)
			set_paused(true);
	}

	struct marker never_popped = push("left open", 0);

	record_marker(&never_popped, false);
}

int main(int argc, char **argv)
{
	parse_options(argc, argv, options);
	library = dlopen(flavour == SDK ? "librocprofiler-sdk-roctx.so.1" : "libroctx64.so.4", RTLD_NOW);
	if (!library)
		fail("%s", dlerror());
	lane = lane_open(0, true);
	earlier_push = push("before the gate", 0);
	earlier_start = start("before the gate", 1);
	run_workers(work);
	return lane_close(lane);
}
