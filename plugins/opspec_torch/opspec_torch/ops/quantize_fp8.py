import torch
from torch import Tensor

from opspec.plugin import FP8_FORMATS
from opspec_torch.native import as_dtype, native_kernel, widened


def quantize_fp8(x: Tensor, scale: float | Tensor, *, format: str) -> tuple[Tensor, Tensor]:
    to, x = FP8_FORMATS[format], x.detach()
    if isinstance(scale, Tensor):
        scale = scale.detach()
    amax = x.abs().amax() if x.numel() > 0 else x.sum()
    # The cast to e5m2 overflows to infinity.
    product = as_dtype(widened(x) * scale, torch.float32).clamp(to.lowest, to.largest)
    return product.to(getattr(torch, to.dtype)), as_dtype(amax, torch.float32)


KERNEL = native_kernel("quantize_fp8", quantize_fp8)
