"""`glu`, and its special cases: `swiglu`, and `gelu`, which is a gate on nothing."""

import math
from collections.abc import Collection
from typing import Any, NamedTuple

from opspec_cpu.host import Host, Tensor
from opspec_cpu.simd.activations import BY_NAME, GELU, GELU_TANH, SILU, activate
from opspec_cpu.simd.compiler import inline
from opspec_cpu.simd.grid import position
from opspec_cpu.simd.launch import tiled
from opspec_cpu.simd.record import record
from opspec_cpu.simd.storage import View, read, row_of, store_fence, write_result
from opspec_cpu.simd.target import LANES
from opspec_cpu.simd.tiling import Tiling, tile
from opspec_cpu.simd.vector import Floats, Vector, larger, magnitude, smaller, splat, where


@record
class _Form(NamedTuple):
    activation: int
    is_plain: bool = True  # Whether the rest can be ignored.
    alpha: float = 1.0
    limit: float = math.inf
    up_offset: float = 0.0


_SWIGLU, _GELU, _GELU_TANH = _Form(SILU), _Form(GELU), _Form(GELU_TANH)


def glu(host: Host, gate: Tensor, up: Tensor, **options: Any) -> Tensor:
    y = host.empty_like(gate)
    _forward.run(host.threads, y, gate, up, _form(**options))
    return y


def swiglu(host: Host, gate: Tensor, up: Tensor) -> Tensor:
    y = host.empty_like(gate)
    _forward.run(host.threads, y, gate, up, _SWIGLU)
    return y


def gelu(host: Host, x: Tensor, *, approximate: bool) -> Tensor:
    y = host.empty_like(x)
    _forward.run(host.threads, y, x, None, _GELU_TANH if approximate else _GELU)
    return y


def glu_backward(
    host: Host,
    dy: Tensor,
    y: None,
    gate: Tensor,
    up: Tensor,
    *,
    needs: Collection[str],
    **options: Any,
) -> dict[str, Tensor]:
    return _gradients(host, dy, gate, up, needs, _form(**options))


def swiglu_backward(
    host: Host, dy: Tensor, y: None, gate: Tensor, up: Tensor, *, needs: Collection[str]
) -> dict[str, Tensor]:
    return _gradients(host, dy, gate, up, needs, _SWIGLU)


def gelu_backward(
    host: Host, dy: Tensor, y: None, x: Tensor, *, needs: Collection[str], approximate: bool
) -> dict[str, Tensor]:
    form = _GELU_TANH if approximate else _GELU
    return {"x": _gradients(host, dy, x, None, ["gate"], form)["gate"]}


def _form(activation: str, alpha: float, limit: float | None, up_offset: float) -> _Form:
    is_plain = (alpha, limit, up_offset) == (1, None, 0)
    return _Form(BY_NAME[activation], is_plain, alpha, limit or math.inf, up_offset)


def _gradients(
    host: Host, dy: Tensor, gate: Tensor, up: Tensor | None, needs: Collection[str], form: _Form
) -> dict[str, Tensor]:
    found = {name: host.empty_like(gate) for name in needs}
    if found:
        _backward.run(host.threads, found.get("gate"), found.get("up"), dy, gate, up, form)
    return found


@inline
def _opened(gate: Vector, activation: int, is_plain: bool, form: _Form) -> tuple[Vector, Vector]:
    """Return the activation of the limited gate, and its derivative."""
    if is_plain:
        return activate(activation, gate, 1.0)
    value, slope = activate(activation, smaller(splat(form.limit), gate), form.alpha)
    return value, where(gate > form.limit, splat(0.0), slope)


@inline
def _limited(up: Vector, form: _Form) -> Vector:
    return smaller(splat(form.limit), larger(splat(-form.limit), up)) + form.up_offset


@record
class _Forward(NamedTuple):
    tiling: Tiling
    y: View
    gate: View
    up: View
    form: _Form


@inline
def _forward_tile(job: _Forward, task: int, activation: int, is_plain: bool) -> None:
    first, last, begin, end = tile(job.tiling, task)
    for row in range(first, last):
        a, b, c = position(job.tiling.grid, row)
        y, gates, ups = row_of(job.y, a, b, c), row_of(job.gate, a, b, c), row_of(job.up, a, b, c)
        for j in range(begin, end, LANES):
            value = _opened(read(gates, j), activation, is_plain, job.form)[0]
            if job.up.storage:
                up = read(ups, j)
                value *= up if is_plain else _limited(up, job.form)
            write_result(y, j, value, job.tiling.streaming)
    store_fence()


@tiled(1.4, any_order=True)
def _forward(job: _Forward, task: int, scratch: Floats) -> None:
    """The commonest forms each get a loop of their own, with no test of the form in it."""
    if job.form.is_plain and job.form.activation == SILU:
        _forward_tile(job, task, SILU, True)
    elif job.form.is_plain:
        _forward_tile(job, task, job.form.activation, True)
    else:
        _forward_tile(job, task, job.form.activation, False)


@record
class _Backward(NamedTuple):
    tiling: Tiling
    dgate: View  # Either gradient may be absent.
    dup: View
    dy: View
    gate: View
    up: View
    form: _Form


@inline
def _backward_tile(job: _Backward, task: int, activation: int, is_plain: bool) -> None:
    first, last, begin, end = tile(job.tiling, task)
    form, streaming = job.form, job.tiling.streaming
    for row in range(first, last):
        a, b, c = position(job.tiling.grid, row)
        dgate, dup = row_of(job.dgate, a, b, c), row_of(job.dup, a, b, c)
        dys, gates, ups = (
            row_of(job.dy, a, b, c),
            row_of(job.gate, a, b, c),
            row_of(job.up, a, b, c),
        )
        for j in range(begin, end, LANES):
            dy, (value, slope) = read(dys, j), _opened(read(gates, j), activation, is_plain, form)
            if job.up.storage:
                up, gradient = read(ups, j), dy * value
                if not is_plain:
                    gradient = where(magnitude(up) > form.limit, splat(0.0), gradient)
                    up = _limited(up, form)
                if job.dup.storage:
                    write_result(dup, j, gradient, streaming)
                dy *= up
            if job.dgate.storage:
                write_result(dgate, j, dy * slope, streaming)
    store_fence()


@tiled(2, any_order=True)
def _backward(job: _Backward, task: int, scratch: Floats) -> None:
    if job.form.is_plain and job.form.activation == SILU:
        _backward_tile(job, task, SILU, True)
    elif job.form.is_plain:
        _backward_tile(job, task, job.form.activation, True)
    else:
        _backward_tile(job, task, job.form.activation, False)
