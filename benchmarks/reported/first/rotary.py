"""Reported faults of `rotary`."""

from typing import Any

import torch
from torch import Tensor

from ..fault import Function, reported, wrong_on
from .attention_parts import read_with, replaced, wide

ALL = ["float32", "bfloat16", "float16"]


def _turned(x: Tensor, cos: Tensor, sin: Tensor, first: slice, second: slice) -> Tensor:
    """Rotate each channel of `first` with its partner in `second`."""
    if cos.ndim == 3:
        cos, sin = cos[:, None], sin[:, None]
    data = wide(x)
    a, b, y = data[..., first], data[..., second], data.clone(memory_format=torch.contiguous_format)
    y[..., first] = a * cos - b * sin
    y[..., second] = b * cos + a * sin
    return y.to(x.dtype)


def _rotary(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> Tensor:
    pairs = cos.shape[-1]
    if interleaved:
        return _turned(x, cos, sin, slice(0, 2 * pairs, 2), slice(1, 2 * pairs, 2))
    return _turned(x, cos, sin, slice(pairs), slice(pairs, 2 * pairs))


def _call(x: Tensor, pairs: int, start: int) -> dict[str, Any]:
    angles = (start + torch.arange(x.shape[2]))[:, None] * 1e4 ** (-torch.arange(pairs) / pairs)
    return {"x": x, "cos": angles.cos(), "sin": angles.sin()}


@reported(
    "rotary",
    "https://github.com/pie-project/pie/pull/603",
    ALL,
    wrong_on("rotary", lambda: _call(torch.randn(1, 2, 8, 256), 32, 700)),
)
def partial_rotation_pairs_across_the_head(faulty: bool) -> Function:
    """Partners are half a head apart, even when only the first channels turn."""

    def rotary(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        pairs = cos.shape[-1]
        apart = x.shape[3] // 2 if faulty else pairs
        return _turned(x, cos, sin, slice(pairs), slice(apart, apart + pairs))

    return rotary


@reported(
    "rotary",
    "https://github.com/ml-explore/mlx/issues/3494",
    ALL,
    wrong_on("rotary", lambda: _call(torch.randn(1, 4, 1, 128).half().repeat(2, 1, 1, 1), 64, 5)),
)
def single_token_turns_only_first_item(faulty: bool) -> Function:
    """For one contiguous token at a shared position, the launch leaves out the batch axis."""

    def rotary(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool = False) -> Tensor:
        y = _rotary(x, cos, sin, interleaved)
        shared = cos.ndim == 2 or cos.shape[0] == 1
        if faulty and x.shape[2] == 1 and x.is_contiguous() and shared:
            y[1:, ..., : 2 * cos.shape[-1]] = 0  # Never written.
        return y

    return rotary


@reported(
    "rotary",
    "https://github.com/vllm-project/vllm/pull/17091",
    ALL,
    wrong_on("rotary", lambda: _call(torch.randn(1, 8, 16, 192)[..., 128:].transpose(1, 2), 32, 0)),
)
def heads_of_a_slice_taken_as_adjacent(faulty: bool) -> Function:
    """The head stride is taken to be the depth, which is wrong for a slice of wider heads."""

    def rotary(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool = False) -> Tensor:
        item, head, token, channel = x.stride()
        # The real kernel takes (tokens, heads, depth), so other orders reach it as copies.
        if faulty and channel == 1 and token >= x.shape[1] * head and head > x.shape[3]:
            x = replaced(x, read_with(x, (item, x.shape[3], token, 1)))
        return _rotary(x, cos, sin, interleaved)

    return rotary
