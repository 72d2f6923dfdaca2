"""The kernels of the backend `torch`, best first."""

from dataclasses import replace

from opspec import Kernel
from opspec.plugin import bridged_kernels, compose_mha, fallback_kernels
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
_ABOVE_NATIVE = 10


def kernels() -> list[Kernel]:
    # `mha` is composed here instead, so that its projections run on PyTorch's BLAS.
    bridged = [
        replace(kernel, priority=_ABOVE_NATIVE, defers=defers)
        for kernel in bridged_kernels("torch")
        if kernel.op != "mha"
    ]
    single = [*bridged, *(module.KERNEL for module in _NATIVE)]
    mha = [compose_mha(kernel, linear.KERNEL) for kernel in single if kernel.op == "attention"]
    return [*single, *mha, *fallback_kernels("torch")]
