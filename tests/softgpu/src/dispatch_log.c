/* The dispatch log of AMD's own driver: the firmware notes when each kernel starts and ends, in a
 * buffer that another process maps. This is stream ABI 4, whatever version it announces. */
#include "softgpu.h"

#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#define REGIONS 2
#define RECORDS_OFFSET 4096
#define MAX_BUFFER_BYTES (80u << 22)
#define FIRST_DOORBELL 0x800 /* of a process's page, in dwords; 0 would mean "skip" */
#define STREAM_IOCTL 0xC0484B88

enum { OP_VERSION = 2, OP_LOG = 4 };
enum { RECORD_START = 1, RECORD_END = 2 };

struct profiler_args {
	uint32_t op, zero, version_or_sub_op, gpu_id, target_pid, flags, buffer_bytes, fd;
};

struct info_args {
	uint32_t op, zero, abi, record_bytes, regions, records_per_region;
	uint64_t buffer_bytes, mmap_bytes, records_offset, wptr_offset;
};

struct __attribute__((packed)) record {
	uint64_t ticks;
	uint32_t type, index, doorbell;
};

struct log {
	struct stream stream;
	pid_t target;
	uint32_t records; /* in each region */
	size_t mmap_bytes;
	uint64_t *wptr; /* the start of the mapping */
	uint64_t wakeups;
};

static int log_read(struct stream *s, void *buf, size_t size)
{
	struct log *log = (struct log *)s;

	if (size < sizeof(log->wakeups))
		return -EINVAL;
	if (!log->wakeups)
		return -EAGAIN;
	memcpy(buf, &log->wakeups, sizeof(log->wakeups));
	log->wakeups = 0;
	s->readable = false;
	return sizeof(log->wakeups);
}

static int log_ioctl(struct stream *s, struct call *c)
{
	struct log *log = (struct log *)s;
	struct info_args *a = (void *)c->args;

	c->name = "DISPATCH_LOG_STREAM";
	if (c->cmd != STREAM_IOCTL || a->op)
		return c->cmd == STREAM_IOCTL ? -EINVAL : -ENOTTY;
	*a = (struct info_args){
		.abi = opt.dispatch_log_abi, .record_bytes = sizeof(struct record),
		.regions = REGIONS, .records_per_region = log->records,
		.buffer_bytes = REGIONS * log->records * sizeof(struct record),
		.mmap_bytes = log->mmap_bytes, .records_offset = RECORDS_OFFSET,
	};
	return 0;
}

static void log_release(struct stream *s)
{
	struct log *log = (struct log *)s;

	munmap(log->wptr, log->mmap_bytes);
	close(s->map_fd);
}

static const struct stream_ops ops = { .read = log_read, .ioctl = log_ioctl, .release = log_release };

static struct log *find(pid_t target, int gpu)
{
	for (struct stream *s = streams; s; s = s->next)
		if (s->ops == &ops && s->gpu == gpu && ((struct log *)s)->target == target)
			return (struct log *)s;
	return NULL;
}

static int log_open(struct call *c, struct profiler_args *a)
{
	uint32_t units = a->buffer_bytes / 80;
	int gpu = gpu_index(a->gpu_id);
	struct stat owner;
	char path[32];

	DETAIL(c, ",\"gpu_id\":%u,\"target_pid\":%u", a->gpu_id, a->target_pid);
	if (gpu < 0 || a->version_or_sub_op || a->flags != 1 || a->fd != SHIM_WANTS_STREAM || !units ||
	    a->buffer_bytes % 80 || units & (units - 1) || a->buffer_bytes > MAX_BUFFER_BYTES)
		return -EINVAL;
	snprintf(path, sizeof(path), "/proc/%u", a->target_pid);
	if (!process_find(a->target_pid) || stat(path, &owner))
		return -ESRCH;
	if (c->uid && c->uid != owner.st_uid)
		return -EPERM;
	if (find(a->target_pid, gpu))
		return -EEXIST;

	struct log *log = (struct log *)stream_create(&ops, sizeof(*log), gpu, &a->fd);
	int fd = log->stream.map_fd = memfd_create("dispatch-log", MFD_CLOEXEC);

	log->target = a->target_pid;
	log->records = a->buffer_bytes / sizeof(struct record) / REGIONS;
	log->mmap_bytes = (RECORDS_OFFSET + a->buffer_bytes + 4095) & ~4095ul;
	log->wptr = mmap(NULL, log->mmap_bytes, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
	if (log->wptr == MAP_FAILED || ftruncate(fd, log->mmap_bytes))
		die("cannot make a dispatch log: %m");
	return 0;
}

int profiler_ioctl(struct call *c)
{
	struct profiler_args *a = (void *)c->args;

	if (!opt.dispatch_log_abi)
		return -ENOTTY;
	if (a->op != OP_VERSION)
		return a->op == OP_LOG ? log_open(c, a) : -EINVAL;
	a->version_or_sub_op = opt.profiler_version;
	return 0;
}

/* Notes that packet `index` of `q` has started or ended. A reader that lags is overrun. */
void dispatch_log_note(const struct queue *q, uint64_t index, bool end, uint64_t ns)
{
	struct log *log = find(q->proc->pid, q->gpu);

	if (!log)
		return;

	uint32_t region = q->id % REGIONS, at = log->wptr[region];
	struct record *records = (void *)((char *)log->wptr + RECORDS_OFFSET);

	records[region * log->records + at] = (struct record){
		gpu_ticks(q->gpu, ns), end ? RECORD_END : RECORD_START, index, FIRST_DOORBELL + q->slot * 2,
	};
	at = (at + 1) % log->records;
	__atomic_store_n(&log->wptr[region], at, __ATOMIC_RELEASE);
	/* Only at each half of a region, so a reader also has to drain on a timer. */
	if (at % (log->records / 2) == 0) {
		log->wakeups++;
		stream_wake(&log->stream);
	}
}
