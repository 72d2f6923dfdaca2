"""Softmax, and `scaled_dot_product_attention`."""

import math

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from opspec import Call
from opspec_torch.stock.binding import stock_kernel


def softmax(
    x: Tensor,
    *,
    mask: Tensor | None = None,
    bias: Tensor | None = None,
    scale: float = 1.0,
    axis: int = -1,
) -> Tensor:
    scores = x if scale == 1 else x * scale
    if bias is not None:
        scores = scores + bias
    if mask is not None:
        scores = scores.masked_fill(~mask, -math.inf) if mask.dtype == torch.bool else scores + mask
    return torch.softmax(scores, axis).to(x.dtype)


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    mask: Tensor | None = None,
    bias: Tensor | None = None,
    causal: bool | str = False,
    scale: float | None = None,
    dropout: float = 0.0,
) -> Tensor:
    mask = bias if mask is None else mask
    return scaled_dot_product_attention(
        q,
        k,
        v,
        None if mask is None else mask[(None,) * (4 - mask.ndim)],
        dropout_p=dropout,
        is_causal=bool(causal),
        scale=scale,
        enable_gqa=k.shape[1] != q.shape[1],
    )


def declines(call: Call) -> str | None:
    if call["causal"] == "bottom_right":
        return "is_causal aligns to the top left"
    if (call["mask"] is not None) + (call["bias"] is not None) + bool(call["causal"]) > 1:
        return "it takes one of a mask, a bias and is_causal"
    return None


KERNELS = [
    stock_kernel("softmax", "softmax", softmax),
    stock_kernel("attention", "sdpa", attention, declines),
]
