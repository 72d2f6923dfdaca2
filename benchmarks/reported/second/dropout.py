"""Reported faults of `dropout`."""

from typing import Any

import torch
from torch import Tensor

from ..fault import Function, reported
from ..first import dropout as first
from ..first.products import ALL_DTYPES

_correct = first.channels_last_with_gaps_is_permuted.build(False)


class _Redrawn(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, rate: float) -> Any:
        ctx.rate = rate
        return _correct(x, rate=rate)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor, None]:
        return _correct(dy, rate=ctx.rate), None


def _gradient_has_another_mask(kernel: Function) -> bool:
    x = torch.ones(16, 16, requires_grad=True)
    y = kernel(x, rate=0.5)
    (dx,) = torch.autograd.grad(y.sum(), x)
    return not torch.equal(dx, y)


@reported(
    "dropout",
    "https://github.com/pytorch/pytorch/issues/190717",
    ALL_DTYPES,
    _gradient_has_another_mask,
)
def backward_pass_draws_a_new_mask(faulty: bool) -> Function:
    """Without a seed, the backward pass recomputes the mask from the generator's later state."""

    def dropout(x: Tensor, *, rate: float, seed: int | Tensor | None = None) -> Tensor:
        apply: Function = _Redrawn.apply
        y: Tensor = apply(x, rate) if faulty and seed is None else _correct(x, rate=rate, seed=seed)
        return y

    return dropout


def _two_calls_agree(kernel: Function) -> bool:
    x = torch.ones(16, 16)
    return torch.equal(kernel(x, rate=0.5), kernel(x, rate=0.5))


@reported(
    "dropout", "https://github.com/PaddlePaddle/Paddle/issues/7796", ALL_DTYPES, _two_calls_agree
)
def unseeded_calls_share_one_seed(faulty: bool) -> Function:
    """Every call without a seed uses the same one, and so drops the same elements."""

    def dropout(x: Tensor, *, rate: float, seed: int | Tensor | None = None) -> Tensor:
        y: Tensor = _correct(x, rate=rate, seed=0 if faulty and seed is None else seed)
        return y

    return dropout
