/* Agents, memory, code objects and queues. */
#include "hsa_kit.h"

#include <fcntl.h>

hsa_agent_t cpu, gpus[MAX_GPUS];
int ngpus;

static hsa_status_t add_agent(hsa_agent_t agent, void *unused)
{
	hsa_device_type_t type;

	(void)unused;
	CALL(hsa_agent_get_info, agent, HSA_AGENT_INFO_DEVICE, &type);
	if (type == HSA_DEVICE_TYPE_CPU)
		cpu = agent;
	else if (type == HSA_DEVICE_TYPE_GPU && ngpus < MAX_GPUS)
		gpus[ngpus++] = agent;
	return HSA_STATUS_SUCCESS;
}

void runtime_start(void)
{
	CALL(hsa_init);
	CALL(hsa_iterate_agents, add_agent, NULL);
	if (!ngpus)
		fail("no GPU");
}

struct pool_search {
	uint32_t flag;
	hsa_amd_memory_pool_t pool;
};

static hsa_status_t match_pool(hsa_amd_memory_pool_t pool, void *arg)
{
	struct pool_search *search = arg;
	uint32_t flags = 0;

	TRY(hsa_amd_memory_pool_get_info, pool, HSA_AMD_MEMORY_POOL_INFO_GLOBAL_FLAGS, &flags);
	if (flags & search->flag && !search->pool.handle)
		search->pool = pool;
	return HSA_STATUS_SUCCESS;
}

/* Allocates VRAM on `gpu`, or HOST memory; every GPU may use it. */
void *allocate(int gpu, size_t size)
{
	struct pool_search search = { .flag = gpu == HOST ?
						      HSA_AMD_MEMORY_POOL_GLOBAL_FLAG_KERNARG_INIT :
						      HSA_AMD_MEMORY_POOL_GLOBAL_FLAG_COARSE_GRAINED };
	void *p;

	CALL(hsa_amd_agent_iterate_memory_pools, gpu == HOST ? cpu : gpus[gpu], match_pool, &search);
	CALL(hsa_amd_memory_pool_allocate, search.pool, size, 0, &p);
	CALL(hsa_amd_agents_allow_access, ngpus, gpus, NULL, p);
	record("\"ev\":\"memory\",\"op\":\"allocate\",\"via\":\"hsa_amd_memory_pool_allocate\","
	       "\"tid\":%d,\"address\":%" PRIuPTR ",\"bytes\":%zu,\"gpu\":%d",
	       gettid(), (uintptr_t)p, size, gpu);
	return p;
}

#define SYMBOL_INFO(symbol, what, out)                                                             \
	CALL(hsa_executable_symbol_get_info, symbol, HSA_EXECUTABLE_SYMBOL_INFO_##what, out)

static hsa_status_t add_kernel(hsa_executable_t executable, hsa_agent_t agent,
			       hsa_executable_symbol_t symbol, void *arg)
{
	struct module *m = arg;
	hsa_symbol_kind_t kind;
	uint32_t length;

	(void)executable, (void)agent;
	SYMBOL_INFO(symbol, TYPE, &kind);
	if (kind != HSA_SYMBOL_KIND_KERNEL)
		return HSA_STATUS_SUCCESS;
	m->kernels = reallocarray(m->kernels, m->count + 1, sizeof(*m->kernels));
	SYMBOL_INFO(symbol, NAME_LENGTH, &length);

	struct kernel *k = &m->kernels[m->count++];
	char *name = calloc(1, length + 1);

	SYMBOL_INFO(symbol, NAME, name);
	name[strlen(name) - strlen(".kd")] = 0;
	k->name = json_escape(name);
	free(name);
	SYMBOL_INFO(symbol, KERNEL_OBJECT, &k->object);
	SYMBOL_INFO(symbol, KERNEL_GROUP_SEGMENT_SIZE, &k->group_size);
	SYMBOL_INFO(symbol, KERNEL_PRIVATE_SEGMENT_SIZE, &k->private_size);
	return HSA_STATUS_SUCCESS;
}

static uint64_t place(const struct kernel *k)
{
	for (int i = 0; i < KERNELS; i++)
		if (!strcmp(k->name, kernel_names[i]))
			return i;
	return k->object;
}

static int by_place(const void *a, const void *b)
{
	return (place(a) > place(b)) - (place(a) < place(b));
}

static void load(struct module *m)
{
	CALL(hsa_executable_create_alt, HSA_PROFILE_BASE, HSA_DEFAULT_FLOAT_ROUNDING_MODE_DEFAULT,
	     NULL, &m->executable);
	CALL(hsa_executable_load_agent_code_object, m->executable, gpus[m->gpu], m->reader, NULL, NULL);
	CALL(hsa_executable_freeze, m->executable, NULL);
	CALL(hsa_executable_iterate_agent_symbols, m->executable, gpus[m->gpu], add_kernel, m);
	qsort(m->kernels, m->count, sizeof(*m->kernels), by_place);
	kernel_count = m->count;
	for (const struct kernel *k = m->kernels; k < m->kernels + m->count; k++)
		record("\"ev\":\"kernel\",\"gpu\":%d,\"kernel\":\"%s\",\"kernel_object\":%" PRIu64, m->gpu,
		       k->name, k->object);
}

void module_load(struct module *m, int gpu, const char *path)
{
	int fd = open(path, O_RDONLY | O_CLOEXEC);

	if (fd < 0)
		fail("%s: %m", path);
	*m = (struct module){ .gpu = gpu };
	CALL(hsa_code_object_reader_create_from_file, fd, &m->reader);
	load(m);
	close(fd);
}

void module_load_memory(struct module *m, int gpu, const void *image, size_t size)
{
	*m = (struct module){ .gpu = gpu };
	CALL(hsa_code_object_reader_create_from_memory, image, size, &m->reader);
	load(m);
}

void module_unload(struct module *m)
{
	CALL(hsa_executable_destroy, m->executable);
	CALL(hsa_code_object_reader_destroy, m->reader);
	while (m->count)
		free(m->kernels[--m->count].name);
	free(m->kernels);
}

void queue_create(struct queue *q, int gpu, uint32_t size)
{
	CALL(hsa_queue_create, gpus[gpu], size, HSA_QUEUE_TYPE_MULTI, NULL, NULL, UINT32_MAX,
	     UINT32_MAX, &q->hsa);
	if (opt.profile)
		CALL(hsa_amd_profiling_set_profiler_enabled, q->hsa, 1);
	q->gpu = gpu;
	q->size = q->hsa->size;
	q->ring = q->hsa->base_address;
	q->kernargs = allocate(HOST, (size_t)q->size * KERNARG_BYTES);
	memset(q->kernargs, 0, (size_t)q->size * KERNARG_BYTES); /* no page faults later */
	record("\"ev\":\"queue\",\"gpu\":%d,\"hsa_queue\":%" PRIuPTR ",\"hsa_id\":%" PRIu64
	       ",\"ring\":%" PRIuPTR ",\"size\":%u,\"doorbell_signal\":%" PRIu64,
	       gpu, (uintptr_t)q->hsa, q->hsa->id, (uintptr_t)q->ring, q->size,
	       q->hsa->doorbell_signal.handle);
}

void queue_destroy(struct queue *q)
{
	CALL(hsa_queue_destroy, q->hsa);
	CALL(hsa_amd_memory_pool_free, q->kernargs);
}
