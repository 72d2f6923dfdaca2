"""Reported faults of layer_norm and rms_norm kernels."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from ..fault import Function, reported, wrong_on

ALL = ["float32", "bfloat16", "float16"]

# From (dy, x, weight, mean, variance) to the gradients of x, weight and bias.
Backward = Callable[[Tensor, Tensor, Tensor, Tensor, Tensor], tuple[Tensor, Tensor, Tensor]]


def _mean(x: Tensor) -> Tensor:
    return x.sum(-1, keepdim=True) / max(x.shape[-1], 1)


def _affine(normal: Tensor, weight: Tensor | None, bias: Tensor | None = None) -> Tensor:
    y = normal if weight is None else normal * weight.double()
    return y if bias is None else y + bias.double()


def _layer_norm(x: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float) -> Tensor:
    wide = x.double()
    centred = wide - _mean(wide)
    return _affine(centred / (_mean(centred * centred) + eps).sqrt(), weight, bias).to(x.dtype)


def _overread(buffer: Tensor, count: int) -> Tensor:
    """The first `count` elements of a buffer that has zeros after its end."""
    return pad(buffer.flatten()[:count], (0, max(count - buffer.numel(), 0)))


def _next_power_of_2(n: int) -> int:
    return 1 << max(n - 1, 0).bit_length()


def _with_backward(
    backward: Backward, x: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float
) -> Tensor:
    """The right layer norm, with the gradients that `backward` gives."""

    class Norm(torch.autograd.Function):
        @staticmethod
        def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
            ctx.save_for_backward(x, weight)
            return _layer_norm(x, weight, bias, eps)

        @staticmethod
        def backward(ctx: Any, dy: Tensor) -> tuple[Tensor, Tensor, Tensor]:
            x, weight = ctx.saved_tensors
            mean = _mean(x)
            return backward(dy, x, weight, mean, _mean((x - mean) ** 2))

    ones = torch.ones(x.shape[-1], dtype=torch.float64)
    gain = ones if weight is None else weight.double()
    shift = ones * 0 if bias is None else bias.double()
    apply: Function = Norm.apply
    return apply(x.double(), gain, shift).to(x.dtype)


def _trainable(*shape: int, bias: bool = True) -> dict[str, Any]:
    shapes = {"x": shape, "weight": shape[-1:]} | ({"bias": shape[-1:]} if bias else {})
    return {name: torch.randn(size, requires_grad=True) for name, size in shapes.items()}


@reported(
    "layer_norm",
    "https://github.com/flagos-ai/FlagGems/issues/5392",
    ALL,
    wrong_on("layer_norm", lambda: _trainable(52, 7, 64)),
)
def backward_assumes_two_axes(faulty: bool) -> Function:
    """With three or more axes, the backward pass takes all but the first for one long row."""

    def layer_norm(
        x: Tensor, weight: Tensor | None = None, bias: Tensor | None = None, eps: float = 1e-5
    ) -> Tensor:
        def backward(
            dy: Tensor, x: Tensor, gain: Tensor, mean: Tensor, variance: Tensor
        ) -> tuple[Tensor, Tensor, Tensor]:
            rows, width = len(x), x.shape[-1]
            dy = dy.reshape(rows, -1)
            spread = (variance.reshape(-1, 1)[:rows] + eps).sqrt()
            normal = (x.reshape(rows, -1) - mean.reshape(-1, 1)[:rows]) / spread
            dnormal = dy if weight is None else dy * _overread(gain, dy.shape[1])
            dx = (dnormal - _mean(dnormal) - normal * _mean(dnormal * normal)) / spread
            return dx.reshape(x.shape), (dy * normal).sum(0)[:width], dy.sum(0)[:width]

        if faulty and x.ndim >= 3 and x.numel():
            return _with_backward(backward, x, weight, bias, eps)
        return _layer_norm(x, weight, bias, eps)

    return layer_norm


@reported(
    "layer_norm",
    "https://github.com/triton-lang/triton/issues/9838",
    ALL,
    wrong_on("layer_norm", lambda: _trainable(4, 17)),
)
def padding_counts_in_the_variance(faulty: bool) -> Function:
    """The zeros that pad a row to a power of two are centred too, and add to its variance."""

    def layer_norm(
        x: Tensor, weight: Tensor | None = None, bias: Tensor | None = None, eps: float = 1e-5
    ) -> Tensor:
        wide, width = x.double(), x.shape[-1]
        mean = _mean(wide)
        variance = _mean((wide - mean) ** 2)
        if faulty and width:
            variance = variance + mean.detach() ** 2 * (_next_power_of_2(width) - width) / width
        return _affine((wide - mean) / (variance + eps).sqrt(), weight, bias).to(x.dtype)

    return layer_norm


@reported(
    "layer_norm",
    "https://github.com/PaddlePaddle/Paddle/pull/35480",
    ALL,
    wrong_on("layer_norm", lambda: _trainable(1, 64)),
)
def single_row_indexes_statistics_by_column(faulty: bool) -> Function:
    """With one row, the backward pass indexes the mean and variance by column, past their end."""

    def layer_norm(
        x: Tensor, weight: Tensor | None = None, bias: Tensor | None = None, eps: float = 1e-5
    ) -> Tensor:
        def backward(
            dy: Tensor, x: Tensor, gain: Tensor, mean: Tensor, variance: Tensor
        ) -> tuple[Tensor, Tensor, Tensor]:
            spread = (_overread(variance, x.numel()) + eps).sqrt()
            normal = (x - _overread(mean, x.numel())) / spread
            dnormal = dy * gain
            dx = (dnormal - _mean(dnormal) - normal * _mean(dnormal * normal)) / spread
            return dx, (dy * normal).flatten(), dy.flatten()

        if faulty and x.numel() == x.shape[-1] > 0:
            return _with_backward(backward, x, weight, bias, eps)
        return _layer_norm(x, weight, bias, eps)

    return layer_norm


@reported(
    "rms_norm",
    "https://github.com/ml-explore/mlx/pull/3792",
    ALL,
    wrong_on("rms_norm", lambda: _trainable(4, 256, bias=False)),
)
def two_rows_share_a_reduction(faulty: bool) -> Function:
    """Rows of 513 to 1024 bytes go two to a block, whose reduction mixes their squares."""

    def rms_norm(x: Tensor, weight: Tensor | None = None, eps: float = 1e-6) -> Tensor:
        wide = x.double()
        square = _mean(wide * wide)
        if faulty and x.numel() and 512 < x.shape[-1] * x.element_size() <= 1024:
            rows = square.numel()
            pairs = _overread(square, rows + rows % 2).reshape(-1, 2).sum(-1)
            square = pairs.repeat_interleave(2)[:rows].reshape(square.shape)
        return _affine(wide / (square + eps).sqrt(), weight).to(x.dtype)

    return rms_norm


@reported(
    "rms_norm",
    "https://github.com/ModelTC/LightLLM/issues/1467",
    ALL,
    wrong_on("rms_norm", lambda: {"x": torch.randn(128, 64).T, "weight": torch.randn(128)}),
)
def second_pass_drops_the_column_stride(faulty: bool) -> Function:
    """The mean square honours the last stride of `x`, but the pass that scales assumes it is 1."""

    def rms_norm(x: Tensor, weight: Tensor | None = None, eps: float = 1e-6) -> Tensor:
        values = wide = x.double()
        if faulty and x.numel() and x.stride(-1) != 1:
            rows = x.detach().reshape(-1, x.shape[-1])
            stored = rows.untyped_storage().nbytes() // x.element_size() - rows.storage_offset()
            needed = (len(rows) - 1) * rows.stride(0) + x.shape[-1]
            memory = _overread(rows.as_strided((stored,), (1,)), needed)
            misread = memory.as_strided(rows.shape, (rows.stride(0), 1)).reshape(x.shape)
            values = misread.double() + (wide - wide.detach())
        return _affine(values / (_mean(wide * wide) + eps).sqrt(), weight).to(x.dtype)

    return rms_norm


@reported(
    "rms_norm",
    "https://github.com/BobMcDear/attorch/issues/18",
    ALL,
    wrong_on("rms_norm", lambda: _trainable(8097, 32, bias=False)),
)
def weight_gradient_drops_the_last_block(faulty: bool) -> Function:
    """Many narrow rows go several to a block, and a partial last one misses the weight gradient."""

    def rms_norm(x: Tensor, weight: Tensor | None = None, eps: float = 1e-6) -> Tensor:
        wide = x.double()
        normal = wide / (_mean(wide * wide) + eps).sqrt()
        if faulty and weight is not None and x.numel() and x.shape[-1] < 64:
            rows = normal.reshape(-1, x.shape[-1])
            # The report's blocks: 8 of 8096 rows, 16 of 12288, 128 of 131072.
            block = min(_next_power_of_2(len(rows) // 1024), 128)
            kept = len(rows) // block * block
            parts = [_affine(rows[:kept], weight), _affine(rows[kept:], weight.detach())]
            return torch.cat(parts).reshape(x.shape).to(x.dtype)
        return _affine(normal, weight).to(x.dtype)

    return rms_norm
