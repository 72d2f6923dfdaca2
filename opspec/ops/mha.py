from collections.abc import Callable
from functools import partial
from typing import Any

from opspec._contracts import Array, ArrayInfo, Call, Namespace, check
from opspec._contracts.contract import Composite
from opspec._weights import MhaWeights
from opspec.ops import attention
from opspec.ops._maps import MapChecks, Maps, Shape, join_heads, split_heads, stored_linear
from opspec.ops.attention import Causal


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
    sinks: Array | None = None,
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

    Gradients: `x`, `weights`, `context`, `bias` and `sinks`. A kernel may round what `linear` and
    `attention` allow, and each of their results and gradients.
    """
    options: dict[str, Any] = {"mask": mask, "bias": bias, "scale": scale, "softcap": softcap}
    options |= {"dropout": dropout, "seed": seed, "return_lse": return_lse}
    options |= {"causal": causal, "window": window, "sinks": sinks}
    options |= {"key_lengths": key_lengths, "segments": segments}
    parts = partial(stored_linear, xp), partial(attention.attention, xp)
    return compose(xp, xp.shape, *parts, x, weights, heads=heads, context=context, **options)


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
    gradients = maps.gradients | {name: inner[name] for name in inner if name in ("bias", "sinks")}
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
        parts = [part for part in (source, weight, bias) if part is not None]
        needs, is_plain = any(p.needs_gradient for p in parts), all(p.is_plain for p in parts)
        shape = batch, n, length, width // n
        return ArrayInfo(shape, x.dtype, x.device, strides, needs, is_plain)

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


CONTRACT = Composite(
    mha,
    parts={"linear": linear_calls, "attention": lambda call: [attention_call(call)]},
    compose=compose,
    validate=validate,
    results=results,
    gradient=gradient,
    differentiable=("x", "weights", "context", "bias", "sinks"),
    autocast=("x", "weights", "context"),
    multiplies_matrices=True,
    seed="seed",
    dropout_rate="dropout",
    later_options=("sinks",),
)
