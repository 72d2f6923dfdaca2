"""Reported faults of `attention` and `mha`."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from opspec import MhaWeights

from ..fault import Function, reported, wrong_on
from .attention_parts import (
    Causal,
    Seed,
    attend,
    by_place,
    capped,
    dense_strides,
    drop,
    dropout_factors,
    masked,
    mixed,
    peak,
    per_query_head,
    powers_of,
    read_with,
    replaced,
    scores_of,
    weights_of,
    wide,
    with_backward,
)

ALL = ["float32", "bfloat16", "float16"]
HALVES = ["bfloat16", "float16"]
VECTOR_DEPTHS = (64, 96, 128)


def _qkv(
    batch: int,
    heads: int,
    length: int,
    keys: int,
    depth: int,
    dtype: torch.dtype = torch.float32,
    *,
    kv_heads: int | None = None,
    gradients: bool = False,
) -> dict[str, Any]:
    rows = {"q": (heads, length), "k": (kv_heads or heads, keys), "v": (kv_heads or heads, keys)}
    return {
        name: torch.randn(batch, *sizes, depth, dtype=dtype, requires_grad=gradients)
        for name, sizes in rows.items()
    }


def _row_of_lowest_floats() -> dict[str, Any]:
    mask = torch.zeros(1, 2, 441, 441)
    mask[:, :, 392] = torch.finfo(torch.float32).min
    return _qkv(1, 2, 441, 441, 64) | {"mask": mask}


@reported(
    "attention",
    "https://github.com/pytorch/pytorch/issues/109517",
    ["float32"],
    wrong_on("attention", _row_of_lowest_floats),
)
def row_of_lowest_floats_is_nan(faulty: bool) -> Function:
    """A row that the mask covers wholly, even with the lowest finite float32, gives NaN."""

    def attention(
        q: Tensor,
        k: Tensor,
        v: Tensor,
        *,
        mask: Tensor | None = None,
        causal: Causal = False,
        scale: float | None = None,
    ) -> Tensor:
        scores = by_place(masked(scores_of(q, k, scale), mask), causal)
        weights = weights_of(scores)
        if faulty and mask is not None:
            weights = weights.masked_fill(peak(scores) <= torch.finfo(torch.float32).min, math.nan)
        return mixed(weights, v)

    return attention


def _causal_distance_bias() -> dict[str, Any]:
    place = torch.arange(1025.0)
    call = _qkv(1, 1, 1025, 1025, 64, torch.bfloat16, gradients=True)
    return call | {"bias": place[:, None] - place, "causal": True}


@reported(
    "attention",
    "https://github.com/pytorch/pytorch/issues/153799",
    ["bfloat16"],
    wrong_on("attention", _causal_distance_bias),
)
def ragged_block_with_mask_and_bias_has_nan_gradients(faulty: bool) -> Function:
    """With both masking and a bias, a length that 128 does not divide gives NaN gradients."""

    def attention(
        q: Tensor,
        k: Tensor,
        v: Tensor,
        *,
        mask: Tensor | None = None,
        bias: Tensor | None = None,
        causal: Causal = False,
        scale: float | None = None,
    ) -> Tensor:
        scores, length = scores_of(q, k, scale), q.shape[2]
        if faulty and bias is not None and (causal or mask is not None):
            tail = torch.arange(length)[:, None] >= length // 128 * 128
            scores = with_backward(scores, [scores], lambda g: [g.masked_fill(tail, math.nan)])
        return attend(by_place(masked(scores, mask, bias), causal), v)

    return attention


def _transposed_queries() -> dict[str, Any]:
    return _qkv(1, 12, 8, 8, 64) | {"q": torch.randn(1, 8, 12, 64).transpose(1, 2)}


@reported(
    "attention",
    "https://github.com/pytorch/pytorch/issues/163597",
    ALL,
    wrong_on("attention", _transposed_queries),
)
def few_queries_read_as_contiguous(faulty: bool) -> Function:
    """The path for at most 8 queries of depth 64, 96 or 128 ignores the outer strides of `q`."""

    def attention(
        q: Tensor,
        k: Tensor,
        v: Tensor,
        *,
        mask: Tensor | None = None,
        causal: Causal = False,
        scale: float | None = None,
    ) -> Tensor:
        _, _, length, depth = q.shape
        few = length <= min(8, k.shape[2]) and not causal
        if faulty and few and depth in VECTOR_DEPTHS and q.stride(3) == 1:
            q = replaced(q, read_with(q, dense_strides(q)))
        return attend(by_place(masked(scores_of(q, k, scale), mask), causal), v)

    return attention


def _mask_for_each_item() -> dict[str, Any]:
    return _qkv(2, 4, 16, 16, 32, kv_heads=2) | {"mask": torch.randn(2, 1, 16, 16)}


@reported(
    "attention",
    "https://github.com/ml-explore/mlx/pull/1574",
    ALL,
    wrong_on("attention", _mask_for_each_item),
)
def mask_batch_lands_on_key_heads(faulty: bool) -> Function:
    """Grouped scores get a fifth axis and the mask does not, so its batch meets the key heads."""

    def attention(
        q: Tensor, k: Tensor, v: Tensor, *, mask: Tensor | None = None, scale: float | None = None
    ) -> Tensor:
        scores, heads, kv_heads = scores_of(q, k, scale), q.shape[1], k.shape[1]
        if faulty and heads > kv_heads:
            # Most other sizes fail to broadcast, and raise.
            grouped = torch.unflatten(scores, 1, (kv_heads, heads // kv_heads))
            return attend(masked(grouped, mask).reshape(scores.shape), v)
        return attend(masked(scores, mask), v)

    return attention


@reported(
    "attention",
    "https://github.com/ml-explore/mlx/pull/4431",
    ALL,
    wrong_on("attention", lambda: _qkv(2, 8, 1, 8192, 64, kv_heads=1)),
)
def long_grouped_decode_reads_first_item(faulty: bool) -> Function:
    """Unmasked decoding of 8192 keys or more in groups of 8 reads item 0's keys and values."""

    def attention(
        q: Tensor,
        k: Tensor,
        v: Tensor,
        *,
        mask: Tensor | None = None,
        causal: Causal = False,
        scale: float | None = None,
    ) -> Tensor:
        _, heads, length, depth = q.shape
        _, kv_heads, keys, value_depth = v.shape
        decoding = length == 1 and keys >= 8192 and mask is None
        if faulty and decoding and heads == 8 * kv_heads and depth == value_depth in (64, 128):
            k, v = k[:1].expand_as(k), v[:1].expand_as(v)
        return attend(by_place(masked(scores_of(q, k, scale), mask), causal), v)

    return attention


def _scores_far_past_the_cap() -> dict[str, Any]:
    call = _qkv(1, 1, 1, 6, 16)
    call["q"] = torch.eye(1, 16)[None, None]
    call["k"][..., 0] = torch.tensor([1000.0, 3000.0, 5000.0, 10000.0, -10000.0, 4400.0])
    return call | {"scale": 1.0, "softcap": 50.0}


@reported(
    "attention",
    "https://github.com/vllm-project/vllm/issues/56578",
    ALL,
    wrong_on("attention", _scores_far_past_the_cap),
)
def softcap_exponentials_overflow(faulty: bool) -> Function:
    """The cap's tanh is a ratio of exponentials, which is NaN once a score passes 88 caps."""

    def attention(
        q: Tensor,
        k: Tensor,
        v: Tensor,
        *,
        causal: Causal = False,
        scale: float | None = None,
        window: tuple[int, int] | None = None,
        softcap: float | None = None,
        key_lengths: Tensor | None = None,
    ) -> Tensor:
        raw = scores_of(q, k, scale)
        scores = capped(raw, softcap)
        if faulty and softcap is not None:
            up, down = torch.exp(raw / softcap), torch.exp(-raw / softcap)
            ratio = softcap * (up - down) / (up + down)
            scores = replaced(scores, torch.where(ratio.isfinite(), scores, ratio))
        return attend(by_place(scores, causal, window, key_lengths), v)

    return attention


@reported(
    "attention",
    "https://github.com/vllm-project/vllm-metal/issues/665",
    ALL,
    wrong_on(
        "attention", lambda: _qkv(1, 8, 24, 24, 256, kv_heads=4) | {"causal": True, "softcap": 50.0}
    ),
)
def softcap_never_reaches_the_kernel(faulty: bool) -> Function:
    """The wrapper always passes a cap of 0, which turns capping off."""

    def attention(
        q: Tensor,
        k: Tensor,
        v: Tensor,
        *,
        causal: Causal = False,
        scale: float | None = None,
        window: tuple[int, int] | None = None,
        softcap: float | None = None,
        key_lengths: Tensor | None = None,
    ) -> Tensor:
        scores = capped(scores_of(q, k, scale), None if faulty else softcap)
        return attend(by_place(scores, causal, window, key_lengths), v)

    return attention


@reported(
    "attention",
    "https://github.com/aws-neuron/nki-samples/pull/81",
    ALL,
    wrong_on(
        "attention", lambda: _qkv(1, 2, 32, 32, 64, gradients=True) | {"dropout": 0.1, "seed": 1}
    ),
)
def softmax_gradient_from_dropped_weights(faulty: bool) -> Function:
    """The softmax's backward pass takes the dropped weights, and a gradient that is not dropped."""

    def attention(
        q: Tensor,
        k: Tensor,
        v: Tensor,
        *,
        bias: Tensor | None = None,
        causal: Causal = False,
        scale: float | None = None,
        dropout: float = 0.0,
        seed: Seed = None,
    ) -> Tensor:
        scores = by_place(masked(scores_of(q, k, scale), None, bias), causal)
        dropped = drop(weights_of(scores), dropout_factors(scores, dropout, seed))
        if faulty and dropout > 0:
            y = dropped.detach()
            dropped = with_backward(
                y, [scores], lambda g: [y * (g - (y * g).sum(-1, keepdim=True))]
            )
        return mixed(dropped, v)

    return attention


@reported(
    "attention",
    "https://github.com/facebookresearch/xformers/pull/755",
    ALL,
    wrong_on(
        "attention",
        lambda: (
            _qkv(1, 2, 128, 128, 32, gradients=True) | {"causal": True, "dropout": 0.2, "seed": 1}
        ),
    ),
)
def causal_dropout_indexed_by_visible_keys(faulty: bool) -> Function:
    """With causal dropout and over 64 keys, the two passes index the random stream differently."""

    def attention(
        q: Tensor,
        k: Tensor,
        v: Tensor,
        *,
        bias: Tensor | None = None,
        causal: Causal = False,
        scale: float | None = None,
        dropout: float = 0.0,
        seed: Seed = None,
    ) -> Tensor:
        weights = weights_of(by_place(masked(scores_of(q, k, scale), None, bias), causal))
        factors = dropout_factors(weights, dropout, seed)
        output = mixed(drop(weights, factors), v)
        length, keys = weights.shape[2:]
        if faulty and causal and dropout > 0 and keys > 64:
            # The forward pass takes a row to be as long as the keys that its block visits.
            row = torch.arange(length)[:, None]
            offset = keys - length if causal == "bottom_right" else 0
            visited = (row // 64 * 64 + 64 + offset).clamp(0, keys)
            factors = factors.flatten(2)[:, :, row * visited + torch.arange(keys)]
            output = replaced(output, mixed(drop(weights, factors), v))
        return output

    return attention


def _wrong_for_transposed_cotangent(kernel: Function) -> bool:
    call = _qkv(2, 4, 32, 32, 64, gradients=True)
    q, k, v = call.values()
    do = torch.randn(2, 32, 4, 64).transpose(1, 2)
    got = torch.autograd.grad(kernel(**call), (q, k, v), do)
    wanted = torch.autograd.grad(torch.softmax(q @ k.mT / 8, -1) @ v, (q, k, v), do)
    return not all(torch.allclose(a, b, atol=1e-4) for a, b in zip(got, wanted, strict=True))


@reported(
    "attention", "https://github.com/ROCm/aotriton/issues/236", ALL, _wrong_for_transposed_cotangent
)
def cotangent_read_with_output_strides(faulty: bool) -> Function:
    """The gradients of `k` and `v` read the cotangent as if it had the layout of the output."""

    def attention(
        q: Tensor,
        k: Tensor,
        v: Tensor,
        *,
        bias: Tensor | None = None,
        causal: Causal = False,
        scale: float | None = None,
    ) -> Tensor:
        def run(q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None) -> Tensor:
            return attend(by_place(masked(scores_of(q, k, scale), None, bias), causal), v)

        def backward(do: Tensor) -> list[Tensor]:
            return [do, read_with(do, dense_strides(do)) if faulty else do]

        # One graph for each phase of the backward pass.
        for_q = run(q, k.detach(), v.detach(), bias)
        for_kv = run(q.detach(), k, v, None if bias is None else bias.detach())
        return with_backward(for_q, [for_q, for_kv], backward)

    return attention


def _one_key_head_expanded() -> dict[str, Any]:
    call = _qkv(1, 4, 33, 80, 64, kv_heads=1)
    return {name: x.expand(-1, 4, -1, -1) for name, x in call.items()} | {"causal": "top_left"}


@reported(
    "attention",
    "https://github.com/pytorch/pytorch/pull/192138",
    ALL,
    wrong_on("attention", _one_key_head_expanded),
)
def lone_tail_query_passes_the_diagonal(faulty: bool) -> Function:
    """A query alone in its block of 32 sees later keys, if `k` and `v` are expanded over heads."""

    def attention(
        q: Tensor,
        k: Tensor,
        v: Tensor,
        *,
        bias: Tensor | None = None,
        causal: Causal = False,
        scale: float | None = None,
    ) -> Tensor:
        scores = masked(scores_of(q, k, scale), None, bias)
        _, heads, length, keys = scores.shape
        shared = heads > 1 and k.shape[1] == heads and k.stride(1) == v.stride(1) == 0
        if faulty and shared and causal == "top_left" and length % 32 == 1:
            # That query has no causal mask, only the bound of a whole block.
            last = torch.arange(length)[:, None]
            last[-1] += 31
            return attend(masked(scores, torch.arange(keys) <= last), v)
        return attend(by_place(scores, causal), v)

    return attention


@reported(
    "attention",
    "https://github.com/microsoft/onnxruntime/pull/24017",
    ["float32", "float16"],
    wrong_on("attention", lambda: _qkv(3, 2, 16, 16, 32) | {"bias": torch.randn(3, 1, 16, 16)}),
)
def bias_shared_by_heads_has_wrong_offset(faulty: bool) -> Function:
    """A bias of shape (batch, 1, length, keys) is stepped through as if it had every head."""

    def attention(
        q: Tensor,
        k: Tensor,
        v: Tensor,
        *,
        mask: Tensor | None = None,
        bias: Tensor | None = None,
        causal: Causal = False,
        scale: float | None = None,
    ) -> Tensor:
        batch, heads, length, _ = q.shape
        keys = k.shape[2]
        if faulty and bias is not None and bias.shape == (batch, 1, length, keys):
            strides = (heads * length * keys, 0, keys, 1)
            bias = replaced(bias, read_with(bias.contiguous(), strides))
        return attend(by_place(masked(scores_of(q, k, scale), mask, bias), causal), v)

    return attention


def _many_large_values() -> dict[str, Any]:
    # The report names a model, not an input. This is flat attention over a long context.
    call = _qkv(1, 2, 1, 4096, 64, torch.float16)
    return call | {"q": call["q"] / 16, "v": call["v"] + 32}


@reported(
    "attention",
    "https://github.com/ggml-org/llama.cpp/pull/17746",
    ["float16"],
    wrong_on("attention", _many_large_values),
)
def float16_accumulator_overflows(faulty: bool) -> Function:
    """The weighted sum of values overflows float16 before it is divided by the sum of weights."""

    def attention(
        q: Tensor,
        k: Tensor,
        v: Tensor,
        *,
        mask: Tensor | None = None,
        scale: float | None = None,
        softcap: float | None = None,
    ) -> Tensor:
        scores = masked(capped(scores_of(q, k, scale), softcap), mask)
        output = attend(scores, v)
        if faulty and q.dtype == torch.float16:
            total = (powers_of(scores) @ per_query_head(v, q.shape[1])).half()
            output = replaced(output, torch.where(total.isinf(), total, output))
        return output

    return attention


@reported(
    "attention",
    "https://github.com/pytorch/pytorch/pull/105202",
    ALL,
    wrong_on("attention", lambda: _qkv(2, 2, 8, 8, 16) | {"scale": -1.0}),
)
def root_of_negative_scale(faulty: bool) -> Function:
    """`q` and `k` are each multiplied by the root of the scale, which is NaN if it is negative."""

    def attention(
        q: Tensor,
        k: Tensor,
        v: Tensor,
        *,
        mask: Tensor | None = None,
        causal: Causal = False,
        scale: float | None = None,
    ) -> Tensor:
        if faulty and scale is not None and scale < 0:
            scale = math.nan
        return attend(by_place(masked(scores_of(q, k, scale), mask), causal), v)

    return attention


def _mha(
    x: Tensor, w: MhaWeights, heads: int, context: Tensor | None, weigh: Callable[[Tensor], Tensor]
) -> Tensor:
    """A correct `mha`, where `weigh` turns scaled scores into weights."""

    def linear(rows: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        y = rows @ weight.to(rows.dtype)
        return y if bias is None else y + bias

    def split(rows: Tensor, count: int) -> Tensor:
        return torch.unflatten(rows, 2, (count, rows.shape[2] // count)).transpose(1, 2)

    rows = wide(x)
    source = rows if context is None else wide(context)
    kv_heads = w.key.shape[1] // (w.query.shape[1] // heads)
    q = split(linear(rows, w.query, w.query_bias), heads)
    k = split(linear(source, w.key, w.key_bias), kv_heads)
    v = split(linear(source, w.value, w.value_bias), kv_heads)
    joined = mixed(weigh(scores_of(q, k, None)), v).transpose(1, 2).flatten(2)
    return linear(joined, w.output, w.output_bias).to(x.dtype)


def _self_attention(batch: int, length: int, width: int) -> dict[str, Any]:
    maps = [torch.randn(width, width) / width**0.5 for _ in range(4)]
    biases = [torch.randn(width) for _ in range(4)]
    return {"x": torch.randn(batch, length, width), "weights": MhaWeights(*maps, *biases)}


@reported(
    "mha",
    "https://github.com/pytorch/pytorch/issues/107084",
    ALL,
    wrong_on("mha", lambda: _self_attention(2, 16, 32) | {"heads": 4, "mask": torch.randn(16, 16)}),
)
def inference_turns_float_mask_boolean(faulty: bool) -> Function:
    """Self-attention without gradients hides a key wherever a float mask is not zero."""

    def mha(
        x: Tensor,
        weights: MhaWeights,
        *,
        heads: int,
        context: Tensor | None = None,
        mask: Tensor | None = None,
        causal: Causal = False,
    ) -> Tensor:
        tracked = any(t is not None and t.requires_grad for t in (x, *weights))
        fast = context is None and not (tracked and torch.is_grad_enabled())

        def weigh(scores: Tensor) -> Tensor:
            if faulty and fast and mask is not None and mask.is_floating_point():
                return torch.softmax(by_place(masked(scores, mask == 0), causal), -1)
            return weights_of(by_place(masked(scores, mask), causal))

        return _mha(x, weights, heads, context, weigh)

    return mha


def _mask_of_recent_tokens() -> dict[str, Any]:
    hidden = torch.full((640, 640), -math.inf)
    mask = hidden.triu(1) + hidden.tril(-10)
    return _self_attention(1, 640, 4) | {"x": torch.ones(1, 640, 4), "heads": 1, "mask": mask}


@reported(
    "mha",
    "https://github.com/pytorch/pytorch/issues/127055",
    ALL,
    wrong_on("mha", _mask_of_recent_tokens),
)
def hidden_first_block_gives_nan(faulty: bool) -> Function:
    """A query whose first 512 keys are all masked gives NaN, though it sees later ones."""

    def mha(
        x: Tensor,
        weights: MhaWeights,
        *,
        heads: int,
        context: Tensor | None = None,
        mask: Tensor | None = None,
        causal: Causal = False,
    ) -> Tensor:
        def weigh(scores: Tensor) -> Tensor:
            scores = by_place(masked(scores, mask), causal)
            result = weights_of(scores)
            if faulty:
                # The running maximum is still -inf after one block, and is subtracted from -inf.
                late = (peak(scores[..., :512]) == -math.inf) & (peak(scores) > -math.inf)
                result = result.masked_fill(late, math.nan)
            return result

        return _mha(x, weights, heads, context, weigh)

    return mha
