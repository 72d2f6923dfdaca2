"""Reported faults of `linear` and `fp8_linear`."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from ..fault import Function, reported, wrong_on
from ..first.products import ALL_DTYPES, _fp8_linear, as_rows, replaced, wide_linear


def _linear(spoil: Callable[[Tensor, Tensor], Tensor | None] | None) -> Function:
    """From `x` and the weight, `spoil` gives the wrong product, or `None` where it is right."""

    def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        y = wide_linear(x, weight, bias)
        product = None if spoil is None else spoil(x, weight)
        if product is not None:
            y = replaced(y, (product if bias is None else product + bias).view(y.shape))
        return y.to(x.dtype)

    return linear


def _first_rows(x: Tensor, weight: Tensor, count: int) -> Tensor:
    """The product, with zeros after `count` rows."""
    product = wide_linear(as_rows(x), weight, None)
    return product.masked_fill(torch.arange(len(product))[:, None] >= count, 0)


@reported(
    "linear",
    "https://github.com/ROCm/legacy-rocm-build/issues/6595",
    ["float32"],
    wrong_on(
        "linear",
        lambda: {"x": torch.randn(600000, 2), "weight": torch.randn(2, 2), "bias": torch.randn(2)},
    ),
)
def rows_past_half_a_million_are_the_bias(faulty: bool) -> Function:
    """In float32, every row from 2**19 on holds only the bias."""

    def spoil(x: Tensor, weight: Tensor) -> Tensor | None:
        affected = x.dtype == torch.float32 and math.prod(x.shape[:-1]) > 2**19
        return _first_rows(x, weight, 2**19) if affected else None

    return _linear(spoil if faulty else None)


@reported(
    "linear",
    "https://github.com/tenstorrent/tt-metal/issues/35247",
    ALL_DTYPES,
    wrong_on(
        "linear",
        lambda: {
            "x": torch.arange(1.0, 7.0).view(2, 3).bfloat16().T,
            "weight": torch.arange(1.0, 7.0).view(2, 3).bfloat16(),
        },
    ),
)
def transposed_input_loses_its_last_row(faulty: bool) -> Function:
    """If `x` is a transposed matrix, the last row of the product is zeros."""

    def spoil(x: Tensor, weight: Tensor) -> Tensor | None:
        is_transposed = x.ndim == 2 and x.T.is_contiguous() and not x.is_contiguous()
        return _first_rows(x, weight, len(x) - 1) if is_transposed else None

    return _linear(spoil if faulty else None)


@reported(
    "linear",
    "https://github.com/ROCm/composable_kernel/issues/225",
    ["float32", "float16"],
    wrong_on("linear", lambda: {"x": torch.randn(256, 4097), "weight": torch.randn(256, 4097).T}),
)
def unsupported_inner_size_is_accepted(faulty: bool) -> Function:
    """With a weight stored as (out, in), an inner size of 4097 gives sums that are a little off."""

    def spoil(x: Tensor, weight: Tensor) -> Tensor | None:
        if len(weight) != 4097 or not weight.T.is_contiguous():
            return None
        # The report gives this one size, and blames a check. Here the odd last term is lost.
        return wide_linear(x[..., :-1], weight[:-1], None)

    return _linear(spoil if faulty else None)


@reported(
    "linear",
    "https://github.com/hw-native-sys/pypto/issues/1213",
    ["float32", "bfloat16"],
    wrong_on("linear", lambda: {"x": torch.randn(16, 16384), "weight": torch.randn(32, 16384).T}),
)
def one_long_transposed_product_fails(faulty: bool) -> Function:
    """Most of the product of (16, 16384) and a transposed (32, 16384) is wrong."""

    def spoil(x: Tensor, weight: Tensor) -> Tensor | None:
        if x.shape != (16, 16384) or weight.shape[1] != 32 or not weight.T.is_contiguous():
            return None
        # The report gives this one shape, and no mechanism. Here the last chunk of 512 is lost.
        return wide_linear(x[:, :-512], weight[:-512], None)

    return _linear(spoil if faulty else None)


@reported(
    "fp8_linear",
    "https://github.com/torch-spyre/torch-spyre/issues/4305",
    ALL_DTYPES,
    wrong_on(
        "fp8_linear",
        lambda: {
            "x": torch.randn(16, 128).half(),
            "weight": torch.randn(128, 32).half(),
            "x_scale": 0.5,
            "weight_scale": 0.5,
        },
    ),
)
def product_is_never_unscaled(faulty: bool) -> Function:
    """The result is the raw product of the fp8 operands, which is right only at scales of 1."""

    def fp8_linear(
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None = None,
        *,
        x_scale: float | Tensor = 1.0,
        weight_scale: float | Tensor = 1.0,
        gradient_scale: float | Tensor = 1.0,
        format: str = "hybrid",
    ) -> Tensor:
        both = float(x_scale) * float(weight_scale)
        kernel = _fp8_linear((lambda product, values: product * both) if faulty else None)
        scales = {"x_scale": x_scale, "weight_scale": weight_scale}
        return kernel(x, weight, bias, **scales, gradient_scale=gradient_scale, format=format)

    return fp8_linear
