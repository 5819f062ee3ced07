"""A GPU program that fails in the way that its first argument names.

The tests find a line by the comment at its end.
"""

import atexit
import ctypes
import faulthandler
import os
import resource
import signal
import sys
import threading
import time
from collections.abc import Callable

import gpukit

MIB = 1 << 20
GIB = 1 << 30
LONG_US = 30e6
cache: list[ctypes.c_void_p] = []


def warm_up() -> None:
    for _ in range(20):
        gpukit.launch("scale", 100)
        gpukit.synchronize()


def segv() -> None:
    ctypes.string_at(8)  # segv


def abort() -> None:
    os.abort()  # abort


def after_a_launch(die: Callable[[], None]) -> None:
    warm_up()
    gpukit.launch("gemm", LONG_US)  # launch
    gpukit.launch("softmax", 10)
    time.sleep(0.002)
    die()


def after_the_end(die: Callable[[], None]) -> None:
    gpukit.launch("gemm", 30_000)
    gpukit.synchronize()
    die()


def handled() -> None:
    faulthandler.enable()
    after_a_launch(segv)


def install(handler: str) -> None:
    address = ctypes.CDLL(os.environ["HANDLERS"])[handler]
    ctypes.CDLL(None).signal(signal.SIGSEGV, address)


def by_kill() -> None:
    install("by_kill")
    thread = threading.Thread(target=after_a_launch, args=(segv,))
    thread.start()
    thread.join()


def by_return() -> None:
    install("by_return")
    after_a_launch(segv)


def by_two_handlers() -> None:
    install("by_return")
    handled()


def in_a_long_function() -> None:
    # As the code that torch.compile generates. Its table of lines takes 90 KB.
    lines = "    a = [die, die, die, die][0]\n" * 3000
    exec(f"def long(die):\n{lines}    after_a_launch(die)\nlong(segv)", globals())  # noqa: S102


def in_a_thread() -> None:
    thread = threading.Thread(target=after_a_launch, args=(abort,))
    thread.start()
    thread.join()  # join


def wait() -> None:
    after_a_launch(gpukit.done)


def make_buffer(size: int) -> int:
    return gpukit.allocate(size).value or 0  # allocate


def touch(address: int, access: str) -> None:
    warm_up()
    gpukit.record("touch", address=address)
    # A framework that is given the error takes a while to exit.
    atexit.register(time.sleep, 0.2)
    gpukit.launch("gemm", 100, address, access)  # touch
    gpukit.launch("softmax", 10)
    gpukit.synchronize()  # synchronize


def overrun() -> None:
    touch(make_buffer(8 * MIB) + 8 * MIB + 40, "write")


def use_after_free() -> None:
    buffer = make_buffer(8 * MIB)
    gpukit.free(ctypes.c_void_p(buffer))  # free
    touch(buffer + MIB, "read")


def null() -> None:
    touch(4096, "read")


def grow_cache() -> None:
    cache.append(gpukit.allocate(768 * MIB))  # grow


def step() -> None:
    activations = gpukit.allocate(GIB)  # activations
    gpukit.launch("add", 100)
    grow_cache()
    gpukit.free(activations)


def leak() -> None:
    while True:
        step()
        time.sleep(0.005)


def grow_segments() -> None:
    # As PyTorch's expandable_segments. HIP 6 reordered the properties: pinned, on the first GPU.
    handle, version = ctypes.c_void_p(), ctypes.c_int()
    gpukit.hip.hipRuntimeGetVersion(ctypes.byref(version))
    fields = (1, 0, 1) if version.value >= 60_000_000 else (0, 1, 0, 0, 1)
    properties = (ctypes.c_int * 8)(*fields)
    create, size = gpukit.hip.hipMemCreate, ctypes.c_size_t(4 * GIB)
    while not create(ctypes.byref(handle), size, properties, ctypes.c_uint64()):  # segment
        time.sleep(0.005)
    sys.exit(1)


def recover() -> None:
    try:
        leak()
    except MemoryError:
        while cache:
            gpukit.free(cache.pop())
        step()
    warm_up()


def crowd() -> None:
    cache.append(gpukit.allocate(63 * GIB))
    time.sleep(1.5)
    gpukit.allocate(2 * GIB)


def fill_the_host() -> None:
    pages = []
    while True:
        pages.append(bytearray(b"x" * 16 * MIB))


resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
weights = gpukit.allocate(6 * GIB if {"leak", "recover"} & set(sys.argv) else MIB)
gpukit.ready()
what, *names = [word for word in sys.argv[1:] if word in globals()]
globals()[what](*(globals()[name] for name in names))
gpukit.done()
