"""Liger-Kernel's Triton kernels, each beside the PyTorch that it replaces."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, randn
from torch.nn import functional as F

from opspec_conformance import _interpreter

from .pair import Pair

EPS = 1e-6


def rms_norm(x: Tensor, weight: Tensor) -> Tensor:
    wide = x.float()
    return weight * (wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + EPS)).to(x.dtype)


def add_rms_norm(x: Tensor, residual: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    total = x + residual
    return rms_norm(total, weight), total


def layer_norm(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return F.layer_norm(x, x.shape[-1:], weight, bias, EPS)


def group_norm(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return F.group_norm(x, 2, weight, bias, EPS)


def rope(x: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, ...]:
    """`x` holds the queries. `cos` and `sin` are (1, length, depth / 2)."""

    def rotated(x: Tensor) -> Tensor:
        first, second = x.chunk(2, -1)
        return torch.cat([first * cos - second * sin, second * cos + first * sin], -1)

    return rotated(x), rotated(k)


def cross_entropy(x: Tensor, labels: Tensor) -> Tensor:
    return F.cross_entropy(x, labels)


def kl_div(x: Tensor, target: Tensor) -> Tensor:
    return F.kl_div(x.float(), target.float(), reduction="batchmean")


def linear_cross_entropy(x: Tensor, weight: Tensor, labels: Tensor) -> Tensor:
    return F.cross_entropy(F.linear(x, weight).float(), labels)


def pair(
    name: str, reference: Any, kernel: Any, *args: Tensor, keep: Sequence[str] = (), **keywords: Any
) -> Pair:
    """The rows are kept, since the interpreter takes minutes for thousands of them."""
    return Pair(name, reference, kernel, args, {"keep": ["x:0", *keep], **keywords})


def pairs(dtype: str) -> Iterator[Pair]:
    _interpreter.enable()
    from liger_kernel.transformers import functional as liger

    def liger_rope(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, ...]:
        return liger.liger_rope(q, k, cos.repeat(1, 1, 2), sin.repeat(1, 1, 2))

    def liger_group_norm(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        return liger.liger_group_norm(x, weight, bias, x.shape[1], 2, EPS)

    x, other, weight, bias = randn(6, 40), randn(6, 40), randn(40), randn(40)
    labels, angles = torch.tensor([3, 0, -100, 39, 7, 7]), 3 * randn(1, 5, 8)
    q, k = (randn(2, heads, 5, 16, requires_grad=True) for heads in (4, 2))
    yield pair(
        "rms_norm",
        rms_norm,
        partial(liger.liger_rms_norm, eps=EPS),
        x,
        weight,
        overwrites=["cotangent"],
    )
    yield pair(
        "fused_add_rms_norm",
        add_rms_norm,
        partial(liger.liger_fused_add_rms_norm, eps=EPS),
        x,
        other,
        weight,
        overwrites=["cotangent"],
    )
    yield pair("layer_norm", layer_norm, partial(liger.liger_layer_norm, eps=EPS), x, weight, bias)
    yield pair("group_norm", group_norm, liger_group_norm, randn(3, 6, 10), randn(6), randn(6))
    yield pair(
        "swiglu", lambda x, up: F.silu(x) * up, liger.liger_swiglu, x, other, overwrites=["x", "up"]
    )
    yield pair(
        "geglu",
        lambda x, up: F.gelu(x, approximate="tanh") * up,
        liger.liger_geglu,
        x,
        other,
        overwrites=["x", "up"],
    )
    yield pair("relu_squared", lambda x: x.relu().square(), liger.liger_relu_squared, x)
    yield pair("softmax", lambda x: x.softmax(-1), liger.liger_softmax, x)
    yield pair(
        "rope",
        rope,
        liger_rope,
        q,
        k,
        angles.cos(),
        angles.sin(),
        keep=["x:2"],
        overwrites=["x", "k", "cotangent"],
    )
    yield pair(
        "cross_entropy", cross_entropy, liger.liger_cross_entropy, x, labels, overwrites=["x"]
    )
    yield pair(
        "fused_linear_cross_entropy",
        linear_cross_entropy,
        liger.liger_fused_linear_cross_entropy,
        randn(6, 16),
        randn(40, 16) / 4,
        labels,
    )
    yield pair(
        "kl_div",
        kl_div,
        partial(liger.liger_kl_div, reduction="batchmean"),
        x.log_softmax(-1).requires_grad_(),
        other.softmax(-1),
    )
