/* hsa-modules: keeps loading code objects, and launches each kernel of one as soon as it is loaded. */
#include "hsa_kit.h"

#include <limits.h>

#define BUFFER_BYTES (1 << 20)

static long before;
static bool numbered;

static const struct option_spec options[] = {
	PACING_OPTIONS,
	{ "before", 'l', &before, "code objects to load during setup, which are never launched" },
	{ "numbered", 'b', &numbered, "step N loads the file of --code-object with .N appended" },
	{ 0 },
};

/* From one buffer, since the runtime keeps a mapping for each object that it reads from a file. */
static void load_unused(void)
{
	FILE *f = fopen(beside_program("twin-a.hsaco"), "re");
	char *buffer = malloc(BUFFER_BYTES);
	struct module module;

	if (!f)
		fail("twin-a.hsaco: %m");

	size_t size = fread(buffer, 1, BUFFER_BYTES, f);

	fclose(f);
	for (long i = 0; i < before; i++)
		module_load_memory(&module, 0, buffer, size);
}

static void work(struct worker *w)
{
	/* `w` counts and paces the loads, and this counts the dispatches. */
	struct worker launcher = *w;
	char path[PATH_MAX];
	struct module module;

	for (; next_batch(w); w->sent++) {
		snprintf(path, sizeof(path), "%s.%" PRIu64, opt.code_object, w->sent);
		module_load(&module, 0, numbered ? path : opt.code_object);
		send(&launcher, &rig.queue, &module, module.count);
	}
	drain(w, &rig.queue);
}

int main(int argc, char **argv)
{
	parse_options(argc, argv, options);
	runtime_start();
	load_unused();
	queue_create(&rig.queue, 0, 16384);
	run_workers(work);
	return 0; /* unloading thousands of objects would take as long as loading them */
}
