"""Reported faults of `cross_entropy` and `linear_cross_entropy`."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..fault import Function, reported, wrong_on
from .products import ALL_DTYPES, as_rows, read_densely, read_memory, replaced, wide_linear


class _Backward(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, change: Callable[[Tensor], Tensor]) -> Tensor:
        ctx.change = change
        return x.clone()

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor, None]:
        return ctx.change(dy), None


def _with_cotangent(x: Tensor, change: Callable[[Tensor], Tensor]) -> Tensor:
    """`x`, whose cotangent goes through `change`."""
    result: Tensor = _Backward.apply(x, change)  # type: ignore[no-untyped-call]
    return result


def _loss(
    logits: Tensor, labels: Tensor, ignore_index: int, smoothing: float, reduction: str
) -> Tensor:
    """The correct loss, in float64."""
    labels, classes = labels.long(), logits.shape[-1]
    log_p = logits.double().log_softmax(-1)
    losses = -log_p.gather(-1, labels.clamp(0, classes - 1)[..., None])[..., 0]
    if smoothing > 0:
        losses = (1 - smoothing) * losses - smoothing * log_p.mean(-1)
    losses = losses.masked_fill((labels < 0) | (labels >= classes), math.nan)
    losses = losses.masked_fill(labels == ignore_index, 0.0)
    if reduction == "mean":
        return losses.sum() / (labels != ignore_index).sum().clamp(min=1)
    return losses if reduction == "none" else losses.sum()


def _cross_entropy(loss: Callable[[Tensor, Tensor, int, float, str], Tensor]) -> Function:
    def cross_entropy(
        logits: Tensor,
        labels: Tensor,
        *,
        ignore_index: int = -100,
        label_smoothing: float = 0.0,
        reduction: str = "mean",
    ) -> Tensor:
        return loss(logits, labels, ignore_index, label_smoothing, reduction).to(logits.dtype)

    return cross_entropy


@reported(
    "cross_entropy",
    "https://github.com/pytorch/pytorch/issues/73205",
    ALL_DTYPES,
    wrong_on(
        "cross_entropy",
        lambda: {
            "logits": torch.randn(6, 10),
            "labels": torch.tensor([3, -100, 0, 7, -100, 9]),
            "label_smoothing": 0.2,
        },
    ),
)
def smoothing_counts_ignored_rows(faulty: bool) -> Function:
    """The uniform part of a smoothed loss takes in the ignored rows too."""

    def loss(
        logits: Tensor, labels: Tensor, ignore_index: int, smoothing: float, reduction: str
    ) -> Tensor:
        if smoothing == 0:
            return _loss(logits, labels, ignore_index, smoothing, reduction)
        uniform = _loss(logits, torch.zeros_like(labels), -1, 1.0, reduction)
        one_hot = _loss(logits, labels, ignore_index, 0.0, reduction)
        return (1 - smoothing) * one_hot + smoothing * uniform

    return _cross_entropy(loss if faulty else _loss)


def _one_finite_logit() -> dict[str, Any]:
    logits = torch.full((1, 100000), -math.inf)
    logits[0, 50000] = 10
    return {"logits": logits, "labels": torch.tensor([50000]), "reduction": "none"}


@reported(
    "cross_entropy",
    "https://github.com/Dao-AILab/flash-attention/issues/1930",
    ALL_DTYPES,
    wrong_on("cross_entropy", _one_finite_logit),
)
def first_tile_of_logits_all_masked(faulty: bool) -> Function:
    """A row's loss is NaN if its first tile of classes holds nothing but -inf."""
    tile = 16384  # The kernel's largest tile. The report blames the tiling, but gives no size.

    def loss(logits: Tensor, *rest: Any) -> Tensor:
        # The running sum is rescaled by exp(-inf - -inf), and stays NaN.
        is_lost = logits[..., :tile].isneginf().all(-1, keepdim=True)
        is_lost &= (rest[0].long() != rest[1])[..., None]
        return _loss(logits + torch.where(is_lost, math.nan, 0.0), *rest)

    return _cross_entropy(loss if faulty else _loss)


@reported(
    "cross_entropy",
    "https://github.com/NVIDIA/TransformerEngine/issues/2734",
    ALL_DTYPES,
    wrong_on(
        "cross_entropy",
        lambda: {
            "logits": torch.randn(4, 2, 8).transpose(0, 1),
            "labels": torch.randint(8, (2, 4)),
            "reduction": "none",
        },
    ),
)
def one_row_stride_for_all_leading_axes(faulty: bool) -> Function:
    """Logits whose classes are adjacent are not copied, and all rows are found by stride(-2)."""

    def loss(logits: Tensor, *rest: Any) -> Tensor:
        if logits.ndim > 2 and logits.stride(-1) == 1 and not logits.is_contiguous():
            starts = torch.arange(math.prod(logits.shape[:-1])) * logits.stride(-2)
            offsets = starts[:, None] + torch.arange(logits.shape[-1])
            logits = replaced(logits, read_memory(logits, offsets).view(logits.shape))
        return _loss(logits, *rest)

    return _cross_entropy(loss if faulty else _loss)


def _wrong_after_a_sum(kernel: Function) -> bool:
    logits, labels = torch.randn(64, 2, 32, requires_grad=True), torch.randint(32, (64, 2))
    (found,) = torch.autograd.grad(kernel(logits, labels, reduction="none").sum(), logits)
    expected = logits.softmax(-1) - torch.nn.functional.one_hot(labels, 32)
    return not torch.allclose(found, expected, atol=1e-5)


@reported(
    "cross_entropy",
    "https://github.com/ROCm/TransformerEngine/pull/623",
    ALL_DTYPES,
    _wrong_after_a_sum,
)
def row_cotangents_read_as_dense(faulty: bool) -> Function:
    """The backward pass ignores the strides of the cotangents, and overruns broadcast ones."""

    def loss(logits: Tensor, *rest: Any) -> Tensor:
        result = _loss(logits, *rest).to(logits.dtype)
        if result.numel() <= 1:
            return result
        return _with_cotangent(result, lambda dloss: read_densely(dloss, beyond=math.nan))

    return _cross_entropy(loss if faulty else _loss)


def _linear_cross_entropy(
    project: Callable[[Tensor, Tensor, Tensor | None], Tensor] = wide_linear,
    finish: Callable[[Tensor], Tensor] = lambda loss: loss,
) -> Function:
    def linear_cross_entropy(
        x: Tensor,
        weight: Tensor,
        labels: Tensor,
        *,
        bias: Tensor | None = None,
        ignore_index: int = -100,
        label_smoothing: float = 0.0,
        reduction: str = "mean",
    ) -> Tensor:
        loss = _loss(project(x, weight, bias), labels, ignore_index, label_smoothing, reduction)
        return finish(loss.to(x.dtype))

    return linear_cross_entropy


@reported(
    "linear_cross_entropy",
    "https://github.com/linkedin/Liger-Kernel/pull/1298",
    ALL_DTYPES,
    wrong_on(
        "linear_cross_entropy",
        lambda: {
            "x": torch.randn(8, 10, requires_grad=True),
            "weight": torch.randn(10, 15, requires_grad=True),
            "labels": torch.randint(15, (8,)),
            "bias": torch.randn(15, requires_grad=True),
            "reduction": "none",
        },
    ),
)
def first_cotangent_for_every_row(faulty: bool) -> Function:
    """Without a reduction, every row's gradient is weighted by the first row's cotangent."""

    def first(dloss: Tensor) -> Tensor:
        return dloss.flatten()[0].expand_as(dloss) if dloss.numel() else dloss

    if not faulty:
        return _linear_cross_entropy()
    return _linear_cross_entropy(finish=lambda loss: _with_cotangent(loss, first))


class _ChunkedProduct(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(rows, weight)
        return rows.double() @ weight.double()

    @staticmethod
    def backward(ctx: Any, dlogits: Tensor) -> tuple[Tensor, Tensor]:
        rows, weight = ctx.saved_tensors
        width, classes = weight.shape
        # The report gives no rule for the chunks. Liger's makes their logits as large as `x`.
        least = math.ceil(len(rows) / math.ceil(classes / max(width, 1)))
        size = 1 << max(least - 1, 0).bit_length()
        dweight = torch.zeros_like(weight)
        for chunk, dchunk in zip(torch.split(rows, size), torch.split(dlogits, size), strict=True):
            dweight = torch.addmm(dweight.double(), chunk.double().T, dchunk).to(weight.dtype)
        return dlogits @ weight.double().T, dweight


@reported(
    "linear_cross_entropy",
    "https://github.com/linkedin/Liger-Kernel/pull/1391",
    ["bfloat16"],
    wrong_on(
        "linear_cross_entropy",
        lambda: {  # 1024 chunks, the most that the report measures.
            "x": torch.randn(1024, 2).bfloat16(),
            "weight": (torch.randn(2, 2048) / 2).bfloat16().requires_grad_(),
            "labels": torch.randint(2048, (1024,)),
        },
    ),
)
def weight_gradient_rounded_after_each_chunk(faulty: bool) -> Function:
    """The weight's gradient is summed over chunks of rows in the weight's own dtype."""

    def project(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        apply: Callable[..., Tensor] = _ChunkedProduct.apply
        logits = apply(as_rows(x), weight).reshape(*x.shape[:-1], weight.shape[1])
        return logits if bias is None else logits + bias.double()

    return _linear_cross_entropy(project if faulty else wide_linear)
