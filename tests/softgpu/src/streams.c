/* Files that an ioctl hands out. FUSE cannot give its caller a descriptor, so the device returns
 * a stream's number, and the shim opens the FUSE file that bears it. */
#include "softgpu.h"

struct stream *streams;

/* Puts the new stream's number in `fd`, the field in which the driver returns a descriptor. */
struct stream *stream_create(const struct stream_ops *ops, size_t size, int gpu, uint32_t *fd)
{
	static uint32_t last_id;
	struct stream *s = zalloc(size);

	*s = (struct stream){ .next = streams, .ops = ops, .id = ++last_id, .gpu = gpu, .map_fd = -1 };
	streams = s;
	*fd = s->id;
	return s;
}

struct stream *stream_find(uint32_t id)
{
	struct stream *s = streams;

	while (s && s->id != id)
		s = s->next;
	return s;
}

void stream_destroy(struct stream *s)
{
	struct stream **link = &streams;

	while (*link != s)
		link = &(*link)->next;
	*link = s->next;
	if (s->ops->release)
		s->ops->release(s);
	free(s);
}
