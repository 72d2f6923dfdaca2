from typing import Any

from opspec._adapters import symbolic_sizes as sizes
from opspec._contracts import Array, ArrayInfo, Call, Contract, Namespace, check
from opspec.ops import _recurrence
from opspec.ops._recurrence import Chunks, chunked, for_each_group, for_each_head, joined, or_zeros
from opspec.ops.causal_conv1d import sum_of_steps
from opspec.ops.swiglu import sigmoid, silu_slope


def selective_scan(
    xp: Namespace,
    x: Array,
    dt: Array,
    a: Array,
    b: Array,
    c: Array,
    *,
    d: Array | None = None,
    dt_bias: Array | None = None,
    softplus: bool = False,
    gate: Array | None = None,
    state: Array | None = None,
) -> tuple[Array, Array]:
    """The state-space recurrence of Mamba and Mamba-2.

    For each head and each step in turn, with a (P, N) state S:

        step = dt + dt_bias, then log(1 + exp(step)) with `softplus`
        S = exp(step * a) * S + step * outer(x, b)
        y = (S @ c + d * x) * silu(gate)

    `x` and `gate` are (batch, length, heads, P) and `dt` is (batch, length, heads). `b` and `c` are
    (batch, length, groups, N), and each group serves consecutive heads. `a` is at most 0, and is
    (heads,) for Mamba-2 or (heads, N) for Mamba, with P = 1. `d` and `dt_bias` are (heads,).
    `dt`, `a`, `d` and `dt_bias` have the dtype of `x`, or float32. The step has no limits.

    Returns `y`, shaped like `x`, and the last state. `state` is the first, or zeros. Both are
    (batch, heads, P, N) in float32, or in float64 beside float64 data. A sequence that is cut
    anywhere, with the state passed on, gives the same result.

    Gradients: every array. A kernel may work in chunks, and subtract running sums of up to 256
    values of `step * a`. It may round each operand of its matrix products to the dtype of `x`, the
    state included, but carries the state itself in float32. It may round both factors of `y`, and
    compute the softplus without `log1p`, as long as a large step does not overflow.

    Left open: a positive `step * a`; a NaN or an infinity, which may reach any result of its head,
    even an earlier one.
    """
    step = _step(xp, dt, dt_bias, softplus)
    y, last = _scan(xp, x, step, a, b, c, state).results()
    y = y if d is None else xp.stored(y) + xp.stored(d[:, None] * x)
    return y if gate is None else xp.stored(y) * xp.stored(gate * sigmoid(xp, gate)), last


def _step(xp: Namespace, dt: Array, dt_bias: Array | None, softplus: bool) -> Array:
    step = (dt if dt_bias is None else dt + dt_bias)[..., None]
    if not softplus:
        return step
    is_negative = xp.exact(step) < 0
    small = xp.exp(xp.where(is_negative, step, -step))
    step = xp.where(is_negative, 0.0, step) + xp.log1p(small)
    # Kernels round 1 + exp(step), which costs one rounding of 1, however small the result is.
    return xp.slack(step, 1 / (step + 1e-30))


def _scan(
    xp: Namespace, x: Array, step: Array, a: Array, b: Array, c: Array, state: Array | None
) -> "_ByChunks | _BySteps":
    heads = x.shape[2]
    log_decay = _recurrence.exponents(xp, step * (a[:, None] if a.ndim == 1 else a))
    c, b, u = for_each_head(xp, c, heads), for_each_head(xp, b, heads), xp.stored(step * x)
    return (_ByChunks if a.ndim == 1 else _BySteps)(xp, c, b, u, log_decay, state)


class _ByChunks:
    """Linear attention, with `c` for queries, `b` for keys, and a transposed state."""

    def __init__(
        self, xp: Namespace, c: Array, b: Array, u: Array, log_decay: Array, state: Array | None
    ) -> None:
        self.xp, self.length, self.u = xp, xp.shape(u)[1], chunked(xp, u)
        self.chunks = chunks = Chunks(xp, *(chunked(xp, each) for each in (c, b, log_decay)))
        first = self._transposed(state)
        if chunks.is_single:
            self.before = first[None]
        else:
            self.before = xp.recur(first, chunks.whole, xp.matmul(chunks.writing.mT, self.u))

    def _transposed(self, state: Array | None) -> Array:
        return or_zeros(self.xp, None if state is None else state.mT, self.chunks.k, self.u)

    def results(self) -> tuple[Array, Array]:
        y, last = self.chunks.results(self.before, self.u)
        return joined(self.xp, y, self.length), last.mT

    def gradients(self, dy: Array, dlast: Array | None) -> list[Array]:
        """Those of `c`, `b`, `log_decay`, `u` and `state`."""
        xp, chunks = self.xp, self.chunks
        dy = chunked(xp, dy)
        dread = xp.matmul(chunks.reading.mT, dy)
        dafter = xp.recur(self._transposed(dlast), chunks.whole, dread, reverse=True)
        du = xp.matmul(chunks.scores.mT, dy) + xp.matmul(chunks.writing, xp.stored(dafter))
        found = *chunks.gradients(dy, self.before, dafter, self.u), du
        dstate = chunks.whole[0] * dafter[0] + dread[0]
        return [*(joined(xp, each, self.length) for each in found), dstate.mT]


class _BySteps:
    """With a decay for each column of the state, a chunk's pairs of steps would share no work."""

    def __init__(
        self, xp: Namespace, c: Array, b: Array, u: Array, log_decay: Array, state: Array | None
    ) -> None:
        self.xp, self.length = xp, xp.shape(u)[1]
        self.c, self.b, self.u = (chunked(xp, each, 1) for each in (c, b, u))
        self.decays = xp.exp(chunked(xp, log_decay, 1))
        self.written = self.u.mT * self.b
        before = xp.recur(or_zeros(xp, state, self.u, self.b), self.decays, self.written)
        self.after = self.decays * before + self.written

    def results(self) -> tuple[Array, Array]:
        xp = self.xp
        y = xp.sum(xp.stored(self.after) * self.c, axis=-1, keepdims=True).mT
        # A view would keep every step's state alive.
        return joined(xp, y, self.length), xp.astype(self.after[-1], y.dtype, copy=True)

    def gradients(self, dy: Array, dlast: Array | None) -> list[Array]:
        xp = self.xp
        dy = chunked(xp, dy, 1).mT
        dread, dlast = dy * self.c, or_zeros(xp, dlast, self.u, self.b)
        dafter = dread + xp.recur(dlast, self.decays, self.decays * dread, reverse=True)
        found = (
            xp.sum(dy * xp.stored(self.after), axis=-2, keepdims=True),
            xp.sum(dafter * self.u.mT, axis=-2, keepdims=True),
            # Kernels keep only the state after a step, and find the decayed one by subtracting.
            xp.sum(dafter * (self.after - self.written), axis=-2, keepdims=True),
            xp.sum(xp.stored(dafter) * self.b, axis=-1, keepdims=True).mT,
        )
        return [*(joined(xp, each, self.length) for each in found), self.decays[0] * dafter[0]]


def gradient(
    xp: Namespace,
    cotangent: tuple[Array, Array | None],
    x: Array,
    dt: Array,
    a: Array,
    b: Array,
    c: Array,
    *,
    d: Array | None,
    dt_bias: Array | None,
    softplus: bool,
    gate: Array | None,
    state: Array | None,
) -> dict[str, Array]:
    dy, dlast = cotangent
    step = _step(xp, dt, dt_bias, softplus)
    scan, gradients = _scan(xp, x, step, a, b, c, state), {}
    if gate is not None:
        y = scan.results()[0]
        y = y if d is None else xp.stored(y) + xp.stored(d[:, None] * x)
        share = sigmoid(xp, gate)
        gradients["gate"] = xp.stored(dy * xp.stored(y)) * silu_slope(gate, share)
        dy = xp.stored(dy * xp.stored(gate * share))
    dc, db, dlog, du, gradients["state"] = scan.gradients(dy, dlast)
    gradients["b"], gradients["c"] = (for_each_group(xp, g, b.shape[2]) for g in (db, dc))
    gradients["a"] = xp.reshape(sum_of_steps(xp, dlog * step), xp.shape(a))
    gradients["x"] = du * step
    if d is not None:
        gradients["x"] = xp.stored(gradients["x"]) + xp.stored(dy * d[:, None])
        gradients["d"] = sum_of_steps(xp, xp.sum(dy * x, axis=-1))
    ddt = xp.sum(du * x, axis=-1) + xp.sum(dlog * (a[:, None] if a.ndim == 1 else a), axis=-1)
    if softplus:
        ddt = ddt * sigmoid(xp, dt if dt_bias is None else dt + dt_bias)
    return gradients | {"dt": ddt, "dt_bias": sum_of_steps(xp, ddt)}


def _state_shape(call: Call) -> tuple[Any, ...]:
    batch, _, heads, width = call["x"].shape
    return batch, heads, width, call["b"].shape[3]


def validate(call: Call) -> None:
    x = check.floating(call, "x", "batch, length, heads, P")
    check.parameter(call, "dt")
    check.shape(call, "dt", x.shape[:3], "one for each step and head of x")
    b = check.like_data(call, "b", "batch, length, groups, N")
    _recurrence.validate_groups(call, "b", "x", "columns of the state")
    check.like_data(call, "c")
    check.shape(call, "c", b.shape, "like b")
    a, columns = check.parameter(call, "a").shape, (x.shape[2], b.shape[3])
    check.require(
        call,
        sizes.same_shape(a, columns if len(a) == 2 else columns[:1]),
        lambda: f"a must have shape {columns[:1]}, which is (heads,), or {columns}; got {a}.",
    )
    if len(a) == 2 and x.shape[3] != 1:
        problem = f"an a of (heads, N) needs P = 1, but x has shape {x.shape}."
        check.refuse(call, f"{problem} Make each channel a head.")
    for name in ("d", "dt_bias"):
        if call[name] is not None:
            check.parameter(call, name)
            check.shape(call, name, x.shape[2:3], "one for each head of x")
    check.flag(call, "softplus")
    if call["gate"] is not None:
        check.like_data(call, "gate")
        check.shape(call, "gate", x.shape, "like x")
    _recurrence.validate_state(call, _state_shape(call), "batch, heads, P, N")


def results(call: Call) -> dict[str, ArrayInfo]:
    return _recurrence.results(call, "x", _state_shape(call))


CONTRACT = Contract(
    selective_scan,
    validate=validate,
    results=results,
    gradient=gradient,
    differentiable=("x", "dt", "a", "b", "c", "d", "dt_bias", "gate", "state"),
    autocast=("x", "b", "c", "gate"),
    loops=True,
)
