from functools import partial

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from opspec import Call
from opspec_torch import modes
from opspec_torch.native import as_dtype, native_kernel, widened
from opspec_torch.ops.cross_entropy import reduced, row_losses
from opspec_torch.ops.linear import linear

# The compiler respects a checkpoint. Given the reference's gradient, it sees that the logits are
# computed twice, and saves them.
_recomputed = partial(checkpoint, use_reentrant=False, preserve_rng_state=False)


def linear_cross_entropy(
    x: Tensor,
    weight: Tensor,
    labels: Tensor,
    *,
    bias: Tensor | None,
    ignore_index: int,
    label_smoothing: float,
    reduction: str,
) -> Tensor:
    # Widened once, so that the chunks' gradients are not added up in 16 bits.
    weight, bias = widened(weight), None if bias is None else widened(bias)
    rows, targets = widened(x).reshape(labels.numel(), x.shape[-1]), labels.flatten()

    def losses_of(rows: Tensor, targets: Tensor) -> Tensor:
        return row_losses(linear(rows, weight, bias), targets, ignore_index, label_smoothing)

    chunks = _chunks(rows.shape[0], weight.shape[1])
    if len(chunks) == 1:
        losses = losses_of(rows, targets)
    else:
        losses = torch.cat([_recomputed(losses_of, rows[part], targets[part]) for part in chunks])
    return as_dtype(reduced(losses.reshape(labels.shape), labels, ignore_index, reduction), x.dtype)


def _chunks(rows: int, classes: int) -> list[slice]:
    """Only a few counts of chunks occur, so that one compiled graph serves many sizes."""
    logits = rows * classes
    count = 32 if rows >= 64 and logits > 2**22 else 4 if rows >= 8 and logits > 2**16 else 1
    return [slice(rows * index // count, rows * (index + 1) // count) for index in range(count)]


def defers(call: Call) -> str | None:
    return "torch.func does not allow a checkpoint" if modes.in_transform() else None


KERNEL = native_kernel("linear_cross_entropy", linear_cross_entropy, defers=defers)
