import functools

import torch
from habana_frameworks.torch.hpex.normalization import FusedRMSNorm
from torch import Tensor

from opspec_hpu.device import fused_kernel
from opspec_torch.autograd import twice_differentiable


def rms_norm(x: Tensor, weight: Tensor | None = None, *, eps: float, offset: float) -> Tensor:
    width = x.shape[-1]
    gain = x.new_ones(width) if weight is None else weight
    if offset != 0:
        gain = gain.float() + offset
    # The bridge takes one dtype. It is the weight's, so that a float32 gradient is not rounded.
    dtype = x.dtype if weight is None else weight.dtype
    rows, gain = x.reshape(1, -1, width).to(dtype), gain.to(dtype)
    y = FusedRMSNorm.apply(rows, gain, eps)
    y = twice_differentiable(y, functools.partial(_plain, eps=eps), (rows, gain))
    return y.reshape(x.shape).to(x.dtype)


def _plain(x: Tensor, gain: Tensor, eps: float) -> Tensor:
    wide = x.float()
    return (wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + eps) * gain).to(x.dtype)


KERNEL = fused_kernel("rms_norm", rms_norm)
