"""PyTorch's Array-API namespace: that of `array_api_compat`, with a few functions that trace."""

from types import ModuleType
from typing import Any

import array_api_compat.torch as compat
import torch
from torch import Tensor

Bound = float | Tensor | None


def clip(x: Tensor, /, min: Bound = None, max: Bound = None) -> Tensor:
    if isinstance(min, Tensor) or isinstance(max, Tensor) or (min is None and max is None):
        return compat.clip(x, min, max)
    return x.clamp(min, max)  # `compat.clip` calls `math.isnan`, which a symbolic number fails.


def cumulative_sum(x: Tensor, /, *, axis: int | None = None, **options: Any) -> Tensor:
    if (axis is None and x.ndim != 1) or options:  # Dynamo warns of the cached functions in this.
        return compat.cumulative_sum(x, axis=axis, **options)
    return x.cumsum(axis or 0)


def take_along_axis(x: Tensor, indices: Tensor, /, *, axis: int = -1) -> Tensor:
    # `torch.take_along_dim` ties a compiled graph to one size.
    indices = torch.where(indices < 0, indices + x.shape[axis], indices).movedim(axis, -1)
    x = x.movedim(axis, -1)
    others = torch.broadcast_shapes(x.shape[:-1], indices.shape[:-1])  # type: ignore[no-untyped-call]
    return x.expand(*others, -1).gather(-1, indices.expand(*others, -1)).movedim(-1, axis)


def unstack(x: Tensor, /, *, axis: int = 0) -> tuple[Tensor, ...]:
    return x.unbind(axis)  # `compat.unstack` calls `moveaxis`, for which `vmap` has no rule.


NAMESPACE = ModuleType(compat.__name__)
_REPLACED = (clip, cumulative_sum, take_along_axis, unstack)
vars(NAMESPACE).update(vars(compat), **{function.__name__: function for function in _REPLACED})
