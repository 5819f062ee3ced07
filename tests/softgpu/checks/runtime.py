"""Runs a command on the software GPU, and reads both logs."""

import contextlib
import json
import os
import signal
import subprocess
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TypeVar

TIMEOUT = 60
Record = dict[str, Any]
T = TypeVar("T")


def read(path: str, ev: str) -> list[Record]:
    """The complete records of one kind in a log that may still be growing."""
    text = Path(path).read_text(errors="replace") if os.path.exists(path) else ""
    return [r for r in map(json.loads, text.split("\n")[:-1]) if r["ev"] == ev]


def until(probe: Callable[[], T]) -> T:
    deadline = time.monotonic() + TIMEOUT
    while not (result := probe()):
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.02)
    return result


def release(process: "subprocess.Popen[str]") -> None:
    """Opens one gate."""
    print(file=process.stdin, flush=True)


class Runtime:
    def __init__(self, out: Path, rocm: str | None, scratch: str) -> None:
        self.out = out
        self.libs = f"{rocm}/lib" if rocm else ""
        self.scratch = Path(scratch)
        self.truth_path = f"{scratch}/truth.jsonl"
        self.log_path = f"{scratch}/log.jsonl"

    @contextlib.contextmanager
    def start(self, device: str, *command: str) -> Iterator["subprocess.Popen[str]"]:
        for stale in self.truth_path, self.log_path:
            Path(stale).unlink(missing_ok=True)
        argv = ["softgpu-run", "--truth", self.truth_path, *device.split(), "--", "env", *command]
        env = {"PATH": f"{self.out}:{os.environ['PATH']}", "LD_LIBRARY_PATH": self.libs}
        pipe = subprocess.PIPE
        with subprocess.Popen(
            argv, env=os.environ | env, stdin=pipe, stdout=pipe, text=True, process_group=0
        ) as p:
            try:
                yield p
            finally:
                if p.returncode is None:
                    os.killpg(p.pid, signal.SIGKILL)

    def load(self, program: str, options: str) -> list[str]:
        return [program, "--log", self.log_path, *options.split()]

    def run(self, device: str, *command: str, status: int = 0) -> str:
        with self.start(device, *command) as p:
            output, _ = p.communicate(timeout=TIMEOUT)
        assert p.returncode == status, f"exit status {p.returncode}"
        assert not self.truth("fault")
        return output

    def truth(self, ev: str) -> list[Record]:
        return read(self.truth_path, ev)

    def log(self, ev: str) -> list[Record]:
        return read(self.log_path, ev)

    def until(self, ev: str) -> Record:
        """Waits for the workload's first record of a kind."""
        return until(lambda: self.log(ev))[0]

    def run_calls(self) -> Record:
        counts: Record = next(r["counts"] for r in self.log("calls") if r["phase"] == "run")
        return counts

    def tagged(self) -> list[Record]:
        return [p for p in self.truth("packet") if p.get("tag")]

    def agree(self, count: int, sent: list[Record] | None = None) -> None:
        """Both logs hold the same `count` dispatches, and every queue ran in order."""

        def by_tag(records: list[Record]) -> list[Record]:
            return sorted(records, key=lambda r: (r["pid"], r["tag"]))

        sent, ran = sent or self.log("dispatch"), self.tagged()
        assert len(sent) == len(ran) == count, (len(sent), len(ran), count)
        slow = {g["gpu_id"]: g["slow"] for g in self.truth("gpu")}
        for s, p in zip(by_tag(sent), by_tag(ran), strict=True):
            for field in s.keys() & p.keys() - {"ev"}:
                assert s[field] == p[field], (field, s, p)
            assert p["end_ns"] - p["start_ns"] == s["run_ns"] * slow[p["gpu_id"]], (s, p)
            assert s["ns"] <= p["start_ns"] <= p["end_ns"] <= p["retire_ns"], (s, p)
        last: dict[tuple[int, int], Record] = {}
        for p in self.truth("packet"):
            if p["index"]:  # a new queue may have an old one's ring
                before = last[p["pid"], p["ring"]]
                assert p["index"] == before["index"] + 1 and p["start_ns"] >= before["end_ns"], p
            last[p["pid"], p["ring"]] = p
