import math

import torch
from torch import Tensor
from torch.nn import functional

from opspec_torch import modes
from opspec_torch.native import as_dtype, native_kernel, widened


def cross_entropy(
    logits: Tensor,
    labels: Tensor,
    *,
    ignore_index: int,
    label_smoothing: float,
    reduction: str,
    logit_scale: float,
    softcap: float | None,
    z_loss: float,
) -> Tensor:
    # PyTorch's 16-bit sums lose digits or overflow.
    wide, labels = widened(logits), as_dtype(labels, torch.int64)
    if logit_scale != 1:
        wide = wide * logit_scale
    if softcap is not None:
        wide = torch.tanh(wide / softcap) * softcap
    if z_loss == 0 and modes.may_read_values(labels) and modes.may_read_values(logits):
        loss = _stock(wide, labels, ignore_index, label_smoothing, reduction)
    else:  # On CUDA, a label out of range would fail an assertion on the device.
        penalties = wide.logsumexp(-1).square() * z_loss if z_loss > 0 else None
        log_p = torch.log_softmax(wide, -1)
        losses = row_losses(log_p, labels, ignore_index, label_smoothing, penalties)
        loss = reduced(losses, labels, ignore_index, reduction)
    return as_dtype(loss, logits.dtype)


def _stock(
    logits: Tensor, labels: Tensor, ignore_index: int, smoothing: float, reduction: str
) -> Tensor:
    """PyTorch's own loss, for labels that validation has found to be in range."""
    if labels.ndim != 1:
        rows = logits.reshape(-1, logits.shape[-1])
        loss = _stock(rows, labels.flatten(), ignore_index, smoothing, reduction)
        return loss.reshape(labels.shape) if reduction == "none" else loss
    loss = functional.cross_entropy(
        logits, labels, ignore_index=ignore_index, reduction=reduction, label_smoothing=smoothing
    )
    if reduction == "mean" and math.isnan(loss.item()) and not counted(labels, ignore_index).any():
        return _stock(logits, labels, ignore_index, smoothing, "sum")
    return loss


def counted(labels: Tensor, ignore_index: int) -> Tensor:
    return labels != ignore_index


def row_losses(
    log_p: Tensor, labels: Tensor, ignore_index: int, smoothing: float, penalties: Tensor | None
) -> Tensor:
    in_range = labels.clamp(0, log_p.shape[-1] - 1)
    losses = -log_p.gather(-1, in_range[..., None])[..., 0]
    if smoothing > 0:
        losses = losses * (1 - smoothing) - log_p.mean(-1) * smoothing
    if penalties is not None:
        losses = losses + penalties
    losses = torch.where(labels == in_range, losses, math.nan)
    return torch.where(labels == ignore_index, 0.0, losses)


def reduced(losses: Tensor, labels: Tensor, ignore_index: int, reduction: str) -> Tensor:
    if reduction == "mean":
        return losses.sum() / counted(labels, ignore_index).sum().clamp(min=1)
    return losses.sum() if reduction == "sum" else losses


KERNEL = native_kernel("cross_entropy", cross_entropy)
