import torch
from torch import Tensor

from opspec_torch.native import as_dtype, native_kernel, widened

_FORMATS = {"e4m3": (torch.float8_e4m3fn, 448.0), "e5m2": (torch.float8_e5m2, 57344.0)}


def quantize_fp8(x: Tensor, scale: float | Tensor, *, format: str) -> tuple[Tensor, Tensor]:
    (dtype, largest), x = _FORMATS[format], x.detach()
    if isinstance(scale, Tensor):
        scale = scale.detach()
    amax = x.abs().amax() if x.numel() > 0 else x.sum()
    # The cast to e5m2 overflows to infinity.
    product = as_dtype(widened(x) * scale, torch.float32).clamp(-largest, largest)
    return product.to(dtype), as_dtype(amax, torch.float32)


KERNEL = native_kernel("quantize_fp8", quantize_fp8)
