/* hsa-stall: a queue stops at something other than a kernel of its own, and logs `stalled`. */
#include "hsa_kit.h"

#define QUEUE_SIZE 64

enum { UNPUBLISHED, BARRIER };

static int on;

static const struct option_spec options[] = {
	{ "on", 'c', &on, "unpublished|barrier: a reserved slot, until a gate; or another queue's hung kernel" },
	{ "spin", 'b', &opt.spin, "wait actively instead of in the driver" },
	{ 0 },
};

static void record_stall(uint64_t index, hsa_signal_t waits_on)
{
	record("\"ev\":\"stalled\",\"ring\":%" PRIuPTR ",\"index\":%" PRIu64 ",\"signal\":%" PRIu64,
	       (uintptr_t)rig.queue.ring, index, waits_on.handle);
}

/* The slot still holds the last lap's body, and a published packet waits behind it. */
static void leave_unpublished(struct worker *w)
{
	uint64_t index = reserve(w, &rig.queue, 1);

	send(w, &rig.queue, &rig.module, 1);
	record_stall(index, (hsa_signal_t){ 0 });
	gate();

	struct launch l = plan_launch(w, w->sent++);
	union packet p = dispatch_packet(&rig.queue, index, &rig.module.kernels[l.kernel], &l,
					 (hsa_signal_t){ 0 });

	publish(&rig.queue, index, &p);
	ring_doorbell(&rig.queue, index);
	drain(w, &rig.queue);
}

static void wait_on_hung_queue(struct worker *w)
{
	struct launch l = plan_launch(w, w->sent++);
	hsa_signal_t hung, passed;
	struct queue other;

	queue_create(&other, 0, QUEUE_SIZE);
	CALL(hsa_signal_create, 1, 0, NULL, &hung);
	CALL(hsa_signal_create, 1, 0, NULL, &passed);
	l.stamp.ns = STAMP_HANG;

	union packet kernel = dispatch_packet(&other, 0, &rig.module.kernels[l.kernel], &l, hung);
	union packet barrier = { .barrier = {
		.header = packet_header(HSA_PACKET_TYPE_BARRIER_AND),
		.dep_signal = { hung }, .completion_signal = passed,
	} };

	submit(w, &other, &kernel);
	record_stall(submit(w, &rig.queue, &barrier), hung);
	wait_signal(w, passed);
}

static void work(struct worker *w)
{
	rig_send(w, QUEUE_SIZE + 5);
	(on == UNPUBLISHED ? leave_unpublished : wait_on_hung_queue)(w);
}

int main(int argc, char **argv)
{
	parse_options(argc, argv, options);
	rig_open(QUEUE_SIZE);
	return rig_run(work);
}
