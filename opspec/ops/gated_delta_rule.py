from typing import Any

from opspec._adapters import symbolic_sizes as sizes
from opspec._contracts import Array, ArrayInfo, Call, Contract, Namespace, check
from opspec.ops import _recurrence
from opspec.ops._recurrence import Chunks, chunked, for_each_group, for_each_head, joined, or_zeros

EPS = 1e-6


def gated_delta_rule(
    xp: Namespace,
    q: Array,
    k: Array,
    v: Array,
    log_decay: Array,
    beta: Array,
    *,
    state: Array | None = None,
    scale: float | None = None,
    normalize: bool = False,
) -> tuple[Array, Array]:
    """Linear attention whose state decays, and is corrected towards each value.

    For each head and each step in turn, with a (K, V) state S:

        S = exp(log_decay) * S
        u = beta * (v - k @ S)
        S = S + outer(k, u)
        y = scale * (q @ S)

    `q` and `k` are (batch, length, key_heads, K) and `v` is (batch, length, heads, V). Each key
    head serves consecutive value heads. `beta` is (batch, length, heads). `log_decay` is at most 0.
    It has the shape of `beta`, or a further axis of K with a decay for each row of S, as in Kimi.
    Those two have the dtype of `q`, or float32. `scale` is 1 / sqrt(K) by default. `normalize`
    first divides `q` and `k` by sqrt(sum of squares + 1e-6).

    Returns `y`, shaped like `v`, and the last state. `state` is the first, or zeros. Both are
    (batch, heads, K, V) in float32, or in float64 beside float64 data. A sequence that is cut
    anywhere, with the state passed on, gives the same result.

    Gradients: `q`, `k`, `v`, `log_decay`, `beta` and `state`. A kernel may work in chunks of up to
    64 steps, solve a triangular system in each, and subtract running sums of up to 256 log decays.
    It may round each operand of its matrix products to the dtype of `q`, the state included, but
    carries the state itself in float32.

    Left open: a positive `log_decay`; beta * dot(k, k) outside 0 to 2, where the state may grow
    without limit; a NaN or an infinity, which may reach any result of its head, even earlier ones.
    """
    solved = _Solved(xp, q, k, v, log_decay, beta, state, scale, normalize)
    y, last = solved.chunks.results(solved.before, solved.u)
    return joined(xp, y, xp.shape(q)[1]), last


class _Solved:
    """Each chunk's corrections `u`, and the state before it.

    A correction depends on the earlier ones of its chunk, as

        (1 + beta * overlaps) @ u = beta * (v - reading @ before)

    so u = fresh - recall @ before, and the state passes from chunk to chunk through a matrix.
    """

    def __init__(
        self,
        xp: Namespace,
        q: Array,
        k: Array,
        v: Array,
        log_decay: Array,
        beta: Array,
        state: Array | None,
        scale: float | None,
        normalize: bool,
    ) -> None:
        heads, depth = v.shape[2], k.shape[3]
        self.scale = depth**-0.5 if scale is None else scale
        if normalize:
            q, k = (xp.stored(x / _norm(xp, x)) for x in (q, k))
        q, k = (chunked(xp, for_each_head(xp, x, heads)) for x in (xp.stored(q * self.scale), k))
        log_decay = log_decay if log_decay.ndim == 4 else log_decay[..., None]
        self.chunks = chunks = Chunks(xp, q, k, chunked(xp, _recurrence.exponents(xp, log_decay)))
        self.v, self.beta = chunked(xp, v), chunked(xp, beta[..., None])

        self.overlaps = xp.tril(chunks.pairs.products(k), k=-1)
        self.inverse = xp.stored(xp.unit_inverse(xp.stored(self.beta * self.overlaps)))
        self.reading = xp.stored(k * chunks.since_start)
        fresh = xp.stored(xp.matmul(self.inverse, xp.stored(self.beta * self.v)))
        self.recall = xp.stored(xp.matmul(self.inverse, xp.stored(self.beta * self.reading)))

        first = or_zeros(xp, state, k, self.v)
        if chunks.is_single:  # As in decoding, where a matrix of (K, K) would cost K times more.
            self.before = first[None]
        else:
            index = xp.arange(depth, device=k.device)
            identity = xp.astype(index[:, None] == index[None, :], k.dtype)
            self.passing = chunks.whole * identity - xp.matmul(chunks.writing.mT, self.recall)
            written = xp.matmul(chunks.writing.mT, fresh)
            self.before = xp.recur(first, self.passing, written, matrices=True)
        self.u = xp.stored(fresh - xp.matmul(self.recall, xp.stored(self.before)))


def _norm(xp: Namespace, x: Array) -> Array:
    return xp.sqrt(xp.sum(x * x, axis=-1, keepdims=True) + EPS)


def gradient(
    xp: Namespace,
    cotangent: tuple[Array, Array | None],
    q: Array,
    k: Array,
    v: Array,
    log_decay: Array,
    beta: Array,
    *,
    state: Array | None,
    scale: float | None,
    normalize: bool,
) -> dict[str, Array]:
    solved = _Solved(xp, q, k, v, log_decay, beta, state, scale, normalize)
    chunks, u, before = solved.chunks, solved.u, xp.stored(solved.before)
    dy, dlast = chunked(xp, cotangent[0]), or_zeros(xp, cotangent[1], chunks.k, u)

    du = xp.stored(xp.matmul(chunks.scores.mT, dy))
    dread = xp.matmul(chunks.reading.mT, dy)
    if chunks.is_single:
        dafter = dlast[None]
    else:
        dwithin = dread - xp.matmul(solved.recall.mT, du)
        dafter = xp.recur(dlast, solved.passing.mT, dwithin, matrices=True, reverse=True)
    du = xp.stored(du + xp.matmul(chunks.writing, xp.stored(dafter)))
    dstate = chunks.whole[0] * dafter[0] + dread[0] - xp.matmul(solved.recall[0].mT, du[0])

    dright = xp.stored(xp.matmul(solved.inverse.mT, du))
    dsystem = xp.stored(xp.tril(-xp.matmul(dright, u.mT), k=-1))
    dreading = -xp.matmul(dright, before.mT)
    dbeta = (
        xp.sum(dright * solved.v, axis=-1, keepdims=True)
        + xp.sum(dreading * solved.reading, axis=-1, keepdims=True)
        + xp.sum(dsystem * solved.overlaps, axis=-1, keepdims=True)
    )
    reads, writes = chunks.pairs.gradients(solved.beta * dsystem, chunks.k)
    reads = reads + solved.beta * chunks.since_start * dreading
    dq, dk, dlog = chunks.gradients(dy, before, dafter, u, (reads, writes))

    def like(argument: Array, x: Array) -> Array:
        return xp.reshape(joined(xp, x, xp.shape(q)[1]), xp.shape(argument))

    def of_key_heads(argument: Array, x: Array) -> Array:
        dx = for_each_group(xp, joined(xp, x, xp.shape(q)[1]), q.shape[2])
        if not normalize:
            return dx
        dx, norm = xp.stored(dx), _norm(xp, argument)
        unit = xp.stored(argument / norm)
        return (dx - unit * xp.sum(dx * unit, axis=-1, keepdims=True)) / norm

    return {
        "q": of_key_heads(q, dq * solved.scale),
        "k": of_key_heads(k, dk),
        "v": like(v, solved.beta * dright),
        "log_decay": like(log_decay, dlog),
        "beta": like(beta, dbeta),
        "state": dstate,
    }


def _state_shape(call: Call) -> tuple[Any, ...]:
    batch, _, heads, width = call["v"].shape
    return batch, heads, call["k"].shape[3], width


def validate(call: Call) -> None:
    q = check.floating(call, "q", "batch, length, key_heads, K")
    check.like_data(call, "k", "batch, length, key_heads, K")
    check.shape(call, "k", q.shape, "like q")
    steps = check.like_data(call, "v", "batch, length, heads, V").shape[:3]
    _recurrence.validate_groups(call, "k", "v", "keys' channels")
    check.parameter(call, "beta")
    check.shape(call, "beta", steps, "one for each step and head of v")
    decays = check.parameter(call, "log_decay").shape
    rows = (*steps, q.shape[3])
    check.require(
        call,
        sizes.same_shape(decays, rows if len(decays) == 4 else steps),
        lambda: (
            f"log_decay must have shape {steps}, one for each step and head of v, or {rows}, "
            f"one for each row of the state too; got {decays}."
        ),
    )
    _recurrence.validate_state(call, _state_shape(call), "batch, heads, K, V")
    if call["scale"] is not None:
        check.number(call, "scale")
    check.flag(call, "normalize")


def results(call: Call) -> dict[str, ArrayInfo]:
    return _recurrence.results(call, "v", _state_shape(call))


CONTRACT = Contract(
    gated_delta_rule,
    validate=validate,
    results=results,
    gradient=gradient,
    differentiable=("q", "k", "v", "log_decay", "beta", "state"),
    autocast=("q", "k", "v"),
    loops=True,
)
