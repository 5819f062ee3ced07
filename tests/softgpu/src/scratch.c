/* Asks the runtime for scratch memory, as the command processor does before a kernel whose
 * private segment does not fit what its queue has. */
#include "softgpu.h"

#include <hsa/amd_hsa_queue.h>
#include <hsa/amd_hsa_signal.h>

#define LANES 64
#define INSUFFICIENT_SCRATCH 1

/* Returns whether the packet at the read index may start. */
bool scratch_ready(struct queue *q, uint32_t private_size)
{
	amd_queue_t queue;
	amd_signal_t signal;
	int64_t error = INSUFFICIENT_SCRATCH;
	uint64_t address = q->read_addr - offsetof(amd_queue_t, read_dispatch_id);

	/* The runtime grows the scratch and then clears the signal, so the queue is read again last. */
	if (!gpu_read(q->proc, address, &queue, sizeof(queue)) ||
	    !gpu_read(q->proc, queue.queue_inactive_signal.handle, &signal, sizeof(signal)) ||
	    !gpu_read(q->proc, address, &queue, sizeof(queue))) {
		queue_fault(q, "the queue's inactive signal is not mapped");
		return false;
	}
	if (signal.value)
		return false;

	uint64_t wave_bytes = (queue.compute_tmpring_size >> 12 & 0x1fff) * 1024;

	if (wave_bytes >= (uint64_t)private_size * LANES)
		return true;
	truth("{\"ev\":\"scratch\",\"pid\":%d,\"gpu_id\":%u,\"queue\":%u,\"ring\":%" PRIu64
	      ",\"index\":%" PRIu64 ",\"private_size\":%u,\"ns\":%" PRIu64 "}\n",
	      q->proc->pid, gpu_id(q->gpu), q->id, q->ring, q->read, private_size, now_ns());
	gpu_write(q->proc, queue.queue_inactive_signal.handle + offsetof(amd_signal_t, value), &error,
		  sizeof(error));
	event_raise(q->proc, signal.event_id);
	return false;
}
