import math
from typing import Any, Literal, NamedTuple, TypeAlias

from opspec._adapters.symbolic_sizes import same_size
from opspec._base.formats import wide_dtype
from opspec._contracts import Array, ArrayInfo, Call, Contract, Namespace, check
from opspec.ops.dropout import keep_factor, validate_dropout
from opspec.ops.softmax import (
    bias_and_mask,
    lse_roundings,
    normalise,
    sum_to_shape,
    validate_bias_and_mask,
)

Causal: TypeAlias = bool | Literal["top_left", "bottom_right"]


def attention(
    xp: Namespace,
    q: Array,
    k: Array,
    v: Array,
    *,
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
    """Scaled dot-product attention.

        s = q @ k.T * scale                 scale is 1 / sqrt(depth) by default
        s = softcap * tanh(s / softcap)     if softcap is given
        s = s + bias, then masked
        output = dropout(softmax(s)) @ v
        lse = log(sum(exp(s)))              a second result, with return_lse

    `q` is (batch, heads, length, depth), `k` is (batch, kv_heads, keys, depth) and `v` is
    (batch, kv_heads, keys, value_depth). Each key head serves `heads / kv_heads` consecutive
    query heads. `lse` is (batch, heads, length), in float32 beside 16-bit data.

    Query i sees key j only where all of these allow it:

    - `mask`: true keeps; a float mask is added, and -inf hides. Like `bias`, it broadcasts to
      (batch, heads, length, keys), and a float one has the dtype of `q` or float32.
    - `causal`: j <= p, the query's position. `True` needs length == keys. With "top_left", or
      without `causal`, p = i. With "bottom_right", p = i + keys - length, and `key_lengths`
      stands for `keys` if given.
    - `window=(left, right)`: p - left <= j <= p + right. For no limit, give a large number.
    - `key_lengths`, integers of shape (batch,), clipped to [0, keys]: j < key_lengths.
    - `segments=(query_ids, key_ids)`, integers of shapes (batch, length) and (batch, keys):
      the two ids are equal.

    A query that sees no key gives zeros, an `lse` of -inf and zero gradients. A NaN among the
    scores that a query sees makes its output NaN.

    `sinks` is (heads,), with the dtype of `q` or float32. Each is one more score for every query
    of its head, whose value is zero. It is not scaled, capped, masked or dropped, and `lse`
    includes it: a query that sees no key then has its sink for `lse`. A sink of -inf does nothing.

    `dropout` zeroes each weight independently with that probability, and divides the others by
    1 - dropout. Which ones is the kernel's choice, but it may depend only on `seed`, the shapes
    and the options, and the gradient uses the same ones. `seed=None` draws from the framework's
    generator.

    Gradients: `q`, `k`, `v`, `bias` and `sinks`, from both results. A kernel may round the weights,
    the output and the scores' gradient to the storage dtype: the weights before or after they are
    normalised or dropped, but not on their way into `lse`. It may rebuild the weights from a
    float32 `lse` while that is below 1e4 in magnitude, and from scores summed in another order.

    Left open: a NaN or infinity in a hidden key or value (opspec's own kernels ignore whatever
    lies past `key_lengths`); a score of +inf, or one that overflows float32; a depth of 0;
    gradients where q @ k.T * scale itself passes 1e4.
    """
    rules = {"causal": causal, "window": window, "key_lengths": key_lengths, "segments": segments}
    forward = _forward(xp, q, k, v, mask, bias, scale, dropout, seed, softcap, sinks, **rules)
    return (forward.output, forward.lse[..., 0]) if return_lse else forward.output


class _Forward(NamedTuple):
    scale: float
    k: Array  # With zeros past `key_lengths`, like `v`.
    v: Array
    capped: Array | None  # tanh(s / softcap)
    weights: Array  # before dropout
    sink_weights: Array | None
    kept: Array | None
    lse: Array
    output: Array


def _forward(
    xp: Namespace,
    q: Array,
    k: Array,
    v: Array,
    mask: Array | None,
    bias: Array | None,
    scale: float | None,
    dropout: float,
    seed: int | Array | None,
    softcap: float | None,
    sinks: Array | None,
    key_lengths: Array | None,
    **rules: Any,
) -> _Forward:
    if scale is None:
        scale = max(q.shape[3], 1) ** -0.5
    keys = xp.shape(k)[2]
    key, visible = xp.arange(keys, device=k.device), []
    if key_lengths is not None:
        keys = xp.clip(xp.astype(key_lengths, key.dtype), 0, keys)[:, None, None, None]
        visible.append(key < keys)
        k, v = (xp.cleared(x, key[:, None] < keys) for x in (k, v))
    # A kernel may scale the keys first, and their roundings are then the same for every query.
    scores = _per_key_head(xp, q, xp.matrix_transpose(xp.slack(k, 1))) * scale
    capped = None
    if softcap is not None:
        capped = xp.tanh(scores / softcap)
        scores = capped * softcap
    scores = bias_and_mask(xp, scores, bias, mask)
    for allowed in visible + _allowed(xp, scores, key, keys, **rules):
        scores = xp.where(allowed, scores, -math.inf)
    weights, sink_weights, lse = _normalise(xp, scores, sinks)
    kept = xp.kept(weights, dropout, seed) if dropout > 0 else None
    output = _per_key_head(xp, xp.stored(_drop(xp, xp.stored(weights), kept, dropout)), v)
    return _Forward(scale, k, v, capped, weights, sink_weights, kept, lse, output)


def _normalise(
    xp: Namespace, scores: Array, sinks: Array | None
) -> tuple[Array, Array | None, Array]:
    """The keys' weights, the sinks' weights and the log-sum-exp."""
    if sinks is None:
        weights, lse = normalise(xp, scores, -1)
        return weights, None, lse
    column = xp.broadcast_to(sinks[None, :, None, None], (*xp.shape(scores)[:3], 1))
    weights, lse = normalise(xp, xp.concat([scores, column], axis=-1), -1)
    return weights[..., :-1], weights[..., -1:], lse


def _allowed(
    xp: Namespace,
    scores: Array,
    key: Array,
    keys: int | Array,
    causal: Causal,
    window: tuple[int, int] | None,
    segments: tuple[Array, Array] | None,
) -> list[Array]:
    """A boolean mask for each rule that hides keys by their place. `keys` is their count."""
    length = xp.shape(scores)[2]
    position = xp.arange(length, device=scores.device)[:, None]
    rules = []
    if causal == "bottom_right":
        position = position + (keys - length)
    if causal:
        rules.append(key <= position)
    if window is not None:
        rules.append((position - key <= window[0]) & (key - position <= window[1]))
    if segments is not None:
        rules.append(segments[0][:, None, :, None] == segments[1][:, None, None, :])
    return rules


def _drop(xp: Namespace, x: Array, kept: Array | None, rate: float) -> Array:
    return x if kept is None else xp.where(kept, x * keep_factor(rate), 0.0)


def _grouped(xp: Namespace, x: Array, kv_heads: int) -> Array:
    """Stack the rows of the query heads that share a key head."""
    batch, heads, length, width = xp.shape(x)
    return xp.reshape(x, (batch, kv_heads, heads // kv_heads * length, width))


def _per_key_head(xp: Namespace, x: Array, y: Array) -> Array:
    """`x @ y`, where `y` has a matrix for each key head."""
    _, kv_heads, _, width = xp.shape(y)
    return xp.reshape(xp.matmul(_grouped(xp, x, kv_heads), y), (*xp.shape(x)[:3], width))


def gradient(
    xp: Namespace, cotangent: Any, q: Array, k: Array, v: Array, *, return_lse: bool, **options: Any
) -> dict[str, Array]:
    do, dlse = cotangent if return_lse else (cotangent, None)
    forward = _forward(xp, q, k, v, **options)
    k, v = forward.k, forward.v
    kept, dropout, kv_heads = forward.kept, options["dropout"], xp.shape(k)[1]

    def summed_over_queries(x: Array, y: Array) -> Array:
        return xp.matmul(xp.matrix_transpose(_grouped(xp, x, kv_heads)), _grouped(xp, y, kv_heads))

    # Both as flash kernels compute them, so that the tolerance covers their roundings.
    # Scores that are summed again, in another order, miss the saved log-sum-exp by their error.
    roundings = lse_roundings(xp, forward.lse)
    weights = xp.stored(xp.slack(forward.weights, roundings, terms=xp.shape(q)[3]))
    row_term = xp.sum(do * xp.stored(forward.output), axis=-1, keepdims=True)
    if dlse is not None:
        row_term = row_term - dlse[..., None]

    dweights = _drop(xp, _per_key_head(xp, do, xp.matrix_transpose(v)), kept, dropout)
    dscores = xp.stored(weights * (dweights - row_term))
    gradients = {"v": summed_over_queries(xp.stored(_drop(xp, weights, kept, dropout)), do)}
    if options["bias"] is not None:
        gradients["bias"] = xp.stored(sum_to_shape(xp, dscores, options["bias"]))
    if forward.sink_weights is not None:
        terms = xp.stored(xp.slack(forward.sink_weights, roundings)) * -row_term
        gradients["sinks"] = xp.stored(xp.sum(xp.stored(terms), axis=(0, 2, 3)))
    if forward.capped is not None:
        dscores = dscores * (1 - forward.capped * forward.capped)
    dproduct = xp.stored(dscores * forward.scale)
    return {"q": _per_key_head(xp, dproduct, k), "k": summed_over_queries(dproduct, q), **gradients}


def validate(call: Call) -> None:
    batch, heads, length, depth = check.floating(call, "q", "batch, heads, length, depth").shape
    _, kv_heads, keys, _ = check.like_data(call, "k", "batch, kv_heads, keys, depth").shape
    value_depth = check.like_data(call, "v", "batch, kv_heads, keys, value_depth").shape[3]
    check.shape(call, "k", (batch, kv_heads, keys, depth), "with the batch and depth of q")
    check.shape(call, "v", (batch, kv_heads, keys, value_depth), "with the first three axes of k")
    if kv_heads == 0 or heads % kv_heads != 0:
        check.refuse(
            call,
            f"the heads of k and v must divide the {heads} heads of q, got {kv_heads}. "
            "The axes are (batch, heads, length, depth).",
        )
    validate_options(call, batch, heads, length, keys)


def validate_options(call: Call, batch: int, heads: int, length: int, keys: int) -> None:
    validate_masking(call, batch, heads, length, keys)
    validate_scoring(call, heads)
    validate_dropout(call, "dropout")
    if call["key_lengths"] is not None:
        check.integers(call, "key_lengths")
        check.shape(call, "key_lengths", (batch,), "one length for each batch item")
    if call["segments"] is not None:
        _validate_segments(call, batch, length, keys)
    check.flag(call, "return_lse")


def validate_scoring(call: Call, heads: int) -> None:
    """The options that `paged_attention` has too."""
    if call["scale"] is not None:
        check.number(call, "scale")
    if call["window"] is not None:
        check.sequence(call, "window", 2, "left and right")
        remedy = "For no limit, pass window=None, or 2**40 for one side."
        for side in ("window.0", "window.1"):
            check.integer(call, side, 0, 2**63 - 1, remedy)
    check.limit(call, "softcap")
    if call["sinks"] is not None:
        check.parameter(call, "sinks")
        check.shape(call, "sinks", (heads,), "one score for each query head")


def validate_causal(call: Call) -> Causal:
    value = call["causal"]
    if not isinstance(value, bool) and value not in ("top_left", "bottom_right"):
        choices = 'False, True, "top_left" or "bottom_right"'
        check.refuse(call, f"causal must be {choices}, got {check.describe(value)}.")
    return value


def validate_masking(call: Call, batch: int, heads: int, length: int, keys: int) -> None:
    validate_bias_and_mask(call, (batch, heads, length, keys), "(batch, heads, length, keys) =")
    if validate_causal(call) is True:
        check.require(
            call,
            same_size(length, keys),
            lambda: (
                f"causal=True needs equal query and key lengths, got {length} and {keys}. Say "
                'causal="top_left", or "bottom_right" if the queries are the last of the keys.'
            ),
        )


def _validate_segments(call: Call, batch: int, length: int, keys: int) -> None:
    segments = call["segments"]
    if not isinstance(segments, tuple) or len(segments) != 2:
        problem = f"segments must be (query_ids, key_ids), got {check.describe(segments)}."
        check.refuse(call, problem, TypeError)
    for path, size, what in (("segments.0", length, "query"), ("segments.1", keys, "key")):
        check.integers(call, path)
        check.shape(call, path, (batch, size), f"one id for each {what}")


def results(call: Call) -> dict[str, ArrayInfo]:
    rows = call["q"].shape[:3]
    output = {"output": ArrayInfo((*rows, call["v"].shape[3]), call.dtype)}
    if call["return_lse"]:
        return {**output, "lse": ArrayInfo(rows, wide_dtype(call.dtype))}
    return output


CONTRACT = Contract(
    attention,
    validate=validate,
    results=results,
    gradient=gradient,
    differentiable=("q", "k", "v", "bias", "sinks"),
    autocast=("q", "k", "v"),
    multiplies_matrices=True,
    seed="seed",
    dropout_rate="dropout",
    saves={"return_lse": True},
    later_options=("sinks",),
)
