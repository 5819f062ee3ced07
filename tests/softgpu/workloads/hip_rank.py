#!/usr/bin/python3
"""One rank of a job on the real RCCL, which does as each line of its stdin says.

A line is steps with `;` between them. A step is a method of `Rank` and its arguments, such as
`all_reduce world 1024; sync`. It logs `began` before the last step of a line, and `did` after it.
"""

import argparse
import ctypes
import json
import os
import signal
import sys
import threading
import time
from collections.abc import Callable
from ctypes import byref, c_size_t, c_void_p
from pathlib import Path

STAMP_MAGIC = int.from_bytes(b"softgpu", "little")
FOR_EVER = 2**64 - 1
BUFFER_BYTES = 32 << 20
TYPES = {"int8": 0, "int64": 4, "float32": 7, "bfloat16": 9}
SUM = 0
RELAXED = 2
PR_SET_PDEATHSIG = 1
PR_SET_NAME = 15


class UniqueId(ctypes.Structure):
    _fields_ = (("internal", ctypes.c_byte * 128),)


def record(ev: str) -> None:
    now = time.clock_gettime_ns(time.CLOCK_BOOTTIME)
    line = json.dumps({"ev": ev, "pid": os.getpid(), "ns": now}, separators=(",", ":"))
    # In one piece, since ranks can share a pipe.
    os.write(sys.stdout.fileno(), f"{line}\n".encode())


def check(status: int) -> None:
    if status:
        raise RuntimeError(f"error {status}")


class Rank:
    def __init__(self, rank: int, size: int) -> None:
        self.rank, self.size = rank, size
        self.hip, self.rccl = ctypes.CDLL("libamdhip64.so"), ctypes.CDLL("librccl.so.1")
        self.comms: dict[str, c_void_p] = {}
        self.lock = threading.Lock()
        self.graph = c_void_p()
        self.held: list[bytes] = []
        self.stream, self.source, self.target = c_void_p(), c_void_p(), c_void_p()
        check(self.hip.hipSetDevice(rank))
        check(self.hip.hipStreamCreateWithFlags(byref(self.stream), 1))
        for buffer in self.source, self.target:
            check(self.hip.hipMalloc(byref(buffer), c_size_t(BUFFER_BYTES)))

    def init(self, name: str) -> None:
        """Joins all ranks. The id passes through a file, which rank 0 writes."""
        path, unique = Path(f"{name}.id"), UniqueId()
        if self.rank == 0:
            check(self.rccl.ncclGetUniqueId(byref(unique)))
            path.with_suffix(".new").write_bytes(bytes(unique))
            path.with_suffix(".new").rename(path)
        while not path.exists():
            time.sleep(0.01)
        unique, self.comms[name] = UniqueId.from_buffer_copy(path.read_bytes()), c_void_p()
        check(self.rccl.ncclCommInitRank(byref(self.comms[name]), self.size, unique, self.rank))

    def alone(self) -> None:
        """Makes a communicator of one rank. The first takes seconds, to load RCCL's kernels."""
        comm = self.comms["alone"] = c_void_p()
        check(self.rccl.ncclCommInitAll(byref(comm), 1, byref(ctypes.c_int(self.rank))))

    def split(self, name: str, color: int, key: int) -> None:
        part = self.comms[name] = c_void_p()
        check(self.rccl.ncclCommSplit(self.comms["world"], color, key, byref(part), None))

    def destroy(self, name: str) -> None:
        check(self.rccl.ncclCommDestroy(self.comms.pop(name)))

    def collective(self, name: str, comm: str, count: int, kind: str, *more: int) -> None:
        buffers = self.source, self.target, c_size_t(count), TYPES[kind]
        check(getattr(self.rccl, name)(*buffers, *more, self.comms[comm], self.stream))

    def all_reduce(self, comm: str, count: int, kind: str = "float32") -> None:
        self.collective("ncclAllReduce", comm, count, kind, SUM)

    def all_gather(self, comm: str, count: int, kind: str = "float32") -> None:
        self.collective("ncclAllGather", comm, count, kind)

    def reduce_scatter(self, comm: str, count: int, kind: str = "float32") -> None:
        self.collective("ncclReduceScatter", comm, count, kind, SUM)

    def broadcast(self, comm: str, count: int, kind: str = "float32") -> None:
        self.collective("ncclBroadcast", comm, count, kind, 0)

    def reduce(self, comm: str, count: int, kind: str = "float32") -> None:
        self.collective("ncclReduce", comm, count, kind, SUM, 0)

    def all_to_all(self, comm: str, count: int, kind: str = "float32") -> None:
        self.collective("ncclAllToAll", comm, count, kind)

    def send(self, comm: str, count: int, peer: int) -> None:
        what = self.source, c_size_t(count), TYPES["float32"]
        check(self.rccl.ncclSend(*what, peer, self.comms[comm], self.stream))

    def recv(self, comm: str, count: int, peer: int) -> None:
        what = self.target, c_size_t(count), TYPES["float32"]
        check(self.rccl.ncclRecv(*what, peer, self.comms[comm], self.stream))

    def sync(self) -> None:
        check(self.hip.hipStreamSynchronize(self.stream))

    def train(self, comm: str) -> None:
        """Reduces again and again, until the next line."""
        reader = threading.Thread(target=input)
        reader.start()
        while reader.is_alive():
            self.all_reduce(comm, 1024)
            self.sync()
            time.sleep(0.005)

    def capture(self) -> None:
        check(self.hip.hipStreamBeginCapture(self.stream, RELAXED))

    def instantiate(self) -> None:
        graph = c_void_p()
        check(self.hip.hipStreamEndCapture(self.stream, byref(graph)))
        check(self.hip.hipGraphInstantiate(byref(self.graph), graph, None, None, c_size_t(0)))

    def replay(self) -> None:
        check(self.hip.hipGraphLaunch(self.graph, self.stream))

    def launcher(self, gpu: int, run_ns: int) -> Callable[[], None]:
        """A function that launches `vector_add` on a GPU's default stream."""
        module, function = c_void_p(), c_void_p()
        check(self.hip.hipSetDevice(gpu))
        code = bytes(Path(__file__).with_name("kernels.hsaco"))
        check(self.hip.hipModuleLoad(byref(module), code))
        check(self.hip.hipModuleGetFunction(byref(function), module, b"vector_add"))
        stamp, data = (ctypes.c_uint64 * 3)(STAMP_MAGIC, run_ns, 1), c_void_p()

        def launch() -> None:
            values = (c_void_p * 2)(ctypes.addressof(stamp), ctypes.addressof(data))
            shape = 1, 1, 1, 64, 1, 1, 0
            check(self.hip.hipModuleLaunchKernel(function, *shape, None, values, None))

        return launch

    def hang_gpu(self) -> None:
        """Launches a kernel that never ends."""
        self.launcher(self.rank, FOR_EVER)()

    def keep_busy(self) -> None:
        """Keeps the next GPU busy until the next line."""
        launch, reader = self.launcher(self.rank + 1, 10_000), threading.Thread(target=input)
        reader.start()
        while reader.is_alive():
            launch()
            time.sleep(0.005)
        check(self.hip.hipSetDevice(self.rank))

    def load(self, loading: threading.Event) -> None:
        ctypes.CDLL(None).prctl(PR_SET_NAME, b"loader")
        with self.lock:
            loading.set()
            sys.stdin.readline()

    def next_batch(self) -> None:
        """Waits for a lock, which another thread holds until the next line."""
        loading = threading.Event()
        threading.Thread(target=self.load, args=[loading]).start()
        loading.wait()
        with self.lock:
            pass

    def fork(self) -> None:
        """Starts a child that has a copy of the heap, as a data loader has."""
        if os.fork() == 0:
            ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL)
            signal.pause()

    def crowd(self, threads: int, heap_mib: int) -> None:
        """Starts threads that sleep 30 frames deep, and fills the heap with small objects."""

        def descend(depth: int) -> object:
            return descend(depth - 1) if depth else never.wait()

        never = threading.Event()
        for _ in range(threads):
            threading.Thread(target=descend, args=[30], daemon=True).start()
        self.held += (bytes([size % 3]) * (8 << 10) for size in range(heap_mib << 7))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rank", type=int)
    parser.add_argument("size", type=int)
    parser.add_argument("--wait", choices=["stdin"], help="it always does")
    parser.add_argument("--hold", action="store_true", help="it always does")
    options = parser.parse_args()

    rank = Rank(options.rank, options.size)
    record("ready")
    for line in iter(sys.stdin.readline, ""):
        steps = [step.split() for step in line.split(";")]
        for step in steps:
            if step is steps[-1]:
                record("began")
            getattr(rank, step[0])(*(int(word) if word.isdigit() else word for word in step[1:]))
        record("did")


if __name__ == "__main__":
    main()
