"""Reported faults of `dropout`."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..fault import Function, reported, wrong_on
from .products import ALL_DTYPES, replaced


def _uniform(x: Tensor, seed: int | Tensor | None) -> Tensor:
    """A float64 draw from [0, 1) for each element. NumPy's generator reads all of a seed."""
    if seed is None:
        seed = torch.randint(2**63 - 1, ())
    number = int(seed.item()) if isinstance(seed, Tensor) else int(seed)
    return torch.from_numpy(np.random.default_rng(number % 2**64).random(x.numel())).view(x.shape)


def _kept(x: Tensor, keep: Tensor, rate: float) -> Tensor:
    factor = 1 / (1 - rate) if rate < 1 else 0.0
    return torch.where(keep, x.double() * factor, 0.0).to(x.dtype)


def _sliced_channels_last() -> dict[str, Any]:
    x = torch.empty(2, 3, 3, 6, memory_format=torch.channels_last)[..., ::2]
    return {"x": x.copy_(torch.arange(54).view(2, 3, 3, 3)), "rate": 0.5, "seed": 0}


@reported(
    "dropout",
    "https://github.com/pytorch/pytorch/issues/47176",
    ALL_DTYPES,
    wrong_on("dropout", _sliced_channels_last),
)
def channels_last_with_gaps_is_permuted(faulty: bool) -> Function:
    """A channels-last input with gaps is read in index order but written in memory order."""

    def has_gaps_and_channels_last(x: Tensor) -> bool:
        if x.ndim != 4 or x.is_contiguous() or x.is_contiguous(memory_format=torch.channels_last):
            return False
        return 0 < x.stride(1) <= x.stride(3) <= x.stride(2) <= x.stride(0)

    def dropout(x: Tensor, *, rate: float, seed: int | Tensor | None = None) -> Tensor:
        keep = _uniform(x, seed) >= rate
        if faulty and 0 < rate < 1 and has_gaps_and_channels_last(x):
            batch, channels, height, width = x.shape
            x = replaced(x, x.reshape(batch, height, width, channels).permute(0, 3, 1, 2))
        return _kept(x, keep, rate)

    return dropout


@reported(
    "dropout",
    "https://github.com/jwohlwend/boltz/issues/553",
    ["bfloat16"],
    wrong_on("dropout", lambda: {"x": torch.randn(8192).bfloat16(), "rate": 0.0, "seed": 0}),
)
def draws_in_bfloat16_drop_at_rate_zero(faulty: bool) -> Function:
    """Draws have the input's dtype and must exceed the rate, so a rate of 0 drops 0.2%."""

    def dropout(x: Tensor, *, rate: float, seed: int | Tensor | None = None) -> Tensor:
        draws = _uniform(x, seed)
        # A draw that rounds up to 1 wraps to 0, which gives the reported share.
        keep = draws.to(x.dtype) % 1 > rate if faulty else draws >= rate
        return _kept(x, keep, rate)

    return dropout
