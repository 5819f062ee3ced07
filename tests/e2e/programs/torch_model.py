"""Trains on PyTorch's CPU build, under 200 frames, with operators that also launch HIP kernels.

Its argument is a number of seconds.
"""

# mypy: allow-untyped-defs, allow-untyped-calls, allow-subclassing-any

import sys
import time

import gpukit
import torch
import torchkit  # noqa: F401

DEPTH = 200
# Within this many backward passes, autograd hands the next to its own threads, as it does on a GPU.
REENTRANT_LIMIT = 60
torch.set_num_threads(1)


class Nested(torch.nn.Module):
    """Each level is four Python frames, with native ones between."""

    def __init__(self, depth):
        super().__init__()
        self.inner = Nested(depth - 1) if depth else torch.nn.Linear(8, 8)

    def forward(self, x):
        return self.call(x)

    def call(self, x):
        return self.inner(x)  # forward


class Reentrant(torch.autograd.Function):
    @staticmethod
    def forward(context, x, depth):
        context.depth = depth
        return x.clone()

    @staticmethod
    def backward(context, gradient):
        with torch.enable_grad():
            x = torch.ones(1, requires_grad=True)
            if context.depth:
                Reentrant.apply(x, context.depth - 1).backward()
            else:
                x.tanh().backward()  # on another thread
        return gradient, None


def step():
    loss = torch.nn.functional.gelu(model(torch.ones(4, 8))).sum()
    loss.backward()  # backward
    gpukit.synchronize()


model = Nested(DEPTH // 4)
step()
gpukit.ready()
end = time.monotonic() + float(sys.argv[1])
while time.monotonic() < end:
    step()
    Reentrant.apply(torch.ones(1, requires_grad=True), REENTRANT_LIMIT).backward()
gpukit.synchronize()
gpukit.done()
