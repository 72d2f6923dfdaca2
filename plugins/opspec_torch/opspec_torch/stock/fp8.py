"""The casts to fp8."""

import torch
from torch import Tensor

from opspec import Call
from opspec_torch.stock.binding import stock_kernel

_DTYPES = {"e4m3": torch.float8_e4m3fn, "e5m2": torch.float8_e5m2}


def quantize_fp8(x: Tensor, scale: float | Tensor, *, format: str) -> tuple[Tensor, Tensor]:
    return (x.float() * scale).to(_DTYPES[format]), x.abs().max().float()


def declines(call: Call) -> str | None:
    return "an empty tensor has no maximum" if call["x"].size == 0 else None


KERNELS = [stock_kernel("quantize_fp8", "cast", quantize_fp8, declines)]
