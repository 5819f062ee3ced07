/* hsa-escape: leaves hsa_iterate_agents through its callback, in the ways that kill a process
 * under a return probe. After each escape it makes an ordinary call and a dispatch. */
#include "hsa_kit.h"
#include "roctx.h"

#include <pthread.h>
#include <setjmp.h>
#include <sys/resource.h>
#include <ucontext.h>

enum { EXCEPTION, LONGJMP, PTHREAD_EXIT, STACK_SWITCH, ABORT };

void throw_exception(void);
bool catch_exception(void (*body)(void));

static int by;

static const struct option_spec options[] = {
	{ "count", 'l', &opt.count, "escapes (100)" },
	{ "by", 'c', &by, "exception|longjmp|pthread-exit|stack-switch|abort: the last, in a roctx range" },
	{ 0 },
};

static jmp_buf landing;
static ucontext_t scheduler, fibers[2];

/* ROCr catches whatever unwinds through it, and glibc aborts if that is a thread's exit. This
 * frame ends the unwinding early, as an interpreter's or a JIT's does. */
static __attribute__((noinline)) void exit_thread(void)
{
	__asm__ volatile(".cfi_undefined rip");
	pthread_exit(NULL);
}

static hsa_status_t escape(hsa_agent_t agent, void *unused)
{
	(void)agent, (void)unused;
	record("\"ev\":\"escape\",\"tid\":%d,\"name\":\"hsa_iterate_agents\"", gettid());
	if (by == EXCEPTION)
		throw_exception();
	if (by == LONGJMP)
		longjmp(landing, 1);
	if (by == PTHREAD_EXIT)
		exit_thread();
	abort();
}

static void doomed_call(void)
{
	hsa_iterate_agents(escape, NULL);
	fail("the call returned");
}

static void *doomed_thread(void *unused)
{
	doomed_call();
	return unused;
}

static hsa_status_t yield(hsa_agent_t agent, void *fiber)
{
	(void)agent;
	swapcontext(fiber, &scheduler);
	return HSA_STATUS_INFO_BREAK;
}

static void fiber_main(int i)
{
	TRY(hsa_iterate_agents, yield, &fibers[i]);
}

/* Two calls on two stacks of one thread, and the first to be entered is the first to return. */
static void cross_fibers(void)
{
	static char stacks[2][256 << 10];

	for (int i = 0; i < 2; i++) {
		getcontext(&fibers[i]);
		fibers[i].uc_stack = (stack_t){ .ss_sp = stacks[i], .ss_size = sizeof(stacks[i]) };
		fibers[i].uc_link = &scheduler;
		makecontext(&fibers[i], (void (*)(void))fiber_main, 1, i);
	}
	for (volatile int turn = 0; turn < 4; turn++)
		swapcontext(&scheduler, &fibers[turn % 2]);
}

static void escape_once(void)
{
	pthread_t thread;

	switch (by) {
	case EXCEPTION:
		catch_exception(doomed_call);
		break;
	case LONGJMP:
		if (!setjmp(landing))
			doomed_call();
		break;
	case PTHREAD_EXIT:
		if (pthread_create(&thread, NULL, doomed_thread, NULL) || pthread_join(thread, NULL))
			fail("cannot run a thread");
		break;
	case STACK_SWITCH:
		cross_fibers();
		break;
	default:
		setrlimit(RLIMIT_CORE, &(struct rlimit){ 0, 0 });
		roctxRangePushA("doomed");
		doomed_call();
	}
}

static void work(struct worker *w)
{
	uint32_t node;

	rig_send(w, 1);
	for (long i = 0; i < opt.count; i++) {
		escape_once();
		CALL(hsa_agent_get_info, gpus[0], HSA_AGENT_INFO_NODE, &node);
		rig_send(w, 1);
	}
}

int main(int argc, char **argv)
{
	parse_options(argc, argv, options);
	rig_open(4096);
	return rig_run(work);
}
