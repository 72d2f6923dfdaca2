"""What each generation of Gaudi can compute, and what every kernel here has in common."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import habana_frameworks.torch.core  # noqa: F401  Registers the device and `torch.ops.hpu`.
import torch
from habana_frameworks.torch import hpu

from opspec import Call, Kernel
from opspec_hpu.private_api import IS_LAZY, constant_when_compiled
from opspec_torch import modes
from opspec_torch.devices import FP8_OPERATORS, fp8_dtypes

DTYPES = ("float32", "bfloat16", "float16")  # The bridge takes float64, and computes in float32.


@constant_when_compiled
def model() -> str:
    """Such as "GAUDI2". This locks other processes out of a card, so never call it on import."""
    return hpu.get_device_name().upper()


def has_narrow_e4m3() -> bool:
    """Whether `torch.float8_e4m3fn` names a format that ends at 240, and not at 448."""
    return model().startswith("GAUDI2")


def lacks_fp8(call: Call) -> str | None:
    return "fp8 needs Gaudi2 or later" if model() == "GAUDI" else None


def lacks_format(call: Call) -> str | None:
    """The decline rule of a kernel that stores the contract's fp8 in the device's own formats."""
    if call.op in FP8_OPERATORS:
        has_e4m3 = call["format"] != "e5m2"
    elif dtypes := fp8_dtypes(call):
        has_e4m3 = "float8_e4m3fn" in dtypes
    else:
        return None
    if has_e4m3 and has_narrow_e4m3():
        return "e4m3 ends at 240 on Gaudi2, and at 448 in the contract"
    return lacks_fp8(call)


def on_gaudi(kernel: Kernel) -> Kernel:
    """`kernel`, for the device "hpu" and the dtypes that it really has."""

    def declines(call: Call) -> str | None:
        if call.dtype == "float16" and model() == "GAUDI":
            return "float16 needs Gaudi2 or later"
        return kernel.declines(call) if kernel.declines else None

    return replace(kernel, devices=["hpu"], dtypes=DTYPES, declines=declines)


def fused_kernel(
    op: str,
    function: Callable[..., Any],
    declines: Callable[[Call], str | None] | None = None,
    **fields: Any,
) -> Kernel:
    """A kernel made of the bridge's operators. It outranks PyTorch's own."""

    def declines_fused(call: Call) -> str | None:
        if modes.in_transform() or modes.in_forward_mode():
            return "the bridge's operators have no rules for torch.func or forward mode"
        if IS_LAZY and torch.compiler.is_compiling():
            return "torch.compile needs the bridge's eager mode, PT_HPU_LAZY_MODE=0"
        if op != "adamw" and any(array.size == 0 for array in call.arrays.values()):
            return "an input is empty"
        return declines(call) if declines else None

    fields |= {"name": "fused", "priority": 10, "declines": declines_fused}
    kernel = Kernel(op, function, framework="torch", devices=["hpu"], dtypes=DTYPES, **fields)
    return on_gaudi(kernel)
