/* The SMI event stream. The device raises only faults; the control file injects any event. */
#include "softgpu.h"

#define FIFO_BYTES 1024
#define ALL_PROCESSES (1ull << 63)

struct smi {
	struct stream stream;
	pid_t pid;
	bool root;
	uint64_t mask;
	size_t used;
	char fifo[FIFO_BYTES];
};

static int smi_read(struct stream *s, void *buf, size_t size)
{
	struct smi *smi = (struct smi *)s;
	size_t n = MIN(size, smi->used);

	memcpy(buf, smi->fifo, n);
	memmove(smi->fifo, smi->fifo + n, smi->used -= n);
	s->readable = smi->used;
	return n ? (int)n : -EAGAIN;
}

static int smi_write(struct stream *s, const void *buf, size_t size)
{
	struct smi *smi = (struct smi *)s;

	if (size < sizeof(smi->mask))
		return -EFAULT;
	memcpy(&smi->mask, buf, sizeof(smi->mask));
	return sizeof(smi->mask);
}

static const struct stream_ops ops = { .read = smi_read, .write = smi_write };

int smi_open(struct call *c)
{
	struct kfd_ioctl_smi_events_args *a = (void *)c->args;
	int gpu = gpu_index(a->gpuid);

	if (gpu < 0 || opt.without & WITHOUT_SMI || a->anon_fd != SHIM_WANTS_STREAM)
		return -EINVAL;

	struct smi *smi = (struct smi *)stream_create(&ops, sizeof(*smi), gpu, &a->anon_fd);

	smi->pid = c->pid;
	smi->root = !c->uid;
	DETAIL(c, ",\"gpu_id\":%u", a->gpuid);
	return 0;
}

/* Sends `line`, which starts with the event's id, as an event of `pid`, or of nobody's if 0. */
int smi_inject(int gpu, pid_t pid, const char *line)
{
	unsigned long id = strtoul(line, NULL, 16), delivered = 0, dropped = 0;
	size_t n = strlen(line);

	if (gpu < 0 || gpu >= opt.gpus || id < 1 || id > 63)
		return -EINVAL;
	for (struct stream *s = streams; s; s = s->next) {
		struct smi *smi = (struct smi *)s;

		if (s->ops != &ops || s->gpu != gpu || !(smi->mask >> (id - 1) & 1) ||
		    (pid && pid != smi->pid && !(smi->root && smi->mask & ALL_PROCESSES)))
			continue;
		if (smi->used + n + 1 > FIFO_BYTES) {
			dropped++;
			continue;
		}
		memcpy(smi->fifo + smi->used, line, n);
		smi->fifo[smi->used + n] = '\n';
		smi->used += n + 1;
		delivered++;
		stream_wake(s);
	}
	truth("{\"ev\":\"smi\",\"gpu_id\":%u,\"pid\":%d,\"id\":%lu,\"delivered\":%lu,\"dropped\":%lu,"
	      "\"ns\":%" PRIu64 "}\n", gpu_id(gpu), pid, id, delivered, dropped, now_ns());
	return 0;
}
