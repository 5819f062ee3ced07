"""Threads that stay at known places, in Python 3.8 or later. Each is named after its function.

The arguments are the library built from native_threads.c, and the groups of threads to start.
"""

from __future__ import annotations

import asyncio
import ctypes
import itertools
import os
import sys
import threading
import time
import unicodedata  # noqa: F401 (`unicode` needs it, and `importing` blocks all later imports)
from collections.abc import Callable, Iterator

PR_SET_NAME = 15
native, libc = ctypes.CDLL(sys.argv[1]), ctypes.CDLL(None)


def start(function: Callable[[], object]) -> None:
    def named() -> None:
        libc.prctl(PR_SET_NAME, function.__name__.encode())
        function()

    threading.Thread(target=named, name=function.__name__, daemon=True).start()


def rest() -> None:
    time.sleep(1000)


def spin() -> None:
    for _ in itertools.count(): pass  # fmt: skip


def generator() -> None:
    def inner() -> Iterator[int]:
        yield 1
        rest()

    def outer() -> Iterator[int]:
        yield from inner()

    sum(number for number in outer())


def coroutine() -> None:
    async def inner() -> None:
        await asyncio.sleep(0)
        rest()

    async def outer() -> None:
        await inner()

    asyncio.run(outer())


def cancelled() -> None:
    async def inner() -> None:
        try:
            await asyncio.sleep(1000)
        finally:
            rest()

    async def middle() -> None:
        await inner()

    async def outer() -> None:
        await middle()

    async def cancel() -> None:
        task = asyncio.ensure_future(outer())
        await asyncio.sleep(0)
        task.cancel()
        await task

    asyncio.run(cancel())


def huge_table() -> None:
    def padded() -> None:
        rest()

    code, name = padded.__code__, "co_linetable" if sys.version_info >= (3, 10) else "co_lnotab"
    padded.__code__ = code.replace(**{name: getattr(code, name) + bytes((32 << 20) - 1000)})
    padded()


def deep(depth: int = 500) -> None:
    if depth:
        deep(depth - 1)
    rest()


def constructor() -> None:
    class Slow:
        def __init__(self, sleeps: bool) -> None:
            if sleeps:
                rest()

    # From 3.13 a call that has been made often gets a hidden frame.
    for turn in range(200):
        Slow(turn == 199)


def unicode() -> None:
    gap = "\n" * 300
    source = f"def größe():{gap} 读取(\n{gap})\ndef 读取(): rest()\ngröße()"
    exec(compile(source, "/données/🐍.py", "exec"), {"rest": rest})  # noqa: S102


def importing() -> None:
    class Finder:
        def find_spec(self, name: str, *_: object) -> None:
            if name == "slow_to_find":
                rest()

    sys.meta_path.append(Finder())
    __import__("slow_to_find")


def callback() -> None:
    def called_back() -> None:
        native.rest()

    native.call_back(ctypes.CFUNCTYPE(None)(called_back))


def native_spin() -> None:
    native.spin()


def alternate() -> None:
    """Never stays in a call, so a careless reader would pair `left` with `work_right`."""

    def in_left() -> None:
        native.work_left()

    def in_right() -> None:
        native.work_right()

    def left() -> None:
        in_left()

    def right() -> None:
        in_right()

    while True:
        left()
        right()


def churn() -> None:
    """Its calls are so short that they end while they are read."""

    def short() -> Iterator[int]:
        yield (lambda: 1)()  # noqa: PLC3002

    while True:
        list(short())


def corrupt(target: Callable[[int], int]) -> None:
    """Points the link from this function's frame to its caller's at `target(frame)`."""
    frame, link, version = id(sys._getframe()), 24, sys.version_info[:2]
    if version >= (3, 11):
        frame = ctypes.c_size_t.from_address(frame + 24).value
        link = 48 if version < (3, 12) else 8
    ctypes.c_size_t.from_address(frame + link).value = target(frame)
    time.sleep(1000)


def cycle() -> None:
    corrupt(lambda frame: frame)


def garbage() -> None:
    corrupt(lambda _: id(bytes))


def lock_threads() -> None:
    plain, second, bare, lent, shared = (threading.Lock() for _ in range(5))
    reentrant, taken = threading.RLock(), threading.Semaphore(0)

    def has_taken() -> None:
        taken.release()

    def holder() -> None:
        with plain, reentrant:
            for _ in range(1):
                try:
                    with second:
                        start(lambda: has_taken())
                        threading.Event().wait()
                finally:
                    pass

    def bare_holder() -> None:
        with bare:
            pass
        bare.acquire()
        has_taken()
        rest()

    def lender() -> None:
        with lent:
            lent.release()
            has_taken()
            rest()

    def sharer() -> None:
        with shared:
            start(lambda: has_taken())
            threading.Condition(shared).wait()

    def with_plain() -> None:
        with plain:
            pass

    def acquire_second() -> None:
        second.acquire()

    def with_rlock() -> None:
        with reentrant:
            pass

    def with_bare() -> None:
        with bare:
            pass

    def with_lent() -> None:
        with lent:
            pass

    def with_shared() -> None:
        with shared:
            pass

    def twice() -> None:
        lock = threading.Lock()
        with lock, lock:
            pass

    for function in holder, bare_holder, lender, sharer:
        start(function)
        taken.acquire()
    lent.acquire()
    shared.acquire()
    for function in with_plain, acquire_second, with_rlock, with_bare, with_lent, with_shared:
        start(function)
    start(twice)


def misleading_locks() -> None:
    """The threads that seem to hold these locks do not."""
    lock, orphan, taken = threading.Lock(), threading.RLock(), threading.Event()
    condition = threading.Condition(lock)

    def notified() -> None:
        with lock:
            taken.set()
            condition.wait()

    def notifier() -> None:
        with condition:
            condition.notify()
            start(after_notify)
            rest()

    def after_notify() -> None:
        lock.acquire()

    def with_orphan() -> None:
        with orphan:
            pass

    def heir() -> None:
        """It has the owner's id, as a thread does that starts once the owner has ended."""
        ctypes.c_ulong.from_address(id(orphan) + 24).value = threading.get_ident()
        start(with_orphan)
        rest()

    orphan.acquire()
    start(heir)
    start(notified)
    taken.wait()
    start(notifier)


def keeps_gil() -> None:
    sys.stdin.readline()
    ctypes.PyDLL(sys.argv[1]).rest()


def wants_gil() -> None:
    while True:
        time.sleep(0.001)


def main() -> None:
    os.open("/dev/kfd", os.O_RDWR)
    groups: dict[str, list[Callable[[], object]]] = {
        "asleep": [rest, generator, coroutine, deep, constructor, unicode, callback, importing],
        "spinning": [native_spin, spin],
        "alternating": [alternate],
        "churning": [churn],
        "corrupt": [cycle, garbage],
        "locks": [lock_threads, misleading_locks],
        "cancelled": [cancelled],
        "huge": [huge_table, deep],
        "gil": [keeps_gil, wants_gil],
    }
    for group in sys.argv[2:]:
        for function in groups[group]:
            start(function)
    print("ready", file=sys.stderr, flush=True)
    rest()


if __name__ == "__main__":
    main()
