"""Reported faults of `rotary`."""

from typing import Any

import torch
from torch import Tensor

from ..fault import Function, reported, wrong_on
from ..first.attention_parts import wide

ALL = ["float32", "bfloat16", "float16"]


def _rotary(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool = False) -> Tensor:
    pairs = cos.shape[-1]
    first, second = slice(pairs), slice(pairs, 2 * pairs)
    if interleaved:
        first, second = slice(0, 2 * pairs, 2), slice(1, 2 * pairs, 2)
    if cos.ndim == 3:
        cos, sin = cos[:, None], sin[:, None]
    data = wide(x)
    a, b, y = data[..., first], data[..., second], data.clone(memory_format=torch.contiguous_format)
    y[..., first] = a * cos - b * sin
    y[..., second] = b * cos + a * sin
    return y.to(x.dtype)


def _call(positions: Tensor, *, gradients: bool = False) -> dict[str, Any]:
    angles = positions[..., None] * 1e4 ** (-torch.arange(32) / 32)
    x = torch.randn(2, 4, positions.shape[-1], 64, requires_grad=gradients)
    return {"x": x, "cos": angles.cos(), "sin": angles.sin()}


@reported(
    "rotary",
    "https://github.com/linkedin/Liger-Kernel/pull/477",
    ALL,
    wrong_on("rotary", lambda: _call(torch.arange(32).view(2, 16))),
)
def first_table_serves_every_item(faulty: bool) -> Function:
    """Tables are indexed by position alone, so every item turns by the angles of the first."""

    def rotary(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        if faulty and cos.ndim == 3:
            cos, sin = cos[:1], sin[:1]
        return _rotary(x, cos, sin)

    return rotary


@reported(
    "rotary",
    "https://github.com/huggingface/candle/issues/3568",
    ALL,
    wrong_on("rotary", lambda: _call(torch.arange(16), gradients=True)),
)
def rotation_has_no_backward_pass(faulty: bool) -> Function:
    """The result is cut off from the graph, so `x` silently gets no gradient."""

    def rotary(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool = False) -> Tensor:
        y = _rotary(x, cos, sin, interleaved)
        return y.detach() if faulty else y

    return rotary


@reported(
    "rotary",
    "https://github.com/unslothai/unsloth/issues/5001",
    ALL,
    wrong_on("rotary", lambda: _call(torch.arange(16))),
)
def contiguous_input_is_turned_in_place(faulty: bool) -> Function:
    """Only a strided input is copied, so a contiguous one is overwritten with the result."""

    def rotary(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        y = _rotary(x, cos, sin)
        if faulty and x.is_contiguous():
            x.data.copy_(y.detach())  # As with a kernel's store, autograd does not notice.
        return y

    return rotary
