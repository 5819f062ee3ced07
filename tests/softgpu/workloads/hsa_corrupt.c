/* hsa-corrupt: fills what a tracer reads with garbage, one kind at a time, and goes on
 * dispatching. The garbage is in a spare queue, signal and code object, and in the link map, none
 * of which the runtime looks at before it is put right again. */
#include "hsa_kit.h"

#include <elf.h>
#include <hsa/amd_hsa_queue.h>
#include <hsa/amd_hsa_signal.h>
#include <fcntl.h>
#include <link.h>
#include <pthread.h>
#include <sys/mman.h>

#define QUEUE_SIZE 64
#define WILD 0x7dead0000badull
#define ENDLESS (32 << 20)

#define KINDS(X)                                                                                   \
	X(queue_size_huge) X(queue_size_zero) X(queue_size_odd) X(queue_ring_wild)                 \
	X(queue_index_huge) X(queue_index_backwards) X(queue_id) X(packets_random)                 \
	X(packets_wild) X(doorbell_wild) X(doorbell_cycle) X(signal_stamps) X(link_cycle)          \
	X(link_wild) X(link_endless) X(link_busy) X(link_name_wild) X(link_name_endless)           \
	X(code_headers_huge) X(code_dynamic_wild) X(code_symbols_huge) X(code_names_endless) \
	X(silent_ring) X(silent_signals) X(silent_link) X(silent_name) X(silent_code)
#define CHOICE(kind) "|" #kind
#define ENTRY(kind) { #kind, kind },

extern struct r_debug _amdgpu_r_debug;

static int only;
static bool early, flicker, silent_library;

static const struct option_spec options[] = {
	{ "count", 'l', &opt.count, "sound dispatches under each kind of garbage (100)" },
	{ "rate", 'd', &opt.rate, "how many per second (0: flat out)" },
	{ "with", 'c', &only, "all" KINDS(CHOICE) ": the kind" },
	{ "early", 'b', &early, "the first kind is there before the gate" },
	{ "flicker", 'b', &flicker, "a thread switches between garbage and truth all the time" },
	{ "silent-library", 'b', &silent_library, "first map, as code, a file that never answers" },
	{ 0 },
};

static struct module module;
static struct queue spare;
static amd_queue_t *queue;
static amd_signal_t *bell, *completion;
static struct link_map *node; /* the spare code object's */

static struct patch {
	void *at, *good, *bad;
	size_t size;
} patches[4];
static size_t npatches;
static bool flickering;
static pthread_t flickerer;

/* Returns the bytes that will stand at `at`, for the caller to spoil. */
static void *patch(void *at, size_t size)
{
	patches[npatches] = (struct patch){
		at, memcpy(malloc(size), at, size), memcpy(malloc(size), at, size), size,
	};
	return patches[npatches++].bad;
}

#define SPOIL(field, value) (*(typeof(&(field)))patch((void *)&(field), sizeof(field)) = (typeof(field))(value))

static void apply(bool bad)
{
	for (struct patch *p = patches; p < patches + npatches; p++)
		memcpy(p->at, bad ? p->bad : p->good, p->size);
}

static void queue_size_zero(void) { SPOIL(queue->hsa_queue.size, 0); }
static void queue_size_odd(void) { SPOIL(queue->hsa_queue.size, 4097); }
static void queue_ring_wild(void) { SPOIL(queue->hsa_queue.base_address, WILD); }
static void queue_index_huge(void) { SPOIL(queue->write_dispatch_id, UINT64_MAX); }
static void queue_index_backwards(void) { SPOIL(queue->read_dispatch_id, 1ull << 62); }
static void queue_id(void) { SPOIL(queue->hsa_queue.id, UINT64_MAX); }
static void doorbell_wild(void) { SPOIL(bell->queue_ptr, WILD); }
static void doorbell_cycle(void) { SPOIL(bell->queue_ptr, bell); }
static void link_cycle(void) { SPOIL(node->l_next, _amdgpu_r_debug.r_map); }
static void link_wild(void) { SPOIL(node->l_next, WILD); }
static void link_busy(void) { SPOIL(_amdgpu_r_debug.r_state, RT_ADD); }
static void link_name_wild(void) { SPOIL(node->l_name, WILD); }

static void queue_size_huge(void)
{
	SPOIL(queue->hsa_queue.size, 1u << 31);
	SPOIL(queue->write_dispatch_id, 1u << 30);
}

static void packets_random(void)
{
	unsigned char *ring = patch(spare.ring, QUEUE_SIZE * sizeof(union packet));

	for (size_t i = 0; i < QUEUE_SIZE * sizeof(union packet); i++)
		ring[i] = i % sizeof(union packet) ? random() : random() % 7;
}

static void packets_wild(void)
{
	union packet *ring = patch(spare.ring, QUEUE_SIZE * sizeof(*ring));

	for (int i = 0; i < QUEUE_SIZE; i++) {
		ring[i].dispatch.kernel_object = i % 2 ? WILD : UINT64_MAX;
		ring[i].dispatch.completion_signal.handle = i % 3 ? WILD : 8;
		ring[i].dispatch.grid_size_x = ring[i].dispatch.grid_size_y = UINT32_MAX;
	}
}

static void signal_stamps(void)
{
	SPOIL(completion->value, INT64_MIN);
	SPOIL(completion->start_ts, UINT64_MAX - 1);
	SPOIL(completion->end_ts, UINT64_MAX);
}

static void link_endless(void)
{
	static struct link_map chain[ENDLESS / sizeof(struct link_map)];

	for (size_t i = 0; i < ARRAY_LEN(chain); i++)
		chain[i] = (struct link_map){
			.l_addr = node->l_addr + i % 2 * i * 4096, .l_name = node->l_name,
			.l_prev = i ? &chain[i - 1] : node,
			.l_next = i + 1 < ARRAY_LEN(chain) ? &chain[i + 1] : NULL,
		};
	SPOIL(node->l_next, chain);
}

static void link_name_endless(void)
{
	static char name[ENDLESS];

	SPOIL(node->l_name, memset(name, 'A', sizeof(name)));
}

/* The loaded image's first program header of this type. Its pages are made writable. */
static Elf64_Phdr *segment(uint32_t type)
{
	Elf64_Ehdr *elf = (void *)node->l_addr;

	if (mprotect(elf, 4096, PROT_READ | PROT_WRITE))
		fail("cannot write to the code object: %m");

	Elf64_Phdr *all = (void *)(node->l_addr + elf->e_phoff), *found = NULL;

	for (Elf64_Phdr *p = all + elf->e_phnum; p-- > all;) {
		mprotect(elf, p->p_vaddr + p->p_memsz, PROT_READ | PROT_WRITE);
		found = p->p_type == type ? p : found;
	}
	return found;
}

static Elf64_Dyn *dynamic(int64_t tag)
{
	Elf64_Dyn *entry = (void *)(node->l_addr + segment(PT_DYNAMIC)->p_vaddr);

	while (entry->d_tag != tag)
		entry++;
	return entry;
}

static void code_headers_huge(void)
{
	Elf64_Phdr *load = segment(PT_LOAD);

	SPOIL(load->p_memsz, 1ull << 62);
	SPOIL(load->p_filesz, 1ull << 62);
	SPOIL(((Elf64_Ehdr *)node->l_addr)->e_phnum, UINT16_MAX);
}

static void code_dynamic_wild(void)
{
	SPOIL(dynamic(DT_SYMTAB)->d_un.d_ptr, UINT64_MAX - 7);
	SPOIL(dynamic(DT_STRTAB)->d_un.d_ptr, WILD);
}

static void code_symbols_huge(void)
{
	SPOIL(((uint32_t *)(node->l_addr + dynamic(DT_HASH)->d_un.d_ptr))[1], UINT32_MAX);
}

static void code_names_endless(void)
{
	size_t size = dynamic(DT_STRSZ)->d_un.d_val;

	memset(patch((void *)(node->l_addr + dynamic(DT_STRTAB)->d_un.d_ptr), size), 'A', size);
	SPOIL(dynamic(DT_STRSZ)->d_un.d_val, 1ull << 40);
}

/* Maps a file that never answers a read. */
static void *silent(int protection)
{
	int fd = open("/dev/.softgpu/fuse/silent", O_RDONLY | O_CLOEXEC);
	void *at = mmap(NULL, 1 << 20, protection, MAP_PRIVATE, fd, 0);

	if (at == MAP_FAILED)
		fail("cannot map the silent file: %m");
	close(fd);
	return at;
}

static void silent_ring(void) { SPOIL(queue->hsa_queue.base_address, silent(PROT_READ)); }
static void silent_link(void) { SPOIL(node->l_next, silent(PROT_READ)); }
static void silent_name(void) { SPOIL(node->l_name, silent(PROT_READ)); }
static void silent_code(void) { SPOIL(node->l_addr, silent(PROT_READ)); }

static void silent_signals(void)
{
	union packet *ring = patch(spare.ring, QUEUE_SIZE * sizeof(*ring));
	amd_signal_t *signals = silent(PROT_READ);

	for (int i = 0; i < QUEUE_SIZE; i++)
		ring[i].dispatch.completion_signal.handle = (uintptr_t)&signals[i];
	SPOIL(queue->queue_properties, queue->queue_properties | AMD_QUEUE_PROPERTIES_ENABLE_PROFILING);
}

static const struct {
	const char *name;
	void (*plan)(void);
} kinds[] = { KINDS(ENTRY) };

static void *flicker_main(void *unused)
{
	for (unsigned i = 0; __atomic_load_n(&flickering, __ATOMIC_RELAXED); i++) {
		apply(i % 2);
		if (i % 1001 == 0)
			usleep(50);
	}
	return unused;
}

/* Makes new spares, so that a tracer has nothing cached about them, and spoils them. */
static void corrupt(size_t kind)
{
	hsa_signal_t signal;

	queue_create(&spare, 0, QUEUE_SIZE);
	CALL(hsa_queue_inactivate, spare.hsa); /* the GPU never sees the garbage */
	CALL(hsa_signal_create, 1, 0, NULL, &signal);
	module_load(&module, 0, opt.code_object);
	queue = (amd_queue_t *)spare.hsa;
	bell = (amd_signal_t *)spare.hsa->doorbell_signal.handle;
	completion = (amd_signal_t *)signal.handle;
	for (node = _amdgpu_r_debug.r_map; node->l_next;)
		node = node->l_next;
	for (int i = 0; i < QUEUE_SIZE; i++)
		publish(&spare, i, &(union packet){ .dispatch = {
			.header = packet_header(HSA_PACKET_TYPE_KERNEL_DISPATCH), .setup = 1,
			.workgroup_size_x = 1, .workgroup_size_y = 1, .workgroup_size_z = 1,
			.grid_size_x = 1, .grid_size_y = 1, .grid_size_z = 1,
			.kernel_object = module.kernels[i % module.count].object, .completion_signal = signal,
		} });
	queue->write_dispatch_id = QUEUE_SIZE;
	kinds[kind].plan();
	apply(true);
	flickering = flicker && !pthread_create(&flickerer, NULL, flicker_main, NULL);
	record("\"ev\":\"corrupt\",\"kind\":\"%s\",\"ring\":%" PRIuPTR, kinds[kind].name,
	       (uintptr_t)spare.ring);
}

static void repair(void)
{
	if (__atomic_exchange_n(&flickering, false, __ATOMIC_RELAXED))
		pthread_join(flickerer, NULL);
	apply(false);
	while (npatches--) {
		free(patches[npatches].good);
		free(patches[npatches].bad);
	}
	npatches = 0;
	module_unload(&module);
	CALL(hsa_signal_destroy, (hsa_signal_t){ (uintptr_t)completion });
	queue_destroy(&spare);
}

static size_t first, end;

static void work(struct worker *w)
{
	for (size_t kind = first; kind < end; kind++) {
		if (kind != first || !early)
			corrupt(kind);
		for (long i = 0; i < opt.count; i++) {
			if (opt.rate)
				sleep_until(w, now_ns() + 1e9 / opt.rate);
			ring_doorbell(&spare, i % 8 == 7 ? UINT64_MAX - i : (uint64_t)i % QUEUE_SIZE);
			send(w, &rig.queue, &rig.module, 1);
		}
		drain(w, &rig.queue);
		repair();
	}
}

int main(int argc, char **argv)
{
	parse_options(argc, argv, options);
	first = only ? only - 1 : 0;
	end = only ? (size_t)only : ARRAY_LEN(kinds);
	if (silent_library)
		silent(PROT_READ | PROT_EXEC);
	rig_open(4096);
	if (early)
		corrupt(first);
	return rig_run(work);
}
