/* hsa-locked: nobody can read its memory for a while, as when a file server stalls a page fault.
 *
 * A thread stores to a page that is being written to a slow file, and waits with a lock held: the
 * mmap lock or, on a recent Linux, that of the one mapping. mlockall() takes the mmap lock and each
 * mapping's, from the lowest up. So it waits for that thread, and every reader waits for it. */
#include "hsa_kit.h"

#include <fcntl.h>
#include <limits.h>
#include <pthread.h>
#include <sys/mman.h>

#define DISPATCHES 12

static const char *files;
static long ms = 1000;
static int slow, timer[2];
static volatile char *page;

static const struct option_spec options[] = {
	{ "files", 's', &files, "/dev/.softgpu/fuse of another softgpu-run, since its own waits for the lock" },
	{ "ms", 'p', &ms, "how long to keep the lock (1000)" },
	{ 0 },
};

static int open_file(const char *name)
{
	char path[PATH_MAX];
	int fd;

	snprintf(path, sizeof(path), "%s/%s", files, name);
	if ((fd = open(path, O_RDWR | O_CLOEXEC)) < 0)
		fail("%s: %m", path);
	return fd;
}

/* A child ends the wait, since a thread might need the lock for a page fault of its own. */
static void fork_timer(void)
{
	pid_t child;
	char byte;

	if (pipe(timer) || (child = fork()) < 0)
		fail("cannot start a child: %m");
	if (child)
		return;
	close(timer[1]);
	if (read(timer[0], &byte, 1) != 1)
		_exit(0);
	usleep(ms * 1000);
	_exit(write(open_file("control"), "answer", strlen("answer")) < 0);
}

static void *store(void *unused)
{
	*page = 1;
	if (sync_file_range(slow, 0, 1, SYNC_FILE_RANGE_WRITE) || write(timer[1], "", 1) != 1)
		fail("cannot start to write the page: %m");
	*page = 2;
	return unused;
}

static void work(struct worker *w)
{
	uint64_t start_ns = 0, end_ns = 0;
	pthread_t thread;

	rig_send(w, DISPATCHES);
	if (pthread_create(&thread, NULL, store, NULL))
		fail("cannot start a thread");
	for (; pthread_tryjoin_np(thread, NULL); usleep(10000)) {
		uint64_t before_ns = now_ns();

		if (mlockall(MCL_CURRENT | MCL_ONFAULT) || munlockall())
			fail("mlockall: %m");
		if (now_ns() - before_ns > end_ns - start_ns)
			start_ns = before_ns, end_ns = now_ns();
	}
	if (end_ns - start_ns < ms * 1e6 / 2)
		fail("this Linux did not keep the lock");
	record("\"ev\":\"locked\",\"start_ns\":%" PRIu64 ",\"end_ns\":%" PRIu64, start_ns, end_ns);
	rig_send(w, DISPATCHES);
}

int main(int argc, char **argv)
{
	parse_options(argc, argv, options);
	if (!files)
		fail("--files is needed");
	fork_timer();
	slow = open_file("slow");
	/* Mapped first, so that it lies above the runtime's queues, and too large for a gap. */
	page = mmap(NULL, 1 << 20, PROT_READ | PROT_WRITE, MAP_SHARED, slow, 0);
	if (page == MAP_FAILED)
		fail("cannot map the slow file: %m");
	rig_open(1024);
	return rig_run(work);
}
