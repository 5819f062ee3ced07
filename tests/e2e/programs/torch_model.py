"""Trains on PyTorch's CPU build, under 200 frames, with operators that also launch HIP kernels.

Its argument is a number of seconds.
"""

import sys
import time
import warnings

import gpukit
import torch

DEPTH = 200
# Beyond this many backward passes within each other, autograd hands the next to its own threads.
REENTRANT_LIMIT = 61
torch.set_num_threads(1)


def addmm(bias, left, right, *, beta=1, alpha=1):
    gpukit.launch("gemm", 2000)
    return torch.addmm(bias, left, right, out=torch.empty(0))


def mm(left, right):
    gpukit.launch("gemm", 3000)
    return torch.mm(left, right, out=torch.empty(0))


def gelu_backward(gradient, _, *, approximate="none"):
    gpukit.launch("scale", 1000)
    return gradient.clone()


def tanh_backward(gradient, _):
    gpukit.launch("softmax", 1000)
    return gradient.clone()


class Nested(torch.nn.Module):
    """Each level is four Python frames, with native ones between."""

    def __init__(self, depth):
        super().__init__()
        self.inner = Nested(depth - 1) if depth else torch.nn.Linear(8, 8)

    def forward(self, x):
        return self.call(x)

    def call(self, x):
        return self.inner(x)


class Reentrant(torch.autograd.Function):
    @staticmethod
    def forward(context, x, depth):
        context.depth = depth
        return x.clone()

    @staticmethod
    def backward(context, gradient):
        with torch.enable_grad():
            x = torch.ones(1, requires_grad=True)
            (Reentrant.apply(x, context.depth - 1) if context.depth else x.tanh()).backward()
        return gradient, None


def step():
    loss = torch.nn.functional.gelu(model(torch.ones(4, 8))).sum()
    loss.backward()
    gpukit.synchronize()


warnings.simplefilter("ignore")
library = torch.library.Library("aten", "IMPL")
for kernel in addmm, mm, gelu_backward, tanh_backward:
    library.impl(kernel.__name__, kernel, "CPU")
model = Nested(DEPTH // 4)
step()
gpukit.ready()
end = time.monotonic() + float(sys.argv[1])
while time.monotonic() < end:
    step()
Reentrant.apply(torch.ones(1, requires_grad=True), REENTRANT_LIMIT).backward()
gpukit.synchronize()
gpukit.done()
