"""Softmax, `scaled_dot_product_attention` and `nn.MultiHeadAttention`."""

import math

import paddle
from paddle import Tensor, nn
from paddle.nn import functional

from opspec import Call, MhaWeights
from opspec_paddle.native import stock_kernel

_PROJECTIONS = ("q_proj", "k_proj", "v_proj", "out_proj")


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
        is_boolean = mask.dtype == paddle.bool
        scores = paddle.masked_fill(scores, ~mask, -math.inf) if is_boolean else scores + mask
    return functional.softmax(scores, axis)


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
    q, k, v = (x.transpose((0, 2, 1, 3)) for x in (q, k, v))
    output = functional.scaled_dot_product_attention(
        q, k, v, bias if mask is None else mask, dropout, bool(causal), scale=scale
    )
    return output.transpose((0, 2, 1, 3))


def declines_attention(call: Call) -> str | None:
    if call["causal"] == "bottom_right":
        return "is_causal aligns to the top left"
    if call["mask"] is not None and call["bias"] is not None:
        return "it takes a mask or a bias"
    return None


def mha(
    x: Tensor,
    weights: MhaWeights,
    *,
    heads: int,
    context: Tensor | None = None,
    mask: Tensor | None = None,
    bias: Tensor | None = None,
    dropout: float = 0.0,
) -> Tensor:
    context = x if context is None else context
    key_width = context.shape[2]
    with paddle.LazyGuard():  # Its own parameters are replaced, so they need no values.
        layer = nn.MultiHeadAttention(x.shape[2], heads, dropout, key_width, key_width)
    for name, weight, added in zip(_PROJECTIONS, weights[:4], weights[4:], strict=True):
        vars(getattr(layer, name)).update(weight=weight, bias=added)
    return layer(x, context, context, bias if mask is None else mask)


def declines_mha(call: Call) -> str | None:
    if not paddle.in_dynamic_mode():
        return "a layer is built before its graph"
    if any(weight.shape[1] != call["x"].shape[2] for weight in call["weights"][:4]):
        return "each of its maps gives the width of x"
    return declines_attention(call)


KERNELS = [
    stock_kernel("softmax", softmax, name="softmax"),
    stock_kernel("attention", attention, name="sdpa", declines=declines_attention),
    stock_kernel("mha", mha, name="layer", declines=declines_mha),
]
