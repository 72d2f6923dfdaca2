from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from opspec import _checks as check
from opspec._call import ArrayInfo, Call
from opspec._contract import Contract
from opspec._registry import framework_of
from opspec._trees import Array
from opspec._xp import Namespace
from opspec.ops import attention
from opspec.ops._maps import MapChecks, Maps, Shape, join_heads, split_heads, stored_linear
from opspec.ops.attention import Causal


class MhaWeights(NamedTuple):
    """The four linear maps of `mha`. Each weight is (in, out), with its columns head by head."""

    query: Array
    key: Array
    value: Array
    output: Array
    query_bias: Array | None = None
    key_bias: Array | None = None
    value_bias: Array | None = None
    output_bias: Array | None = None

    @classmethod
    def from_packed(
        cls,
        qkv: Array,
        output: Array,
        qkv_bias: Array | None = None,
        output_bias: Array | None = None,
        *,
        interleaved_heads: int = 1,
    ) -> "MhaWeights":
        """Split a weight of shape (in, 3 * heads * depth). Gradients flow back to it.

        Its columns are [all queries | all keys | all values], and the parts are views. Where
        they are [query | key | value] for each head in turn, as in Megatron and Transformer
        Engine, give the number of heads as `interleaved_heads`.
        """
        query, key, value = _unpack("qkv", qkv, interleaved_heads)
        biases = (
            (None,) * 3 if qkv_bias is None else _unpack("qkv_bias", qkv_bias, interleaved_heads)
        )
        return cls(query, key, value, output, biases[0], biases[1], biases[2], output_bias)


def _unpack(name: str, packed: Array, heads: int) -> tuple[Array, ...]:
    xp = framework_of("from_packed", {name: packed}).namespace()
    if not check.is_integer(heads) or heads < 1:
        raise ValueError(f"from_packed: interleaved_heads must be 1 or more, got {heads!r}.")
    if packed.ndim == 0 or packed.shape[-1] % (3 * heads) != 0:
        raise ValueError(
            f"from_packed: the last axis of {name} must be a multiple of {3 * heads}, got shape "
            f"{tuple(packed.shape)}. If it is stored as (out, in), pass its transpose."
        )
    *leading, width = packed.shape
    parts = xp.reshape(packed, (*leading, heads, 3, width // (3 * heads)))
    return tuple(xp.reshape(parts[..., part, :], (*leading, width // 3)) for part in range(3))


def mha(
    xp: Namespace,
    x: Array,
    weights: MhaWeights,
    *,
    heads: int,
    context: Array | None = None,
    mask: Array | None = None,
    bias: Array | None = None,
    causal: Causal = False,
    scale: float | None = None,
    dropout: float = 0.0,
    seed: int | Array | None = None,
    window: tuple[int, int] | None = None,
    softcap: float | None = None,
    key_lengths: Array | None = None,
    segments: tuple[Array, Array] | None = None,
    return_lse: bool = False,
) -> Array:
    """Multi-head attention: `attention` between four `linear` maps.

        q = linear(x, weights.query, weights.query_bias), split into heads
        k, v = the same of `context`, or of `x` without one
        y = linear(attention(q, k, v), with its heads joined, weights.output, weights.output_bias)

    `x` is (batch, length, width) and `context` is (batch, keys, context_width). `weights` is an
    `opspec.MhaWeights`, whose shapes give the other sizes:

        query   (width, heads * depth)
        key     (context_width, kv_heads * depth)
        value   (context_width, kv_heads * value_depth)
        output  (heads * value_depth, out)

    The other options, `lse` and what is left open are those of `attention`. A query that sees
    no key gives `weights.output_bias`.

    Gradients: `x`, `weights`, `context` and `bias`. A kernel may round what `linear` and
    `attention` allow, and each of their results and gradients.
    """
    return compose(
        xp,
        xp.shape,
        partial(stored_linear, xp),
        partial(attention.attention, xp),
        x,
        weights,
        heads=heads,
        context=context,
        mask=mask,
        bias=bias,
        causal=causal,
        scale=scale,
        dropout=dropout,
        seed=seed,
        window=window,
        softcap=softcap,
        key_lengths=key_lengths,
        segments=segments,
        return_lse=return_lse,
    )


def compose(
    xp: Namespace,
    shape: Shape,
    project: Callable[..., Array],
    attend: Callable[..., Any],
    x: Array,
    weights: MhaWeights,
    *,
    heads: int,
    context: Array | None,
    **options: Any,
) -> Any:
    """`mha` from any `linear` and `attention`: the references, or two kernels."""
    attended = attend(*_project_heads(xp, shape, project, x, weights, heads, context), **options)
    joined = join_heads(xp, shape, attended[0] if options["return_lse"] else attended)
    y = project(joined, weights.output, weights.output_bias)
    return (y, attended[1]) if options["return_lse"] else y


def _project_heads(
    xp: Namespace,
    shape: Shape,
    project: Callable[..., Array],
    x: Array,
    weights: MhaWeights,
    heads: int,
    context: Array | None,
) -> tuple[Array, Array, Array]:
    source = x if context is None else context
    kv_heads = _kv_heads(weights, heads)
    return (
        split_heads(xp, shape, project(x, weights.query, weights.query_bias), heads),
        split_heads(xp, shape, project(source, weights.key, weights.key_bias), kv_heads),
        split_heads(xp, shape, project(source, weights.value, weights.value_bias), kv_heads),
    )


def _kv_heads(weights: MhaWeights, heads: int) -> int:
    return weights.key.shape[1] // (weights.query.shape[1] // heads)


def gradient(
    xp: Namespace,
    cotangent: Any,
    x: Array,
    weights: MhaWeights,
    *,
    heads: int,
    context: Array | None,
    return_lse: bool,
    **options: Any,
) -> dict[str, Array]:
    dy, dlse = cotangent if return_lse else (cotangent, None)
    maps = Maps(xp, weights)
    qkv = _project_heads(xp, xp.shape, partial(stored_linear, xp), x, weights, heads, context)
    joined = join_heads(xp, xp.shape, xp.stored(attention.attention(xp, *qkv, **options)))
    do = split_heads(xp, xp.shape, maps.back("output", dy, joined), heads)
    inner = attention.gradient(xp, (do, dlse), *qkv, return_lse=True, **options)
    dq, dk, dv = (join_heads(xp, xp.shape, inner[name]) for name in "qkv")

    source = x if context is None else context
    dx = maps.back("query", dq, x)
    dsource = xp.stored(maps.back("key", dk, source) + maps.back("value", dv, source))
    gradients = maps.gradients | {name: inner[name] for name in inner if name == "bias"}
    if context is None:
        return {"x": dx + dsource, **gradients}
    return {"x": dx, "context": dsource, **gradients}


def validate(call: Call) -> None:
    batch, length, width = check.floating(call, "x", "batch, length, width").shape
    keys, context_width, source = length, width, "x"
    if call["context"] is not None:
        _, keys, context_width = check.like_data(call, "context", "batch, keys, width").shape
        check.shape(call, "context", (batch, keys, context_width), "with the batch of x")
        source = "context"
    maps = MapChecks(call, MhaWeights)
    heads = check.integer(call, "heads", 1)
    depth = maps.split("query", width, "x", heads, "heads")
    key = maps.columns("key", context_width, source)
    if key == 0 or key % depth != 0 or heads % (key // depth) != 0:
        check.refuse(
            call,
            f"weights.key must have kv_heads * {depth} columns, where kv_heads divides "
            f"heads={heads}; got {key}.",
        )
    value_depth = maps.split("value", context_width, source, key // depth, "kv_heads")
    maps.columns("output", heads * value_depth, "the joined heads")
    attention.validate_options(call, batch, heads, length, keys)


def attention_call(call: Call) -> Call:
    """The call of `attention` inside a call of `mha`."""
    x, weights, heads = call["x"], call["weights"], call["heads"]
    source = x if call["context"] is None else call["context"]
    kv_heads = _kv_heads(weights, heads)

    def split(source: ArrayInfo, weight: ArrayInfo, bias: ArrayInfo | None, n: int) -> ArrayInfo:
        (batch, length, _), width = source.shape, weight.shape[1]
        strides = (length * width, width // n, width, 1)
        needs = any(part is not None and part.needs_gradient for part in (source, weight, bias))
        return ArrayInfo((batch, n, length, width // n), x.dtype, x.device, strides, needs)

    arrays = {
        "q": split(x, weights.query, weights.query_bias, heads),
        "k": split(source, weights.key, weights.key_bias, kv_heads),
        "v": split(source, weights.value, weights.value_bias, kv_heads),
    }
    return Call("attention", arrays | {name: call[name] for name in attention.CONTRACT.defaults})


def linear_calls(call: Call) -> list[Call]:
    """The four calls of `linear` inside a call of `mha`."""
    x, w = call["x"], call["weights"]
    source = x if call["context"] is None else call["context"]
    shape = (*x.shape[:2], w.output.shape[0])
    joined = ArrayInfo(shape, x.dtype, x.device, None, len(call.needs_gradient) > 0)
    maps = (
        (x, w.query, w.query_bias),
        (source, w.key, w.key_bias),
        (source, w.value, w.value_bias),
        (joined, w.output, w.output_bias),
    )
    return [Call("linear", {"x": x, "weight": weight, "bias": bias}) for x, weight, bias in maps]


def results(call: Call) -> dict[str, ArrayInfo]:
    y = ArrayInfo((*call["x"].shape[:2], call["weights"].output.shape[1]), call.dtype)
    if call["return_lse"]:
        return {"y": y, "lse": attention.results(attention_call(call))["lse"]}
    return {"y": y}


CONTRACT = Contract(
    mha,
    validate=validate,
    results=results,
    gradient=gradient,
    differentiable=("x", "weights", "context", "bias"),
    autocast=("x", "weights", "context"),
)
