"""The flags that let float32 matrix products round their operands, to TF32 or bfloat16."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

_FLAGS: dict[str, Any] = {"cuda": torch.backends.cuda.matmul, "cpu": torch.backends.mkldnn.matmul}  # type: ignore[attr-defined]
_EXACT = ("none", "ieee")


def rounding(device: str) -> str | None:
    """How to stop products on this kind of device from being rounded, if they are."""
    precision = _FLAGS[device].fp32_precision if device in _FLAGS else "ieee"
    if precision in _EXACT or (device == "cpu" and not _cpu_multiplies_in(precision)):
        return None
    return 'call torch.set_float32_matmul_precision("highest")'


def _cpu_multiplies_in(precision: str) -> bool:
    if precision == "bf16":
        return torch.ops.mkldnn._is_mkldnn_bf16_supported()
    return torch.cpu._is_amx_fp16_supported()


@contextmanager
def exact() -> Iterator[None]:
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
