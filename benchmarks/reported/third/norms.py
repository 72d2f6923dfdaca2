"""Reported faults of layer_norm and rms_norm kernels."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from ..fault import Function, reported, wrong_on
from ..first.attention_parts import replaced, with_backward
from ..first.norms import ALL, _affine, _layer_norm, _mean, _next_power_of_2, _trainable
from ..first.products import as_rows
from ..second.norms import _rms_norm


def _layer_norm_from(
    run: Callable[[Tensor, Tensor | None, Tensor | None, float], Tensor],
) -> Function:
    """`run` gets every call that has something to compute."""

    def layer_norm(
        x: Tensor, weight: Tensor | None = None, bias: Tensor | None = None, eps: float = 1e-5
    ) -> Tensor:
        return (run if x.numel() else _layer_norm)(x, weight, bias, eps)

    return layer_norm


def _last_row_is_wrong(rows: int, width: int) -> Callable[[Function], bool]:
    """Only one row is compared, since a whole reference would be slow."""

    def shows(kernel: Function) -> bool:
        x = torch.linspace(-1, 1, width, dtype=torch.bfloat16).repeat(rows, 1)
        return not torch.allclose(kernel(x)[-1], _layer_norm(x[-1], None, None, 1e-5), atol=0.05)

    return shows


def _written_up_to(y: Tensor, rows: int) -> Tensor:
    place = torch.arange(math.prod(y.shape[:-1])).view(*y.shape[:-1], 1)
    return replaced(y, y.masked_fill(place >= rows, 0))


@reported(
    "layer_norm",
    "https://github.com/pytorch/pytorch/issues/184826",
    ALL,
    _last_row_is_wrong(2**23 + 1, 3),
)
def launch_wraps_at_eight_million_rows(faulty: bool) -> Function:
    """From 2**23 rows on, at a width that 4 does not divide, the launch passes its thread limit."""

    def run(x: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float) -> Tensor:
        y, rows = _layer_norm(x, weight, bias, eps), math.prod(x.shape[:-1])
        # The report does not say which rows are wrong. Here their count wraps.
        return _written_up_to(y, rows % 2**23) if rows >= 2**23 and x.shape[-1] % 4 else y

    return _layer_norm_from(run if faulty else _layer_norm)


@reported(
    "layer_norm",
    "https://github.com/tenstorrent/tt-metal/issues/27126",
    ALL,
    _last_row_is_wrong(2080, 4128),
)
def one_large_shape_fails(faulty: bool) -> Function:
    """For 2080 rows of 4128, the result has a correlation of 0.1 with the right one."""

    def run(x: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float) -> Tensor:
        y = _layer_norm(x, weight, bias, eps)
        # The report gives this one shape, and no mechanism. Here one tile of rows is written.
        return _written_up_to(y, 32) if as_rows(x).shape == (2080, 4128) else y

    return _layer_norm_from(run if faulty else _layer_norm)


@reported(
    "layer_norm",
    "https://github.com/deepspeedai/DeepSpeed/pull/692",
    ALL,
    wrong_on("layer_norm", lambda: _trainable(64, 128)),
)
def output_is_inverted_with_another_column(faulty: bool) -> Function:
    """For the weight's gradient, (y - bias) / weight indexes both by the row within a tile."""

    def run(x: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float) -> Tensor:
        if weight is None:
            return _layer_norm(x, weight, bias, eps)
        y = _layer_norm(x, weight.detach(), bias, eps)

        def backward(dy: Tensor) -> list[Tensor]:
            rows, width = as_rows(y).shape
            column = torch.arange(width) // 32 * 32 + torch.arange(rows)[:, None] % 32
            column = column.clamp(max=width - 1)
            normal = (as_rows(y).double() - (0 if bias is None else bias[column])) / weight[column]
            return [dy, (as_rows(dy) * normal).sum(0).to(weight.dtype)]

        return with_backward(y, [y, weight], backward)

    return _layer_norm_from(run if faulty else _layer_norm)


@reported(
    "layer_norm",
    "https://github.com/Oneflow-Inc/oneflow/pull/6149",
    ALL,
    wrong_on("layer_norm", lambda: _trainable(3, 4)),
)
def weight_and_bias_swap_gradients(faulty: bool) -> Function:
    """The weight gets the gradient of the bias, and the bias that of the weight."""

    def run(x: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float) -> Tensor:
        if weight is None or bias is None:
            return _layer_norm(x, weight, bias, eps)
        y = _layer_norm(x, weight.detach(), bias.detach(), eps)
        return replaced(y + _layer_norm(x.detach(), bias, weight, eps), y)

    return _layer_norm_from(run if faulty else _layer_norm)


def _rms_norm_from(run: Callable[[Tensor, Tensor | None, float], Tensor]) -> Function:
    """`run` gets every call that has something to compute."""

    def rms_norm(x: Tensor, weight: Tensor | None = None, eps: float = 1e-6) -> Tensor:
        return run(x, weight, eps) if x.numel() else _rms_norm(x, weight, eps)

    return rms_norm


def _with_rms_backward(
    x: Tensor,
    weight: Tensor | None,
    eps: float,
    *,
    saved: Callable[[Tensor], Tensor] | None = None,
    spread: Callable[[Tensor], Tensor] = lambda correction: correction,
) -> Tensor:
    """The right norm, with its backward pass written out.

    `saved` turns each row's mean square into the factor that this pass reads, and `spread` takes
    a column of the rows' correction terms to the elements.
    """

    def backward(dy: Tensor) -> list[Tensor]:
        rows, dy = as_rows(x).double(), as_rows(dy).double()
        square = _mean(rows * rows)
        factor = (square + eps).rsqrt() if saved is None else saved(square)
        normal, dnormal = rows * factor, _affine(dy, weight)
        dx = (dnormal - normal * spread(_mean(dnormal * normal))) * factor
        dweight = [] if weight is None else [(dy * normal).sum(0).to(weight.dtype)]
        return [dx.reshape(x.shape).to(x.dtype), *dweight]

    inputs = [x] if weight is None else [x, weight]
    return with_backward(_rms_norm(x, weight, eps), inputs, backward)


@reported(
    "rms_norm",
    "https://github.com/mosaicml/llm-foundry/pull/372",
    ALL,
    wrong_on("rms_norm", lambda: _trainable(4, 64, bias=False)),
)
def divided_by_the_reciprocal_root(faulty: bool) -> Function:
    """Each row is divided by the reciprocal of its root mean square, where it should be scaled."""

    def run(x: Tensor, weight: Tensor | None, eps: float) -> Tensor:
        wide = x.double()
        return _affine(wide / (_mean(wide * wide) + eps).rsqrt(), weight).to(x.dtype)

    return _rms_norm_from(run if faulty else _rms_norm)


@reported(
    "rms_norm",
    "https://github.com/unslothai/unsloth/issues/4533",
    ALL,
    wrong_on("rms_norm", lambda: _trainable(4, 2048, bias=False)),
)
def weight_gets_no_gradient(faulty: bool) -> Function:
    """The backward pass returns nothing for the weight."""

    def run(x: Tensor, weight: Tensor | None, eps: float) -> Tensor:
        return _rms_norm(x, None if weight is None else weight.detach(), eps)

    return _rms_norm_from(run if faulty else _rms_norm)


@reported(
    "rms_norm",
    "https://github.com/flagos-ai/FlagGems/pull/5771",
    ALL,
    wrong_on("rms_norm", lambda: _trainable(4, 64, bias=False)),
)
def mean_square_saved_for_its_reciprocal_root(faulty: bool) -> Function:
    """The forward pass saves the mean square where the backward pass expects the row's factor."""

    def run(x: Tensor, weight: Tensor | None, eps: float) -> Tensor:
        return _with_rms_backward(x, weight, eps, saved=lambda square: square)

    return _rms_norm_from(run if faulty else _rms_norm)


@reported(
    "rms_norm",
    "https://github.com/BobMcDear/attorch/issues/17",
    ALL,
    wrong_on("rms_norm", lambda: _trainable(2048, 2, bias=False)),
)
def row_corrections_run_along_the_columns(faulty: bool) -> Function:
    """Many narrow rows share a block, whose corrections broadcast along the wrong axis or fail."""

    def run(x: Tensor, weight: Tensor | None, eps: float) -> Tensor:
        rows, width = as_rows(x).shape
        # The rule for blocks is that of attorch's report 18, in the first batch.
        block = min(_next_power_of_2(rows // 1024), 128) if width < 64 else 1

        def spread(correction: Tensor) -> Tensor:
            if block != _next_power_of_2(width):
                raise RuntimeError("The backward kernel does not compile: its shapes clash.")
            row = torch.arange(rows)[:, None] // block * block + torch.arange(width)
            return correction[row.clamp(max=rows - 1), 0]

        if block == 1:
            return _rms_norm(x, weight, eps)
        return _with_rms_backward(x, weight, eps, spread=spread)

    return _rms_norm_from(run if faulty else _rms_norm)
