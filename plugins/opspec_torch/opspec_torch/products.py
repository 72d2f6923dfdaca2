"""The flags that let matrix products round: float32 operands, or the sums of 16-bit ones."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from opspec import Call
from opspec_torch.private_api import constant_when_traced, cpu_multiplies_in

_FLAGS: dict[str, Any] = {"cuda": torch.backends.cuda.matmul, "cpu": torch.backends.mkldnn.matmul}  # type: ignore[attr-defined]
_EXACT = ("none", "ieee")
_SUM_FLAGS = {
    "bfloat16": ("allow_bf16_reduced_precision_reduction",),
    "float16": ("allow_fp16_reduced_precision_reduction", "allow_fp16_accumulation"),
}


def rounding(device: str) -> str | None:
    """How to stop products on this kind of device from being rounded, if they are."""
    precision = _FLAGS[device].fp32_precision if device in _FLAGS else "ieee"
    if precision in _EXACT or (device == "cpu" and not cpu_multiplies_in(precision)):
        return None
    return 'call torch.set_float32_matmul_precision("highest")'


def narrow_sums(call: Call) -> str | None:
    """The caveat of a kernel that gives 16-bit operands to cuBLAS."""
    return _narrow_sums(call.dtype) if call.device == "cuda" else None


@constant_when_traced
def _narrow_sums(dtype: str) -> str | None:
    flags = [flag for flag in _SUM_FLAGS.get(dtype, ()) if getattr(_FLAGS["cuda"], flag)]
    if not flags:
        return None
    remedy = " and ".join(f"torch.backends.cuda.matmul.{flag} = False" for flag in flags)
    return (
        f"torch lets cuBLAS add parts of a {dtype} matrix product in {dtype}, so results may meet "
        f'only the relaxed precision class. Pass precision="relaxed" to accept that, or set '
        f"{remedy}."
    )


@contextmanager
def exact() -> Iterator[None]:
    with _exact_operands(), _wide_sums():
        yield


@contextmanager
def _wide_sums() -> Iterator[None]:
    allowed = [f for flags in _SUM_FLAGS.values() for f in flags if getattr(_FLAGS["cuda"], f)]
    for flag in allowed:
        setattr(_FLAGS["cuda"], flag, False)
    try:
        yield
    finally:
        for flag in allowed:
            setattr(_FLAGS["cuda"], flag, True)


@contextmanager
def _exact_operands() -> Iterator[None]:
    """PyTorch has an old setting beside these flags, and raises wherever they disagree."""
    before = {device: flag.fp32_precision for device, flag in _FLAGS.items()}
    for flag in _FLAGS.values():
        flag.fp32_precision = "ieee"
    old_setting = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("highest")
    try:
        yield
    finally:
        torch.set_float32_matmul_precision(old_setting)
        for device, flag in _FLAGS.items():
            flag.fp32_precision = "none"  # A flag that followed a wider one should go on doing so.
            if flag.fp32_precision != before[device]:
                flag.fp32_precision = before[device]
