"""The kernels of the backend `paddle`."""

from dataclasses import replace

from opspec import Call, Kernel
from opspec.plugin import framework_kernels
from opspec_paddle import native

# In elements. On x86-64, the SIMD kernels overtake the native ones near this size, and beat the
# references at every size.
_SMALLEST = 2**15


def kernels() -> list[Kernel]:
    found = framework_kernels("paddle", native.KERNELS, defers=_defers)
    return [replace(kernel, has_run_on=lambda device: device == "cpu") for kernel in found]


def _defers(call: Call) -> str | None:
    if _has_native(call) and next(iter(call.arrays.values())).size < _SMALLEST:
        return "the input is too small to repay the cost of the call"
    return None


def _has_native(call: Call) -> bool:
    if call.op == "dropout":
        return call["seed"] is None
    if call.op == "layer_norm":
        return native.declines_layer_norm(call) is None
    return call.op in ("gelu", "swiglu")
