import math

import torch
from torch import Tensor

from opspec_torch.native import as_dtype, native_kernel, widened


def cross_entropy(
    logits: Tensor, labels: Tensor, *, ignore_index: int, label_smoothing: float, reduction: str
) -> Tensor:
    # Not `functional.cross_entropy`: its float16 sums overflow, its mean over no labels is NaN,
    # and on CUDA a label out of range fails an assertion on the device.
    losses = row_losses(widened(logits), labels, ignore_index, label_smoothing)
    return as_dtype(reduced(losses, labels, ignore_index, reduction), logits.dtype)


def row_losses(logits: Tensor, labels: Tensor, ignore_index: int, smoothing: float) -> Tensor:
    log_p, labels = torch.log_softmax(logits, -1), labels.long()
    in_range = labels.clamp(0, logits.shape[-1] - 1)
    losses = -log_p.gather(-1, in_range[..., None])[..., 0]
    if smoothing > 0:
        losses = losses * (1 - smoothing) - log_p.mean(-1) * smoothing
    losses = torch.where(labels == in_range, losses, math.nan)
    return torch.where(labels == ignore_index, 0.0, losses)


def reduced(losses: Tensor, labels: Tensor, ignore_index: int, reduction: str) -> Tensor:
    if reduction == "mean":
        return losses.sum() / (labels.long() != ignore_index).sum().clamp(min=1)
    return losses.sum() if reduction == "sum" else losses


KERNEL = native_kernel("cross_entropy", cross_entropy)
