/* The part of RCCL's interface that the stand-in has, with RCCL's own signatures. */
#ifndef SOFTGPU_RCCL_H
#define SOFTGPU_RCCL_H

#include "hip_kit.h"

#define COLLECTIVE_KERNEL "_Z23ncclDevKernel_Generic_124ncclDevKernelArgsStorageILm4096EE"

typedef struct ncclComm *ncclComm_t;
typedef struct {
	char internal[128];
} ncclUniqueId;
typedef enum { ncclSuccess, ncclInvalidArgument = 4, ncclInvalidUsage } ncclResult_t;
typedef enum { ncclSum, ncclProd, ncclMax, ncclMin, ncclAvg } ncclRedOp_t;
typedef enum {
	ncclInt8, ncclUint8, ncclInt32, ncclUint32, ncclInt64, ncclUint64, ncclFloat16, ncclFloat32,
	ncclFloat64, ncclBfloat16,
} ncclDataType_t;

ncclResult_t ncclGetVersion(int *version);
ncclResult_t ncclGetUniqueId(ncclUniqueId *id);
ncclResult_t ncclCommInitRank(ncclComm_t *comm, int nranks, ncclUniqueId id, int rank);
ncclResult_t ncclCommInitRankConfig(ncclComm_t *comm, int nranks, ncclUniqueId id, int rank, void *config);
ncclResult_t ncclCommDestroy(ncclComm_t comm);
ncclResult_t ncclCommCount(ncclComm_t comm, int *count);
ncclResult_t ncclCommUserRank(ncclComm_t comm, int *rank);
ncclResult_t ncclGroupStart(void);
ncclResult_t ncclGroupEnd(void);

#define BUFFERS const void *send, void *recv, size_t count, ncclDataType_t type
#define PLACE ncclComm_t comm, hipStream_t stream
ncclResult_t ncclAllReduce(BUFFERS, ncclRedOp_t op, PLACE);
ncclResult_t ncclReduceScatter(BUFFERS, ncclRedOp_t op, PLACE);
ncclResult_t ncclReduce(BUFFERS, ncclRedOp_t op, int root, PLACE);
ncclResult_t ncclBroadcast(BUFFERS, int root, PLACE);
ncclResult_t ncclGather(BUFFERS, int root, PLACE);
ncclResult_t ncclScatter(BUFFERS, int root, PLACE);
ncclResult_t ncclAllGather(BUFFERS, PLACE);
ncclResult_t ncclAllToAll(BUFFERS, PLACE);
ncclResult_t ncclBcast(void *buffer, size_t count, ncclDataType_t type, int root, PLACE);
ncclResult_t ncclSend(const void *send, size_t count, ncclDataType_t type, int peer, PLACE);
ncclResult_t ncclRecv(void *recv, size_t count, ncclDataType_t type, int peer, PLACE);
ncclResult_t ncclAllToAllv(const void *send, const size_t *send_counts, const size_t *send_offsets,
			   void *recv, const size_t *recv_counts, const size_t *recv_offsets,
			   ncclDataType_t type, PLACE);

/* Not RCCL's: how long the next kernels run, or STAMP_HANG. Ranks do not talk to each other. */
void softgpu_collective_ns(uint64_t ns);

#endif
