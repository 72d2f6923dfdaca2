"""Rotary embedding. The backward pass is the same kernel, rotating the other way."""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from opspec_torch.triton.binding import new_like, triton_kernel
from opspec_torch.triton.tiles import Tile, load, span, store, tile_at
from opspec_torch.triton.tiling import Tiling


@triton.jit
def _rotary(plan, x, cos, sin, y, direction, pairs, INTERLEAVED: tl.constexpr, REST: tl.constexpr):
    """A program rotates `BLOCK / 2` pairs, and copies its block's channels that do not rotate."""
    HALF: tl.constexpr = (plan.BLOCK + 1) // 2
    rows, block = tl.program_id(0) // plan.blocks, tl.program_id(0) % plan.blocks
    tile = tile_at(plan, rows, block)
    first = span(plan, rows, block.to(tl.int64) * HALF, pairs, HALF)
    cosines, sines = load(cos, first), load(sin, first) * direction
    if INTERLEAVED:  # Loading every other channel would forgo vector loads.
        both = Tile(tile.rows, tile.columns, tile.inside & (tile.columns < 2 * pairs))
        a, b = tl.split(tl.reshape(load(x, both), (plan.ROWS, HALF, 2)))
        rotated = tl.join(a * cosines - b * sines, b * cosines + a * sines)
        store(y, both, tl.reshape(rotated, (plan.ROWS, plan.BLOCK)))
    else:
        second = Tile(first.rows, first.columns + pairs, first.inside)
        a, b = load(x, first), load(x, second)
        store(y, first, a * cosines - b * sines)
        store(y, second, b * cosines + a * sines)
    if REST:
        rest = Tile(tile.rows, tile.columns, tile.inside & (tile.columns >= 2 * pairs))
        store(y, rest, load(x, rest))


def _rotate(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool, direction: float) -> Tensor:
    y, pairs = new_like(x), cos.shape[-1]
    if pairs == 0:
        return y.copy_(x)
    # With the heads innermost, the rows of a tile share their angles.
    operands = x.transpose(1, 2), cos.unsqueeze(-2), sin.unsqueeze(-2), y.transpose(1, 2)
    Tiling.elementwise(operands[0]).over_tiles(
        _rotary, *operands, direction, pairs, INTERLEAVED=interleaved, REST=2 * pairs < x.shape[-1]
    )
    return y


def rotary(x: Tensor, cos: Tensor, sin: Tensor, *, interleaved: bool) -> Tensor:
    return _rotate(x, cos, sin, interleaved, 1.0)


def backward(
    cotangent: Tensor, cos: Tensor, sin: Tensor, interleaved: bool, **_: Any
) -> dict[str, Tensor]:
    return {"x": _rotate(cotangent, cos, sin, interleaved, -1.0)}


KERNEL = triton_kernel("rotary", rotary, backward)
