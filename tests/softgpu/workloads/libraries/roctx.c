/* A stand-in for both roctx libraries. Like them, it only keeps count and tells a tool, if one
 * has registered. */
#include "roctx.h"

#include <unistd.h>

void (*roctx_tool)(const char *function, const void *argument);

static __thread int depth;

#define TELL(argument) (roctx_tool ? roctx_tool(__func__, (const void *)(argument)) : (void)0)

void roctxMarkA(const char *message)
{
	TELL(message);
}

int roctxRangePushA(const char *message)
{
	TELL(message);
	return depth++;
}

int roctxRangePop(void)
{
	TELL(NULL);
	return depth ? --depth : -1;
}

uint64_t roctxRangeStartA(const char *message)
{
	static uint64_t last_id;

	TELL(message);
	return __atomic_add_fetch(&last_id, 1, __ATOMIC_RELAXED);
}

void roctxRangeStop(uint64_t id)
{
	TELL(id);
}

#ifdef SDK
int roctxProfilerPause(uint64_t tid)
{
	TELL(tid);
	return 0;
}

int roctxProfilerResume(uint64_t tid)
{
	TELL(tid);
	return 0;
}

int roctxNameOsThread(const char *name)
{
	TELL(name);
	return 0;
}

int roctxNameHsaAgent(const char *name, const void *agent)
{
	TELL(name);
	return !agent;
}

int roctxNameHipDevice(const char *name, int device)
{
	TELL(name);
	return device < 0;
}

int roctxNameHipStream(const char *name, const void *stream)
{
	(void)stream;
	TELL(name);
	return 0;
}

int roctxGetThreadId(uint64_t *tid)
{
	TELL(tid);
	*tid = gettid();
	return 0;
}
#endif
