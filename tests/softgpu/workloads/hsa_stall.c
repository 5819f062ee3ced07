/* hsa-stall: a queue stops in a way that is hard to see from outside, and logs `stalled`. */
#include "hsa_kit.h"

#define QUEUE_SIZE 64
#define BURST 5

enum { UNPUBLISHED, BARRIER, KERNEL, IDLE, LONE_SLOT, HOST_SIGNAL, POLLING };

static int on;
static long before = QUEUE_SIZE + 5, behind;
static bool signals;

static const struct option_spec options[] = {
	{ "on", 'c', &on, "unpublished|barrier|kernel|idle|lone-slot|host-signal|polling: a reserved slot, until a gate; another queue's "
			  "hung kernel; its own, after a burst; nothing, after a burst; a slot with nothing behind it; "
			  "a signal that nobody sets; or one short wait after another for that" },
	{ "before", 'l', &before, "dispatches to finish first (69, in a ring of 64)" },
	{ "behind", 'l', &behind, "dispatches to send behind its own hung kernel" },
	{ "signals", 'b', &signals, "give the burst's dispatches completion signals" },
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

/* The first packet is published last, so the device never finds the queue empty in between. */
static void stop_after_burst(struct worker *w)
{
	long count = BURST + (on == KERNEL ? 1 + behind : 0);
	uint64_t first = reserve(w, &rig.queue, count);
	union packet packets[QUEUE_SIZE];

	for (long i = 0; i < count; i++) {
		struct launch l = plan_launch(w, w->sent++);
		hsa_signal_t signal = { 0 };

		if (i == BURST)
			l.stamp.ns = STAMP_HANG;
		if (signals)
			CALL(hsa_signal_create, 1, 0, NULL, &signal);
		packets[i] = dispatch_packet(&rig.queue, first + i, &rig.module.kernels[l.kernel], &l, signal);
	}
	for (long i = count; i--;)
		publish(&rig.queue, first + i, &packets[i]);
	ring_doorbell(&rig.queue, first + count - 1);
	record_stall(first + BURST, (hsa_signal_t){ 0 });
	gate();
}

static void wait_for_nobody(void)
{
	uint64_t hz;
	hsa_signal_t signal;

	CALL(hsa_system_get_info, HSA_SYSTEM_INFO_TIMESTAMP_FREQUENCY, &hz);
	CALL(hsa_signal_create, 1, 0, NULL, &signal);
	record_stall(0, signal);
	/* A loop that spins can be told from one long wait only by this count. */
	for (volatile uint64_t round = 0;; round += opt.spin)
		COUNT(hsa_signal_wait_scacquire, signal, HSA_SIGNAL_CONDITION_EQ, 0,
		      on == POLLING ? hz / 100 : UINT64_MAX,
		      opt.spin ? HSA_WAIT_STATE_ACTIVE : HSA_WAIT_STATE_BLOCKED);
}

static void work(struct worker *w)
{
	union packet barrier = { .barrier.header = packet_header(HSA_PACKET_TYPE_BARRIER_AND) };

	send(w, &rig.queue, &rig.module, before);
	if (on == KERNEL || on == IDLE)
		submit(w, &rig.queue, &barrier); /* a lazy read index stays behind kernels */
	drain(w, &rig.queue);
	if (on >= HOST_SIGNAL)
		wait_for_nobody();
	if (on == LONE_SLOT) {
		record_stall(reserve(w, &rig.queue, 1), (hsa_signal_t){ 0 });
		gate();
		exit(0);
	}
	(on == UNPUBLISHED ? leave_unpublished : on == BARRIER ? wait_on_hung_queue : stop_after_burst)(w);
}

int main(int argc, char **argv)
{
	parse_options(argc, argv, options);
	if (BURST + 1 + behind > QUEUE_SIZE)
		fail("the burst must fit the queue");
	rig_open(QUEUE_SIZE);
	return rig_run(work);
}
