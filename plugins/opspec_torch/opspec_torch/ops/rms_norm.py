import torch
from torch import Tensor
from torch.nn import functional

from opspec import Call
from opspec_torch.native import as_dtype, native_kernel


def rms_norm(x: Tensor, weight: Tensor | None = None, *, eps: float, offset: float) -> Tensor:
    if weight is not None:
        if offset != 0:
            weight = weight.to(torch.promote_types(x.dtype, torch.float32)) + offset
        weight = as_dtype(weight, x.dtype)  # The fused kernel takes one dtype.
    return functional.rms_norm(x, x.shape[-1:], weight, eps)


def declines(call: Call) -> str | None:
    if call.device == "cpu" and "x" in call.needs_gradient:
        return "its gradient loses a term where x is huge"
    return None


KERNEL = native_kernel("rms_norm", rms_norm, declines)
