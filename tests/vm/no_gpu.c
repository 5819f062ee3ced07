/* no-gpu: what the real driver and ROCr answer on a machine that has no GPU. */
#include "common.h"

#include <errno.h>
#include <fcntl.h>
#include <hsa/hsa.h>
#include <linux/kfd_ioctl.h>
#include <sys/ioctl.h>

static const struct option_spec options[] = {
	{ "threads", 'p', &opt.threads, "calling threads (1)" },
	{ 0 },
};

static int kfd, other;

/* Logs an ioctl in the form of the software GPU's truth. `argument` starts with two words. */
static void ask(int fd, const char *name, unsigned long command, void *argument)
{
	uint64_t start_ns = now_ns();
	int result = ioctl(fd, command, argument) ? -errno : 0;
	const uint32_t *words = argument;

	record("\"ev\":\"ioctl\",\"dev\":\"%s\",\"tid\":%d,\"name\":\"%s\",\"ret\":%d,"
	       "\"words\":[%u,%u],\"start_ns\":%" PRIu64 ",\"end_ns\":%" PRIu64,
	       fd == kfd ? "kfd" : "other", gettid(), name, result, words[0], words[1], start_ns,
	       now_ns());
}

static void work(struct worker *w)
{
	struct kfd_ioctl_destroy_queue_args no_queue = { .queue_id = 9000 + w->index };
	struct kfd_ioctl_get_version_args version = { 0 };
	hsa_queue_t *queue;
	const char *text;

	ask(kfd, "GET_VERSION", AMDKFD_IOC_GET_VERSION, &version);
	ask(kfd, "DESTROY_QUEUE", AMDKFD_IOC_DESTROY_QUEUE, &no_queue);
	ask(other, "GET_VERSION", AMDKFD_IOC_GET_VERSION, &version);

	TRY(hsa_init);
	TRY(hsa_status_string, HSA_STATUS_ERROR, &text);
	TRY(hsa_queue_create, (hsa_agent_t){ 0 }, 64, HSA_QUEUE_TYPE_MULTI, NULL, NULL, 0, 0, &queue);
	TRY(hsa_shut_down);
}

int main(int argc, char **argv)
{
	parse_options(argc, argv, options);
	kfd = open("/dev/kfd", O_RDWR | O_CLOEXEC);
	other = open("/dev/null", O_RDWR | O_CLOEXEC);
	if (kfd < 0 || other < 0)
		fail("cannot open a device: %m");
	run_workers(work);
	return 0;
}
