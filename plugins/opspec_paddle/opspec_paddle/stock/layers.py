"""Linear maps, norms, activations, dropout, cross entropy and the casts to fp8."""

from typing import Any

import paddle
from paddle import Tensor
from paddle.incubate.nn.functional import fused_rms_norm
from paddle.nn import functional

from opspec import Call
from opspec.plugin import FLOAT_DTYPES, FP8_FORMATS
from opspec_paddle.native import declines_layer_norm, stock_kernel


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return functional.linear(x, weight, bias)


def layer_norm(
    x: Tensor, weight: Tensor | None = None, bias: Tensor | None = None, *, eps: float
) -> Tensor:
    return functional.layer_norm(x, x.shape[-1], weight, bias, eps)


def rms_norm(x: Tensor, weight: Tensor | None = None, *, eps: float) -> Tensor:
    weight = paddle.ones(x.shape[-1:], x.dtype) if weight is None else weight
    return fused_rms_norm(x, weight, None, eps, begin_norm_axis=-1)[0]


def declines_rms_norm(call: Call) -> str | None:
    return "it has no gradient on a CPU" if call.needs_gradient and call.device == "cpu" else None


def gelu(x: Tensor, *, approximate: bool) -> Tensor:
    return functional.gelu(x, approximate)


def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    return functional.swiglu(gate, up)


def dropout(x: Tensor, *, rate: float) -> Tensor:
    return functional.dropout(x, rate)


def cross_entropy(logits: Tensor, labels: Tensor, **options: Any) -> Tensor:
    return functional.cross_entropy(logits, labels.astype("int64"), **options)


def quantize_fp8(x: Tensor, scale: float | Tensor, *, format: str) -> tuple[Tensor, Tensor]:
    x = x.astype("float32")
    scaled = x * paddle.to_tensor(scale, "float32")
    return scaled.astype(getattr(paddle, FP8_FORMATS[format].dtype)), x.abs().max()


def declines_fp8(call: Call) -> str | None:
    return "an empty tensor has no maximum" if call["x"].size == 0 else None


KERNELS = [
    stock_kernel("linear", linear, name="linear"),
    stock_kernel("layer_norm", layer_norm, name="layer_norm", declines=declines_layer_norm),
    stock_kernel(
        "rms_norm", rms_norm, name="fused", declines=declines_rms_norm, dtypes=("float32",)
    ),
    stock_kernel("gelu", gelu, name="gelu"),
    stock_kernel("swiglu", swiglu, name="swiglu"),
    stock_kernel("dropout", dropout, name="dropout", dtypes=FLOAT_DTYPES),
    stock_kernel("cross_entropy", cross_entropy, name="cross_entropy"),
    stock_kernel(
        "quantize_fp8", quantize_fp8, name="cast", declines=declines_fp8, dtypes=FLOAT_DTYPES
    ),
]
