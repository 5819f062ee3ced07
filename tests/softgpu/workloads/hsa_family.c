/* hsa-family: dispatches, then forks or execs, and if it is still there dispatches again. */
#include "hsa_kit.h"

#include <pthread.h>
#include <signal.h>
#include <sys/wait.h>

enum { FORK, FORK_IN_CALLBACK, EXEC, THREAD_EXEC, LEADER_EXIT };
enum { CHILD_EXITS, CHILD_IS_SIGNALLED, CHILD_EXECS };

static int action, child_end;

static const struct option_spec options[] = {
	{ "count", 'l', &opt.count, "dispatches each time, and calls in a forked child (100)" },
	{ "rate", 'd', &opt.rate, "dispatches per second after an exec (0: flat out)" },
	{ "do", 'c', &action, "fork|fork-in-callback|exec|thread-exec|leader-exit: the last is before the gate" },
	{ "child", 'c', &child_end, "exit|signal|exec: how a child ends; with status 7, SIGTERM, or as hsa-load" },
	{ 0 },
};

/* Becomes hsa-load, with our count, rate and gates. */
static void *exec_load(void *unused)
{
	char count[24], rate[32];
	const char *argv[10] = { "hsa-load", "--count", count, "--rate", rate }, **next = argv + 5;

	sprintf(count, "%ld", opt.count);
	sprintf(rate, "%g", opt.rate);
	if (opt.log_calls)
		*next++ = "--log-calls";
	if (opt.wait) {
		*next++ = "--wait";
		*next++ = opt.wait;
	}
	if (opt.hold)
		*next++ = "--hold";
	record("\"ev\":\"exec\",\"tid\":%d", gettid());
	execv(beside_program("hsa-load"), (char **)argv);
	fail("hsa-load: %m");
	return unused;
}

/* The GPU is its parent's, so a child keeps to a call that does not need one. */
static _Noreturn void be_child(void)
{
	const char *text;

	for (long i = 0; i < opt.count; i++)
		TRY(hsa_status_string, HSA_STATUS_SUCCESS, &text);
	if (child_end == CHILD_IS_SIGNALLED)
		raise(SIGTERM);
	if (child_end == CHILD_EXECS)
		exec_load(NULL);
	_exit(7);
}

static hsa_status_t fork_here(hsa_agent_t agent, void *child)
{
	(void)agent;
	*(pid_t *)child = fork();
	return HSA_STATUS_INFO_BREAK;
}

static void have_child(void)
{
	pid_t child = -1;
	int status;

	if (action == FORK)
		child = fork();
	else
		TRY(hsa_iterate_agents, fork_here, &child);
	if (!child)
		be_child();
	if (child < 0 || waitpid(child, &status, 0) < 0)
		fail("fork: %m");
	record("\"ev\":\"child\",\"child\":%d,\"status\":%d", child, status);
}

static void work(struct worker *w)
{
	pthread_t thread;

	rig_send(w, opt.count);
	if (action == EXEC)
		exec_load(NULL);
	if (action == THREAD_EXEC && !pthread_create(&thread, NULL, exec_load, NULL))
		pthread_join(thread, NULL);
	if (action != LEADER_EXIT)
		have_child();
	rig_send(w, opt.count);
}

static void *outlive(void *leader)
{
	pthread_join((pthread_t)leader, NULL);
	exit(rig_run(work));
}

int main(int argc, char **argv)
{
	pthread_t thread;

	parse_options(argc, argv, options);
	rig_open(4096);
	if (action != LEADER_EXIT)
		return rig_run(work);
	if (pthread_create(&thread, NULL, outlive, (void *)pthread_self()))
		fail("cannot start a thread");
	pthread_exit(NULL);
}
