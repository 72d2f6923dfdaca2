"""Reported faults of gelu and swiglu kernels."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from ..fault import Function, reported, wrong_on

ALL = ["float32", "bfloat16", "float16"]
_SATURATED = 40.0  # From here on gelu is x, or 0, in float64.


def _gelu(x: Tensor, approximate: bool) -> Tensor:
    """The right gelu, in float64."""
    wide = x.double()
    near = wide.masked_fill(wide.abs() >= _SATURATED, 0)
    curve = functional.gelu(near, approximate="tanh" if approximate else "none")
    return torch.where(wide >= _SATURATED, wide, curve)


def _swiglu(gate: Tensor, up: Tensor) -> Tensor:
    return (functional.silu(gate.double()) * up.double()).to(gate.dtype)


def _alter_gradient(x: Tensor, alter: Callable[[Tensor], Tensor]) -> Tensor:
    """`x`, with its gradient passed through `alter`."""

    class Altered(torch.autograd.Function):
        @staticmethod
        def forward(ctx: Any, x: Tensor) -> Tensor:
            return x.view_as(x)

        @staticmethod
        def backward(ctx: Any, dx: Tensor) -> Tensor:
            return alter(dx)

    apply: Function = Altered.apply
    return apply(x)


@reported(
    "gelu",
    "https://github.com/pytorch/pytorch/issues/186278",
    ["bfloat16", "float16"],
    wrong_on("gelu", lambda: {"x": torch.arange(8, 16, 0.5).bfloat16(), "approximate": True}),
)
def fast_tanh_overflows(faulty: bool) -> Function:
    """For 16-bit data tanh is (exp(2u) - 1) / (exp(2u) + 1), which is NaN for x above about 10."""

    def gelu(x: Tensor, approximate: bool = False) -> Tensor:
        y = _gelu(x, approximate)
        if faulty and approximate and x.element_size() == 2:
            single = x.detach().float()
            power = torch.exp(2 * math.sqrt(2 / math.pi) * (single + 0.044715 * single**3))
            y = y * torch.where(power.isinf(), math.nan, 1.0)
        return y.to(x.dtype)

    return gelu


@reported(
    "gelu",
    "https://github.com/facebookresearch/fairseq/issues/2235",
    ["float16"],
    wrong_on(
        "gelu", lambda: {"x": torch.tensor([256.0]).half().requires_grad_(), "approximate": True}
    ),
)
def float16_cube_gives_nan_gradient(faulty: bool) -> Function:
    """The cube's slope overflows float16 for large x, and times a flat tanh it gives NaN."""

    def gelu(x: Tensor, approximate: bool = False) -> Tensor:
        if faulty and approximate and x.dtype == torch.float16:
            overflows = (3 * x.detach() ** 2).isinf()
            x = _alter_gradient(x, lambda dx: dx.masked_fill(overflows, math.nan))
        return _gelu(x, approximate).to(x.dtype)

    return gelu


@reported(
    "gelu",
    "https://github.com/tenstorrent/tt-metal/issues/54867",
    ["float32"],
    wrong_on("gelu", lambda: {"x": torch.tensor([3.1718, 3.1719], requires_grad=True)}),
)
def slope_saturates_too_early(faulty: bool) -> Function:
    """The exact form's derivative is 1 from 3.1719 on, a threshold that suits only bfloat16."""

    def gelu(x: Tensor, approximate: bool = False) -> Tensor:
        y = _gelu(x, approximate)
        if faulty and not approximate and x.dtype == torch.float32:
            y = torch.where((x >= 3.1719) & x.isfinite(), y.detach() + (x - x.detach()), y)
        return y.to(x.dtype)

    return gelu


def _trainable(gate: Tensor) -> dict[str, Any]:
    return {"gate": gate.requires_grad_(), "up": torch.randn_like(gate, requires_grad=True)}


@reported(
    "swiglu",
    "https://github.com/trymirai/lalamo/pull/328",
    ALL,
    wrong_on("swiglu", lambda: _trainable(torch.tensor([-100.0, -1.0, 1.0, 100.0]))),
)
def naive_sigmoid_gives_nan_gradient(faulty: bool) -> Function:
    """SiLU is differentiated as x / (1 + exp(-x)), so the gradient is NaN where exp overflows."""

    def swiglu(gate: Tensor, up: Tensor) -> Tensor:
        if not faulty:
            return _swiglu(gate, up)
        wide = gate.to(torch.promote_types(gate.dtype, torch.float32))
        return (wide / (1 + torch.exp(-wide)) * up).to(gate.dtype)

    return swiglu


def _split_from_a_fused_projection() -> dict[str, Any]:
    mlp = torch.randn(7, 192 + 1024)[:, 192:]
    gate, up = mlp.chunk(2, -1)
    return {"gate": gate, "up": up}


def _read_as_packed(half: Tensor) -> Tensor:
    """What a kernel reads that takes `half` for one half of a contiguous (..., 2 * width)."""
    if half.is_contiguous():  # An array of its own, which is copied into place.
        return half
    width = half.shape[-1]
    rows = half.numel() // width
    stored = half.untyped_storage().nbytes() // half.element_size() - half.storage_offset()
    memory = half.detach().as_strided((stored,), (1,))[: rows * 2 * width]
    memory = functional.pad(memory, (0, rows * 2 * width - len(memory)))
    misread = memory.reshape(rows, 2 * width)[:, :width].reshape(half.shape)
    return misread + torch.where(half.isfinite(), half - half.detach(), 0.0)


@reported(
    "swiglu",
    "https://github.com/vllm-project/vllm/pull/3324",
    ALL,
    wrong_on("swiglu", _split_from_a_fused_projection),
)
def strided_halves_are_read_as_packed(faulty: bool) -> Function:
    """Strided inputs are read as the halves of one contiguous array, whatever their strides."""

    def swiglu(gate: Tensor, up: Tensor) -> Tensor:
        if faulty:
            gate, up = _read_as_packed(gate), _read_as_packed(up)
        return _swiglu(gate, up)

    return swiglu


def _last_row_in_the_first(gradient: Tensor) -> Tensor:
    rows = gradient.reshape(-1, gradient.shape[-1])
    return functional.pad(rows[-1:], (0, 0, 0, len(rows) - 1)).reshape(gradient.shape)


@reported(
    "swiglu",
    "https://github.com/ByteDance-Seed/Triton-distributed/pull/185",
    ALL,
    wrong_on("swiglu", lambda: _trainable(torch.randn(8, 128))),
)
def every_gradient_row_lands_in_the_first(faulty: bool) -> Function:
    """The backward pass stores each row's gradients in row 0, and leaves the others unwritten."""

    def swiglu(gate: Tensor, up: Tensor) -> Tensor:
        if faulty and gate.ndim > 1 and gate.numel():
            gate = _alter_gradient(gate, _last_row_in_the_first)
            up = _alter_gradient(up, _last_row_in_the_first)
        return _swiglu(gate, up)

    return swiglu
