"""Functions that launch the same kernels, and others that leave the GPU idle.

Its arguments are a way to run and a number of seconds. A kernel's tag tells which function launched
it. `done` has the time that was spent in each idle function.
"""

# mypy: allow-untyped-defs, allow-untyped-calls

import ctypes
import sys
import threading
import time

import gpukit

idle_ns = {"read": 0, "decode": 0}
kept: list[object] = []


def many_short(count):
    for _ in range(count):
        gpukit.launch("gemm", 6000 / count, 1)


def few_long():
    for _ in range(2):
        gpukit.launch("gemm", 1500, 2)
        gpukit.launch("add", 500, 2)


def layers():
    for _ in range(3):
        gpukit.launch("add", 1000, 3)
        yield


def rare():
    gpukit.launch("softmax", 100_000, 4)


def read():
    time.sleep(0.006)


def decode():
    end = time.perf_counter() + 0.003
    while time.perf_counter() < end:
        pass


def timed(function):
    start = time.perf_counter_ns()
    function()
    idle_ns[function.__name__] += time.perf_counter_ns() - start


def step(number, count=20):
    timed(read)
    timed(decode)
    many_short(count)
    few_long()
    list(layers())
    if number % 25 == 0:
        rare()
    gpukit.synchronize()


def fast(number):
    step(number, 300)


def checkpoint():
    time.sleep(0.015)


def stalling(number):
    checkpoint()
    wasteful(number)


def wasteful(_):
    gpukit.upload(bytes(4096))
    gpukit.launch("scale", 100)
    kept.append(gpukit.allocate(1 << 20))
    for _ in range(3):
        few_long()
        gpukit.synchronize()  # each layer
        timed(decode)


def nested(depth):
    if depth:
        return list(map(nested, [depth - 1]))  # through C, so that the native stack is deep too
    return few_long()


def deep(_):
    nested(300)
    gpukit.synchronize()


def corrupt(number):
    """Points the link to the caller's frame at itself, at garbage, or at what is no frame."""
    minor = sys.version_info[1]
    link = 24 if minor < 11 else 48 if minor < 12 else 8
    frame = sys._getframe()
    address = id(frame)
    if minor >= 11:
        address = ctypes.c_uint64.from_address(address + 24).value
    word = ctypes.c_uint64.from_address(address + link)
    caller, word.value = word.value, [address, 0xDEAD0000, id(idle_ns)][number % 3]
    try:
        gpukit.launch("add", 200, 1)
        time.sleep(0.002)
    finally:
        word.value = caller


def run():
    body, end, number = globals()[sys.argv[1]], time.monotonic() + float(sys.argv[2]), 0
    while time.monotonic() < end:
        number += 1
        body(number)


gpukit.ready()
if "--thread" in sys.argv:
    worker = threading.Thread(target=run)
    worker.start()
    worker.join()
else:
    run()
gpukit.done(**idle_ns)
