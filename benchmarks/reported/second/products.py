"""Reported faults of `linear` and `fp8_linear`."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..fault import Function, reported, wrong_on
from ..first.products import (
    ALL_DTYPES,
    as_rows,
    replaced,
    scaled,
    to_fp8,
    wide_linear,
)


@reported(
    "linear",
    "https://github.com/tenstorrent/tt-metal/issues/16599",
    ["float32"],
    wrong_on(
        "linear",
        lambda: {
            "x": torch.zeros(2, 1, 32),
            "weight": torch.zeros(32, 32),
            "bias": torch.randn(32),
        },
    ),
)
def bias_misses_a_batch_of_single_rows(faulty: bool) -> Function:
    """If `x` is (batch, 1, in), the items of the batch do not all get the bias."""

    def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        y = wide_linear(x, weight, bias)
        if faulty and bias is not None and x.ndim == 3 and x.shape[1] == 1:
            # The report shows only that equal items differ. Here the first alone gets the bias.
            y = replaced(y, torch.cat([y[:1], wide_linear(x[1:], weight, None)]))
        return y.to(x.dtype)

    return linear


def _wrong_at_the_split_boundary(kernel: Function) -> bool:
    """Only a few outputs are compared, since a whole reference would be slow."""
    x = torch.randn(1024, 12288, dtype=torch.bfloat16)
    weight = torch.randn(4096, 12288, dtype=torch.bfloat16).T
    expected = x[:8].double() @ weight[:, :8].double()
    return not torch.allclose(kernel(x, weight)[:8, :8].double(), expected, rtol=0.01, atol=0.1)


@reported(
    "linear",
    "https://github.com/ml-explore/mlx/issues/3797",
    ["bfloat16", "float16"],
    _wrong_at_the_split_boundary,
)
def split_inner_axis_gives_garbage(faulty: bool) -> Function:
    """A 16-bit product of 2048**2 outputs or more is garbage if its inner axis is split."""

    def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        y = wide_linear(x, weight, bias)
        rows, (inner, columns) = math.prod(x.shape[:-1]), weight.shape
        is_split = rows * columns >= 2048**2 and inner >= max(10240, 3 * rows, 3 * columns)
        if faulty and is_split and x.element_size() == 2:
            # As reported: unrelated to the product, and up to 1e33 in magnitude.
            noise = torch.rand(y.shape, dtype=y.dtype, generator=torch.Generator().manual_seed(0))
            y = replaced(y, (2 * noise - 1) * 1e33)
        return y.to(x.dtype)

    return linear


class _Fp8Product(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor,
        scales: tuple[float, float, float],
        format: str,
        misreads_cotangent: bool,
    ) -> Tensor:
        x8 = to_fp8(scaled(x, scales[0]), "e4m3").double()
        weight8 = to_fp8(scaled(weight, scales[1]), "e4m3").double()
        ctx.save_for_backward(x8, weight8)
        ctx.scales, ctx.format, ctx.dtype = scales, format, x.dtype
        ctx.misreads_cotangent = misreads_cotangent
        return x8 @ weight8 / scales[0] / scales[1]

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        x8, weight8 = ctx.saved_tensors
        x_scale, weight_scale, gradient_scale = ctx.scales
        format = "e5m2" if ctx.format == "hybrid" else "e4m3"
        dy8 = to_fp8(scaled(dy.to(ctx.dtype), gradient_scale), format)
        dy8 = (dy8.view(torch.float8_e4m3fn) if ctx.misreads_cotangent else dy8).double()
        dx = dy8 @ weight8.T / gradient_scale / weight_scale
        return dx, x8.T @ dy8 / gradient_scale / x_scale, None, None, None


def _fp8_linear(*, misses_last_scale: bool = False, misreads_cotangent: bool = False) -> Function:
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
        scales = (float(x_scale), float(weight_scale), float(gradient_scale))
        apply: Callable[..., Tensor] = _Fp8Product.apply
        y = apply(as_rows(x), weight, scales, format, misreads_cotangent)
        y = y.reshape(*x.shape[:-1], weight.shape[1])
        # The report's first setting: scale blocks of 256, and tiles of half that.
        if misses_last_scale and x.shape[-1] % 256 == 128:
            y = replaced(y, y * scales[0] * scales[1])
        return (y if bias is None else y + bias.double()).to(x.dtype)

    return fp8_linear


@reported(
    "fp8_linear",
    "https://github.com/pytorch/FBGEMM/issues/6159",
    ALL_DTYPES,
    wrong_on(
        "fp8_linear",
        lambda: {
            "x": torch.randn(32, 640).bfloat16(),
            "weight": torch.randn(32, 640).bfloat16().T,
            "x_scale": 100.0,
            "weight_scale": 100.0,
        },
    ),
)
def last_scale_block_is_not_applied(faulty: bool) -> Function:
    """The product stays scaled if the inner size ends on a whole tile within a scale block."""
    return _fp8_linear(misses_last_scale=faulty)


@reported(
    "fp8_linear",
    "https://github.com/NVIDIA/TransformerEngine/issues/3342",
    ALL_DTYPES,
    wrong_on(
        "fp8_linear",
        lambda: {
            "x": torch.randn(32, 64).bfloat16().requires_grad_(),
            "weight": torch.randn(64, 32).bfloat16().requires_grad_(),
            "gradient_scale": 8192.0,
        },
    ),
)
def e5m2_cotangent_read_as_e4m3(faulty: bool) -> Function:
    """With the hybrid format, the backward products read the cotangent's e5m2 bytes as e4m3."""
    return _fp8_linear(misreads_cotangent=faulty)
