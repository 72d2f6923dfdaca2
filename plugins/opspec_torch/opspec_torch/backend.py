"""The kernels of the backend `torch`, best first."""

from dataclasses import replace

from opspec import Call, Kernel
from opspec.plugin import framework_kernels
from opspec_torch.crossover import defers
from opspec_torch.ops import (
    adamw,
    attention,
    cross_entropy,
    dropout,
    fp8_linear,
    gelu,
    layer_norm,
    linear,
    linear_cross_entropy,
    quantize_fp8,
    rms_norm,
    softmax,
    swiglu,
    unscale_gradients,
)
from opspec_torch.triton import unproven_kernels

_NATIVE = (
    adamw,
    attention,
    cross_entropy,
    dropout,
    fp8_linear,
    gelu,
    layer_norm,
    linear,
    linear_cross_entropy,
    quantize_fp8,
    rms_norm,
    softmax,
    swiglu,
    unscale_gradients,
)


def kernels() -> list[Kernel]:
    own = [*unproven_kernels(), *(module.KERNEL for module in _NATIVE)]
    found = framework_kernels("torch", own, defers=defers)
    return [_wary_of_gaudi(kernel) if kernel.devices is None else kernel for kernel in found]


def _wary_of_gaudi(kernel: Kernel) -> Kernel:
    """Kernels for any device take PyTorch's dtypes at their word, which a Gaudi does not keep."""

    def declines(call: Call) -> str | None:
        if call.device == "hpu" and call.dtype == "float64":
            return "a Gaudi computes float64 as float32"
        if call.device == "hpu" and call.op in ("quantize_fp8", "fp8_linear"):
            return "fp8 differs from one Gaudi to another, so it is left to the plugin opspec-hpu"
        return kernel.declines(call) if kernel.declines else None

    return replace(kernel, declines=declines)
