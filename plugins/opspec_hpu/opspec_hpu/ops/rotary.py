import torch
from habana_frameworks.torch.hpex.kernels import (
    RotaryPosEmbeddingHelperV2,
    RotaryPosEmbeddingHelperV3,
)
from torch import Tensor

from opspec_hpu.device import fused_kernel


def rotary(x: Tensor, cos: Tensor, sin: Tensor, *, interleaved: bool) -> Tensor:
    return _rotate(x, cos, sin, interleaved).detach()  # Autograd would refuse a write to a view.


def _rotate(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> Tensor:
    # As (1 or batch, length, pairs). Float32 tables would give a float32 result.
    cos, sin = (table.to(x.dtype).reshape(-1, *table.shape[-2:]) for table in (cos, sin))
    return _pairwise(x, cos, sin) if interleaved else _blockwise(x, cos, sin)


def _pairwise(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """The bridge's kernel takes the sequence axis first, and copies the unrotated channels."""
    cache = torch.stack([cos, sin], -1).transpose(0, 1)
    return RotaryPosEmbeddingHelperV3.apply(x.permute(2, 0, 1, 3), cache).permute(1, 2, 0, 3)


def _blockwise(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """The bridge's kernel looks rows up in one table, which has each angle in both halves."""
    tables, length, pairs = cos.shape
    cos, sin = (torch.cat([t, t], -1).reshape(1, 1, -1, 2 * pairs) for t in (cos, sin))
    rows = torch.arange(tables * length, device=x.device).reshape(tables, length)
    rows = rows.expand(x.shape[0], length).contiguous()
    rotated = RotaryPosEmbeddingHelperV2.apply(x[..., : 2 * pairs], cos, sin, rows)
    return rotated if 2 * pairs == x.shape[-1] else torch.cat([rotated, x[..., 2 * pairs :]], -1)


def backward(
    dy: Tensor, y: None, x: Tensor, cos: Tensor, sin: Tensor, *, interleaved: bool
) -> dict[str, Tensor]:
    return {"x": _rotate(dy, cos, -sin, interleaved)}


KERNEL = fused_kernel("rotary", rotary, backward=backward, reads_result=False)
