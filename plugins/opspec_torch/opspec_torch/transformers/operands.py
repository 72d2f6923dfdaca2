"""Fitting a model's tensors to the dtypes that opspec's operators take."""

from typing import TypeVar

import torch
from torch import Tensor

_Operand = TypeVar("_Operand", Tensor, Tensor | None)


def beside(data: Tensor, parameter: _Operand) -> _Operand:
    """`parameter` in the dtype of `data`, or else in float32. A boolean mask stays as it is."""
    if parameter is None or not parameter.is_floating_point():
        return parameter
    return parameter if parameter.dtype in (data.dtype, torch.float32) else parameter.float()
