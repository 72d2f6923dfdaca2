"""The casts to fp8."""

import torch
from torch import Tensor

from opspec import Call
from opspec.plugin import FP8_FORMATS
from opspec_torch.stock.binding import stock_kernel


def quantize_fp8(x: Tensor, scale: float | Tensor, *, format: str) -> tuple[Tensor, Tensor]:
    return (x.float() * scale).to(getattr(torch, FP8_FORMATS[format].dtype)), x.abs().max().float()


def declines(call: Call) -> str | None:
    return "an empty tensor has no maximum" if call["x"].size == 0 else None


KERNELS = [stock_kernel("quantize_fp8", "cast", quantize_fp8, declines)]
