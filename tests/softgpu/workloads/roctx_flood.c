/* roctx-flood: ranges whose texts never repeat and hardly compress. It needs no GPU. */
#include "common.h"
#include "roctx.h"

#define PROGRESS_EVERY 10000

static const struct option_spec options[] = {
	PACING_OPTIONS,
	{ 0 },
};

static void work(struct worker *w)
{
	char text[201] = "";
	uint64_t random = 1;

	while (next_batch(w)) {
		for (size_t i = 0; i < sizeof(text) - 1; i++) {
			random = random * 6364136223846793005ull + 1442695040888963407ull;
			text[i] = 'a' + (random >> 60);
		}
		roctxRangePushA(text);
		roctxRangePop();
		if (++w->sent % PROGRESS_EVERY == 0)
			record("\"ev\":\"step\"");
	}
}

int main(int argc, char **argv)
{
	parse_options(argc, argv, options);
	run_workers(work);
	return 0;
}
