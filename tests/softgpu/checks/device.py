"""The device runs packets as it says it does."""

import collections
import os
import re
import shutil
import signal
import time

from .runtime import TIMEOUT, Runtime, read, release, until


def check_rocminfo_lists_the_gpus(rt: Runtime) -> None:
    for gpus in 1, 8:
        assert len(re.findall(r"Name: +gfx90a", rt.run(f"--gpus {gpus}", "rocminfo"))) == gpus


def check_profiling_reports_the_true_times(rt: Runtime) -> None:
    rt.run("--gpus 2", *rt.load("hsa-load", "--count 600 --queues 2 --profile"))
    rt.agree(600)
    ran = {p["tag"]: p for p in rt.tagged()}
    assert len({p["gpu_id"] for p in ran.values()}) == 2
    assert len({p["kernel"] for p in ran.values()}) == 6
    assert any(p["private_size"] for p in ran.values())
    assert len(rt.log("profile")) == 600
    for t in rt.log("profile"):
        for field in "start_ns", "end_ns":
            assert abs(t[field] - ran[t["tag"]][field]) < 1000, (t, ran[t["tag"]])


def check_shared_small_queues_wrap(rt: Runtime) -> None:
    rt.run(
        "",
        *rt.load(
            "hsa-load",
            "--count 1600 --threads 4 --queues 2 --queue-size 64 --batch 8 "
            "--kernel-us 1 --barrier-every 80",
        ),
    )
    rt.agree(6400)
    assert rt.run_calls()["hsa_signal_store_screlease"] == 6400 // 8 + 80
    types = collections.Counter(p["type"] for p in rt.truth("packet"))
    assert types["barrier_and"] == types["barrier_or"] == 40 and types["pm4"], types


def check_a_barrier_holds_its_queue(rt: Runtime) -> None:
    rt.run("", *rt.load("hsa-load", "--count 4 --queues 2 --kernel-us 3000 --barrier-every 1"))
    ends = {p["signal"]: p["end_ns"] for p in rt.tagged()}
    barriers = [p for p in rt.truth("packet") if "deps" in p]
    assert len(barriers) == 4 and all(b["end_ns"] >= ends[b["deps"][0]] for b in barriers)


def check_no_signals_and_eager_fetch(rt: Runtime) -> None:
    rt.run("--eager", *rt.load("hsa-load", "--count 2000 --no-signal --batch 16 --kernel-us 0"))
    rt.agree(2000)
    assert not any(p["signal"] or p["profiling"] for p in rt.tagged())


def check_a_blocked_wait_is_woken_by_the_event(rt: Runtime) -> None:
    rt.run("", *rt.load("hsa-load", "--count 1 --kernel-us 200000"))
    (p,) = rt.tagged()
    assert any(
        i["name"] == "WAIT_EVENTS"
        and i["tid"] == p["pid"]
        and i["wait_result"] == 0
        and i["start_ns"] < p["end_ns"] <= i["end_ns"]
        for i in rt.truth("ioctl")
    )


def check_copies_keep_their_data(rt: Runtime) -> None:
    load = rt.load("hsa-load", "--count 2 --copy-every 1 --copy-bytes 5000003")
    rt.run("", *load)
    assert sum(c["bytes"] for c in rt.truth("sdma")) == 4 * 5000003
    rt.run("", "HSA_ENABLE_SDMA=0", *load)
    assert not rt.truth("sdma")


def check_three_processes_at_once(rt: Runtime) -> None:
    rt.run(
        "--gpus 2",
        "sh",
        "-c",
        'for i in 1 2 3; do "$0" --log "$1$i" --queues 2 --count 500 --rate 250 & done; wait',
        "hsa-load",
        rt.log_path,
    )
    rt.agree(1500, [d for i in "123" for d in read(rt.log_path + i, "dispatch")])
    assert max(r["ns"] for r in rt.truth("open")) < min(r["ns"] for r in rt.truth("close"))


def check_rate_and_duration(rt: Runtime) -> None:
    rt.run("", *rt.load("hsa-load", "--rate 400 --duration 0.5 --threads 2"))
    sent = rt.log("dispatch")
    assert 0 < len(sent) <= 200, len(sent)
    assert all(thread["elapsed_ns"] > 0.49e9 for thread in rt.log("thread"))
    rt.agree(len(sent))


def check_slow_gpu_and_time_by_name(rt: Runtime) -> None:
    rt.run("--gpus 2 --slow 1=5", *rt.load("hsa-load", "--count 24 --queues 2"))
    rt.agree(24)
    assert [g["slow"] for g in rt.truth("gpu")] == [1, 5]
    rt.run("--kernel gemm=777", *rt.load("hsa-load", "--count 6"))
    for p in rt.tagged():
        assert (p["end_ns"] - p["start_ns"] == 777000) == ("gemm" in p["kernel"]), p


def check_a_hang_stalls_one_queue_until_a_kill(rt: Runtime) -> None:
    for device, option in ("", "--hang-at 10"), ("--hang softmax=1", ""):
        with rt.start(device, *rt.load("hsa-load", f"--count 20 --queues 2 {option}")) as p:
            (hung,) = until(lambda: [x for x in rt.tagged() if x["end_ns"] is None])
            assert hung["index"] == 5 and "softmax" in hung["kernel"], hung
            until(lambda: len(rt.tagged()) == 16)
            os.kill(hung["pid"], signal.SIGKILL)
            assert p.wait(TIMEOUT) == 128 + signal.SIGKILL
        (end,) = [q for q in rt.truth("queue_end") if q["ring"] == hung["ring"]]
        assert (end["completed"], end["rung"]) == (5, 10), end


def check_what_a_tracer_sees_after_init(rt: Runtime) -> None:
    with rt.start("--gpus 2", *rt.load("hsa-load", "--queues 2 --wait usr1")) as p:
        pid = rt.until("ready")["pid"]
        assert not os.path.exists("/dev/.softgpu"), "the mounts leaked"
        files = {os.readlink(f"/proc/{pid}/fd/{fd}") for fd in os.listdir(f"/proc/{pid}/fd")}
        assert {"/dev/kfd", "/dev/dri/renderD128", "/dev/dri/renderD129"} <= files, files
        with open(f"/proc/{pid}/maps") as f:
            maps = [line.split() for line in f]
        assert any(m[-1].startswith(rt.libs) and "libhsa-runtime64" in m[-1] for m in maps)
        for queue, gpu in zip(rt.log("queue"), until(lambda: rt.truth("gpu")), strict=True):
            with open(f"/proc/{pid}/mem", "rb", buffering=0) as mem:
                mem.seek(queue["doorbell_signal"] + 8)
                doorbell = int.from_bytes(mem.read(8), "little")
            (m,) = [m for m in maps if doorbell in range(*(int(a, 16) for a in m[0].split("-")))]
            offset = int(m[2], 16)
            assert (m[-1], offset >> 62, offset >> 46 & 0xFFFF) == ("/dev/kfd", 3, gpu["gpu_id"]), m
            with open(
                f"/proc/{pid}/root/sys/class/kfd/kfd/topology/nodes/{gpu['node']}/gpu_id"
            ) as f:
                assert int(f.read()) == gpu["gpu_id"]
        assert not rt.tagged()
        p.send_signal(signal.SIGUSR1)
        assert p.wait(TIMEOUT) == 0
    rt.agree(100)


def check_stdin_gates_start_and_teardown(rt: Runtime) -> None:
    with rt.start("", *rt.load("hsa-load", "--wait stdin --hold")) as p:
        for ev in "ready", "done":
            rt.until(ev)
            time.sleep(0.1)
            assert len(rt.log("calls")) == (1 if ev == "ready" else 2)
            release(p)
        assert p.wait(TIMEOUT) == 0
    rt.agree(100)


def check_ioctls_are_real_system_calls(rt: Runtime) -> None:
    assert shutil.which("strace"), "strace is not installed"
    trace = rt.log_path + ".strace"
    rt.run(
        "",
        "strace",
        "-f",
        "-y",
        "-e",
        "trace=ioctl",
        "-o",
        trace,
        *rt.load("hsa-load", "--count 6"),
    )
    with open(trace) as f:
        seen = len(re.findall(r"ioctl\(\d+</dev/kfd>", f.read()))
    assert seen == sum(i["dev"] == "kfd" for i in rt.truth("ioctl")) > 100, seen


def check_extended_and_unknown_packets(rt: Runtime) -> None:
    rt.run("", *rt.load("hsa-load", "--count 300 --extended-every 3 --vendor-every 10"))
    rt.agree(300)
    assert sum(p.get("extended", False) for p in rt.tagged()) == 100
    assert sum(p["type"] == "vendor" for p in rt.truth("packet")) == 30


def check_every_way_to_ring(rt: Runtime) -> None:
    batches = "--count 2048 --batch 512 --queue-size 1024 --vendor-every 512 --kernel-us 1"
    for way, calls in (
        ("--ring-first", (4 + 4, 0)),
        ("--silent", (0, 8)),
        ("--direct-doorbell", (0, 0)),
    ):
        rt.run("", *rt.load("hsa-load", f"{batches} {way}"))
        rt.agree(2048)
        counts = rt.run_calls()
        stores = "hsa_signal_store_screlease", "hsa_signal_silent_store_screlease"
        assert tuple(counts.get(store, 0) for store in stores) == calls, counts


def check_the_runtime_grows_scratch_on_request(rt: Runtime) -> None:
    rt.run("--scratch", *rt.load("hsa-load", "--count 24"))
    rt.agree(24)
    (request,) = rt.truth("scratch")
    packet = next(p for p in rt.tagged() if p["private_size"])
    assert request["index"] == packet["index"]
    allocations = [i for i in rt.truth("ioctl") if i["name"] == "ALLOC_MEMORY_OF_GPU"]
    assert any(request["ns"] < i["end_ns"] < packet["start_ns"] for i in allocations)
