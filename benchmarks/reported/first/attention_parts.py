"""Correct steps of attention, and helpers that put a fault between them."""

import math
from collections.abc import Callable, Sequence
from typing import Any, Literal, TypeAlias

import numpy as np
import torch
from torch import Tensor

Causal: TypeAlias = bool | Literal["top_left", "bottom_right"]
Seed: TypeAlias = int | Tensor | None


def wide(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))


def per_query_head(x: Tensor, heads: int) -> Tensor:
    group = heads // x.shape[1]
    return wide(x) if group == 1 else wide(x).repeat_interleave(group, 1)


def scores_of(q: Tensor, k: Tensor, scale: float | None) -> Tensor:
    if scale is None:
        scale = max(q.shape[3], 1) ** -0.5
    return wide(q) @ per_query_head(k, q.shape[1]).mT * scale


def capped(scores: Tensor, softcap: float | None) -> Tensor:
    return scores if softcap is None else torch.tanh(scores / softcap) * softcap


def masked(scores: Tensor, mask: Tensor | None, bias: Tensor | None = None) -> Tensor:
    if bias is not None:
        scores = scores + bias
    if mask is None:
        return scores
    if mask.dtype != torch.bool:
        return scores + mask
    # A hidden score's gradient is already 0, except in a NaN row, where the reference keeps NaN.
    return replaced(scores, torch.where(mask, scores, -math.inf))


def by_place(
    scores: Tensor,
    causal: Causal,
    window: tuple[int, int] | None = None,
    key_lengths: Tensor | None = None,
) -> Tensor:
    """Hide the keys that a query may not see because of where they are."""
    length, keys = scores.shape[-2:]
    key, position, end = torch.arange(keys), torch.arange(length)[:, None], torch.tensor(keys)
    if key_lengths is not None:
        end = key_lengths.long().clamp(0, keys)[:, None, None, None]
        scores = masked(scores, key < end)
    if causal == "bottom_right":
        position = position + end - length
    if causal:
        scores = masked(scores, key <= position)
    if window is not None:
        scores = masked(scores, (position - key <= window[0]) & (key - position <= window[1]))
    return scores


def peak(scores: Tensor) -> Tensor:
    """Each row's maximum, without a gradient."""
    if scores.shape[-1] == 0:
        return scores.new_full((*scores.shape[:-1], 1), -math.inf)
    return scores.detach().amax(-1, keepdim=True)


def powers_of(scores: Tensor) -> Tensor:
    top = peak(scores)
    return torch.exp(scores - top.masked_fill(top == -math.inf, 0))


def weights_of(scores: Tensor) -> Tensor:
    powers = powers_of(scores)
    total = powers.sum(-1, keepdim=True)
    return powers / total.masked_fill(total == 0, 1)


def mixed(weights: Tensor, v: Tensor) -> Tensor:
    return (weights @ per_query_head(v, weights.shape[1])).to(v.dtype)


def attend(scores: Tensor, v: Tensor) -> Tensor:
    return mixed(weights_of(scores), v)


def dropout_factors(like: Tensor, rate: float, seed: Seed) -> Tensor:
    """For each element, 0 or 1 / (1 - rate)."""
    if rate == 0:
        return torch.ones_like(like)
    number = int(torch.randint(2**62, ()) if seed is None else seed)
    kept = torch.from_numpy(np.random.default_rng(number % 2**64).random(like.shape)) >= rate
    return kept.to(like.dtype) * (1 / (1 - rate) if rate < 1 else 0)


def drop(weights: Tensor, factors: Tensor) -> Tensor:
    return (weights * factors).masked_fill(factors == 0, 0)


def read_with(x: Tensor, strides: Sequence[int]) -> Tensor:
    """What lies in the memory of `x` at other strides, with zeros past its end."""
    if x.numel() == 0:
        return x.detach()
    size = x.untyped_storage().nbytes() // x.element_size() - x.storage_offset()
    needed = 1 + sum((n - 1) * stride for n, stride in zip(x.shape, strides, strict=True))
    memory = x.detach().as_strided((min(size, needed),), (1,))
    memory = torch.cat([memory, memory.new_zeros(needed - len(memory))])
    return memory.as_strided(x.shape, strides)


def dense_strides(x: Tensor) -> list[int]:
    return [math.prod(x.shape[axis + 1 :]) for axis in range(x.ndim)]


def with_backward(
    value: Tensor, inputs: Sequence[Tensor], backward: Callable[[Tensor], Sequence[Tensor]]
) -> Tensor:
    """A contiguous copy of `value`, whose gradient reaches `inputs` through `backward`."""

    class Custom(torch.autograd.Function):
        @staticmethod
        def forward(ctx: Any, *inputs: Tensor) -> Tensor:
            return value.detach().clone(memory_format=torch.contiguous_format)

        @staticmethod
        def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, ...]:
            return tuple(backward(gradient))

    apply: Callable[..., Tensor] = Custom.apply
    return apply(*inputs)


def replaced(x: Tensor, value: Tensor) -> Tensor:
    """`value` in the forward pass and `x` in the backward pass."""
    return with_backward(value, [x], lambda gradient: [gradient])
