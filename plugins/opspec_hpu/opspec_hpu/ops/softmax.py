import math
from collections.abc import Sequence

import torch
from torch import Tensor

from opspec import Call
from opspec_hpu.device import fused_kernel


def softmax(
    x: Tensor, *, mask: Tensor | None, bias: Tensor | None, scale: float, axis: int
) -> Tensor:
    added = _added(mask, bias, x)
    # The bridge takes only bfloat16, and the contract lets no mask be rounded.
    dtype = torch.bfloat16 if x.dtype == added.dtype == torch.bfloat16 else torch.float32
    scores, added = (t.to(dtype).expand_as(x).movedim(axis, -1) for t in (x, added))
    if dtype == torch.bfloat16:
        rows = (t.reshape(1, 1, -1, t.shape[-1]).contiguous() for t in (scores, added))
        y = torch.ops.hpu.scaled_masked_softmax(*rows, scale)
    else:
        y = torch.softmax(torch.add(added, scores, alpha=scale), -1)
    # Both kernels leave a fully masked row undefined. A NaN does not count as masked, and stays.
    is_hidden = (torch.minimum(scores, added) == -math.inf).all(-1, keepdim=True)
    return y.reshape(scores.shape).masked_fill(is_hidden, 0).movedim(-1, axis).to(x.dtype)


def _added(mask: Tensor | None, bias: Tensor | None, x: Tensor) -> Tensor:
    """The mask and the bias as one term, with no rounding to 16 bits."""
    if mask is not None and mask.dtype != torch.bool:
        return mask if bias is None else mask.float() + bias.float()
    bias = x.new_zeros(()) if bias is None else bias
    return bias if mask is None else torch.where(mask, bias, -math.inf)


def backward(
    dy: Tensor,
    y: Tensor,
    x: Tensor,
    *,
    bias: Tensor | None,
    scale: float,
    axis: int,
    needs: Sequence[str],
) -> dict[str, Tensor]:
    y, dy = y.float(), dy.float()
    dscores = y * (dy - (y * dy).sum(axis, keepdim=True))
    gradients = {}
    if "x" in needs:
        gradients["x"] = (dscores if scale == 1 else dscores * scale).to(x.dtype)
    if bias is not None and "bias" in needs:
        gradients["bias"] = dscores.sum_to_size(bias.shape).to(bias.dtype)
    return gradients


def defers(call: Call) -> str | None:
    if call["mask"] is None and call["bias"] is None:
        return "it would read a mask of zeros"
    return None


KERNEL = fused_kernel("softmax", softmax, backward=backward, defers=defers)
