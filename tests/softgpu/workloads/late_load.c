/* late-load: a process with no ROCm in it logs `waiting`, waits for a line on stdin, and then
 * brings in a workload and its runtime with dlopen. */
#include "common.h"

#include <dlfcn.h>

int main(int argc, char **argv)
{
	char name[64];

	if (argc < 2 || argv[1][0] == '-')
		fail("usage: late-load hsa-load|hip-load [OPTIONS]");
	record("\"ev\":\"waiting\"");
	opt.wait = "stdin";
	gate();
	snprintf(name, sizeof(name), "%s.so", argv[1]);

	void *workload = dlopen(beside_program(name), RTLD_NOW);
	int (*run)(int, char **) = workload ? dlsym(workload, "main") : NULL;

	if (!run)
		fail("%s", dlerror());
	return run(argc - 1, argv + 1);
}
