/* hsa-reload: loads its code at first launch, and keeps replacing it, at the same address, with
 * a twin whose kernels have other names. */
#include "hsa_kit.h"

#define BUFFER_BYTES (1 << 20)

enum { FROM_FILE, FROM_MEMORY };

static long every = 10;
static int from;
/* On the heap: the runtime gives a file:// URI to whatever lies in a program's own segments. */
static char *buffer;

static const struct option_spec options[] = {
	PACING_OPTIONS,
	{ "every", 'p', &every, "dispatches from each code object (10)" },
	{ "hang-at", 'l', &opt.hang_at, "this dispatch never finishes" },
	{ "from", 'c', &from, "file|memory: each twin's own file, or one buffer for both" },
	{ 0 },
};

static void load(struct module *m, const char *path)
{
	if (from == FROM_FILE)
		return module_load(m, 0, path);

	FILE *f = fopen(path, "re");

	if (!f)
		fail("%s: %m", path);
	module_load_memory(m, 0, buffer, fread(buffer, 1, BUFFER_BYTES, f));
	fclose(f);
}

static void work(struct worker *w)
{
	const char *twins[] = { beside_program("twin-a.hsaco"), beside_program("twin-b.hsaco") };
	struct module module;

	for (int round = 0; next_batch(w); round++) {
		load(&module, twins[round % 2]);
		do
			send(w, &rig.queue, &module, 1);
		while (!due(w, 1, every) && next_batch(w));
		drain(w, &rig.queue);
		module_unload(&module);
	}
}

int main(int argc, char **argv)
{
	parse_options(argc, argv, options);
	buffer = malloc(BUFFER_BYTES);
	rig_open(4096);
	return rig_run(work);
}
