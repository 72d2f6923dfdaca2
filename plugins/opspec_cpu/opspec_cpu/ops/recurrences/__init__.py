"""`gated_delta_rule` and `selective_scan`, which share one chunked kernel."""

from collections.abc import Collection
from typing import Any

import numpy as np

from opspec_cpu.arrays import Array, empty
from opspec_cpu.host import Host, Tensor
from opspec_cpu.ops.recurrences import backward, forward
from opspec_cpu.ops.recurrences.backward import Gradients
from opspec_cpu.ops.recurrences.loading import Inputs
from opspec_cpu.simd.parts import summed


def gated_delta_rule(
    host: Host, q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, beta: Tensor, **options: Any
) -> tuple[Tensor, Tensor]:
    batch, _, heads, width = shape = v.shape
    y, last = host.empty(v, shape), host.empty(host.float32, (batch, heads, k.shape[3], width))
    forward.run(host, _delta_inputs(q, k, v, log_decay, beta, **options), y, last)
    return y, last


def gated_delta_rule_backward(
    host: Host,
    cotangents: tuple[Array, Array | None],
    results: None,
    q: Array,
    k: Array,
    v: Array,
    log_decay: Array,
    beta: Array,
    *,
    needs: Collection[str],
    **options: Any,
) -> dict[str, Array]:
    (batch, _, heads, width), by_row = v.shape, log_decay.ndim == 4
    dq, dk = _for_each_head(q, heads), _for_each_head(k, heads)
    dv, dlog, dbeta = (host.empty(x, x.shape) for x in (v, log_decay, beta))
    dstate = empty((batch, heads, k.shape[3], width), np.float32)
    dlogs = dlog if by_row else dlog[..., None]
    found = Gradients(dq, dk, dv, dbeta[..., None], dlogs, dstate, None, None)
    backward.run(host, _delta_inputs(q, k, v, log_decay, beta, **options), *cotangents, found)
    gradients = {"q": _for_each_group(host, dq, q), "k": _for_each_group(host, dk, k), "v": dv}
    return gradients | {"log_decay": dlog, "beta": dbeta, "state": dstate}


def selective_scan(
    host: Host, x: Tensor, dt: Tensor, a: Tensor, b: Tensor, c: Tensor, **options: Any
) -> tuple[Tensor, Tensor]:
    batch, _, heads, width = shape = x.shape
    y, last = host.empty(x, shape), host.empty(host.float32, (batch, heads, width, b.shape[3]))
    forward.run(host, _scan_inputs(x, dt, a, b, c, **options), y, last.mT)
    return y, last


def selective_scan_backward(
    host: Host,
    cotangents: tuple[Array, Array | None],
    results: None,
    x: Array,
    dt: Array,
    a: Array,
    b: Array,
    c: Array,
    *,
    needs: Collection[str],
    **options: Any,
) -> dict[str, Array]:
    (dy, dlast), (batch, _, heads, width) = cotangents, x.shape
    dx, db, dc = host.empty(x, x.shape), _for_each_head(b, heads), _for_each_head(c, heads)
    ddt, dd, da = (empty((*dt.shape, size), np.float32) for size in (1, 1, a.size // heads))
    dgate = None if options["gate"] is None else host.empty(x, x.shape)
    dstate = empty((batch, heads, width, b.shape[3]), np.float32)
    found = Gradients(dc, db, dx, ddt, da, dstate.mT, dd, dgate)
    inputs = _scan_inputs(x, dt, a, b, c, **options)
    backward.run(host, inputs, dy, None if dlast is None else dlast.mT, found)

    gradients = {"x": dx, "b": _for_each_group(host, db, b), "c": _for_each_group(host, dc, c)}
    gradients |= {"dt": _like(dt, ddt), "gate": dgate, "state": dstate}
    for name, like, steps in (
        ("a", a, da),
        ("d", options["d"], dd),
        ("dt_bias", options["dt_bias"], ddt),
    ):
        if name in needs:
            with np.errstate(all="ignore"):
                gradients[name] = _like(like, steps.sum((0, 1), np.float64))
    return gradients


def _delta_inputs(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    log_decay: Tensor,
    beta: Tensor,
    state: Tensor,
    scale: float | None,
    normalize: bool,
) -> Inputs:
    scale = k.shape[3] ** -0.5 if scale is None else scale
    return Inputs(q, k, v, beta, state, log_decay.ndim == 4, log_decay, scale, normalize)


def _scan_inputs(
    x: Tensor,
    dt: Tensor,
    a: Tensor,
    b: Tensor,
    c: Tensor,
    d: Tensor,
    dt_bias: Tensor,
    softplus: bool,
    gate: Tensor,
    state: Tensor,
) -> Inputs:
    state = None if state is None else state.mT
    options = {"rates": a, "beta_bias": dt_bias, "softplus": softplus, "skip": d, "gate": gate}
    return Inputs(c, b, x, dt, state, a.ndim == 2, **options)


def _for_each_head(keys: Array, heads: int) -> Tensor:
    """Return an array for each head's part of the gradient of `keys`."""
    batch, length, groups, depth = keys.shape
    return empty((batch, length, heads, depth), keys.dtype if groups == heads else np.float32)


def _for_each_group(host: Host, parts: Array, keys: Array) -> Array:
    (batch, length, groups, depth), heads = keys.shape, parts.shape[2]
    if groups == heads:
        return parts
    by_group = parts.reshape(batch * length, groups, heads // groups, depth)
    return summed(host, keys, (batch * length, groups, depth), by_group).reshape(keys.shape)


@np.errstate(all="ignore")
def _like(like: Array, values: Array) -> Array:
    result = empty(like.shape, like.dtype)
    result[...] = values.reshape(like.shape)
    return result
