"""PyTorch's matmul precision flags: TF32, and reduced-precision reductions in 16 bits."""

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
    """If float32 matmuls on this kind of device use TF32 or bfloat16, how to turn that off."""
    precision = _FLAGS[device].fp32_precision if device in _FLAGS else "ieee"
    if precision in _EXACT or (device == "cpu" and not cpu_multiplies_in(precision)):
        return None
    return 'call torch.set_float32_matmul_precision("highest")'


def reduction_caveat(call: Call) -> str | None:
    """The caveat of a kernel that gives 16-bit operands to cuBLAS."""
    return _reduction_caveat(call.dtype) if call.device == "cuda" else None


@constant_when_traced
def _reduction_caveat(dtype: str) -> str | None:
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
    with _exact_operands(), _full_precision_sums():
        yield


@contextmanager
def _full_precision_sums() -> Iterator[None]:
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
    """Set the legacy matmul precision too: PyTorch raises if it disagrees with these flags."""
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
            flag.fp32_precision = "none"  # Inherit from the parent flag again, if it did before.
            if flag.fp32_precision != before[device]:
                flag.fp32_precision = before[device]
