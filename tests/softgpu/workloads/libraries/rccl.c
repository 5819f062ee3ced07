/* A stand-in for RCCL, behind the exports of rccl_api.cc. It moves no data, but launches a real HIP
 * kernel for each collective, or for each group when that ends. */
#include "hip_kit.h"
#include "rccl.h"

#define FIRST_TAG 900000000000000ull
#define MAGIC 0x0280028002800280ull

const void *collective_stub(void);

/* As in RCCL, the rank lies far inside, between the hash and the size, and the graphs are empty. */
struct ncclComm {
	uint64_t start_magic;
	char channels[54000], graphs[810000];
	uint64_t hash;
	int rank, nranks, gpu;
	hipEvent_t done; /* gives each kernel a signal */
	uint64_t splits, end_magic;
};

struct collective {
	const char *name;
	ncclComm_t comm;
	hipStream_t stream;
};

static uint64_t run_ns = 200000, launches;
static __thread int group_depth;
static __thread struct collective grouped; /* the last of the open group */

void softgpu_collective_ns(uint64_t ns)
{
	run_ns = ns;
}

static void launch_collective(const struct collective *c, const char *via)
{
	struct launch l = {
		.blocks = { 4, 1, 1 }, .workgroup = { 256, 1, 1 }, .grid = { 1024, 1, 1 },
		.stamp = { STAMP_MAGIC, run_ns, FIRST_TAG + launches++ },
	};
	struct kernel_args values = { .stamp = l.stamp };
	char extra[64];

	snprintf(extra, sizeof(extra), ",\"gpu\":%d,\"stream\":%" PRIuPTR, c->comm->gpu,
		 (uintptr_t)c->stream);
	if (!opt.quiet)
		record_dispatch(&l, COLLECTIVE_KERNEL, via, extra);
	CALL(hipExtLaunchKernel, collective_stub(), to_dim3(l.blocks), to_dim3(l.workgroup),
	     (void *[]){ &values }, 0, c->stream, NULL, c->comm->done, 0);
}

/* `root` is the root or the peer, and 0 where the function has neither. */
static __attribute__((noinline)) ncclResult_t enqueue(const struct collective *c, int root)
{
	if (!c->comm || root >= c->comm->nranks)
		return ncclInvalidArgument;
	if (group_depth)
		grouped = *c;
	else
		launch_collective(c, c->name);
	return ncclSuccess;
}

#pragma GCC diagnostic ignored "-Wunused-parameter" /* no buffer is touched */

#define COLLECTIVE(name, root, ...)                                                                \
	ncclResult_t name##_impl(__VA_ARGS__, PLACE)                                               \
	{                                                                                          \
		return enqueue(&(struct collective){ #name, comm, stream }, root);                 \
	}

COLLECTIVE(ncclAllReduce, 0, BUFFERS, ncclRedOp_t op)
COLLECTIVE(ncclReduceScatter, 0, BUFFERS, ncclRedOp_t op)
COLLECTIVE(ncclReduce, root, BUFFERS, ncclRedOp_t op, int root)
COLLECTIVE(ncclBroadcast, root, BUFFERS, int root)
COLLECTIVE(ncclGather, root, BUFFERS, int root)
COLLECTIVE(ncclScatter, root, BUFFERS, int root)
COLLECTIVE(ncclAllGather, 0, BUFFERS)
COLLECTIVE(ncclAllToAll, 0, BUFFERS)
COLLECTIVE(ncclAllToAllv, 0, UNEVEN_BUFFERS)
COLLECTIVE(ncclSend, peer, const void *send, size_t count, ncclDataType_t type, int peer)
COLLECTIVE(ncclRecv, peer, void *recv, size_t count, ncclDataType_t type, int peer)

ncclResult_t ncclGroupStart_impl(void)
{
	group_depth++;
	return ncclSuccess;
}

ncclResult_t ncclGroupEnd_impl(void)
{
	if (!group_depth)
		return ncclInvalidUsage;
	if (!--group_depth && grouped.comm) {
		launch_collective(&grouped, "ncclGroupEnd");
		grouped.comm = NULL;
	}
	return ncclSuccess;
}

ncclResult_t ncclGetUniqueId_impl(ncclUniqueId *id)
{
	memset(id, 0x1d, sizeof(*id));
	return ncclSuccess;
}

static ncclResult_t create(ncclComm_t *comm, int nranks, uint64_t seed, int rank)
{
	hipFuncAttributes attributes;

	if (rank < 0 || rank >= nranks)
		return ncclInvalidArgument;
	*comm = calloc(1, sizeof(**comm));
	memset((*comm)->channels, -1, sizeof((*comm)->channels));
	(*comm)->start_magic = (*comm)->end_magic = MAGIC;
	(*comm)->hash = seed * 0x9e3779b97f4a7c15;
	(*comm)->rank = rank;
	(*comm)->nranks = nranks;
	CALL(hipGetDevice, &(*comm)->gpu);
	CALL(hipFuncGetAttributes, &attributes, collective_stub());
	CALL(hipEventCreateWithFlags, &(*comm)->done, hipEventDisableTiming);
	return ncclSuccess;
}

ncclResult_t ncclCommInitRank_impl(ncclComm_t *comm, int nranks, ncclUniqueId id, int rank)
{
	return create(comm, nranks, id.internal[0], rank);
}

/* It cannot ask the other ranks, so it takes there to be two colours, and the key for the rank. */
ncclResult_t ncclCommSplit_impl(ncclComm_t comm, int color, int key, ncclComm_t *part, void *config)
{
	return create(part, comm->nranks / 2, comm->hash + 2 * ++comm->splits + color, key);
}

ncclResult_t ncclCommDestroy_impl(ncclComm_t comm)
{
	CALL(hipEventDestroy, comm->done);
	explicit_bzero(&comm->end_magic, sizeof(comm->end_magic));
	free(comm);
	return ncclSuccess;
}

ncclResult_t ncclCommCount_impl(ncclComm_t comm, int *count)
{
	*count = comm->nranks;
	return ncclSuccess;
}

ncclResult_t ncclCommUserRank_impl(ncclComm_t comm, int *rank)
{
	*rank = comm->rank;
	return ncclSuccess;
}
