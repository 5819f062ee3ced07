/* kfd-open: the briefest GPU process. It opens /dev/kfd, with no runtime, and ends. */
#include "common.h"

#include <fcntl.h>
#include <signal.h>

static long ms, status, signal_number;

static const struct option_spec options[] = {
	{ "ms", 'l', &ms, "how long it keeps the device open (0)" },
	{ "exit", 'l', &status, "its exit status (0)" },
	{ "signal", 'l', &signal_number, "die of this signal instead" },
	{ 0 },
};

int main(int argc, char **argv)
{
	parse_options(argc, argv, options);
	if (open("/dev/kfd", O_RDWR | O_CLOEXEC) < 0)
		fail("/dev/kfd: %m");
	record("\"ev\":\"ready\"");
	gate();
	usleep(ms * 1000);
	if (signal_number)
		raise(signal_number);
	return status;
}
