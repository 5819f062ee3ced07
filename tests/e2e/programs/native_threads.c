/* Threads that stay at known places. It is a program, and also a library for python_threads.py. */
#define _GNU_SOURCE
#include <alloca.h>
#include <fcntl.h>
#include <pthread.h>
#include <signal.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/ioctl.h>
#include <sys/prctl.h>
#include <unistd.h>

#define FRAME __attribute__((noipa))

/* KFD's own header needs those of DRM. */
struct create_event { uint64_t page; uint32_t trigger, type, resets, node, id, slot; };
struct event_data { uint64_t details[5]; uint32_t id, padding; };
struct wait_events { struct event_data *events; uint32_t count, for_all, timeout, result; };

#define CREATE_EVENT _IOWR('K', 0x08, struct create_event)
#define WAIT_EVENTS _IOWR('K', 0x0c, struct wait_events)
#define MEMORY_EVENT 8

static volatile int counter;
static int kfd;

FRAME void rest(void)
{
	while (counter >= 0)
		pause();
}

FRAME void spin(void)
{
	while (counter >= 0)
		;
}

FRAME void call_back(void (*function)(void))
{
	function();
	counter++;
}

FRAME void work_left(void)
{
	for (int turn = 0; turn < 2000; turn++)
		counter = 1;
}

FRAME void work_right(void)
{
	for (int turn = 0; turn < 2000; turn++)
		counter = 2;
}

FRAME static void descend(int depth, void (*last)(void))
{
	if (depth)
		descend(depth - 1, last);
	else
		last();
	counter++;
}

FRAME static void nothing(void)
{
}

FRAME static void deep(void)
{
	descend(5000, rest);
	counter++;
}

FRAME static void deep_spin(void)
{
	descend(5000, spin);
	counter++;
}

FRAME static void rest_in_array(int bytes)
{
	char *volatile array = alloca(bytes);

	while (array)
		pause();
}

/* The frame of unknown size is full of the return addresses of earlier calls. */
FRAME static void variable(void)
{
	descend(100, nothing);
	rest_in_array(3000);
	counter++;
}

FRAME static void maybe_rest(int bytes, int rests)
{
	char *volatile array = alloca(bytes);

	while (array && rests)
		pause();
}

FRAME static void returned(void)
{
	volatile char padding[512];

	padding[0] = 0;
	maybe_rest(16, padding[0]);
	counter++;
}

/* The frame of unknown size holds the return address of an earlier call of the same function. */
FRAME static void indirect(void)
{
	void (*volatile function)(int, int) = maybe_rest;

	returned();
	function(4096, 1);
	counter++;
}

FRAME static void maybe_stay(int bytes, int stays)
{
	char *volatile array = alloca(bytes);

	while (array && stays)
		pause();
}

FRAME static void left_early(void)
{
	volatile char padding[512];

	padding[0] = 0;
	maybe_stay(16, padding[0]);
	counter++;
}

FRAME static void stay(void)
{
	maybe_stay(4096, 1);
	counter++;
}

/* It has no unwind entry. */
void call_opaquely(void (*function)(void));
__asm__(".pushsection .text; call_opaquely: push %rax; call *%rdi; pop %rax; ret; .popsection");

/* As above, and only the earlier call can be followed to the thread's first frame. */
FRAME static void opaque(void)
{
	left_early();
	call_opaquely(stay);
	counter++;
}

FRAME static void handle(int signal)
{
	rest_in_array(signal);
	counter++;
}

/* The frame of unknown size is on a stack for signals, far below the thread's own. */
FRAME static void signalled(void)
{
	static char stack[1 << 16];

	sigaltstack(&(stack_t){ .ss_sp = stack, .ss_size = sizeof(stack) }, NULL);
	sigaction(SIGUSR1, &(struct sigaction){ .sa_handler = handle, .sa_flags = SA_ONSTACK }, NULL);
	raise(SIGUSR1);
}

FRAME static void driver(void)
{
	struct create_event event = { .type = MEMORY_EVENT };

	if (ioctl(kfd, CREATE_EVENT, &event))
		abort();

	struct event_data data = { .id = event.id };
	struct wait_events wait = { .events = &data, .count = 1, .timeout = UINT32_MAX };

	for (;;)
		ioctl(kfd, WAIT_EVENTS, &wait);
}

/* The parent of vfork cannot be interrupted until its child ends. */
FRAME static void forking(void)
{
	if (vfork() == 0) {
		prctl(PR_SET_PDEATHSIG, SIGKILL);
		pause();
		_exit(0);
	}
	counter++;
}

static const struct thread {
	const char *name;
	void (*function)(void);
} threads[] = {
	{ "deep", deep }, { "deep-spin", deep_spin }, { "variable", variable },
	{ "driver", driver }, { "forking", forking }, { "spin", spin },
	{ "indirect", indirect }, { "opaque", opaque }, { "signalled", signalled },
};

FRAME static void *begin(void *argument)
{
	const struct thread *thread = argument;

	prctl(PR_SET_NAME, thread->name);
	thread->function();
	return NULL;
}

int main(void)
{
	pthread_t id;

	kfd = open("/dev/kfd", O_RDWR);
	for (size_t index = 0; index < sizeof(threads) / sizeof(*threads); index++)
		pthread_create(&id, NULL, begin, (void *)&threads[index]);
	fputs("ready\n", stderr);
	return getchar() != EOF;
}
