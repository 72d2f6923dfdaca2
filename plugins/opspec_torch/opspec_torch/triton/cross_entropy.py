"""Cross entropy. The forward pass reads a row once, however wide, and an ignored row never."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from opspec import ArrayInfo
from opspec_torch.triton.binding import info_of, new_like, triton_kernel
from opspec_torch.triton.exponentials import HIDDEN, exp, folded, inverse_of, no_scores, shift_for
from opspec_torch.triton.tiles import Tile, load, own_rows, pointers, store, tile_at
from opspec_torch.triton.tiling import Tiling


@triton.jit
def _labels(labels, rows, ignore_index):
    """The rows' labels, and whether they count."""
    label = tl.load(pointers(labels, rows), rows.inside, 0).to(tl.int64)
    return label, rows.inside & (label != ignore_index)


@triton.jit
def _scores(logits, tile, counts):
    read = Tile(tile.rows, tile.columns, tile.inside & counts)
    return tl.where(read.inside, load(logits, read), HIDDEN)


@triton.jit
def _cross_entropy(plan, logits, labels, losses, ignore_index, on_label, on_each):
    rows = own_rows(plan)
    label, counts = _labels(labels, rows, ignore_index)
    is_class = (label >= 0) & (label < plan.width)
    target = load(logits, Tile(rows.rows, label, counts & is_class))
    top, total = no_scores(plan)
    # The sum of `top - logit`. That of the logits themselves would cancel where they are large.
    gaps = tl.zeros_like(total)
    for block in range(plan.blocks):
        tile = tile_at(plan, tl.program_id(0), block)
        scores, old_shift = _scores(logits, tile, counts), shift_for(top)
        top, total, _ = folded(top, total, scores)
        if on_each is not None:
            gaps += (shift_for(top) - old_shift) * (tl.cast(block, tl.float32) * plan.BLOCK)
            gaps += tl.sum(tl.where(tile.inside, top - scores, 0.0), 1, keep_dims=True)
    gap = shift_for(top) - target
    if on_each is not None:
        gap = gap * on_label + gaps * on_each
    loss = tl.where(is_class, tl.log(total) + gap, float("nan"))
    store(losses, rows, tl.where(counts, loss, 0.0))


@triton.jit
def _cross_entropy_backward(
    plan, logits, labels, dlosses, dlogits, ignore_index, on_label, on_each
):
    rows = own_rows(plan)
    label, counts = _labels(labels, rows, ignore_index)
    dloss = tl.where(counts, load(dlosses, rows), 0.0)
    top, total = no_scores(plan)
    if plan.WIDE:
        for block in range(plan.blocks):
            tile = tile_at(plan, tl.program_id(0), block)
            top, total, _ = folded(top, total, _scores(logits, tile, counts))
    for done in range(plan.blocks):  # From the end, which is likeliest to be in the cache.
        tile = tile_at(plan, tl.program_id(0), plan.blocks - 1 - done)
        if plan.WIDE:
            powers = exp(_scores(logits, tile, counts) - shift_for(top))
        else:
            _, total, powers = folded(top, total, _scores(logits, tile, counts))
        excess = powers * inverse_of(total)
        if on_each is not None:
            excess -= on_each
        store(dlogits, tile, tl.where(tile.columns == label, excess - on_label, excess) * dloss)


def _target(logits: Tensor, smoothing: float) -> tuple[float, float | None]:
    """The target probability of the label, and that added to each class by any smoothing."""
    return 1.0 - smoothing, smoothing / logits.shape[-1] if smoothing else None


def _count(labels: Tensor, ignore_index: int) -> Tensor:
    return (labels.long() != ignore_index).sum().clamp_(min=1)


def cross_entropy(
    logits: Tensor, labels: Tensor, *, ignore_index: int, label_smoothing: float, reduction: str
) -> Tensor:
    dtype = logits.dtype if reduction == "none" else torch.float32
    losses = logits.new_empty(labels.shape, dtype=dtype)
    operands = logits, labels.unsqueeze(-1), losses.unsqueeze(-1), ignore_index
    Tiling(logits).over_rows(_cross_entropy, *operands, *_target(logits, label_smoothing))
    if reduction == "none":
        return losses
    total = losses.sum()
    return (total / _count(labels, ignore_index) if reduction == "mean" else total).to(logits.dtype)


def backward(
    cotangent: Tensor,
    logits: Tensor,
    labels: Tensor,
    ignore_index: int,
    label_smoothing: float,
    reduction: str,
    **_: Any,
) -> dict[str, Tensor]:
    if reduction == "mean":
        cotangent = cotangent.float() / _count(labels, ignore_index)
    dlogits = new_like(logits)
    operands = logits, labels.unsqueeze(-1), cotangent.unsqueeze(-1), dlogits, ignore_index
    Tiling(logits).over_rows(_cross_entropy_backward, *operands, *_target(logits, label_smoothing))
    return {"logits": dlogits}


def results(arguments: dict[str, Any]) -> list[ArrayInfo]:
    shape = arguments["labels"].shape if arguments["reduction"] == "none" else ()
    return [info_of(arguments["logits"], shape)]


KERNEL = triton_kernel("cross_entropy", cross_entropy, backward, results)
