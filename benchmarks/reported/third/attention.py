"""Reported faults of `attention` and `mha`."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from opspec import MhaWeights

from ..fault import Function, reported, wrong_on
from ..first.attention import ALL, VECTOR_DEPTHS, _mha, _qkv, _self_attention
from ..first.attention_parts import (
    Causal,
    Seed,
    attend,
    by_place,
    drop,
    dropout_factors,
    masked,
    peak,
    scores_of,
    weights_of,
    with_backward,
)
from ..first.products import read_memory
from ..second.attention import _lse_of


def _right(q: Tensor, k: Tensor, v: Tensor, causal: Causal, scale: float | None) -> Tensor:
    return attend(by_place(scores_of(q, k, scale), causal), v)


def _attention(run: Callable[[Tensor, Tensor, Tensor, Causal, float | None], Tensor]) -> Function:
    """`run` gets every call that has something to compute."""

    def attention(
        q: Tensor, k: Tensor, v: Tensor, *, causal: Causal = False, scale: float | None = None
    ) -> Tensor:
        return (run if q.numel() and v.numel() else _right)(q, k, v, causal, scale)

    return attention


def _overrun(x: Tensor, axis: int, size: int) -> Tensor:
    """`x`, read on to `size` along an axis of its contiguous copy."""
    if size <= x.shape[axis]:
        return x.narrow(axis, 0, size)
    starts = torch.arange(x.numel()).view(x.shape).narrow(axis, 0, 1)
    steps = torch.arange(x.shape[axis], size).view(-1, *[1] * (x.ndim - 1 - axis))
    beyond = read_memory(x.contiguous(), starts + steps * math.prod(x.shape[axis + 1 :]))
    return torch.cat([x, beyond], axis)


@reported(
    "attention",
    "https://github.com/pytorch/pytorch/pull/169222",
    ALL,
    wrong_on("attention", lambda: _qkv(1, 4, 1, 38, 64)),
)
def few_queries_read_whole_blocks_of_keys(faulty: bool) -> Function:
    """Up to 8 queries of depth 64, 96 or 128 also see the memory up to a multiple of 32 keys."""

    def run(q: Tensor, k: Tensor, v: Tensor, causal: Causal, scale: float | None) -> Tensor:
        length, depth, keys = *q.shape[2:], k.shape[2]
        if length <= min(8, keys) and depth in VECTOR_DEPTHS and not causal:
            k, v = (_overrun(x, 2, keys + -keys % 32) for x in (k, v))
        return _right(q, k, v, causal, scale)

    return _attention(run if faulty else _right)


@reported(
    "attention",
    "https://github.com/triton-lang/triton/issues/621",
    ALL,
    wrong_on("attention", lambda: _qkv(3, 2, 64, 64, 128, torch.float16)),
)
def depth_is_fixed_at_64(faulty: bool) -> Function:
    """The kernel reads and writes 64 channels of each row, whatever the depth is."""

    def run(q: Tensor, k: Tensor, v: Tensor, causal: Causal, scale: float | None) -> Tensor:
        if q.shape[3] == 64:
            return _right(q, k, v, causal, scale)
        scale = q.shape[3] ** -0.5 if scale is None else scale
        output = _right(_overrun(q, 3, 64), _overrun(k, 3, 64), _overrun(v, 3, 64), causal, scale)
        return pad(output, (0, v.shape[3] - 64))

    return _attention(run if faulty else _right)


@reported(
    "attention",
    "https://github.com/flagos-ai/FlagGems/pull/898",
    ALL,
    wrong_on("attention", lambda: _qkv(1, 4, 100, 100, 64, gradients=True)),
)
def value_gradient_spills_into_the_next_head(faulty: bool) -> Function:
    """In later heads, as many first rows of dv are wrong as the keys lack to a multiple of 64."""

    def run(q: Tensor, k: Tensor, v: Tensor, causal: Causal, scale: float | None) -> Tensor:
        _, kv_heads, keys, _ = v.shape
        # The report gives the places, with head 0 too if heads are grouped. Here they become 0.
        heads = (torch.arange(kv_heads) > 0) | (q.shape[1] > kv_heads)
        hit = heads[:, None, None] & (torch.arange(keys)[:, None] < -keys % 64)
        v = with_backward(v, [v], lambda dv: [dv.masked_fill(hit, 0)])
        return _right(q, k, v, causal, scale)

    return _attention(run if faulty else _right)


def _opposed_queries_and_keys() -> dict[str, Any]:
    q = torch.full((1, 2, 4, 64), 32.0, dtype=torch.float16)
    return {"q": q, "k": -q, "v": torch.randn_like(q) + 4}


@reported(
    "attention",
    "https://github.com/flashinfer-ai/flashinfer/pull/4401",
    ALL,
    wrong_on("attention", _opposed_queries_and_keys),
)
def running_maximum_starts_at_minus_5e4(faulty: bool) -> Function:
    """A query whose unscaled products all lie below -5e4 passes for hidden, and gives zeros."""

    def run(q: Tensor, k: Tensor, v: Tensor, causal: Causal, scale: float | None) -> Tensor:
        top = peak(by_place(scores_of(q, k, 1.0), causal))
        return _right(q, k, v, causal, scale).masked_fill(top < -5e4, 0)

    return _attention(run if faulty else _right)


@reported(
    "attention",
    "https://github.com/HazyResearch/HipKittens/pull/22",
    ALL,
    wrong_on("attention", lambda: _qkv(1, 32, 16, 16, 64, torch.bfloat16, kv_heads=8)),
)
def blocks_miss_heads_unless_groups_are_square(faulty: bool) -> Function:
    """Blocks are dealt to heads by the group size where the number of groups belongs."""

    def run(q: Tensor, k: Tensor, v: Tensor, causal: Causal, scale: float | None) -> Tensor:
        block, group = torch.arange(q.shape[1]), q.shape[1] // k.shape[1]
        written = torch.isin(block, block % group * group + block // group)
        return _right(q, k, v, causal, scale).masked_fill(~written[:, None, None], 0)

    return _attention(run if faulty else _right)


@reported(
    "attention",
    "https://github.com/FlashML-org/FreeToken/pull/177",
    ALL,
    wrong_on("attention", lambda: _qkv(1, 48, 1, 32, 64, kv_heads=2)),
)
def tile_of_heads_crosses_its_group(faulty: bool) -> Function:
    """In decoding with groups of over 16, each tile of 16 query heads reads a single key head."""

    def run(q: Tensor, k: Tensor, v: Tensor, causal: Causal, scale: float | None) -> Tensor:
        heads, group = q.shape[1], q.shape[1] // k.shape[1]
        if q.shape[2] == 1 and group > 16 and group % 16:
            key_head = torch.arange(heads) // 16 // math.ceil(group / 16)
            k, v = k[:, key_head], v[:, key_head]
        return _right(q, k, v, causal, scale)

    return _attention(run if faulty else _right)


def _one_query_sees_nothing() -> dict[str, Any]:
    mask = (torch.arange(16) != 3)[:, None].expand(16, 16)
    return _qkv(1, 2, 16, 16, 64) | {"mask": mask, "return_lse": True}


@reported(
    "attention",
    "https://github.com/pytorch/pytorch/pull/134650",
    ALL,
    wrong_on("attention", _one_query_sees_nothing),
)
def hidden_row_has_an_lse_of_zero(faulty: bool) -> Function:
    """The maximum of a row that sees no key is replaced by 0, which then becomes its `lse`."""

    def attention(
        q: Tensor,
        k: Tensor,
        v: Tensor,
        *,
        mask: Tensor | None = None,
        bias: Tensor | None = None,
        causal: Causal = False,
        scale: float | None = None,
        return_lse: bool = False,
    ) -> Tensor | tuple[Tensor, Tensor]:
        scores = by_place(masked(scores_of(q, k, scale), mask, bias), causal)
        if not return_lse:
            return attend(scores, v)
        lse = _lse_of(scores)
        return attend(scores, v), lse.masked_fill(lse.isneginf(), 0) if faulty else lse

    return attention


@reported(
    "mha",
    "https://github.com/BobMcDear/attorch/issues/14",
    ALL,
    wrong_on("mha", lambda: _self_attention(2, 16, 64) | {"heads": 4}),
)
def every_head_resolves_to_the_first(faulty: bool) -> Function:
    """A quotient of strides floors to 0, so only head 0 is written; with a context, of item 0."""

    def mha(
        x: Tensor,
        weights: MhaWeights,
        *,
        heads: int,
        context: Tensor | None = None,
        causal: Causal = False,
    ) -> Tensor:
        def weigh(scores: Tensor) -> Tensor:
            result = weights_of(by_place(scores, causal))
            if not faulty:
                return result
            later_item = (torch.arange(len(x)) > 0) & (context is not None)
            unwritten = later_item[:, None] | (torch.arange(heads) > 0)
            return result.masked_fill(unwritten[:, :, None, None], 0)

        return _mha(x, weights, heads, context, weigh)

    return mha


def _sees_later_tokens(kernel: Function) -> bool:
    call = _self_attention(2, 16, 32)
    call |= {"heads": 4, "causal": True, "dropout": 0.1, "seed": 1}
    before = kernel(**call)
    call["x"][:, -1] += 1
    return not torch.allclose(before[:, :-1], kernel(**call)[:, :-1], atol=1e-5)


@reported("mha", "https://github.com/keras-team/keras/issues/23038", ALL, _sees_later_tokens)
def dropout_loses_the_causal_mask(faulty: bool) -> Function:
    """Without another mask, causality is left to a fused kernel that dropout rules out."""

    def mha(
        x: Tensor,
        weights: MhaWeights,
        *,
        heads: int,
        context: Tensor | None = None,
        mask: Tensor | None = None,
        causal: Causal = False,
        dropout: float = 0.0,
        seed: Seed = None,
    ) -> Tensor:
        if faulty and dropout > 0 and mask is None:
            causal = False

        def weigh(scores: Tensor) -> Tensor:
            whole = weights_of(by_place(masked(scores, mask), causal))
            return drop(whole, dropout_factors(whole, dropout, seed))

        return _mha(x, weights, heads, context, weigh)

    return mha
