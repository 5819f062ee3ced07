/* The setup and teardown of a workload that is about something other than its queues. */
#include "hsa_kit.h"

struct rig rig;

void rig_open(uint32_t queue_size)
{
	runtime_start();
	module_load(&rig.module, 0, opt.code_object);
	queue_create(&rig.queue, 0, queue_size);
}

/* Sends `count` dispatches, and waits for them. */
void rig_send(struct worker *w, long count)
{
	send(w, &rig.queue, &rig.module, count);
	drain(w, &rig.queue);
}

/* Runs `body` between the gates, tears down, and returns main's result. */
int rig_run(void (*body)(struct worker *))
{
	run_workers(body);
	queue_destroy(&rig.queue);
	module_unload(&rig.module);
	CALL(hsa_shut_down);
	record_calls("teardown");
	return 0;
}
