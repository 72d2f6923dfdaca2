"""Reported faults of layer_norm and rms_norm kernels."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from ..fault import Function, reported, wrong_on
from ..first import norms as first

ALL = ["float32", "bfloat16", "float16"]

_layer_norm = first.backward_assumes_two_axes.build(False)
_rms_norm = first.two_rows_share_a_reduction.build(False)


def _affine(normal: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
    y = normal if weight is None else normal * weight.double()
    return y if bias is None else y + bias.double()


def _with_value(x: Tensor, value: Tensor) -> Tensor:
    """`value`, with the gradient of `x`."""
    return value.detach() + torch.where(x.isfinite(), x - x.detach(), 0.0)


def _alter_gradient(x: Tensor, alter: Callable[[Tensor], Tensor]) -> Tensor:
    """`x`, with its gradient passed through `alter`."""

    class Altered(torch.autograd.Function):
        @staticmethod
        def forward(ctx: Any, x: Tensor) -> Tensor:
            return x.clone()

        @staticmethod
        def backward(ctx: Any, dx: Tensor) -> Tensor:
            return alter(dx)

    apply: Function = Altered.apply
    return apply(x)


def _nearly_constant_row() -> dict[str, Any]:
    x = torch.full((1, 10240), 256.0)
    x[0, -1] = 255
    return {"x": x}


@reported(
    "layer_norm",
    "https://github.com/NVIDIA/trt-samples-for-hackathon-cn/issues/88",
    ALL,
    wrong_on("layer_norm", _nearly_constant_row),
)
def variance_is_a_difference_of_squares(faulty: bool) -> Function:
    """The variance is E[x^2] - E[x]^2 in float32, which cancels if the mean dwarfs the spread."""

    def layer_norm(
        x: Tensor, weight: Tensor | None = None, bias: Tensor | None = None, eps: float = 1e-5
    ) -> Tensor:
        if not (faulty and x.numel()):
            return _layer_norm(x, weight, bias, eps)
        single = x.to(torch.promote_types(x.dtype, torch.float32))
        mean = single.mean(-1, keepdim=True)
        variance = (single * single).mean(-1, keepdim=True) - mean * mean
        return _affine((single - mean) * (variance + eps).rsqrt(), weight, bias).to(x.dtype)

    return layer_norm


def _padded_with_zeros() -> dict[str, Any]:
    x = torch.randn(4, 1024).half()
    x[2:] = 0
    return {"x": x, "weight": torch.ones(1024).half(), "eps": 1e-12}


@reported(
    "layer_norm",
    "https://github.com/deepspeedai/DeepSpeed/issues/581",
    ["float16"],
    wrong_on("layer_norm", _padded_with_zeros),
)
def small_eps_is_lost_in_float16(faulty: bool) -> Function:
    """The variance plus `eps` is cast to float16, so a tiny `eps` leaves a constant row NaN."""

    def layer_norm(
        x: Tensor, weight: Tensor | None = None, bias: Tensor | None = None, eps: float = 1e-5
    ) -> Tensor:
        if not (faulty and x.dtype == torch.float16 and x.numel()):
            return _layer_norm(x, weight, bias, eps)
        wide = x.double()
        centred = wide - wide.mean(-1, keepdim=True)
        variance = (centred * centred).mean(-1, keepdim=True) + eps
        rounded = _with_value(variance, variance.half().double())
        return _affine(centred * rounded.rsqrt(), weight, bias).to(x.dtype)

    return layer_norm


def _bias_alone_fails(kernel: Function) -> bool:
    bias = torch.randn(16, requires_grad=True)
    y = kernel(torch.randn(100000, 16), bias=bias)
    try:
        (gradient,) = torch.autograd.grad(y.sum(), bias)
    except RuntimeError:
        return True
    return not torch.equal(gradient, torch.full((16,), 100000.0))


@reported("layer_norm", "https://github.com/pytorch/pytorch/pull/193016", ALL, _bias_alone_fails)
def bias_gradient_is_sized_by_a_missing_weight(faulty: bool) -> Function:
    """Over 65536 narrow rows, the bias gradient takes the weight's size, which is 0 without one."""

    def layer_norm(
        x: Tensor, weight: Tensor | None = None, bias: Tensor | None = None, eps: float = 1e-5
    ) -> Tensor:
        # Narrow is fewer warps to a row than half the multiprocessors, of which an H100 has 132.
        two_stages = math.prod(x.shape[:-1]) > 64 * 1024 and 0 < x.shape[-1] < 32 * 66
        if faulty and two_stages and weight is None and bias is not None:
            bias = _alter_gradient(bias, lambda dbias: dbias[:0])
        return _layer_norm(x, weight, bias, eps)

    return layer_norm


def _one_large_element() -> dict[str, Any]:
    values = {"x": 1e6, "weight": 2.0, "bias": 3.0}
    return {name: torch.tensor([value], requires_grad=True) for name, value in values.items()}


@reported(
    "layer_norm",
    "https://github.com/pytorch/pytorch/issues/188372",
    ["float32"],
    wrong_on("layer_norm", _one_large_element),
)
def single_column_has_a_weight_gradient(faulty: bool) -> Function:
    """At width 1 the result is the bias, yet a large `x` gives the weight a gradient."""

    def layer_norm(
        x: Tensor, weight: Tensor | None = None, bias: Tensor | None = None, eps: float = 1e-5
    ) -> Tensor:
        y = _layer_norm(x, weight, bias, eps)
        if faulty and weight is not None and x.dtype == torch.float32 and x.shape[-1] == 1:
            # Only the symptom is reported. Here x * rstd - mean * rstd rounds one of its products.
            product = x.detach().double() * torch.tensor(eps, dtype=torch.float32).rsqrt()
            residue = (product - product.float()).float().nan_to_num(0, 0, 0)
            y = y + residue * (weight - weight.detach())
        return y

    return layer_norm


@reported(
    "rms_norm",
    "https://github.com/ROCm/aiter/pull/5290",
    ["bfloat16", "float16"],
    wrong_on(
        "rms_norm", lambda: {"x": torch.randn(7, 769).half(), "weight": torch.randn(769).half()}
    ),
)
def odd_row_reaches_into_the_next(faulty: bool) -> Function:
    """A 16-bit row of odd width up to 8192 reads, and may overwrite, the next one's first value."""

    def rms_norm(x: Tensor, weight: Tensor | None = None, eps: float = 1e-6) -> Tensor:
        width = x.shape[-1]
        affected = x.ndim == 2 and x.element_size() == 2 and width % 2 == 1 and width <= 8192
        if not (faulty and affected and x.numel()):
            return _rms_norm(x, weight, eps)
        wide = x.double()
        following = pad(wide.detach()[1:, :1], (0, 0, 0, 1))
        square = ((wide * wide).sum(-1, keepdim=True) + following**2) / width
        y = _affine(wide / (square + eps).sqrt(), weight, None)
        # Two blocks race. Here every second row loses, and the memory after the weight is zero.
        lost = (torch.arange(len(x))[:, None] % 2 == 1) & (torch.arange(width) == 0)
        return _with_value(y, y.masked_fill(lost, 0)).to(x.dtype)

    return rms_norm


@reported(
    "rms_norm",
    "https://github.com/NVIDIA/Megatron-LM/pull/6859",
    ALL,
    wrong_on(
        "rms_norm", lambda: {"x": torch.randn(8, 128), "weight": torch.randn(128), "offset": 1.0}
    ),
)
def forward_drops_the_offset(faulty: bool) -> Function:
    """The forward pass scales by the bare weight, while the backward pass adds the offset."""

    def rms_norm(
        x: Tensor, weight: Tensor | None = None, eps: float = 1e-6, offset: float = 0.0
    ) -> Tensor:
        y = _rms_norm(x, None if weight is None else weight.double() + offset, eps)
        return _with_value(y, _rms_norm(x, weight, eps)) if faulty and offset else y

    return rms_norm


def _read_in_storage_order(view: Tensor) -> Tensor:
    """What a kernel reads that takes `view` for contiguous, with zeros after its storage."""
    if view.is_contiguous():
        return view
    stored = view.untyped_storage().nbytes() // view.element_size() - view.storage_offset()
    memory = view.as_strided((min(stored, view.numel()),), (1,))
    return pad(memory, (0, view.numel() - len(memory))).reshape(view.shape)


def _cotangent_layout_matters(kernel: Function) -> bool:
    x = torch.randn(16, 64, requires_grad=True)
    y, dy = kernel(x, torch.randn(64)), torch.randn(64, 16).T
    (strided,) = torch.autograd.grad(y, x, dy, retain_graph=True)
    (packed,) = torch.autograd.grad(y, x, dy.contiguous())
    return not torch.allclose(strided, packed, atol=1e-4)


@reported(
    "rms_norm", "https://github.com/flagos-ai/FlagGems/pull/1084", ALL, _cotangent_layout_matters
)
def cotangent_is_taken_for_contiguous(faulty: bool) -> Function:
    """The backward pass reads a strided or broadcast cotangent as if it were contiguous."""

    def rms_norm(x: Tensor, weight: Tensor | None = None, eps: float = 1e-6) -> Tensor:
        y = _rms_norm(x, weight, eps)
        return _alter_gradient(y, _read_in_storage_order) if faulty else y

    return rms_norm
