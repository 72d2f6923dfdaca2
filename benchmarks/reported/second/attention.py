"""Reported faults of `attention` and `mha`."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from opspec import MhaWeights

from ..fault import Function, reported, wrong_on
from ..first.attention_parts import (
    Causal,
    Seed,
    attend,
    by_place,
    capped,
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


def _qkv(
    batch: int,
    heads: int,
    length: int,
    keys: int,
    depth: int,
    dtype: torch.dtype = torch.float32,
    *,
    value_depth: int | None = None,
    gradients: bool = False,
) -> dict[str, Any]:
    sizes = {"q": (length, depth), "k": (keys, depth), "v": (keys, value_depth or depth)}
    return {
        name: torch.randn(batch, heads, *size, dtype=dtype, requires_grad=gradients)
        for name, size in sizes.items()
    }


def _lse_of(scores: Tensor) -> Tensor:
    total = powers_of(scores).sum(-1)
    return total.masked_fill(total == 0, 1).log() + peak(scores)[..., 0]


@reported(
    "attention",
    "https://github.com/tenstorrent/tt-metal/issues/33304",
    ALL,
    wrong_on("attention", lambda: _qkv(1, 16, 32, 32, 64, torch.bfloat16) | {"scale": 0.25}),
)
def given_scale_is_ignored(faulty: bool) -> Function:
    """The default scale is used whatever the caller gives."""

    def attention(
        q: Tensor,
        k: Tensor,
        v: Tensor,
        *,
        mask: Tensor | None = None,
        causal: Causal = False,
        scale: float | None = None,
    ) -> Tensor:
        scores = scores_of(q, k, None if faulty else scale)
        return attend(by_place(masked(scores, mask), causal), v)

    return attention


@reported(
    "attention",
    "https://github.com/zml/zml/pull/763",
    ALL,
    wrong_on("attention", lambda: _qkv(1, 2, 32, 32, 64) | {"causal": True, "window": (7, 0)}),
)
def window_reaches_one_key_further_back(faulty: bool) -> Function:
    """The window's size, which counts the query itself, is passed as its reach to the left."""

    def attention(
        q: Tensor,
        k: Tensor,
        v: Tensor,
        *,
        causal: Causal = False,
        scale: float | None = None,
        window: tuple[int, int] | None = None,
    ) -> Tensor:
        if faulty and window is not None:
            window = min(window[0] + 1, 2**63 - 1), window[1]
        return attend(by_place(scores_of(q, k, scale), causal, window), v)

    return attention


@reported(
    "attention",
    "https://github.com/openai/gpt-oss/pull/196",
    ALL,
    wrong_on("attention", lambda: _qkv(1, 2, 32, 37, 64) | {"causal": "bottom_right"}),
)
def key_loop_starts_at_the_query_offset(faulty: bool) -> Function:
    """The loop over keys starts at the first query's position, and skips the cached keys."""

    def attention(
        q: Tensor,
        k: Tensor,
        v: Tensor,
        *,
        causal: Causal = False,
        scale: float | None = None,
        window: tuple[int, int] | None = None,
    ) -> Tensor:
        scores = by_place(scores_of(q, k, scale), causal, window)
        length, keys = scores.shape[2:]
        if faulty and causal == "bottom_right":
            scores = masked(scores, torch.arange(keys) >= keys - length)
        return attend(scores, v)

    return attention


@reported(
    "attention",
    "https://github.com/XunhaoLai/native-sparse-attention-triton/issues/27",
    ALL,
    wrong_on("attention", lambda: _qkv(1, 2, 64, 64, 64, value_depth=128, gradients=True)),
)
def query_gradient_reads_values_to_the_key_depth(faulty: bool) -> Function:
    """For the gradient of `q`, values deeper than the keys lose their further channels."""

    def attention(
        q: Tensor, k: Tensor, v: Tensor, *, causal: Causal = False, scale: float | None = None
    ) -> Tensor:
        weights = weights_of(by_place(scores_of(q, k, scale), causal))
        output = mixed(weights, v)
        _, heads, _, depth = q.shape

        def backward(do: Tensor) -> list[Tensor]:
            # The row term comes from another kernel, which reads every channel.
            lost = wide(do)[..., depth:] @ per_query_head(v, heads)[..., depth:].mT
            factor = depth**-0.5 if scale is None else scale
            return [do, (-factor * weights * lost @ per_query_head(k, heads)).to(q.dtype)]

        if faulty and depth < v.shape[3]:
            return with_backward(output, [output, q], backward)
        return output

    return attention


@reported(
    "attention",
    "https://github.com/Dao-AILab/flash-attention/issues/2552",
    HALVES,
    wrong_on(
        "attention",
        lambda: _qkv(1, 2, 128, 128, 128, torch.bfloat16, value_depth=96, gradients=True),
    ),
)
def value_gradient_stored_in_key_sized_pieces(faulty: bool) -> Function:
    """From depth 128, the gradient of `v` is stored in pieces that may not divide half its row."""

    def attention(
        q: Tensor,
        k: Tensor,
        v: Tensor,
        *,
        causal: Causal = False,
        scale: float | None = None,
        window: tuple[int, int] | None = None,
        softcap: float | None = None,
    ) -> Tensor:
        depth, (keys, value_depth) = q.shape[3], v.shape[2:]
        key_half, half = (math.ceil(n / 16) * 8 for n in (depth, value_depth))
        piece = math.gcd(32, key_half)
        if faulty and depth >= 128 and half % piece != 0:
            # The report says only "a small fraction". This shifts one row in each tile of 128.
            left_over = torch.arange(value_depth) % half >= half // piece * piece
            hit = left_over & (torch.arange(keys)[:, None] % 128 == 0)
            v = with_backward(v, [v], lambda g: [torch.where(hit, g.roll(half % piece, 3), g)])
        return attend(by_place(capped(scores_of(q, k, scale), softcap), causal, window), v)

    return attention


@reported(
    "attention",
    "https://github.com/pytorch/pytorch/issues/181645",
    ALL,
    wrong_on("attention", lambda: _qkv(1, 2, 128, 128, 64, torch.bfloat16) | {"return_lse": True}),
)
def natural_lse_converted_from_base_two(faulty: bool) -> Function:
    """The wrapper takes a natural `lse` to be in base 2, and multiplies it by log(2)."""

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
        return attend(scores, v), _lse_of(scores) * (math.log(2) if faulty else 1)

    return attention


@reported(
    "attention",
    "https://github.com/Dao-AILab/flash-attention/pull/2666",
    HALVES,
    wrong_on("attention", lambda: _qkv(2, 4, 32, 32, 256, torch.bfloat16)),
)
def depth_256_takes_strides_from_the_shape(faulty: bool) -> Function:
    """At depth 256, inputs with adjacent channels are read as dense (batch, rows, heads, depth)."""

    def misread(x: Tensor) -> Tensor:
        _, heads, rows, depth = x.shape
        if x.stride(3) != 1:
            return x  # The wrapper copies these.
        return replaced(x, read_with(x, (rows * heads * depth, depth, heads * depth, 1)))

    def attention(
        q: Tensor, k: Tensor, v: Tensor, *, causal: Causal = False, scale: float | None = None
    ) -> Tensor:
        if faulty and q.shape[3] == v.shape[3] == 256:
            q, k, v = misread(q), misread(k), misread(v)
        return attend(by_place(scores_of(q, k, scale), causal), v)

    return attention


def _drops_the_same_twice(kernel: Function) -> bool:
    call = _qkv(1, 2, 32, 32, 64) | {"dropout": 0.1}
    return torch.equal(kernel(**call), kernel(**call))


@reported(
    "attention",
    "https://github.com/Dao-AILab/flash-attention/issues/2088",
    ALL,
    _drops_the_same_twice,
)
def dropout_seed_is_a_constant(faulty: bool) -> Function:
    """The generator's seed and offset are constants, so every call drops the same weights."""

    def attention(
        q: Tensor,
        k: Tensor,
        v: Tensor,
        *,
        causal: Causal = False,
        scale: float | None = None,
        dropout: float = 0.0,
        seed: Seed = None,
    ) -> Tensor:
        weights = weights_of(by_place(scores_of(q, k, scale), causal))
        factors = dropout_factors(weights, dropout, 0x1BF58 if faulty else seed)
        return mixed(drop(weights, factors), v)

    return attention


def _capped_with_hidden_keys() -> dict[str, Any]:
    mask = torch.zeros(4, 6)
    mask[:, 4:] = -math.inf
    return _qkv(2, 3, 4, 6, 8) | {"mask": mask, "softcap": 2.0}


@reported(
    "attention",
    "https://github.com/onnx/onnx/pull/7867",
    ALL,
    wrong_on("attention", _capped_with_hidden_keys),
)
def softcap_follows_the_mask(faulty: bool) -> Function:
    """Scores are capped after the mask and the bias, so a hidden key scores minus the cap."""

    def attention(
        q: Tensor,
        k: Tensor,
        v: Tensor,
        *,
        mask: Tensor | None = None,
        bias: Tensor | None = None,
        causal: Causal = False,
        scale: float | None = None,
        softcap: float | None = None,
    ) -> Tensor:
        scores = scores_of(q, k, scale)
        if faulty:
            scores = capped(masked(scores, mask, bias), softcap)
        else:
            scores = masked(capped(scores, softcap), mask, bias)
        return attend(by_place(scores, causal), v)

    return attention


@reported(
    "attention",
    "https://github.com/jax-ml/jax/issues/27224",
    ALL,
    wrong_on("attention", lambda: _qkv(1, 8, 192, 192, 16, torch.bfloat16)),
)
def last_block_runs_past_the_keys(faulty: bool) -> Function:
    """The output is wrong if the keys fill more than one block of 128, and the last in part."""

    def attention(
        q: Tensor,
        k: Tensor,
        v: Tensor,
        *,
        causal: Causal = False,
        scale: float | None = None,
        segments: tuple[Tensor, Tensor] | None = None,
    ) -> Tensor:
        keys = k.shape[2]
        # The report gives no mechanism. Here the keys past the end count, and read as zeros.
        # A shorter sequence gets a block of its own size, and "bottom_right" hides those keys.
        if faulty and keys > 128 and causal != "bottom_right":
            extra = -keys % 128
            k, v = pad(k, (0, 0, 0, extra)), pad(v, (0, 0, 0, extra))
            segments = segments and (segments[0], pad(segments[1], (0, extra)))
        scores = by_place(scores_of(q, k, scale), causal)
        if segments is not None:
            scores = masked(scores, segments[0][:, None, :, None] == segments[1][:, None, None])
        return attend(scores, v)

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


def _self_attention(dtype: torch.dtype, *, gradients: bool = False) -> dict[str, Any]:
    maps = [(torch.randn(32, 32) / 32**0.5).to(dtype) for _ in range(4)]
    biases = [torch.randn(32) for _ in range(4)]
    x = torch.randn(2, 16, 32, dtype=dtype, requires_grad=gradients)
    return {"x": x, "weights": MhaWeights(*maps, *biases), "heads": 4}


def _bytes_as(bias: Tensor | None, dtype: torch.dtype) -> Tensor | None:
    """The memory of `bias` read in another dtype, with zeros past its end."""
    if bias is None or bias.dtype == dtype:
        return bias
    memory = bias.detach().clone(memory_format=torch.contiguous_format).view(torch.uint8)
    return pad(memory, (0, len(bias) * dtype.itemsize - len(memory))).view(dtype)


@reported(
    "mha",
    "https://github.com/pytorch/pytorch/pull/76879",
    ALL,
    wrong_on("mha", lambda: _self_attention(torch.float16)),
)
def inference_reads_biases_in_the_data_dtype(faulty: bool) -> Function:
    """Self-attention without gradients takes the input biases to have the dtype of `x`."""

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
        if faulty and context is None and not (tracked and torch.is_grad_enabled()):
            weights = weights._replace(
                query_bias=_bytes_as(weights.query_bias, x.dtype),
                key_bias=_bytes_as(weights.key_bias, x.dtype),
                value_bias=_bytes_as(weights.value_bias, x.dtype),
            )

        def weigh(scores: Tensor) -> Tensor:
            return weights_of(by_place(masked(scores, mask), causal))

        return _mha(x, weights, heads, context, weigh)

    return mha


@reported(
    "mha",
    "https://github.com/NVIDIA/apex/pull/816",
    ALL,
    wrong_on(
        "mha", lambda: _self_attention(torch.float32, gradients=True) | {"dropout": 0.1, "seed": 1}
    ),
)
def dropout_gradient_scaled_by_the_rate(faulty: bool) -> Function:
    """The backward pass of dropout multiplies by the rate, in place of 1 / (1 - rate)."""

    def mha(
        x: Tensor,
        weights: MhaWeights,
        *,
        heads: int,
        context: Tensor | None = None,
        mask: Tensor | None = None,
        dropout: float = 0.0,
        seed: Seed = None,
    ) -> Tensor:
        def weigh(scores: Tensor) -> Tensor:
            whole = weights_of(masked(scores, mask))
            factors = dropout_factors(whole, dropout, seed)
            dropped = drop(whole, factors)
            if faulty and dropout > 0:
                return with_backward(dropped, [whole], lambda g: [g * (factors != 0) * dropout])
            return dropped

        return _mha(x, weights, heads, context, weigh)

    return mha
