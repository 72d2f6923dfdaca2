"""Reported faults of softmax kernels."""

import torch
from torch import Tensor

from ..fault import Function, reported, wrong_on
from ..first import softmax as first
from ..first.attention_parts import masked, peak, wide, with_backward
from ..first.products import ALL_DTYPES

_softmax = first.nan_row_is_zeros.build(False)
_masked_softmax = first.hidden_row_is_uniform.build(False)


def _normalised(powers: Tensor, scores: Tensor) -> Tensor:
    """Only a hidden row is spared the division."""
    return powers / powers.sum(-1, keepdim=True).masked_fill(peak(scores).isneginf(), 1)


@reported(
    "softmax",
    "https://github.com/FluxML/NNlib.jl/pull/43",
    ALL_DTYPES,
    wrong_on("softmax", lambda: {"x": torch.tensor([-10000.0, -10000.0])}),
)
def maximum_starts_at_zero(faulty: bool) -> Function:
    """The shift is never negative, so a row of very negative scores underflows to 0 / 0."""

    def softmax(x: Tensor, axis: int = -1) -> Tensor:
        if not faulty:
            return _softmax(x, axis)
        scores = wide(x).movedim(axis, -1)
        powers = torch.exp(scores - peak(scores).clamp(min=0))
        return _normalised(powers, scores).movedim(-1, axis).to(x.dtype)

    return softmax


@reported(
    "softmax",
    "https://github.com/NVIDIA/FasterTransformer/issues/43",
    ALL_DTYPES,
    # The report names a model, not an input.
    wrong_on("softmax", lambda: {"x": torch.randn(1, 2, 32, 32) * 64}),
)
def maximum_is_not_subtracted(faulty: bool) -> Function:
    """The scores are exponentiated as they are, in float32, so a large one gives NaN."""

    def softmax(x: Tensor, mask: Tensor | None = None, scale: float = 1.0) -> Tensor:
        if not faulty:
            return _masked_softmax(x, mask, scale)
        scores = masked(wide(x) * scale, mask)
        return _normalised(scores.exp(), scores).to(x.dtype)

    return softmax


@reported(
    "softmax",
    "https://github.com/nntrainer/nntrainer/pull/430",
    ALL_DTYPES,
    wrong_on("softmax", lambda: {"x": torch.randn(1, 2, 3, 10)}),
)
def all_axes_are_normalised_together(faulty: bool) -> Function:
    """The whole array sums to 1, where each row should."""

    def softmax(x: Tensor) -> Tensor:
        return _softmax(x.flatten()).view(x.shape) if faulty else _softmax(x)

    return softmax


@reported(
    "softmax",
    "https://github.com/pjreddie/darknet/pull/96",
    ALL_DTYPES,
    wrong_on("softmax", lambda: {"x": torch.randn(4, 10, requires_grad=True)}),
)
def cotangent_is_copied_through(faulty: bool) -> Function:
    """The backward pass returns the cotangent as the gradient."""

    def softmax(x: Tensor) -> Tensor:
        y = _softmax(x)
        return with_backward(y, [x], lambda dy: [dy]) if faulty else y

    return softmax
