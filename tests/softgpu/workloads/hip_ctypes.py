#!/usr/bin/python3
"""Loads HIP through ctypes once its gate has opened, and launches kernels."""

import argparse
import ctypes
import json
import os
import sys
import time
from pathlib import Path

STAMP_MAGIC = int.from_bytes(b"softgpu", "little")
RUN_NS = 10_000


def record(ev: str, **fields: object) -> None:
    now = time.clock_gettime_ns(time.CLOCK_BOOTTIME)
    line = {"ev": ev, **fields, "pid": os.getpid(), "ns": now}
    print(json.dumps(line, separators=(",", ":")), flush=True)


def call(hip: ctypes.CDLL, name: str, *arguments: object) -> None:
    start = time.clock_gettime_ns(time.CLOCK_BOOTTIME)
    status = getattr(hip, name)(*arguments)
    record("call", tid=os.getpid(), name=name, result=status, start_ns=start)
    if status:
        sys.exit(f"{name}: error {status}")


def launch(hip: ctypes.CDLL, function: ctypes.c_void_p, tag: int) -> None:
    stamp, data = (ctypes.c_uint64 * 3)(STAMP_MAGIC, RUN_NS, tag), ctypes.c_void_p()
    arguments = (ctypes.c_void_p * 2)(ctypes.addressof(stamp), ctypes.addressof(data))
    via, blocks = "hipModuleLaunchKernel", 1 + tag % 97
    shape = {"grid": [64 * blocks, 1, 1], "workgroup": [64, 1, 1], "run_ns": RUN_NS}
    record("dispatch", tid=os.getpid(), tag=tag, kernel="vector_add", via=via, **shape)
    call(hip, via, function, blocks, 1, 1, 64, 1, 1, 0, None, arguments, None)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--count", type=int, default=100, help="launches (100)")
    parser.add_argument("--rate", type=float, help="launches per second (flat out)")
    parser.add_argument("--wait", choices=["stdin"], help="wait for a line before loading HIP")
    parser.add_argument("--pause", action="store_true", help="and again once it is `loaded`")
    parser.add_argument("--hold", action="store_true", help="and again before the exit")
    parser.add_argument("--quiet", action="store_true", help="accepted, as by every workload")
    options = parser.parse_args()

    record("ready")
    if options.wait:
        sys.stdin.readline()
    hip = ctypes.CDLL("libamdhip64.so")
    record("loaded")
    if options.pause:
        sys.stdin.readline()
    module, function = ctypes.c_void_p(), ctypes.c_void_p()
    code_object = bytes(Path(__file__).with_name("kernels.hsaco"))
    call(hip, "hipModuleLoad", ctypes.byref(module), code_object)
    call(hip, "hipModuleGetFunction", ctypes.byref(function), module, b"vector_add")
    for tag in range(1, options.count + 1):
        launch(hip, function, tag)
        if options.rate:
            time.sleep(1 / options.rate)
    call(hip, "hipDeviceSynchronize")
    record("done")
    if options.hold:
        sys.stdin.readline()


if __name__ == "__main__":
    main()
