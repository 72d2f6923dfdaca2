"""The Gaussian error linear unit, exact or by way of `tanh`."""

import math
from collections.abc import Collection
from typing import NamedTuple

from opspec_cpu.arrays import Array
from opspec_cpu.simd.compiler import primitive
from opspec_cpu.simd.functions import exp2, polynomial, sigmoid
from opspec_cpu.simd.grid import position
from opspec_cpu.simd.record import record
from opspec_cpu.simd.storage import View, read, row_of, store_fence, write_result
from opspec_cpu.simd.target import LANES
from opspec_cpu.simd.threads import Tasks
from opspec_cpu.simd.tiling import Tiling, element_grids, result_like, tile, tiled
from opspec_cpu.simd.vector import Floats, Vector, fma, larger, magnitude, smaller, splat, where

_SATURATED = 14.0  # From here on the density is 0. Far beyond, it would be 0 times infinity.
_LINEAR = 2 * math.sqrt(2 / math.pi)  # (1 + tanh(u)) / 2 is the sigmoid of 2u.
_CUBIC = 0.044715 * _LINEAR
# The normal distribution's tail beyond x is exp(-x**2 / 2) * t * p(t), where t = 1 / (k + x).
# With this minimax fit of p, it is off by at most 2.4e-8, and at most 0.024% of itself.
_K = 3.5
_TAIL = -175.09079, 170.19325, -21.490026, 8.899274, 1.1129961, 0.40597317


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


def _bell_and_ratio(x: Vector) -> tuple[Vector, Vector]:
    """Return `exp(-x**2 / 2)`, and the tail beyond `abs(x)` over that."""
    t = splat(1.0) / (magnitude(x) + _K)
    return exp2(x * (-0.5 / math.log(2)) * x), t * polynomial(t, *_TAIL)


def _tanh_form(x: Vector) -> tuple[Vector, Vector]:
    """Return the probability and its derivative."""
    probability, slope = sigmoid(x * fma(x * x, splat(_CUBIC), splat(_LINEAR)))
    return probability, slope * fma(x * x, splat(3 * _CUBIC), splat(_LINEAR))


@primitive
def _exact(x: Vector) -> Vector:
    bell, ratio = _bell_and_ratio(x)
    return larger(splat(0.0), x) - magnitude(x) * ratio * bell


@primitive
def _exact_slope(x: Vector) -> Vector:
    bell, ratio = _bell_and_ratio(x)
    on_the_left = bell * fma(magnitude(x), splat(-((2 * math.pi) ** -0.5)), ratio)
    return where(x < 0.0, on_the_left, splat(1.0) - on_the_left)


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
            write_result(result, j, value, job.tiling.streaming)
    store_fence()
