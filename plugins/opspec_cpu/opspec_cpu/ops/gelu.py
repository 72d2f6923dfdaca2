"""The Gaussian error linear unit, exact or by way of `tanh`."""

import math
from collections.abc import Collection
from typing import NamedTuple

from opspec_cpu.arrays import Array
from opspec_cpu.simd.compiler import primitive
from opspec_cpu.simd.functions import exp, sigmoid
from opspec_cpu.simd.grid import position
from opspec_cpu.simd.record import record
from opspec_cpu.simd.storage import View, finish_streams, read, row_of, write_result
from opspec_cpu.simd.target import LANES
from opspec_cpu.simd.threads import Tasks
from opspec_cpu.simd.tiling import Tiling, element_grids, result_like, tile, tiled
from opspec_cpu.simd.vector import Floats, Vector, fma, larger, magnitude, smaller, splat, where

_SATURATED = 14.0  # From here on the density is 0. Far beyond, it would be 0 times infinity.
_LINEAR = 2 * math.sqrt(2 / math.pi)  # (1 + tanh(u)) / 2 is the sigmoid of 2u.
_CUBIC = 0.044715 * _LINEAR
# The normal distribution's tail beyond x is exp(-x**2 / 2) * t * p(t), where t = k / (k + x).
# This minimax fit of p, highest power first, has a relative error of 1.3e-7.
_K = 4.25
_TAIL = (
    *(-0.06343369, 0.20635734, -0.14009343, 0.1752221),
    *(0.03773374, 0.097471185, 0.092821546, 0.093921155),
)


def gelu(x: Array, *, approximate: bool) -> Array:
    """Return `x` times the probability that a normal variable lies below it."""
    return _run(x, None, approximate)


def gelu_backward(
    dy: Array, y: Array, x: Array, *, needs: Collection[str], approximate: bool
) -> dict[str, Array]:
    """Return the gradient of `x`."""
    return {"x": _run(x, dy, approximate)}


def _run(x: Array, dy: Array | None, approximate: bool) -> Array:
    result = result_like(x)
    for grid, (result_, x_, dy_) in element_grids([result, x, dy], x):
        tiling = tiled(grid, result_, cycles=1.5)
        tiling.run(_kernel, _Job(tiling, result_, x_, dy_, approximate))
    return result


def _exact_form(x: Vector) -> tuple[Vector, Vector]:
    """Return the probability and its derivative."""
    bell, t = exp(x * x * -0.5), splat(_K) / (magnitude(x) + _K)
    p = splat(_TAIL[0])
    for coefficient in _TAIL[1:]:
        p = fma(p, t, splat(coefficient))
    tail = bell * t * p
    return where(x < 0.0, tail, splat(1.0) - tail), bell * (2 * math.pi) ** -0.5


def _tanh_form(x: Vector) -> tuple[Vector, Vector]:
    probability, slope = sigmoid(x * fma(x * x, splat(_CUBIC), splat(_LINEAR)))
    return probability, slope * fma(x * x, splat(3 * _CUBIC), splat(_LINEAR))


@primitive
def _exact(x: Vector) -> Vector:
    return x * _exact_form(x)[0]


@primitive
def _exact_slope(x: Vector) -> Vector:
    probability, density = _exact_form(x)
    return fma(x, density, probability)


@primitive
def _approximate(x: Vector) -> Vector:
    return x * _tanh_form(x)[0]


@primitive
def _approximate_slope(x: Vector) -> Vector:
    probability, density = _tanh_form(smaller(splat(_SATURATED), larger(splat(-_SATURATED), x)))
    return fma(x, density, probability)


@record
class _Job(NamedTuple):
    tiling: Tiling
    result: View
    x: View
    dy: View  # Absent in the forward pass.
    approximate: bool


@Tasks
def _kernel(job: _Job, task: int, scratch: Floats) -> None:
    first, last, begin, end = tile(job.tiling, task)
    for row in range(first, last):
        a, b, c = position(job.tiling.grid, row)
        xs, dy, result = (
            row_of(job.x, a, b, c),
            row_of(job.dy, a, b, c),
            row_of(job.result, a, b, c),
        )
        for j in range(begin, end, LANES):
            x = read(xs, j)
            if job.dy.storage:
                value = read(dy, j) * (
                    _approximate_slope(x) if job.approximate else _exact_slope(x)
                )
            else:
                value = _approximate(x) if job.approximate else _exact(x)
            write_result(result, j, value, job.tiling.past_cache)
    finish_streams()
