"""The kernels of the backend `torch`, best first."""

from dataclasses import replace

from opspec import Call, Kernel
from opspec.plugin import framework_kernels
from opspec_torch.crossover import defers
from opspec_torch.devices import device_objection, is_cpu_or_nvidia
from opspec_torch.native import NATIVE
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
from opspec_torch.sharding import taking_dtensors
from opspec_torch.triton import deferring_kernels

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
    own = [*deferring_kernels(), *(module.KERNEL for module in _NATIVE)]
    found = framework_kernels("torch", own, defers=defers)
    return [_on_any_device(kernel) if kernel.devices is None else kernel for kernel in found]


def _on_any_device(kernel: Kernel) -> Kernel:
    def declines(call: Call) -> str | None:
        reason = None if call.device == "cpu" else device_objection(call, kernel.name == NATIVE)
        return reason or (kernel.declines(call) if kernel.declines else None)

    return replace(taking_dtensors(kernel), declines=declines, has_run_on=is_cpu_or_nvidia)
