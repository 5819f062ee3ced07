/* hsa-queues: each queue lives for a few dispatches, and the next takes its addresses. */
#include "hsa_kit.h"

static long every = 10;

static const struct option_spec options[] = {
	PACING_OPTIONS,
	{ "every", 'p', &every, "dispatches on each queue (10)" },
	{ 0 },
};

static void work(struct worker *w)
{
	struct queue queue;

	while (next_batch(w)) {
		queue_create(&queue, 0, 64);
		do
			send(w, &queue, &rig.module, 1);
		while (!due(w, 1, every) && next_batch(w));
		drain(w, &queue);
		queue_destroy(&queue);
	}
}

int main(int argc, char **argv)
{
	parse_options(argc, argv, options);
	rig_open(64);
	return rig_run(work);
}
