"""The demo: a training loop whose GPU waits for its data loader."""

import time
import zlib

import gpukit

SHARD = zlib.compress(bytes(range(256)) * 256)
LAYERS = 4


def read_shard() -> bytes:
    time.sleep(0.02)  # a slow disk
    return zlib.decompress(SHARD)


def tokenize(text: bytes) -> list[int]:
    tokens = []
    for place in range(len(text) - 1):
        tokens.append(text[place] * 31 + text[place + 1])
    return tokens


def next_batch() -> list[int]:
    return tokenize(read_shard())


def attention() -> None:
    gpukit.launch("gemm", 900)
    gpukit.launch("softmax", 700)


def mlp() -> None:
    gpukit.launch("gemm", 2400)
    gpukit.launch("add", 300)


def forward() -> None:
    for _ in range(LAYERS):
        attention()
        mlp()


def backward() -> None:
    for _ in range(LAYERS):
        gpukit.launch("gemm", 4500)


def update_weights() -> None:
    gpukit.launch("scale", 5000)


def train(seconds: float) -> None:
    end = time.monotonic() + seconds
    while time.monotonic() < end:
        next_batch()
        forward()
        backward()
        update_weights()
        gpukit.synchronize()


gpukit.ready()
train(seconds=300)
