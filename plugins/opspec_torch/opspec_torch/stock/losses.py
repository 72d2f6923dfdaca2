"""Cross entropy, of logits and of a linear map."""

from functools import partial
from typing import Any

from torch import Tensor, nn
from torch.nn import functional

from opspec import Call
from opspec_torch.stock.binding import mixes_dtypes, stock_kernel


def cross_entropy(logits: Tensor, labels: Tensor, **options: Any) -> Tensor:
    loss = functional.cross_entropy(_rows(logits, labels), labels.flatten().long(), **options)
    return loss.reshape(labels.shape) if options["reduction"] == "none" else loss


def linear_cross_entropy(
    chunking: "nn.LinearCrossEntropyOptions | None",
    x: Tensor,
    weight: Tensor,
    labels: Tensor,
    *,
    bias: Tensor | None,
    **options: Any,
) -> Tensor:
    rows, targets = _rows(x, labels), labels.flatten().long()
    loss = functional.linear_cross_entropy(
        rows, weight.T, targets, linear_bias=bias, options=chunking, **options
    )
    return loss.reshape(labels.shape) if options["reduction"] == "none" else loss


def _rows(x: Tensor, labels: Tensor) -> Tensor:
    return x.reshape(labels.numel(), x.shape[-1])


def declines(call: Call) -> str | None:
    return mixes_dtypes(call, "weight", "bias")


def declines_chunked(call: Call) -> str | None:
    return "it does not chunk with label smoothing" if call["label_smoothing"] else declines(call)


KERNELS = [stock_kernel("cross_entropy", "cross_entropy", cross_entropy)]
if hasattr(nn, "LinearCrossEntropyOptions"):  # PyTorch 2.11 has no such operator to audit.
    _whole = partial(linear_cross_entropy, None)
    _chunked = partial(linear_cross_entropy, nn.LinearCrossEntropyOptions())
    KERNELS += [
        stock_kernel("linear_cross_entropy", "whole", _whole, declines),
        stock_kernel("linear_cross_entropy", "chunked", _chunked, declines_chunked),
    ]
