from typing import Any, Literal, NamedTuple, TypeAlias

from opspec._contracts import Array, ArrayInfo, Call, Contract, Namespace, check
from opspec._weights import CompositionalWeights
from opspec.ops import attention
from opspec.ops._maps import MapChecks, Maps, join_heads, split_heads
from opspec.ops.attention import Causal
from opspec.ops.dropout import validate_dropout
from opspec.ops.softmax import normalise

Scorer: TypeAlias = Literal["linear", "nonlinear", "qk"]


def compositional_attention(
    xp: Namespace,
    query: Array,
    key: Array,
    value: Array,
    weights: CompositionalWeights,
    *,
    heads: int,
    rules: int | None = None,
    scorer: Scorer = "linear",
    q_compose: bool = False,
    mask: Array | None = None,
    causal: Causal = False,
    dropout: float = 0.0,
    seed: int | Array | None = None,
) -> Array:
    """Attention in which every head retrieves from several sets of values, and chooses among them.

        q = map(query) / sqrt(depth), k = map(key)          each split into heads
        v = map(value)                                      split into rules
        o[head, rule] = attention(q[head], k[head], v[rule], scale=1)
        u = selection(q[head]) if q_compose, else selection(query) split into heads
        t[head, rule] = score(concat(o, u))                 with "linear"
                        score(relu(hidden(concat(o, u))))   with "nonlinear"
                        dot(u, score(o)) / sqrt(G)          with "qk"
        y = output(the heads joined of: sum over rules of softmax(t) * o)

    `query` is (batch, length, width); `key` and `value` are (batch, keys, width), each with a
    width of its own. `rules` is `heads` by default. `weights` is an `opspec.CompositionalWeights`;
    each map adds its bias if it has one. With w the width of a rule and G that of `u`:

        query, key  (width, heads * depth)
        value       (width, rules * w)
        selection   (depth, G) with q_compose, else (width, heads * G)
        hidden      (w + G, any) with "nonlinear", else None
        score       (w + G, 1), (any, 1) with "nonlinear", or (w, G) with "qk"
        output      (heads * w, out)

    To share one projection, pass the same array as `query`, `key` and `value` of the weights.
    `mask`, `causal`, `dropout`, `seed` and what is left open are those of `attention`; all rules
    share one dropout mask. Batch items never mix.

    Gradients: `query`, `key`, `value` and `weights`. A kernel may round what `linear`, `attention`
    and `softmax` allow, and each of their results and gradients.

    Left open: the derivative of relu at 0.
    """
    options = {"mask": mask, "causal": causal, "dropout": dropout, "seed": seed}
    maps = Maps(xp, weights)
    steps = _forward(maps, query, key, value, heads, rules, scorer, q_compose, **options)
    return maps.apply("output", steps.joined)


class _Steps(NamedTuple):
    q: Array
    k: Array
    v: Array
    options: dict[str, Any]  # of `attention`
    retrieved: Array  # (batch, heads, length, rules, w)
    selector: Array  # (batch, heads, length, 1, G)
    scored: Array  # What the scorer's first map takes.
    inner: Array | None  # What that map gives, unless it is the score itself.
    mixture: Array  # (batch, heads, length, rules, 1)
    joined: Array


def _forward(
    maps: Maps,
    query: Array,
    key: Array,
    value: Array,
    heads: int,
    rules: int | None,
    scorer: str,
    q_compose: bool,
    **options: Any,
) -> _Steps:
    xp, rules = maps.xp, rules or heads
    options = {**attention.CONTRACT.defaults, "scale": 1.0, **options}
    q = split_heads(xp, xp.shape, maps.apply("query", query), heads)
    q = xp.stored(q * q.shape[3] ** -0.5)
    k = split_heads(xp, xp.shape, maps.apply("key", key), heads)
    v = maps.apply("value", value)[:, None, ...]
    v = xp.broadcast_to(v, (*xp.shape(k)[:3], v.shape[3]))
    retrieved = xp.stored(attention.attention(xp, q, k, v, **options))
    retrieved = xp.reshape(retrieved, (*xp.shape(q)[:3], rules, v.shape[3] // rules))

    if q_compose:
        selector = maps.apply("selection", q)[..., None, :]
    else:
        selector = split_heads(xp, xp.shape, maps.apply("selection", query), heads)[..., None, :]
    if scorer == "qk":
        scored, inner = retrieved, maps.apply("score", retrieved)
        scores = xp.sum(inner * selector, axis=-1, keepdims=True) * selector.shape[4] ** -0.5
    else:
        each = xp.broadcast_to(selector, (*xp.shape(retrieved)[:4], selector.shape[4]))
        scored = xp.concat([retrieved, each], axis=-1)
        inner = relu(xp, maps.apply("hidden", scored)) if scorer == "nonlinear" else None
        scores = maps.apply("score", scored if inner is None else inner)
    mixture = xp.stored(normalise(xp, xp.stored(scores), -2)[0])
    joined = join_heads(xp, xp.shape, xp.stored(xp.sum(mixture * retrieved, axis=-2)))
    return _Steps(q, k, v, options, retrieved, selector, scored, inner, mixture, joined)


def relu(xp: Namespace, x: Array) -> Array:
    """Its slope at 0 is 0 on every framework, unlike that of `clip`."""
    return xp.where(xp.exact(x) == 0, 0.0, xp.clip(x, 0.0, None))


def gradient(
    xp: Namespace, dy: Array, query: Array, key: Array, value: Array, weights: Any, **options: Any
) -> dict[str, Array]:
    maps, heads, q_compose = Maps(xp, weights), options["heads"], options["q_compose"]
    steps = _forward(maps, query, key, value, **options)
    dmixed = split_heads(xp, xp.shape, maps.back("output", dy, steps.joined), heads)[..., None, :]
    dmixture = xp.stored(xp.sum(dmixed * steps.retrieved, axis=-1, keepdims=True))
    row_term = xp.sum(steps.mixture * dmixture, axis=-2, keepdims=True)
    dscores = xp.stored(steps.mixture * (dmixture - row_term))
    dretrieved, dselector = _through_scorer(maps, steps, dscores, options["scorer"])
    dretrieved = xp.stored(dretrieved + steps.mixture * dmixed)

    do = xp.reshape(dretrieved, (*xp.shape(steps.q)[:3], steps.v.shape[3]))
    inner = attention.gradient(xp, do, steps.q, steps.k, steps.v, **steps.options)
    dq = xp.stored(inner["q"])
    if q_compose:
        dq = xp.stored(dq + maps.back("selection", dselector, steps.q))
    dquery = maps.back("query", join_heads(xp, xp.shape, dq * dq.shape[3] ** -0.5), query)
    if not q_compose:
        dquery = dquery + maps.back("selection", join_heads(xp, xp.shape, dselector), query)
    dkey = maps.back("key", join_heads(xp, xp.shape, inner["k"]), key)
    dvalue = maps.back("value", xp.sum(xp.stored(inner["v"]), axis=1), value)
    return {"query": dquery, "key": dkey, "value": dvalue, **maps.gradients}


def _through_scorer(maps: Maps, steps: _Steps, dscores: Array, scorer: str) -> tuple[Array, Array]:
    """The gradients of the retrievals and of the selection query."""
    xp, width = maps.xp, steps.retrieved.shape[4]
    if scorer == "qk":
        dscores = xp.stored(dscores * steps.selector.shape[4] ** -0.5)
        dretrieved = maps.back("score", dscores * steps.selector, steps.scored)
        return dretrieved, xp.sum(dscores * steps.inner, axis=-2)
    if steps.inner is None:
        dscored = maps.back("score", dscores, steps.scored)
    else:
        is_active = xp.exact(steps.inner) > 0  # The cases keep it away from the kink.
        dinner = xp.where(is_active, maps.back("score", dscores, steps.inner), 0.0)
        dscored = maps.back("hidden", dinner, steps.scored)
    return dscored[..., :width], xp.sum(dscored[..., width:], axis=-2)


def validate(call: Call) -> None:
    batch, length, width = check.floating(call, "query", "batch, length, width").shape
    _, keys, key_width = check.like_data(call, "key", "batch, keys, width").shape
    value_width = check.like_data(call, "value", "batch, keys, width").shape[2]
    check.shape(call, "key", (batch, keys, key_width), "with the batch of query")
    check.shape(call, "value", (batch, keys, value_width), "with the batch and length of key")
    heads = check.integer(call, "heads", 1)
    rules = heads if call["rules"] is None else check.integer(call, "rules", 1)
    scorer = check.word(call, "scorer", ("linear", "nonlinear", "qk"))
    maps = MapChecks(call, CompositionalWeights)

    depth = maps.split("query", width, "query", heads, "heads")
    maps.exactly("key", key_width, "key", heads * depth)
    rule_width = maps.split("value", value_width, "value", rules, "rules")
    if check.flag(call, "q_compose"):
        selector = maps.split("selection", depth, "a head of the query", 1, "1")
    else:
        selector = maps.split("selection", width, "query", heads, "heads")
    both = (rule_width + selector, "a retrieval and the selection query")
    if scorer == "nonlinear":
        maps.exactly("score", maps.columns("hidden", *both), "the hidden layer", 1)
    elif call["weights"].hidden is not None or call["weights"].hidden_bias is not None:
        check.refuse(call, f'weights.hidden goes with scorer="nonlinear", got {scorer!r}.')
    elif scorer == "qk":
        maps.exactly("score", rule_width, "a retrieval", selector)
    else:
        maps.exactly("score", *both, 1)
    maps.columns("output", heads * rule_width, "the joined heads")
    attention.validate_masking(call, batch, heads, length, keys)
    validate_dropout(call, "dropout")


def results(call: Call) -> dict[str, ArrayInfo]:
    shape = (*call["query"].shape[:2], call["weights"].output.shape[1])
    return {"y": ArrayInfo(shape, call.dtype)}


CONTRACT = Contract(
    compositional_attention,
    validate=validate,
    results=results,
    gradient=gradient,
    differentiable=("query", "key", "value", "weights"),
    autocast=("query", "key", "value", "weights"),
    multiplies_matrices=True,
    seed="seed",
    dropout_rate="dropout",
)
