/* hsa-replay: sends each dispatch of a recorded run at its time, with its name, queue, shape and
 * duration, and with no signal. replay-plan makes the plan and its code object. */
#include <sys/prctl.h>

#include "hsa_kit.h"

#define MAX_QUEUES 16

static const char *plan_path;
static double from;

static const struct option_spec options[] = {
	{ "plan", 's', &plan_path, "the plan; give its code object with --code-object" },
	{ "from", 'd', &from, "skip this many seconds of it" },
	{ "duration", 'd', &opt.duration, "replay this many seconds of it (all)" },
	{ 0 },
};

static struct row {
	unsigned queue, scratch;
	uint64_t start_ns;
	struct launch launch;
} *rows;
static size_t nrows;
static struct module module;
static struct queue queues[MAX_QUEUES];

static bool read_row(FILE *plan, struct row *r)
{
	struct launch *l = &r->launch;

	return fscanf(plan, "%" SCNu64 " %llu %u %d %u %u %u %u %u %u %u %u", &r->start_ns, &l->stamp.ns,
		      &r->queue, &l->kernel, &l->grid[0], &l->grid[1], &l->grid[2], &l->workgroup[0],
		      &l->workgroup[1], &l->workgroup[2], &l->dynamic_lds, &r->scratch) == 12;
}

static void read_plan(void)
{
	FILE *plan = plan_path ? fopen(plan_path, "re") : NULL;
	struct row r = { .launch.stamp.magic = STAMP_MAGIC };

	if (!plan)
		fail("--plan needs a file");
	while (r.launch.stamp.tag++, read_row(plan, &r)) {
		if (r.queue >= MAX_QUEUES || (unsigned)r.launch.kernel >= (unsigned)module.count)
			fail("line %llu does not fit the code object", r.launch.stamp.tag);
		if (r.start_ns < from * 1e9 || (opt.duration && r.start_ns >= (from + opt.duration) * 1e9))
			continue;
		if (!queues[r.queue].hsa)
			queue_create(&queues[r.queue], 0, 16384);
		r.start_ns -= (uint64_t)(from * 1e9);
		rows = reallocarray(rows, nrows + 1, sizeof(*rows));
		rows[nrows++] = r;
	}
	fclose(plan);
}

static void work(struct worker *w)
{
	/* The usual 50 µs of slack is longer than most gaps, and lets any other timer set off a launch. */
	prctl(PR_SET_TIMERSLACK, 1);
	for (const struct row *r = rows; r < rows + nrows; r++, w->sent++) {
		struct queue *q = &queues[r->queue];

		sleep_until(w, w->start_ns + r->start_ns);

		uint64_t index = reserve(w, q, 1);
		union packet p = dispatch_packet(q, index, &module.kernels[r->launch.kernel],
						 &r->launch, (hsa_signal_t){ 0 });

		p.dispatch.private_segment_size = r->scratch;
		publish(q, index, &p);
		ring_doorbell(q, index);
	}
	for (struct queue *q = queues; q < queues + MAX_QUEUES; q++)
		if (q->hsa)
			drain(w, q);
}

int main(int argc, char **argv)
{
	parse_options(argc, argv, options);
	runtime_start();
	module_load(&module, 0, opt.code_object);
	read_plan();
	run_workers(work);
	for (struct queue *q = queues; q < queues + MAX_QUEUES; q++)
		if (q->hsa)
			queue_destroy(q);
	module_unload(&module);
	CALL(hsa_shut_down);
	record_calls("teardown");
	return 0;
}
