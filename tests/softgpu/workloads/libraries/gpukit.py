"""Launches kernels through HIP. It is installed as a package, so its callers are the user's lines."""

import ctypes
import json
import os
import sys
from pathlib import Path

STAMP_MAGIC = int.from_bytes(b"softgpu", "little")
ACCESSES = {"read": b"gpuread", "write": b"gpuwrite"}
SYMBOLS = {
    "add": "vector_add",
    "scale": "_Z5scale5stampPf",
    "gemm": "_ZN4blas4gemmIfLi16EEEv5stampPT_",
    "softmax": "_ZN2nn9attention15softmax_forwardINS0_6configIfLi64EEELb1EEEv5stampPf",
}
HOST_TO_DEVICE = 1
OUT_OF_MEMORY = 2

hip = ctypes.CDLL("libamdhip64.so")


def check(status: int) -> None:
    if status:
        sys.exit(f"HIP gave error {status}")


def record(ev: str, **fields: object) -> None:
    print(json.dumps({"ev": ev, **fields, "pid": os.getpid()}, separators=(",", ":")), flush=True)


def allocate(size: int) -> ctypes.c_void_p:
    address = ctypes.c_void_p()
    status = hip.hipMalloc(ctypes.byref(address), ctypes.c_size_t(size))
    if status == OUT_OF_MEMORY:
        raise MemoryError(f"HIP cannot allocate {size} bytes")
    check(status)
    return address


def free(address: ctypes.c_void_p) -> None:
    check(hip.hipFree(address))


def upload(data: bytes) -> None:
    check(hip.hipMemcpy(buffer, data, ctypes.c_size_t(len(data)), HOST_TO_DEVICE))


def launch(kernel: str, microseconds: float, tag: int = 0, access: str = "") -> None:
    """The software GPU takes this long over it, and logs the tag.

    With an `access`, the kernel ends by reading or writing the address `tag`.
    """
    magic = int.from_bytes(ACCESSES[access], "little") if access else STAMP_MAGIC
    stamp = (ctypes.c_uint64 * 3)(magic, int(1000 * microseconds), tag)
    arguments = (ctypes.c_void_p * 2)(ctypes.addressof(stamp), ctypes.addressof(buffer))
    check(hip.hipModuleLaunchKernel(kernels[kernel], 1, 1, 1, 64, 1, 1, 0, None, arguments, None))


def synchronize() -> None:
    check(hip.hipDeviceSynchronize())


def ready() -> None:
    """Pauses before the work, if `--wait` is among the arguments."""
    record("ready")
    if "--wait" in sys.argv:
        sys.stdin.readline()


def done(**fields: object) -> None:
    """Pauses after the work, if `--hold` is among the arguments."""
    record("done", **fields)
    if "--hold" in sys.argv:
        sys.stdin.readline()


module = ctypes.c_void_p()
check(hip.hipModuleLoad(ctypes.byref(module), bytes(Path(__file__).parents[1] / "kernels.hsaco")))
kernels = {name: ctypes.c_void_p() for name in SYMBOLS}
for name, symbol in SYMBOLS.items():
    check(hip.hipModuleGetFunction(ctypes.byref(kernels[name]), module, symbol.encode()))
buffer = allocate(1 << 20)
launch("add", 1)
synchronize()
