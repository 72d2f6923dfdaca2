"""Reported faults of gelu and swiglu kernels."""

import math
from typing import Any

import torch
from torch import Tensor

from ..fault import Function, reported, wrong_on
from ..first import activations as first

ALL = ["float32", "bfloat16", "float16"]
_LARGEST = torch.finfo(torch.float32).max
_TINY = -3.1851232051849365e-07  # 0xb4ab in bfloat16.

_gelu = first.fast_tanh_overflows.build(False)
_swiglu = first.naive_sigmoid_gives_nan_gradient.build(False)


def _overwrite(y: Tensor, where: Tensor, value: Tensor | float) -> Tensor:
    """`y` with `value` in the given places, and its own gradient everywhere."""
    return torch.where(where, torch.where(y.isfinite(), y - y.detach(), 0.0) + value, y)


@reported(
    "gelu",
    "https://github.com/tenstorrent/tt-metal/issues/56616",
    ["bfloat16"],
    wrong_on("gelu", lambda: {"x": torch.tensor([_TINY], dtype=torch.bfloat16)}),
)
def tiny_input_is_not_halved(faulty: bool) -> Function:
    """The exact form returns x instead of x / 2 for the bfloat16 value -3.185e-7."""

    def gelu(x: Tensor, approximate: bool = False) -> Tensor:
        y = _gelu(x, approximate)
        if faulty and not approximate and x.dtype == torch.bfloat16:
            # The report speaks of certain small inputs. This is the one that it reproduces.
            y = _overwrite(y, x == _TINY, x.detach())
        return y

    return gelu


@reported(
    "gelu",
    "https://github.com/tensorflow/tensorflow/issues/47724",
    ["float32"],
    wrong_on(
        "gelu",
        lambda: {"x": torch.linspace(-500, 500, 500, requires_grad=True), "approximate": True},
    ),
)
def gradient_drifts_far_from_zero(faulty: bool) -> Function:
    """An inexact tanh makes the approximate form's gradient drift ever more as |x| grows."""

    def gelu(x: Tensor, approximate: bool = False) -> Tensor:
        y = _gelu(x, approximate)
        if faulty and approximate and x.dtype == torch.float32:
            # The report blames tanh but gives no error. Here it stops one float32 step short of 1.
            wide, scale, limit = x.detach().double(), math.sqrt(2 / math.pi), 1 - 2**-24
            flat = torch.tanh(scale * (wide + 0.044715 * wide**3)).abs() > limit
            drift = 0.5 * wide * (1 - limit**2) * scale * (1 + 3 * 0.044715 * wide**2)
            step = torch.where(flat & x.isfinite(), x - x.detach(), 0.0)
            y = y + (step * drift.nan_to_num(0, 0, 0)).float()
        return y

    return gelu


def _largest_is_changed(kernel: Function) -> bool:
    x = torch.tensor([_LARGEST])
    return not torch.equal(kernel(x), x)


@reported(
    "gelu", "https://github.com/PaddlePaddle/Paddle/issues/79461", ["float32"], _largest_is_changed
)
def largest_float32_overflows(faulty: bool) -> Function:
    """The exact form turns the largest finite float32 into infinity."""

    def gelu(x: Tensor, approximate: bool = False) -> Tensor:
        y = _gelu(x, approximate)
        if faulty and not approximate and x.dtype == torch.float32:
            # The report gives this one value, and no mechanism.
            y = _overwrite(y, x == _LARGEST, math.inf)
        return y

    return gelu


def _pair(*shape: int, dtype: torch.dtype = torch.float32) -> dict[str, Any]:
    return {name: torch.randn(shape, dtype=dtype) for name in ("gate", "up")}


@reported(
    "swiglu",
    "https://github.com/nntrainer/nntrainer/pull/3494",
    ["float32"],
    wrong_on("swiglu", lambda: _pair(2, 48)),
)
def tail_of_a_row_is_skipped(faulty: bool) -> Function:
    """Tail blocks of 16 and 8 are skipped if they fit exactly, and the remainder always is."""

    def swiglu(gate: Tensor, up: Tensor) -> Tensor:
        y = _swiglu(gate, up)
        if faulty and gate.dtype == torch.float32 and gate.ndim:
            width = gate.shape[-1]
            done = width - width % 32  # The report gives only the tail, which implies this step.
            for block in (16, 8):
                if done + block < width:
                    done += block
            y = _overwrite(y, torch.arange(width) >= done, 0.0)
        return y

    return swiglu


@reported(
    "swiglu",
    "https://github.com/vllm-project/vllm-xpu-kernels/pull/464",
    ALL,
    wrong_on("swiglu", lambda: _pair(4, 1408, dtype=torch.bfloat16)),
)
def uneven_work_group_gives_garbage(faulty: bool) -> Function:
    """Widths such as 320 or 1408, whose work-group is no power of two, give wrong values."""

    def swiglu(gate: Tensor, up: Tensor) -> Tensor:
        y = _swiglu(gate, up)
        if faulty and gate.ndim and gate.numel():
            width, vector = gate.shape[-1], 16 // gate.element_size()
            # The launcher's choice of vector, as the project's pull request 595 describes it.
            while vector > 1 and (vector // 2 * min(width, 1024) >= width or width % vector):
                vector //= 2
            group = min(width // vector, 1024)
            # Only the symptom is reported. Here the lanes past a power of two store nothing.
            lane = torch.arange(width) // vector % group
            y = _overwrite(y, lane >= 1 << (group.bit_length() - 1), 0.0)
        return y

    return swiglu
