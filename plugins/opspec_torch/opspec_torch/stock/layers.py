"""Linear maps, norms, activations, rotary embeddings and dropout."""

import torch
from torch import Tensor
from torch.nn import functional

from opspec import Call
from opspec_torch.stock.binding import mixes_dtypes, stock_kernel


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return functional.linear(x, weight.T, bias)


def layer_norm(
    x: Tensor, weight: Tensor | None = None, bias: Tensor | None = None, *, eps: float
) -> Tensor:
    return functional.layer_norm(x, x.shape[-1:], weight, bias, eps)


def rms_norm(x: Tensor, weight: Tensor | None = None, *, eps: float) -> Tensor:
    return functional.rms_norm(x, x.shape[-1:], weight, eps)


def rotary(x: Tensor, cos: Tensor, sin: Tensor, *, interleaved: bool) -> Tensor:
    cos, sin = (table.expand(len(x), -1, -1) for table in (cos, sin))
    return torch.onnx.ops.rotary_embedding(
        x, cos, sin, interleaved=interleaved, rotary_embedding_dim=2 * cos.shape[-1]
    )


def declines_rotary(call: Call) -> str | None:
    if call.needs_gradient:
        return "it is made for export, and has no gradient"
    if call["cos"].shape[-1] == 0:
        return "a rotary_embedding_dim of 0 means every channel"
    return mixes_dtypes(call, "cos", "sin")


def gelu(x: Tensor, *, approximate: bool) -> Tensor:
    return functional.gelu(x, approximate="tanh" if approximate else "none")


def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    return functional.silu(gate) * up


def dropout(x: Tensor, *, rate: float) -> Tensor:
    return functional.dropout(x, rate)


KERNELS = [
    stock_kernel("linear", "linear", linear, lambda call: mixes_dtypes(call, "weight", "bias")),
    stock_kernel("layer_norm", "layer_norm", layer_norm),
    stock_kernel("rms_norm", "rms_norm", rms_norm),
    stock_kernel("rotary", "onnx", rotary, declines_rotary),
    stock_kernel("gelu", "gelu", gelu),
    stock_kernel("swiglu", "silu", swiglu),
    stock_kernel("dropout", "dropout", dropout),
]
