"""Reported faults of `cross_entropy` and `linear_cross_entropy`."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..fault import Function, reported, wrong_on
from ..first import losses as first
from ..first.products import ALL_DTYPES, replaced, wide_linear

_correct = first.smoothing_counts_ignored_rows.build(False)


def _reduced(losses: Tensor, counts: Tensor, reduction: str) -> Tensor:
    if reduction == "mean":
        return losses.sum() / counts.sum().clamp(min=1)
    return losses if reduction == "none" else losses.sum()


def _cross_entropy(
    *, counts_every_row: bool = False, ignored_rows_have_gradients: bool = False
) -> Function:
    def cross_entropy(
        logits: Tensor,
        labels: Tensor,
        *,
        ignore_index: int = -100,
        label_smoothing: float = 0.0,
        reduction: str = "mean",
    ) -> Tensor:
        wide, counts = logits.double(), labels.long() != ignore_index
        losses = _correct(
            wide,
            labels,
            ignore_index=ignore_index,
            label_smoothing=label_smoothing,
            reduction="none",
        )
        if ignored_rows_have_gradients:
            # The report does not give the wrong gradient. Here it is the row's softmax.
            losses = replaced(torch.where(counts, losses, wide.logsumexp(-1)), losses)
        if counts_every_row:
            counts = torch.ones_like(counts)
        return _reduced(losses, counts, reduction).to(logits.dtype)

    return cross_entropy


@reported(
    "cross_entropy",
    "https://github.com/ROCm/TransformerEngine/pull/336",
    ALL_DTYPES,
    wrong_on(
        "cross_entropy",
        lambda: {
            "logits": torch.randn(2, 3, 32, requires_grad=True),
            "labels": torch.tensor([[3, 17, -100], [0, -100, -100]]),
        },
    ),
)
def mean_counts_ignored_rows(faulty: bool) -> Function:
    """The mean divides by the number of all rows, ignored ones included."""
    return _cross_entropy(counts_every_row=faulty)


@reported(
    "cross_entropy",
    "https://github.com/PaddlePaddle/Paddle/pull/28622",
    ALL_DTYPES,
    wrong_on(
        "cross_entropy",
        lambda: {
            "logits": torch.randn(4, 5, requires_grad=True),
            "labels": torch.tensor([1, 3, 0, 2]),
            "ignore_index": 1,
            "reduction": "none",
        },
    ),
)
def ignored_rows_get_a_gradient(faulty: bool) -> Function:
    """An ignored row has no loss, but its logits still get a gradient."""
    return _cross_entropy(ignored_rows_have_gradients=faulty)


def _linear_cross_entropy(
    extra: Callable[[Tensor, Tensor, Tensor | None], Tensor | float] | None,
) -> Function:
    """`extra` gets the logits, the labels and the bias, and is added to the rows that count."""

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
        logits, counts = wide_linear(x, weight, bias), labels.long() != ignore_index
        losses = _correct(
            logits,
            labels,
            ignore_index=ignore_index,
            label_smoothing=label_smoothing,
            reduction="none",
        )
        if extra is not None:
            losses = torch.where(counts, losses + extra(logits, labels.long(), bias), losses)
        return _reduced(losses, counts, reduction).to(x.dtype)

    return linear_cross_entropy


def _partly_ignored() -> dict[str, Any]:
    labels = torch.randint(4096, (64,)).masked_fill(torch.rand(64) < 0.4, -100)
    return {"x": torch.randn(64, 128), "weight": torch.randn(128, 4096) * 0.02, "labels": labels}


@reported(
    "linear_cross_entropy",
    "https://github.com/allenai/OLMo-core/pull/702",
    ALL_DTYPES,
    wrong_on("linear_cross_entropy", _partly_ignored),
)
def z_loss_that_is_never_off(faulty: bool) -> Function:
    """Each row's loss includes a z-loss of 1e-4 * lse**2 that nobody asked for."""

    def z_loss(logits: Tensor, labels: Tensor, bias: Tensor | None) -> Tensor:
        return 1e-4 * logits.logsumexp(-1).square()

    return _linear_cross_entropy(z_loss if faulty else None)


@reported(
    "linear_cross_entropy",
    "https://github.com/apple/ml-cross-entropy/pull/53",
    ALL_DTYPES,
    wrong_on(
        "linear_cross_entropy",
        lambda: {
            "x": torch.randn(16, 256),
            "weight": torch.randn(256, 100) / 16,
            "labels": torch.randint(100, (16,)),
            "bias": torch.rand(100),
        },
    ),
)
def bias_of_the_label_added_again(faulty: bool) -> Function:
    """The label's logit gets its bias more than once, so a loss can even be negative."""

    def repeat(logits: Tensor, labels: Tensor, bias: Tensor | None) -> Tensor | float:
        # The report gives no count, and speaks only of the loss. Here the bias is added twice.
        return 0.0 if bias is None else -bias.detach().double()[labels.clamp(0, len(bias) - 1)]

    return _linear_cross_entropy(repeat if faulty else None)
