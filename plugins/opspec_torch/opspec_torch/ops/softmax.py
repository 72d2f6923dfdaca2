import math

import torch
from torch import Tensor

from opspec_torch import modes, private_api
from opspec_torch.native import as_dtype, native_kernel, widened


def softmax(
    x: Tensor,
    *,
    mask: Tensor | None = None,
    bias: Tensor | None = None,
    scale: float = 1.0,
    axis: int = -1,
) -> Tensor:
    if not x.is_cpu and mask is None and bias is None and scale == 1:
        # The contract leaves a row of -inf open here, so one pass will do.
        # In 16 bits, the backward pass would round each product of a weight and its cotangent.
        wide = widened(x) if modes.may_be_differentiated(x) else x
        return as_dtype(torch.softmax(wide, axis), x.dtype)
    scores = widened(x) if scale == 1 else widened(x) * scale
    if bias is not None:
        scores = scores + widened(bias)
    if mask is not None and mask.dtype == torch.bool:
        scores = torch.where(mask, scores, -math.inf)
    elif mask is not None:
        scores = scores + mask.detach()
    return as_dtype(_normalised(scores, axis), x.dtype)


def _normalised(scores: Tensor, axis: int) -> Tensor:
    """Softmax with zeros for a fully masked row. Checking for one is the quicker way."""
    if modes.may_read_values(scores) and scores.numel():
        weights = torch.softmax(scores, axis)
        first = weights.select(axis, 0)
        if torch.equal(first, first):  # A hidden row is NaN throughout.
            return weights
    return private_api.safe_softmax(scores, axis)


KERNEL = native_kernel("softmax", softmax)
