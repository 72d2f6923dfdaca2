"""Softmax with a mask and a bias. A row that fits a block is read once, and a wider one twice."""

from collections.abc import Sequence
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from opspec_torch.triton.binding import new_like, triton_kernel
from opspec_torch.triton.exponentials import HIDDEN, exp, folded, inverse_of, no_scores, shift_for
from opspec_torch.triton.tiles import dot, load, pointers, store, tile_at
from opspec_torch.triton.tiling import Tiling


@triton.jit
def _scores(tile, x, mask, bias, scale):
    scores, visible = load(x, tile) * scale, tile.inside
    if bias is not None:
        scores += load(bias, tile)
    if mask is not None:
        if mask[0].dtype.element_ty == tl.int1:
            visible &= tl.load(pointers(mask, tile), tile.inside) != 0
        else:
            scores += load(mask, tile)
    return tl.where(visible, scores, HIDDEN)


@triton.jit
def _softmax(plan, x, mask, bias, y, scale):
    rows = tl.program_id(0)
    top, total = no_scores(plan)
    if plan.WIDE:
        for block in range(plan.blocks):
            tile = tile_at(plan, rows, block)
            top, total, _ = folded(top, total, _scores(tile, x, mask, bias, scale))
        shift, inverse = shift_for(top), inverse_of(total)
        for done in range(plan.blocks):  # From the end, which is likeliest to be in the cache.
            tile = tile_at(plan, rows, plan.blocks - 1 - done)
            store(y, tile, exp(_scores(tile, x, mask, bias, scale) - shift) * inverse)
    else:
        tile = tile_at(plan, rows, 0)
        _, total, powers = folded(top, total, _scores(tile, x, mask, bias, scale))
        store(y, tile, powers * inverse_of(total))


@triton.jit
def _store_gradients(tile, dx, dscores, values, scale):
    if dx is not None:
        store(dx, tile, values * scale)
    if dscores is not None:
        store(dscores, tile, values)


@triton.jit
def _softmax_backward(plan, dy, y, dx, dscores, scale):
    rows = tl.program_id(0)
    if plan.WIDE:
        mean = tl.zeros((plan.ROWS, 1), tl.float32)
        for block in range(plan.blocks):
            tile = tile_at(plan, rows, block)
            mean += dot(load(y, tile), load(dy, tile))
        for done in range(plan.blocks):
            tile = tile_at(plan, rows, plan.blocks - 1 - done)
            _store_gradients(tile, dx, dscores, load(y, tile) * (load(dy, tile) - mean), scale)
    else:
        tile = tile_at(plan, rows, 0)
        weights, cotangents = load(y, tile), load(dy, tile)
        mean = dot(weights, cotangents)
        _store_gradients(tile, dx, dscores, weights * (cotangents - mean), scale)


def softmax(
    x: Tensor, *, mask: Tensor | None, bias: Tensor | None, scale: float, axis: int
) -> Tensor:
    y = new_like(x)
    Tiling(x, axis).over_rows(_softmax, x, mask, bias, y, float(scale))
    return y


def backward(
    cotangent: Tensor,
    result: Tensor,
    bias: Tensor,
    scale: float,
    axis: int,
    needs: Sequence[str],
    **_: Any,
) -> dict[str, Tensor]:
    is_summed = "bias" in needs and bias.numel() != result.numel()
    dx = new_like(result, "x" in needs)
    # With a scale of 1 the gradient of `x` is that of the scores, and need not be written twice.
    shares_dx = is_summed and dx is not None and scale == 1
    dscores = new_like(result, "bias" in needs and not shares_dx)
    Tiling(result, axis).over_rows(_softmax_backward, cotangent, result, dx, dscores, float(scale))
    if "bias" not in needs:
        return {"x": dx}
    dbias = dx if shares_dx else dscores
    if is_summed:
        sizes = (1,) * (dbias.ndim - bias.ndim) + bias.shape
        dbias = dbias.sum([a for a, size in enumerate(sizes) if size == 1], dtype=torch.float32)
    return {"x": dx, "bias": dbias.to(bias.dtype).view(bias.shape)}


KERNEL = triton_kernel("softmax", softmax, backward)
