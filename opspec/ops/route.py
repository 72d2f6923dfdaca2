import math
from typing import Any, Literal

from opspec._contracts import Array, ArrayInfo, Call, Contract, Namespace, check
from opspec.ops.softmax import normalise, scaled
from opspec.ops.swiglu import sigmoid


def route(
    xp: Namespace,
    logits: Array,
    *,
    k: int,
    score: Literal["softmax", "sigmoid"] = "softmax",
    bias: Array | None = None,
    groups: int = 1,
    keep_groups: int = 1,
    normalize: bool = True,
    scale: float = 1.0,
) -> tuple[Array, Array]:
    """Choose k experts for each token, giving their `weights` and the `experts` themselves.

        p = softmax(logits) or sigmoid(logits), in float32
        c = p + bias
        experts = the k largest of c
        weights = scale * p[experts], divided by sum(p[experts]) if normalize

    `logits` is (tokens, experts), and may hold -inf. `bias` is (experts,), with the dtype of
    `logits` or float32. It sways the choice, and never the weights. Both results are (tokens, k):
    `weights` has the dtype of `logits`, and `experts` is int64.

    With `groups`, c is cut into that many equal runs. Each is rated by the sum of its two largest,
    and experts come only from the best `keep_groups` of them, however low their c is.

    A token's experts are distinct, and may come in any order. Where two experts or two groups tie,
    or are within rounding of it, a kernel may choose either. A NaN in p ranks above every number,
    so it reaches the weights.

    Gradients: `logits`, through `weights`, with the choice held fixed. A kernel may round the
    weights before it scales them, and compute the gradient from those.

    Left open: a logit of +inf; a `bias` that is not finite; with `normalize`, a sum that
    underflows float32 (opspec's own kernels give zeros where it is 0).
    """
    p = probabilities(xp, logits, score)
    experts = choose(xp, p, k, bias, groups, keep_groups)
    weights = xp.take_along_axis(p, experts)
    return scaled(
        xp.stored(weights / _total(xp, weights) if normalize else weights), scale
    ), experts


def probabilities(xp: Namespace, logits: Array, score: str) -> Array:
    return sigmoid(xp, logits) if score == "sigmoid" else normalise(xp, logits, -1)[0]


def _total(xp: Namespace, weights: Array) -> Array:
    total = xp.sum(weights, axis=-1, keepdims=True)
    return xp.where(xp.exact(total) == 0, 1.0, total)


def merits(xp: Namespace, p: Array, bias: Array | None) -> Array:
    """Frameworks sort a NaN to different places, and some lose their way at one."""
    return xp.where(xp.isnan(p), math.inf, p if bias is None else p + bias)


def choose(
    xp: Namespace, p: Array, k: int, bias: Array | None, groups: int, keep_groups: int
) -> Array:
    c = merits(xp, p, bias)
    if keep_groups < groups:
        tokens, count = xp.shape(c)
        runs = xp.reshape(c, (tokens, groups, count // groups))
        is_kept = _members(xp, best(xp, "groups", ratings(xp, runs), keep_groups), groups)
        c = xp.reshape(xp.where(is_kept[..., None], runs, -math.inf), (tokens, count))
    return best(xp, "experts", c, k)


def ratings(xp: Namespace, runs: Array) -> Array:
    two = xp.take_along_axis(runs, _ranking(xp, runs)[..., :2])
    return two[..., 0] + two[..., 1]


def _ranking(xp: Namespace, values: Array) -> Array:
    return xp.argsort(xp.exact(values), descending=True)


def _members(xp: Namespace, indices: Array, count: int) -> Array:
    """Which of `count` things each row of `indices` names."""
    return xp.any(indices[..., None] == xp.arange(count, device=indices.device), axis=1)


def best(xp: Namespace, name: str, values: Array, k: int) -> Array:
    """The indices of the k largest in each row."""

    def allows(own: Array) -> Array:
        is_chosen = _members(xp, own, values.shape[1])
        holds = is_chosen[:, None] | (xp.take_along_axis(values, own)[..., None] >= values[:, None])
        are_distinct = xp.sum(xp.astype(is_chosen, xp.int64), axis=1) == k
        return (are_distinct & xp.all(holds, axis=(1, 2)))[:, None]

    return xp.chosen(name, _ranking(xp, values)[:, :k], allows)


def gradient(
    xp: Namespace,
    cotangents: tuple[Array, None],
    logits: Array,
    *,
    score: str,
    normalize: bool,
    scale: float,
    **choosing: Any,
) -> dict[str, Array]:
    p = probabilities(xp, logits, score)
    experts = choose(xp, p, **choosing)
    dweights = xp.stored(scaled(cotangents[0], scale))
    if normalize:
        weights = xp.take_along_axis(p, experts)
        total = _total(xp, weights)
        mean = xp.sum(dweights * xp.stored(weights / total), axis=-1, keepdims=True)
        dweights = (dweights - mean) / total
    dp, everyone = xp.zeros_like(p), xp.arange(p.shape[1], device=p.device)
    for slot in range(experts.shape[1]):
        dp = xp.where(experts[:, slot, None] == everyone, dweights[:, slot, None], dp)
    if score == "sigmoid":
        return {"logits": dp * p * (1 - p)}
    common = xp.sum(p * dp, axis=-1, keepdims=True)
    if normalize:  # Then it is zero. A kernel may leave it out, or be left with its rounding.
        common = common - xp.exact(common)
    return {"logits": p * (dp - common)}


def validate(call: Call) -> None:
    count = check.floating(call, "logits", "tokens, experts").shape[1]
    groups = check.integer(call, "groups", 1)
    if groups > 1 and (count % groups != 0 or count < 2 * groups):
        problem = (
            f"groups must cut the {count} experts into equal runs of at least 2; got {groups}."
        )
        check.refuse(call, f"{problem} Without groups, pass 1.")
    kept, k = check.integer(call, "keep_groups", 1, groups), check.integer(call, "k", 1)
    if k > (most := count // groups * kept):
        problem = f"k must be at most {most}, the number of experts to choose from; got {k}."
        remedy = "Keep more groups." if kept < groups else "Experts are the last axis of logits."
        check.refuse(call, f"{problem} {remedy}")
    check.word(call, "score", ("softmax", "sigmoid"))
    if call["bias"] is not None:
        check.parameter(call, "bias")
        check.shape(call, "bias", (count,), "one value for each expert")
    check.flag(call, "normalize")
    check.number(call, "scale")


def results(call: Call) -> dict[str, ArrayInfo]:
    shape = (call["logits"].shape[0], call["k"])
    return {"weights": ArrayInfo(shape, call.dtype), "experts": ArrayInfo(shape, "int64")}


CONTRACT = Contract(
    route, validate=validate, results=results, gradient=gradient, differentiable=("logits",)
)
