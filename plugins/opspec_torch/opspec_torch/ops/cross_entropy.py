import math

import torch
from torch import Tensor

from opspec_torch.native import as_dtype, native_kernel, widened


def cross_entropy(
    logits: Tensor, labels: Tensor, *, ignore_index: int, label_smoothing: float, reduction: str
) -> Tensor:
    # Not `functional.cross_entropy`: its float16 sums overflow, its mean over no labels is NaN,
    # and on CUDA a stray label ends the process's use of the device.
    log_p = torch.log_softmax(widened(logits), -1)
    labels = labels.long()
    classes = labels.clamp(0, logits.shape[-1] - 1)
    losses = -log_p.gather(-1, classes[..., None])[..., 0]
    if label_smoothing > 0:
        losses = losses * (1 - label_smoothing) - log_p.mean(-1) * label_smoothing
    counts = labels != ignore_index
    losses = torch.where(counts, torch.where(labels == classes, losses, math.nan), 0.0)
    if reduction != "none":
        losses = losses.sum() / counts.sum().clamp(min=1) if reduction == "mean" else losses.sum()
    return as_dtype(losses, logits.dtype)


KERNEL = native_kernel("cross_entropy", cross_entropy)
