/* Preloaded, it sets the wall clock an hour ahead while the file $STEPPED exists. */
#define _GNU_SOURCE
#include <stdlib.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

int clock_gettime(clockid_t clock, struct timespec *now)
{
	int ahead = clock == CLOCK_REALTIME && access(getenv("STEPPED"), F_OK) == 0;
	int result = syscall(SYS_clock_gettime, clock, now);

	now->tv_sec += ahead ? 3600 : 0;
	return result;
}
