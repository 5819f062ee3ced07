/* Writes AQL packets, rings for them and waits for them. */
#include "hsa_kit.h"

#include <hsa/amd_hsa_signal.h>

enum doorbell doorbell;

uint16_t packet_header(hsa_packet_type_t type)
{
	return type | 1 << HSA_PACKET_HEADER_BARRIER |
	       HSA_FENCE_SCOPE_SYSTEM << HSA_PACKET_HEADER_SCACQUIRE_FENCE_SCOPE |
	       HSA_FENCE_SCOPE_SYSTEM << HSA_PACKET_HEADER_SCRELEASE_FENCE_SCOPE;
}

/* Returns the first of `packets` slots, once all of them are free. */
uint64_t reserve(struct worker *w, struct queue *q, long packets)
{
	uint64_t first = COUNT(hsa_queue_add_write_index_scacq_screl, q->hsa, packets);

	wait_read_index(w, q, first + packets - q->size);
	return first;
}

/* Makes the packet for slot `index`, writes its arguments and logs it. */
union packet dispatch_packet(struct queue *q, uint64_t index, const struct kernel *k,
			     const struct launch *l, hsa_signal_t signal)
{
	struct kernel_args *args = (void *)(q->kernargs + index % q->size * KERNARG_BYTES);
	char extra[160];

	*args = (struct kernel_args){ .stamp = l->stamp };
	if (!opt.quiet) {
		snprintf(extra, sizeof(extra), ",\"ring\":%" PRIuPTR ",\"index\":%" PRIu64
			 ",\"kernel_object\":%" PRIu64 ",\"signal\":%" PRIu64,
			 (uintptr_t)q->ring, index, k->object, signal.handle);
		record_dispatch(l, k->name, "aql", extra);
	}
	return (union packet){ .dispatch = {
		.header = packet_header(HSA_PACKET_TYPE_KERNEL_DISPATCH), .setup = 3,
		.workgroup_size_x = l->workgroup[0], .grid_size_x = l->grid[0],
		.workgroup_size_y = l->workgroup[1], .grid_size_y = l->grid[1],
		.workgroup_size_z = l->workgroup[2], .grid_size_z = l->grid[2],
		.private_segment_size = k->private_size,
		.group_segment_size = k->group_size + l->dynamic_lds,
		.kernel_object = k->object, .kernarg_address = args, .completion_signal = signal,
	} };
}

static union packet *slot(struct queue *q, uint64_t index)
{
	return (union packet *)q->ring + index % q->size;
}

/* Copies all but the first word, which holds the header. */
void write_body(struct queue *q, uint64_t index, const union packet *p)
{
	memcpy(slot(q, index)->words + 1, p->words + 1, sizeof(*p) - sizeof(p->words[0]));
}

void publish(struct queue *q, uint64_t index, const union packet *p)
{
	write_body(q, index, p);
	__atomic_store_n(slot(q, index)->words, p->words[0], __ATOMIC_RELEASE);
}

/* The only use of the screlease stores, so their count is the doorbell count. */
void ring_doorbell(struct queue *q, uint64_t index)
{
	hsa_signal_t signal = q->hsa->doorbell_signal;

	if (doorbell == DOORBELL_DIRECT)
		__atomic_store_n(((amd_signal_t *)signal.handle)->hardware_doorbell_ptr, index,
				 __ATOMIC_RELEASE);
	else if (doorbell == DOORBELL_SILENT)
		COUNT(hsa_signal_silent_store_screlease, signal, index);
	else
		COUNT(hsa_signal_store_screlease, signal, index);
}

/* Sends one packet that is no dispatch, and returns its index. */
uint64_t submit(struct worker *w, struct queue *q, const union packet *p)
{
	uint64_t index = reserve(w, q, 1);

	publish(q, index, p);
	ring_doorbell(q, index);
	return index;
}

/* Sends the thread's next `count` dispatches, each with a doorbell and with no signal. */
void send(struct worker *w, struct queue *q, const struct module *m, long count)
{
	while (count--) {
		struct launch l = plan_launch(w, w->sent++);
		uint64_t index = reserve(w, q, 1);
		union packet p = dispatch_packet(q, index, &m->kernels[l.kernel], &l, (hsa_signal_t){ 0 });

		publish(q, index, &p);
		ring_doorbell(q, index);
	}
}

void wait_signal(struct worker *w, hsa_signal_t signal)
{
	if (COUNT(hsa_signal_load_scacquire, signal) < 1)
		return;

	uint64_t start = now_ns();

	while (COUNT(hsa_signal_wait_scacquire, signal, HSA_SIGNAL_CONDITION_LT, 1, UINT64_MAX,
		     opt.spin ? HSA_WAIT_STATE_ACTIVE : HSA_WAIT_STATE_BLOCKED) >= 1)
		;
	w->blocked_ns += now_ns() - start;
}

void wait_read_index(struct worker *w, struct queue *q, int64_t index)
{
	if ((int64_t)COUNT(hsa_queue_load_read_index_scacquire, q->hsa) >= index)
		return;

	uint64_t start = now_ns();

	while ((int64_t)COUNT(hsa_queue_load_read_index_scacquire, q->hsa) < index)
		if (!opt.spin)
			usleep(50);
	w->blocked_ns += now_ns() - start;
}

void drain(struct worker *w, struct queue *q)
{
	wait_read_index(w, q, COUNT(hsa_queue_load_write_index_relaxed, q->hsa));
}
