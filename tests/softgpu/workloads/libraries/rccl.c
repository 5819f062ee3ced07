/* A stand-in for RCCL. It moves no data, but launches a real HIP kernel for each collective, or
 * for each group when that ends. It logs to the workload that links it. */
#include "rccl.h"

#define FIRST_TAG 900000000000000ull

const void *collective_stub(void);

struct ncclComm {
	ncclUniqueId id;
	int gpu, rank, nranks;
};

struct collective {
	const char *name;
	size_t count;
	ncclDataType_t type;
	int op, root; /* -1 where the function has none */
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
	CALL(hipLaunchKernel, collective_stub(), to_dim3(l.blocks), to_dim3(l.workgroup),
	     (void *[]){ &values }, 0, c->stream);
}

static __attribute__((noinline)) ncclResult_t enqueue(const struct collective *c)
{
	static const size_t type_bytes[] = { 1, 1, 4, 4, 8, 8, 2, 4, 8, 2 };

	if (!c->comm || c->type >= ARRAY_LEN(type_bytes) || c->root >= c->comm->nranks)
		return ncclInvalidArgument;
	if (!opt.quiet)
		record("\"ev\":\"collective\",\"tid\":%d,\"name\":\"%s\",\"count\":%zu,\"type\":%d,"
		       "\"bytes\":%zu,\"op\":%d,\"root\":%d,\"comm\":%" PRIuPTR ",\"rank\":%d,\"nranks\":%d,"
		       "\"stream\":%" PRIuPTR ",\"grouped\":%s,\"tag\":%llu",
		       gettid(), c->name, c->count, c->type, c->count * type_bytes[c->type], c->op, c->root,
		       (uintptr_t)c->comm, c->comm->rank, c->comm->nranks, (uintptr_t)c->stream,
		       group_depth ? "true" : "false", FIRST_TAG + launches);
	if (group_depth)
		grouped = *c;
	else
		launch_collective(c, c->name);
	return ncclSuccess;
}

#define ENQUEUE(op, root) enqueue(&(struct collective){ __func__, count, type, op, root, comm, stream })

#pragma GCC diagnostic ignored "-Wunused-parameter" /* no buffer is touched */

ncclResult_t ncclAllReduce(BUFFERS, ncclRedOp_t op, PLACE) { return ENQUEUE(op, -1); }
ncclResult_t ncclReduceScatter(BUFFERS, ncclRedOp_t op, PLACE) { return ENQUEUE(op, -1); }
ncclResult_t ncclReduce(BUFFERS, ncclRedOp_t op, int root, PLACE) { return ENQUEUE(op, root); }
ncclResult_t ncclBroadcast(BUFFERS, int root, PLACE) { return ENQUEUE(-1, root); }
ncclResult_t ncclGather(BUFFERS, int root, PLACE) { return ENQUEUE(-1, root); }
ncclResult_t ncclScatter(BUFFERS, int root, PLACE) { return ENQUEUE(-1, root); }
ncclResult_t ncclAllGather(BUFFERS, PLACE) { return ENQUEUE(-1, -1); }
ncclResult_t ncclAllToAll(BUFFERS, PLACE) { return ENQUEUE(-1, -1); }

ncclResult_t ncclBcast(void *buffer, size_t count, ncclDataType_t type, int root, PLACE)
{
	return ENQUEUE(-1, root);
}

ncclResult_t ncclSend(const void *send, size_t count, ncclDataType_t type, int peer, PLACE)
{
	return ENQUEUE(-1, peer);
}

ncclResult_t ncclRecv(void *recv, size_t count, ncclDataType_t type, int peer, PLACE)
{
	return ENQUEUE(-1, peer);
}

/* Its count is all that this rank sends. */
ncclResult_t ncclAllToAllv(const void *send, const size_t *send_counts, const size_t *send_offsets,
			   void *recv, const size_t *recv_counts, const size_t *recv_offsets,
			   ncclDataType_t type, PLACE)
{
	size_t count = 0;

	for (int rank = 0; comm && rank < comm->nranks; rank++)
		count += send_counts[rank];
	return ENQUEUE(-1, -1);
}

ncclResult_t ncclGroupStart(void)
{
	group_depth++;
	return ncclSuccess;
}

ncclResult_t ncclGroupEnd(void)
{
	if (!group_depth)
		return ncclInvalidUsage;
	if (!--group_depth && grouped.comm) {
		launch_collective(&grouped, __func__);
		grouped.comm = NULL;
	}
	return ncclSuccess;
}

ncclResult_t ncclGetVersion(int *version)
{
	*version = 22105;
	return ncclSuccess;
}

ncclResult_t ncclGetUniqueId(ncclUniqueId *id)
{
	memset(id, 0x1d, sizeof(*id));
	return ncclSuccess;
}

static ncclResult_t create(ncclComm_t *comm, int nranks, const ncclUniqueId *id, int rank)
{
	hipFuncAttributes attributes;

	if (rank < 0 || rank >= nranks)
		return ncclInvalidArgument;
	*comm = malloc(sizeof(**comm));
	**comm = (struct ncclComm){ .id = *id, .rank = rank, .nranks = nranks };
	CALL(hipGetDevice, &(*comm)->gpu);
	CALL(hipFuncGetAttributes, &attributes, collective_stub());
	record("\"ev\":\"comm\",\"comm\":%" PRIuPTR ",\"rank\":%d,\"nranks\":%d", (uintptr_t)*comm, rank,
	       nranks);
	return ncclSuccess;
}

ncclResult_t ncclCommInitRank(ncclComm_t *comm, int nranks, ncclUniqueId id, int rank)
{
	return create(comm, nranks, &id, rank);
}

ncclResult_t ncclCommInitRankConfig(ncclComm_t *comm, int nranks, ncclUniqueId id, int rank, void *config)
{
	return create(comm, nranks, &id, rank);
}

ncclResult_t ncclCommDestroy(ncclComm_t comm)
{
	free(comm);
	return ncclSuccess;
}

ncclResult_t ncclCommCount(ncclComm_t comm, int *count)
{
	*count = comm->nranks;
	return ncclSuccess;
}

ncclResult_t ncclCommUserRank(ncclComm_t comm, int *rank)
{
	*rank = comm->rank;
	return ncclSuccess;
}
