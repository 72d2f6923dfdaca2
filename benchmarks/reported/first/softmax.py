"""Reported faults of softmax kernels."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from ..fault import Function, reported, wrong_on

ALL = ["float32", "bfloat16", "float16"]


def _weights(scores: Tensor, axis: int = -1) -> Tensor:
    """The right softmax, in float64."""
    hidden = (scores == -math.inf).all(axis, keepdim=True)
    return scores.double().masked_fill(hidden, 0).softmax(axis).masked_fill(hidden, 0)


def _is_innermost(x: Tensor, axis: int) -> bool:
    """Whether a kernel sees `x` as packed rows along `axis`."""
    return x.numel() > 0 and math.prod(x.shape[axis % x.ndim + 1 :]) == 1


def _one_hidden_row() -> dict[str, Any]:
    mask = torch.rand(2, 1, 8, 32) < 0.7
    mask[0, 0, 3] = False
    return {"x": torch.randn(2, 4, 8, 32).half().requires_grad_(), "mask": mask}


@reported(
    "softmax",
    "https://github.com/NVIDIA/apex/pull/1444",
    ["bfloat16", "float16"],
    wrong_on("softmax", _one_hidden_row),
)
def hidden_row_is_uniform(faulty: bool) -> Function:
    """A row that a boolean mask hides entirely gets uniform weights, and their gradients."""

    def softmax(x: Tensor, mask: Tensor | None = None, scale: float = 1.0) -> Tensor:
        scores = x.double() * scale
        if mask is None:
            return _weights(scores).to(x.dtype)
        if mask.dtype != torch.bool:
            return _weights(scores + mask).to(x.dtype)
        masked = torch.where(mask, scores, -math.inf)
        if faulty and x.element_size() == 2:
            hidden = ~mask.expand(x.shape).any(-1, keepdim=True)
            # The backward pass sees only the weights, so it takes the row for a visible one.
            level = torch.where(scores.isfinite(), scores - scores.detach(), 0.0)
            masked = torch.where(hidden, level, masked)
        return _weights(masked).to(x.dtype)

    return softmax


def _top_k_logits() -> dict[str, Any]:
    x = torch.randn(4, 32000)
    return {"x": x.masked_fill(x < x.topk(10).values[:, -1:], -math.inf)}


@reported(
    "softmax",
    "https://github.com/flashinfer-ai/flashinfer/pull/1178",
    ALL,
    wrong_on("softmax", _top_k_logits),
)
def slice_of_minus_infinity_is_nan(faulty: bool) -> Function:
    """A row becomes NaN if one block's slice of it holds nothing but -inf."""

    def softmax(x: Tensor, scale: float = 1.0) -> Tensor:
        scores = x.double() * scale
        y = _weights(scores)
        if faulty and x.numel():
            # The report gives no size. This is 1024 threads with one 16-byte load each.
            size = min(1024 * math.gcd(4, x.shape[-1]), x.shape[-1])
            padded = pad(scores.detach(), (0, -x.shape[-1] % size), value=-math.inf)
            peaks = padded.reshape(*x.shape[:-1], -1, size).amax(-1)
            y = y.masked_fill((peaks == -math.inf).any(-1, keepdim=True), math.nan)
        return y.to(x.dtype)

    return softmax


@reported(
    "softmax",
    "https://github.com/pytorch/pytorch/pull/36485",
    ["float32"],
    wrong_on("softmax", lambda: {"x": torch.rand(4, 65537), "axis": 1}),
)
def unaligned_row_keeps_stale_tail(faulty: bool) -> Function:
    """A row of over 1024 that starts k places past a 16-byte line has its last k unwritten."""

    def softmax(x: Tensor, axis: int = -1) -> Tensor:
        y = _weights(x, axis).to(x.dtype)
        width = x.shape[axis]
        if faulty and x.dtype == torch.float32 and width > 1024 and _is_innermost(x, axis):
            rows = y.reshape(-1, width)
            shift = torch.arange(len(rows))[:, None] * width % 4
            stale = torch.rand(len(rows), 1, generator=torch.Generator().manual_seed(0))
            y = torch.where(torch.arange(width) >= width - shift, stale, rows).reshape(x.shape)
        return y

    return softmax


@reported(
    "softmax",
    "https://github.com/pytorch/pytorch/issues/147284",
    ["float64"],
    wrong_on("softmax", lambda: {"x": torch.zeros(2, 781, dtype=torch.float64), "axis": 1}),
)
def odd_float64_rows_miss_one(faulty: bool) -> Function:
    """In float64, at most odd widths between 512 and 1024, every second row does not sum to 1."""

    def softmax(x: Tensor, axis: int = -1) -> Tensor:
        y = _weights(x, axis)
        width = x.shape[axis]
        affected = 512 < width < 1024 and width % 2 == 1 and width % 32 != 31
        if faulty and x.dtype == torch.float64 and affected and _is_innermost(x, axis):
            # The report gives only the symptom. Here the last, partial warp is not summed.
            rows = y.reshape(-1, width)
            total = rows[:, : width - width % 32].sum(-1, keepdim=True)
            unaligned = torch.arange(len(rows))[:, None] % 2 == 1
            y = (rows / torch.where(unaligned & (total > 0), total, 1.0)).reshape(x.shape)
        return y.to(x.dtype)

    return softmax


def _one_nan() -> dict[str, Any]:
    x = torch.randn(1, 1, 1, 64)
    x[..., 5] = math.nan
    return {"x": x}


@reported(
    "softmax",
    "https://github.com/tenstorrent/tt-metal/issues/56056",
    ["float32", "bfloat16"],
    wrong_on("softmax", _one_nan),
)
def nan_row_is_zeros(faulty: bool) -> Function:
    """A row with a NaN or +inf comes out as zeros, and a row of -inf as uniform weights."""

    def softmax(x: Tensor, axis: int = -1) -> Tensor:
        y = _weights(x, axis)
        if faulty and x.dtype in (torch.float32, torch.bfloat16) and x.numel():
            hidden = (x == -math.inf).all(axis, keepdim=True)
            y = y.masked_fill(y.isnan(), 0).masked_fill(hidden, 1 / x.shape[axis])
        return y.to(x.dtype)

    return softmax
