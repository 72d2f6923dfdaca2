"""Reported faults of `dropout`."""

import torch
from torch import Tensor

from ..fault import Function, reported, wrong_on
from ..first.dropout import _kept, _uniform
from ..first.products import ALL_DTYPES


@reported(
    "dropout",
    "https://github.com/ooples/AiDotNet.Tensors/pull/732",
    ALL_DTYPES,
    wrong_on("dropout", lambda: {"x": torch.ones(4096), "rate": 0.3, "seed": 0}),
)
def mask_is_never_drawn(faulty: bool) -> Function:
    """At any positive rate, a fresh mask of zeros is applied, which drops everything."""

    def dropout(x: Tensor, *, rate: float, seed: int | Tensor | None = None) -> Tensor:
        keep = _uniform(x, seed) >= rate
        return _kept(x, torch.zeros_like(keep) if faulty and rate > 0 else keep, rate)

    return dropout
