"""RMS norm. The backward pass recomputes the norm, from a row that it has to read anyway."""

from collections.abc import Sequence
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from opspec_torch.triton.binding import new_like, triton_kernel
from opspec_torch.triton.tiles import dot, load, own_rows, span, store, tile_at
from opspec_torch.triton.tiling import Tiling

# The backward pass holds x, its cotangent, the gain and the weight's gradient in registers.
_LONGEST_BACKWARD = 8192
# Each sums the weight's gradient over its own rows. This is two for each multiprocessor of an
# H100, and a constant, so that the sums repeat from one GPU to another.
_SUMMING_PROGRAMS = 264


@triton.jit
def _inverse_rms(plan, squares, eps):
    return tl.div_rn(1.0, tl.sqrt_rn(tl.div_rn(squares, tl.cast(plan.width, tl.float32)) + eps))


@triton.jit
def _gain(weight, tile, offset):
    return 1.0 if weight is None else load(weight, tile) + offset


@triton.jit
def _rms_norm(plan, x, weight, y, eps, offset):
    rows = tl.program_id(0)
    if plan.WIDE:
        squares = tl.zeros((plan.ROWS, 1), tl.float32)
        for block in range(plan.blocks):
            values = load(x, tile_at(plan, rows, block))
            squares += dot(values, values)
        inverse = _inverse_rms(plan, squares, eps)
        for done in range(plan.blocks):  # From the end, which is likeliest to be in the cache.
            tile = tile_at(plan, rows, plan.blocks - 1 - done)
            store(y, tile, load(x, tile) * inverse * _gain(weight, tile, offset))
    else:
        tile = tile_at(plan, rows, 0)
        values, gain = load(x, tile), _gain(weight, tile, offset)
        store(y, tile, values * _inverse_rms(plan, dot(values, values), eps) * gain)


@triton.jit
def _statistics(plan, squares, products, eps):
    """1 / rms(x), and the mean of the normalised row times its gradient."""
    inverse = _inverse_rms(plan, squares, eps)
    return inverse, products * inverse / plan.width


@triton.jit
def _wide_statistics(plan, dy, x, weight, inverses, means, eps, offset):
    squares = tl.zeros((plan.ROWS, 1), tl.float32)
    products = tl.zeros_like(squares)
    for block in range(plan.blocks):
        tile = tile_at(plan, tl.program_id(0), block)
        values = load(x, tile)
        squares += dot(values, values)
        products += dot(values, load(dy, tile) * _gain(weight, tile, offset))
    inverse, mean = _statistics(plan, squares, products, eps)
    store(inverses, own_rows(plan), inverse)
    store(means, own_rows(plan), mean)


@triton.jit
def _rms_norm_backward(plan, dy, x, weight, inverses, means, dx, eps, offset, row_tiles, sums):
    """A program takes one block of every `groups`-th tile of rows."""
    group, block = tl.program_id(0) // plan.blocks, tl.program_id(0) % plan.blocks
    groups = tl.num_programs(0) // plan.blocks
    first = tile_at(plan, group, block)
    gain = _gain(weight, first, offset)
    dweight = tl.zeros((plan.ROWS, plan.BLOCK), tl.float32)
    for rows in tl.range(group, row_tiles, groups, num_stages=2):
        tile = tile_at(plan, rows, block)
        values, cotangents = load(x, tile), load(dy, tile)
        dnormal = cotangents * gain
        if plan.WIDE:
            column = span(plan, rows, 0, 1, 1)
            inverse, mean = load(inverses, column), load(means, column)
        else:
            inverse, mean = _statistics(plan, dot(values, values), dot(values, dnormal), eps)
        normal = values * inverse
        if dx is not None:
            store(dx, tile, (dnormal - normal * mean) * inverse)
        dweight += tl.where(tile.inside, cotangents * normal, 0.0)
    if sums is not None:
        places = sums + group.to(tl.int64) * plan.width + first.columns
        tl.store(places, tl.sum(dweight, 0, keep_dims=True), first.columns < plan.width)


def rms_norm(x: Tensor, weight: Tensor | None = None, *, eps: float, offset: float) -> Tensor:
    y = new_like(x)
    Tiling(x).over_rows(_rms_norm, x, weight, y, float(eps), float(offset))
    return y


def backward(
    cotangent: Tensor,
    x: Tensor,
    weight: Tensor,
    eps: float,
    offset: float,
    needs: Sequence[str],
    **_: Any,
) -> dict[str, Tensor]:
    tiling = Tiling(x, longest=_LONGEST_BACKWARD)
    numbers = float(eps), float(offset)
    inverses = means = None
    if tiling.blocks > 1:
        inverses, means = x.new_empty((2, *x.shape[:-1], 1), dtype=torch.float32)
        tiling.over_rows(_wide_statistics, cotangent, x, weight, inverses, means, *numbers)
    dx, groups, sums = new_like(x, "x" in needs), tiling.row_tiles, None
    if "weight" in needs:
        groups = min(groups, -(-_SUMMING_PROGRAMS // max(tiling.blocks, 1)))
        sums = x.new_empty((groups, x.shape[-1]), dtype=torch.float32)
    operands = cotangent, x, weight, inverses, means, dx, *numbers, tiling.row_tiles
    tiling.launch(_rms_norm_backward, groups * tiling.blocks, *operands, sums=sums)
    return {"x": dx} if sums is None else {"x": dx, "weight": sums.sum(0).to(weight.dtype)}


KERNEL = triton_kernel("rms_norm", rms_norm, backward)
