/* hip-collectives: every RCCL call, alone and in nested groups. Its rank is 1 of 4 in a
 * communicator made before the gate, and 2 of 8 and 5 of 6 in two made after it. */
#include "rccl.h"

static const struct option_spec options[] = { PACING_OPTIONS, { 0 } };

static struct lane lane;
static ncclUniqueId id;
static ncclComm_t comms[3];
static void *data;

static void step(ncclComm_t comm, size_t n)
{
	static const size_t counts[] = { 10, 20, 30, 40, 50, 60, 70, 80 }, offsets[8];
	hipStream_t stream = lane.stream;

	CALL(ncclAllReduce, data, data, 1000 + n, ncclFloat32, ncclSum, comm, stream);
	CALL(ncclReduceScatter, data, data, 2000 + n, ncclBfloat16, ncclAvg, comm, stream);
	CALL(ncclReduce, data, data, 3000 + n, ncclFloat64, ncclMax, 3, comm, stream);
	CALL(ncclBroadcast, data, data, 4000 + n, ncclUint8, 2, comm, stream);
	CALL(ncclGather, data, data, 5000 + n, ncclInt32, 1, comm, stream);
	CALL(ncclScatter, data, data, 6000 + n, ncclInt64, 0, comm, stream);
	CALL(ncclAllGather, data, data, 7000 + n, ncclFloat16, comm, stream);
	CALL(ncclAllToAll, data, data, 8000 + n, ncclInt8, comm, stream);
	CALL(ncclBcast, data, 9000 + n, ncclUint32, 3, comm, stream);
	CALL(ncclAllToAllv, data, counts, offsets, data, counts, offsets, ncclUint64, comm, stream);
	CALL(ncclGroupStart);
	CALL(ncclSend, data, 100 + n, ncclFloat32, 3, comm, stream);
	CALL(ncclGroupStart);
	CALL(ncclRecv, data, 200 + n, ncclFloat32, 0, comm, stream);
	CALL(ncclGroupEnd);
	CALL(ncclGroupEnd);
	TRY(ncclBroadcast, data, data, 1, ncclUint8, 99, comm, stream); /* no such root */
}

static void work(struct worker *w)
{
	int answer;

	CALL(ncclCommInitRank, &comms[1], 8, id, 2);
	CALL(ncclCommInitRankConfig, &comms[2], 6, id, 5, NULL);
	for (; next_batch(w); w->sent++) {
		/* Only from here on can an observer know the first communicator's rank. */
		if (w->sent == ARRAY_LEN(comms)) {
			CALL(ncclCommCount, comms[0], &answer);
			CALL(ncclCommUserRank, comms[0], &answer);
		}
		step(comms[w->sent % ARRAY_LEN(comms)], w->sent);
		synchronize(w, lane);
	}
}

int main(int argc, char **argv)
{
	parse_options(argc, argv, options);
	lane = lane_open(0, false);
	CALL(hipMalloc, &data, 1 << 20);
	CALL(ncclGetUniqueId, &id);
	CALL(ncclCommInitRank, &comms[0], 4, id, 1);
	run_workers(work);
	for (size_t i = 0; i < ARRAY_LEN(comms); i++)
		CALL(ncclCommDestroy, comms[i]);
	CALL(hipFree, data);
	return lane_close(lane);
}
