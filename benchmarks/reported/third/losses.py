"""Reported faults of `cross_entropy` and `linear_cross_entropy`."""

from typing import Any

import torch
from torch import Tensor

from ..fault import Function, reported, wrong_on
from ..first.losses import _cross_entropy, _loss
from ..first.products import ALL_DTYPES, read_densely, replaced, wide_linear


@reported(
    "cross_entropy",
    "https://github.com/pytorch/pytorch/issues/85791",
    ["float16"],
    wrong_on(
        "cross_entropy",
        lambda: {  # The report's rows, with as few classes as still overflow.
            "logits": torch.rand(20, 1025, 32).half(),
            "labels": torch.randint(32, (20, 1025)),
        },
    ),
)
def batched_mean_sums_in_float16(faulty: bool) -> Function:
    """With two leading axes or more, the losses' sum overflows float16 before it is divided."""

    def loss(
        logits: Tensor, labels: Tensor, ignore_index: int, smoothing: float, reduction: str
    ) -> Tensor:
        result = _loss(logits, labels, ignore_index, smoothing, reduction)
        if reduction == "mean" and logits.ndim > 2 and logits.dtype == torch.float16:
            total = (result * (labels.long() != ignore_index).sum()).half()
            result = replaced(result, torch.where(total.isinf(), total.double(), result))
        return result

    return _cross_entropy(loss if faulty else _loss)


def _one_position_of_each_item() -> dict[str, Any]:
    labels = torch.tensor([[0, 0, 0, 0], [5, 5, 5, 5]])
    return {"logits": torch.randn(2, 10, 4)[:, :, 0], "labels": labels[:, 0]}


@reported(
    "cross_entropy",
    "https://github.com/pytorch/pytorch/issues/67167",
    ALL_DTYPES,
    wrong_on("cross_entropy", _one_position_of_each_item),
)
def strided_labels_are_read_as_dense(faulty: bool) -> Function:
    """Labels that are not contiguous are read as if they were."""

    def loss(logits: Tensor, labels: Tensor, *rest: Any) -> Tensor:
        # The report slices both arguments. PyTorch's report 72120 blames the labels.
        return _loss(logits, labels if labels.is_contiguous() else read_densely(labels), *rest)

    return _cross_entropy(loss if faulty else _loss)


@reported(
    "cross_entropy",
    "https://github.com/linkedin/Liger-Kernel/issues/272",
    ALL_DTYPES,
    wrong_on(
        "cross_entropy",
        lambda: {
            "logits": torch.randn(8, 16, requires_grad=True),
            "labels": torch.randint(16, (8,)),
        },
    ),
)
def gradient_overwrites_the_logits(faulty: bool) -> Function:
    """The forward pass stores the gradient in the logits, and autograd does not notice."""

    def loss(logits: Tensor, *rest: Any) -> Tensor:
        result = _loss(logits.clone(), *rest)
        if result.requires_grad and logits.is_contiguous():
            (gradient,) = torch.autograd.grad(result.sum(), logits, retain_graph=True)
            logits.data.copy_(gradient)
        return result

    return _cross_entropy(loss if faulty else _loss)


@reported(
    "linear_cross_entropy",
    "https://github.com/linkedin/Liger-Kernel/issues/243",
    ALL_DTYPES,
    wrong_on(
        "linear_cross_entropy",
        lambda: {
            "x": torch.randn(8, 16),
            "weight": torch.randn(16, 32),
            "labels": torch.randint(32, (8,)),
            "label_smoothing": 0.1,
        },
    ),
)
def smoothing_never_reaches_the_kernel(faulty: bool) -> Function:
    """The wrapper takes `label_smoothing` but does not pass it on."""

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
        logits, smoothing = wide_linear(x, weight, bias), 0.0 if faulty else label_smoothing
        return _loss(logits, labels, ignore_index, smoothing, reduction).to(x.dtype)

    return linear_cross_entropy
