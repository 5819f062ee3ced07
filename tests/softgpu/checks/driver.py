"""The driver's files and streams, read from inside the machine as a tool reads them."""

import contextlib
import ctypes
import errno
import mmap
import os
import select
import struct
import subprocess
import sys
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from .runtime import Runtime, release, until

GPU_ID = 42924
DEVICE = Path("/sys/class/drm/renderD128/device")
SMI_EVENTS, PROFILER, STREAM = 0xC0084B1F, 0xC0284B28, 0xC0484B88
CREATE_EVENT, SET_EVENT, WAIT_EVENTS = 0xC0204B08, 0x40084B0A, 0xC0184B0C


def inside(rt: Runtime, device: str, function: str) -> None:
    """Runs a function of this module on the software GPU."""
    code = f"from checks.driver import *; {function}(Runtime(Path({str(rt.out)!r}), None, {str(rt.scratch)!r}))"
    rt.run(device, f"PYTHONPATH={Path(__file__).parent.parent}", sys.executable, "-Bc", code)


@contextlib.contextmanager
def workload(rt: Runtime, options: str) -> Iterator["subprocess.Popen[str]"]:
    command = rt.load("hsa-load", f"--wait stdin --hold {options}")
    with subprocess.Popen(command, stdin=subprocess.PIPE, text=True) as p:
        try:
            rt.until("ready")
            yield p
        finally:
            p.kill()


def ioctl(fd: int, request: int, layout: str, *values: int) -> tuple[int, ...]:
    """Through the C library's exported function, which the shim replaces."""
    buffer = ctypes.create_string_buffer(struct.pack(layout, *values), request >> 16 & 0x3FFF)
    if ctypes.CDLL(None, use_errno=True).ioctl(fd, ctypes.c_ulong(request), buffer):
        raise OSError(ctypes.get_errno(), "ioctl")
    return struct.unpack_from(layout, buffer.raw)


def refusal(fd: int, request: int, layout: str, *values: int) -> int | None:
    try:
        ioctl(fd, request, layout, *values)
    except OSError as error:
        return error.errno
    return None


def control(command: str) -> None:
    Path("/dev/.softgpu/fuse/control").write_text(command)


def sysfs(rt: Runtime) -> None:
    busy = DEVICE / "gpu_busy_percent"
    assert busy.read_text() == "0\n"
    with workload(rt, "--queue-size 64 --hang-at 0") as p:
        proc = Path(f"/sys/class/kfd/kfd/proc/{p.pid}")
        vram = int((proc / f"vram_{GPU_ID}").read_text())
        assert vram == int((DEVICE / "mem_info_vram_used").read_text()) >= 1 << 20
        files = "gpuid", "size", "type"
        queues = {tuple(int((q / f).read_text()) for f in files) for q in proc.glob("queues/*")}
        assert (GPU_ID, 64 * 64, 0) in queues, queues
        release(p)
        until(lambda: busy.read_text() == "100\n")
        assert int(next(DEVICE.glob("hwmon/hwmon*/power1_average")).read_text()) > 290e6
    until(lambda: not proc.exists() and busy.read_text() == "0\n")


def check_sysfs(rt: Runtime) -> None:
    inside(rt, "", "sysfs")


def smi(rt: Runtime) -> None:
    _, fd = ioctl(os.open("/dev/kfd", os.O_RDWR), SMI_EVENTS, "II", GPU_ID, 0)
    os.write(fd, struct.pack("Q", 0b11))
    control("smi 0 1 1 1:other")
    control("smi 0 0 3 1")
    assert not select.select([fd], [], [], 0)[0]
    os.write(fd, struct.pack("Q", 0b11 | 1 << 63))
    later = "sleep 0.1; echo smi 0 1 1 1:other >/dev/.softgpu/fuse/control"
    with subprocess.Popen(later, shell=True):
        select.select([fd], [], [])
    assert os.read(fd, 3) + os.read(fd, 99) == b"1 1:other\n"
    for _ in range(200):
        control("smi 0 0 2 1:5")
    assert os.read(fd, 4096) == b"2 1:5\n" * (1024 // 6)
    assert sum(event["dropped"] for event in rt.truth("smi")) == 200 - 1024 // 6


def check_smi_events(rt: Runtime) -> None:
    inside(rt, "", "smi")


def own_wake_up(_: Runtime) -> None:
    kfd = os.open("/dev/kfd", os.O_RDWR)
    event = ioctl(kfd, CREATE_EVENT, "Q6I", 0, 0, 0, 1, 0, 0, 0)[5]
    ageless = ctypes.create_string_buffer(struct.pack("40xI4x", event))

    def is_woken() -> bool:
        return ioctl(kfd, WAIT_EVENTS, "Q4I", ctypes.addressof(ageless), 1, 0, 0, 0)[4] == 0

    with ThreadPoolExecutor(1) as other:
        ioctl(kfd, SET_EVENT, "II", event, 0)
        assert [is_woken(), is_woken()] == [True, False]
        assert [other.submit(is_woken).result() for _ in range(2)] == [True, False]
        ioctl(kfd, SET_EVENT, "II", event, 0)
        assert [other.submit(is_woken).result(), is_woken()] == [True, False]


def check_a_thread_cannot_take_the_wake_up_that_it_sent_to_another(rt: Runtime) -> None:
    inside(rt, "", "own_wake_up")


def dispatch_log(rt: Runtime) -> None:
    kfd = os.open("/dev/kfd", os.O_RDWR)
    assert ioctl(kfd, PROFILER, "III", 2, 0, 0)[2] == 6
    with workload(rt, "--count 100 --no-signal") as p:
        request = 4, 0, 0, GPU_ID, p.pid, 1, 80 << 7, 0
        fd = ioctl(kfd, PROFILER, "8I", *request)[7]
        assert refusal(kfd, PROFILER, "8I", *request) == errno.EEXIST
        info = ioctl(fd, STREAM, "6I4Q", *[0] * 10)
        abi, size, regions, per_region, _, length, records, wptr = info[2:]
        assert (abi, size) == (4, 20)
        view = mmap.mmap(fd, length, prot=mmap.PROT_READ)
        release(p)
        rt.until("done")
        assert select.select([fd], [], [], 0)[0] and len(os.read(fd, 8)) == 8
        control("flush")
        seen = set()
        for region, count in enumerate(struct.unpack_from(f"{regions}Q", view, wptr)):
            start = records + region * per_region * size
            seen |= {r[:3] for r in struct.iter_unpack("<QIII", view[start : start + count * size])}
    ends = (1, "start_ns"), (2, "end_ns")
    ran = {(x[end] // 40 + 1000000007, kind, x["index"]) for x in rt.tagged() for kind, end in ends}
    assert seen == ran and len(seen) == 200


def check_dispatch_log(rt: Runtime) -> None:
    inside(rt, "--dispatch-log 4", "dispatch_log")


def bare(_: Runtime) -> None:
    kfd = os.open("/dev/kfd", os.O_RDWR)
    assert not Path("/sys/class/kfd/kfd/proc").exists()
    assert DEVICE.exists() and not (DEVICE / "hwmon").exists()
    assert refusal(kfd, SMI_EVENTS, "II", GPU_ID, 0) == errno.EINVAL
    assert refusal(kfd, PROFILER, "III", 2, 0, 0) == errno.ENOTTY


def check_parts_can_be_left_out(rt: Runtime) -> None:
    inside(rt, "--without proc,hwmon,smi", "bare")
    rt.run("--without drm", "test", "!", "-e", "/sys/class/drm")
