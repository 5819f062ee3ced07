"""Makes four operators of PyTorch's CPU build launch a HIP kernel each, as a ROCm build's do."""

import warnings

import gpukit
import torch
from torch import Tensor


def addmm(bias: Tensor, left: Tensor, right: Tensor, **_: object) -> Tensor:
    gpukit.launch("gemm", 2000, 1)
    return torch.addmm(bias, left, right, out=torch.empty(0))


def mm(left: Tensor, right: Tensor) -> Tensor:
    gpukit.launch("gemm", 3000, 2)
    return torch.mm(left, right, out=torch.empty(0))


def gelu_backward(gradient: Tensor, _: Tensor, **__: object) -> Tensor:
    gpukit.launch("scale", 1000, 3)
    return gradient.clone()


def tanh_backward(gradient: Tensor, _: Tensor) -> Tensor:
    gpukit.launch("softmax", 1000, 4)
    return gradient.clone()


warnings.simplefilter("ignore")
library = torch.library.Library("aten", "IMPL")
for kernel in addmm, mm, gelu_backward, tanh_backward:
    library.impl(kernel.__name__, kernel, "CPU")
