"""The kernels of the backend `torch`, best first."""

from opspec import Kernel
from opspec.plugin import framework_kernels
from opspec_torch.crossover import defers
from opspec_torch.ops import (
    adamw,
    attention,
    cross_entropy,
    dropout,
    gelu,
    layer_norm,
    linear,
    linear_cross_entropy,
    rms_norm,
    softmax,
    swiglu,
    unscale_gradients,
)

_NATIVE = (
    adamw,
    attention,
    cross_entropy,
    dropout,
    gelu,
    layer_norm,
    linear,
    linear_cross_entropy,
    rms_norm,
    softmax,
    swiglu,
    unscale_gradients,
)


def kernels() -> list[Kernel]:
    return framework_kernels("torch", [module.KERNEL for module in _NATIVE], defers=defers)
