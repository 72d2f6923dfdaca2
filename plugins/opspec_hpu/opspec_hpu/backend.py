"""The kernels of the backend `hpu`."""

from dataclasses import replace

from habana_frameworks.torch import hpu

from opspec import Call, Kernel
from opspec.plugin import Unavailable, compose_mha, fallback_kernels
from opspec_hpu.device import lacks_format, on_gaudi
from opspec_hpu.ops import adamw, attention, fp8_linear, quantize_fp8, rms_norm, rotary, softmax
from opspec_torch.ops import linear

_FUSED = (adamw, attention, fp8_linear, quantize_fp8, rms_norm, rotary, softmax)


def kernels() -> list[Kernel]:
    if not hpu.is_available():
        raise Unavailable("the bridge finds no Gaudi. Check the driver with `hl-smi`.")
    fused = [module.KERNEL for module in _FUSED]
    mha = compose_mha(attention.KERNEL, on_gaudi(linear.KERNEL))
    found = [*fused, mha, *map(_reference, fallback_kernels("torch"))]
    return [replace(kernel, has_run_on=lambda device: False) for kernel in found]


def _reference(kernel: Kernel) -> Kernel:
    def declines(call: Call) -> str | None:
        return lacks_format(call) or (kernel.declines(call) if kernel.declines else None)

    return on_gaudi(replace(kernel, declines=declines))
