/* hsa-fail: calls and ioctls that fail, and an ioctl that only looks like KFD's. */
#include "hsa_kit.h"

#include <fcntl.h>
#include <linux/kfd_ioctl.h>
#include <sys/ioctl.h>

#define FAILS(fn, ...)                                                                             \
	do {                                                                                       \
		if (!TRY(fn, __VA_ARGS__))                                                         \
			fail("%s succeeded", #fn);                                                 \
	} while (0)

static const struct option_spec options[] = {
	{ "count", 'l', &opt.count, "times that each fails (100)" },
	{ 0 },
};

static void work(struct worker *w)
{
	int kfd = open("/dev/kfd", O_RDWR | O_CLOEXEC), other = open("/dev/null", O_RDWR | O_CLOEXEC);
	struct kfd_ioctl_destroy_queue_args no_queue = { .queue_id = 9999 };
	struct kfd_ioctl_get_version_args version;
	hsa_queue_t *queue;
	uint32_t node;
	void *memory;

	for (long i = 0; i < opt.count; i++) {
		FAILS(hsa_agent_get_info, (hsa_agent_t){ 0 }, HSA_AGENT_INFO_NODE, &node);
		CALL(hsa_agent_get_info, gpus[0], HSA_AGENT_INFO_NODE, &node);
		FAILS(hsa_queue_create, gpus[0], 3, HSA_QUEUE_TYPE_MULTI, NULL, NULL, 0, 0, &queue);
		FAILS(hsa_signal_create, 0, 0, NULL, NULL);
		FAILS(hsa_executable_freeze, rig.module.executable, NULL);
		FAILS(hsa_amd_memory_pool_allocate, (hsa_amd_memory_pool_t){ 0 }, 4096, 0, &memory);
		if (!ioctl(kfd, AMDKFD_IOC_DESTROY_QUEUE, &no_queue) ||
		    !ioctl(other, AMDKFD_IOC_GET_VERSION, &version))
			fail("an ioctl succeeded");
	}
	rig_send(w, 1);
	close(kfd);
	close(other);
}

int main(int argc, char **argv)
{
	parse_options(argc, argv, options);
	rig_open(64);
	return rig_run(work);
}
