"""The HSA workloads bring about what they are for, and survive it untraced."""

import collections
import gzip
import signal
import subprocess
from pathlib import Path

from .runtime import TIMEOUT, Runtime, read, release, until


def check_the_call_log_matches_the_counts(rt: Runtime) -> None:
    rt.run("", *rt.load("hsa-load", "--log-calls --threads 2 --seccomp"))
    counted: collections.Counter[str] = collections.Counter()
    for phase in rt.log("calls"):
        counted.update(phase["counts"])
    assert collections.Counter(call["name"] for call in rt.log("call")) == counted


def check_twins_replace_each_other_at_one_address(rt: Runtime) -> None:
    for source in "file", "memory":
        rt.run("", *rt.load("hsa-reload", f"--count 60 --every 6 --from {source}"))
        rt.agree(60)
        names = {(p["kernel_object"], p["kernel"]) for p in rt.tagged()}
        assert len(names) == 6 and len({address for address, _ in names}) == 3, names


def check_short_lived_queues(rt: Runtime) -> None:
    rt.run("", *rt.load("hsa-queues", "--count 50 --every 5"))
    rt.agree(50)
    assert len({q["hsa_id"] for q in rt.log("queue")}) == 11
    assert len({p["ring"] for p in rt.tagged()}) < 10


def check_forks_and_execs(rt: Runtime) -> None:
    for options, status in ("fork", 7 << 8), ("fork-in-callback --child signal", signal.SIGTERM):
        rt.run("", *rt.load("hsa-family", f"--count 5 --do {options}"))
        rt.agree(10)
        assert rt.log("child")[0]["status"] == status
    for options, count in (
        ("exec", 10),
        ("thread-exec", 10),
        ("leader-exit", 10),
        ("fork --child exec", 15),
    ):
        script = f'hsa-family --count 5 --do {options} >"$0"'
        rt.run("", "sh", "-c", script, rt.log_path)
        rt.agree(count)


def check_escapes(rt: Runtime) -> None:
    for way in "exception", "longjmp", "pthread-exit", "stack-switch":
        rt.run("", *rt.load("hsa-escape", f"--count 3 --by {way}"))
        rt.agree(4)
        assert len(rt.log("escape")) == (0 if way == "stack-switch" else 3)
    rt.run("", *rt.load("hsa-escape", "--by abort"), status=128 + signal.SIGABRT)


def check_failing_calls(rt: Runtime) -> None:
    rt.run("", *rt.load("hsa-fail", "--count 2 --log-calls"))
    assert sum(bool(call["result"]) for call in rt.log("call")) == 10
    assert sum(i["name"] == "DESTROY_QUEUE" and i["ret"] < 0 for i in rt.truth("ioctl")) == 2


def check_stalls(rt: Runtime) -> None:
    with rt.start("", *rt.load("hsa-stall", "--on unpublished --wait stdin")) as p:
        release(p)
        stall = rt.until("stalled")
        until(lambda: len(rt.tagged()) == stall["index"])
        p.communicate(timeout=TIMEOUT)
    rt.agree(stall["index"] + 2)
    with rt.start("", *rt.load("hsa-stall", "--on barrier")):
        stall = rt.until("stalled")
        (hung,) = until(lambda: [x for x in rt.tagged() if x["end_ns"] is None])
        assert hung["signal"] == stall["signal"] and hung["ring"] != stall["ring"]


def check_hostile_names(rt: Runtime) -> None:
    rt.run("", *rt.load("hsa-load", f"--count 12 --code-object {rt.out}/hostile.hsaco"))
    rt.agree(12)
    names = {p["kernel"] for p in rt.tagged()}
    assert len(names) == 12 and {"line\nbreak\r\nand\ttab", "long_" * 400} <= names, names


def check_replay(rt: Runtime) -> None:
    table = rt.scratch / "table.csv.gz"
    with gzip.open(table, "wt") as f:
        f.write(
            "mangled_name,queue,grid_x,grid_y,grid_z,workgroup_x,workgroup_y,workgroup_z,"
            "lds,scratch,duration_ns,start_ns\n"
            "second_kernel.kd,7,100,2,1,64,1,1,512,0,3000,50000000\n"
            "first_kernel.kd,9,256,1,1,256,1,1,0,16,2000,0\n"
        )
    subprocess.run([rt.out / "replay-plan", table, rt.scratch], check=True)
    files = f"--plan {rt.scratch}/replay.plan --code-object {rt.scratch}/replay.hsaco"
    rt.run("", *rt.load("hsa-replay", files))
    rt.agree(2)
    first, second = rt.tagged()
    assert (first["kernel"], first["private_size"]) == ("first_kernel", 16), first
    assert (second["kernel"], second["grid"], second["group_size"]) == (
        "second_kernel",
        [100, 2, 1],
        512,
    )
    assert first["ring"] != second["ring"] and second["start_ns"] > rt.until("ready")["ns"] + 50e6


def check_garbage_harms_nobody_untraced(rt: Runtime) -> None:
    for options in "", "--flicker --early":
        rt.run("", *rt.load("hsa-corrupt", f"--count 16 {options}"))
        assert len(rt.log("corrupt")) == 27
        rt.agree(27 * 16)


def check_many_mappings(rt: Runtime) -> None:
    with rt.start("", *rt.load("hsa-load", "--mappings 40000 --wait stdin")) as p:
        assert Path(f"/proc/{rt.until('ready')['pid']}/maps").read_text().count("\n") > 40000
        p.communicate(timeout=TIMEOUT)
    rt.agree(100)


def check_a_late_runtime_and_a_brief_process(rt: Runtime) -> None:
    rt.run("", "late-load", *rt.load("hsa-load", ""))
    rt.agree(100)
    rt.run("", *rt.load("kfd-open", "--exit 3"), status=3)
    assert read(rt.truth_path, "open")[0]["pid"] == rt.until("ready")["pid"]
