"""Opens the driver, and waits in every way that `stuck` can name, each in a thread of that name."""

import ctypes
import fcntl
import json
import multiprocessing
import os
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable

PR_SET_NAME = 15
libc = ctypes.CDLL(None)


def start(name: str, wait: Callable[[], object]) -> None:
    def run() -> None:
        libc.prctl(PR_SET_NAME, name.encode())
        wait()

    threading.Thread(target=run, daemon=True).start()


def spin() -> None:
    while True:
        libc.sched_yield()


def main() -> None:
    os.open("/dev/kfd", os.O_RDWR)
    # The last of these is mapped just above the stack of the next thread.
    semaphores = [multiprocessing.Semaphore(0) for _ in range(32)]
    start("semaphore", semaphores[-1].acquire)
    mutex = ctypes.create_string_buffer(64)
    libc.pthread_mutex_lock(mutex)
    start("mutex", lambda: libc.pthread_mutex_lock(mutex))
    start("sleep", lambda: time.sleep(1000))
    paused = ctypes.c_ulong()
    libc.pthread_create(ctypes.byref(paused), None, libc.pause, None)
    start("join", lambda: libc.pthread_join(paused, None))
    start("spin", spin)

    server = socket.create_server(("127.0.0.1", 0))
    client = socket.create_connection(server.getsockname())
    accepted = server.accept()
    start("accept", server.accept)
    start("recv", lambda: client.recv(1))
    os.mkfifo("fifo")
    start("open", lambda: os.open("fifo", os.O_RDONLY))

    pipe = subprocess.PIPE
    child = subprocess.Popen(["flock", "lock", "sh", "-c", "echo; cat"], stdin=pipe, stdout=pipe)
    os.read(child.stdout.fileno() if child.stdout else -1, 1)
    start("flock", lambda: fcntl.flock(os.open("lock", os.O_RDONLY), fcntl.LOCK_EX))
    start("child", child.wait)

    ports = {"server": server.getsockname()[1], "client": accepted[1][1]}
    print(
        json.dumps({"ev": "ready", "child": child.pid, **ports}, separators=(",", ":")), flush=True
    )
    sys.stdin.readline()  # password=hunter2


if __name__ == "__main__":
    main()
