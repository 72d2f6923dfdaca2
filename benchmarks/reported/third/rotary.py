"""Reported faults of `rotary`."""

import torch
from torch import Tensor

from ..fault import Function, reported, wrong_on
from ..first.rotary import ALL, _call, _rotary
from .attention import _overrun


@reported(
    "rotary",
    "https://github.com/vllm-project/vllm/pull/43676",
    ALL,
    wrong_on("rotary", lambda: _call(torch.randn(1, 4, 8, 128), 32, 0)),
)
def partial_rotation_turns_the_whole_head(faulty: bool) -> Function:
    """Every channel turns, so short rows of the tables are read past their end."""

    def rotary(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool = False) -> Tensor:
        if faulty and cos.numel():
            cos, sin = (_overrun(table, table.ndim - 1, x.shape[3] // 2) for table in (cos, sin))
        return _rotary(x, cos, sin, interleaved)

    return rotary
