"""Rotary position embedding. The backward pass rotates the other way."""

from collections.abc import Collection
from typing import NamedTuple

from opspec_cpu.arrays import Array, empty_in_order, memory_order
from opspec_cpu.simd.compiler import primitive
from opspec_cpu.simd.grid import grids, position
from opspec_cpu.simd.record import record
from opspec_cpu.simd.storage import View, part, read, row_of, store_fence, write_result
from opspec_cpu.simd.target import LANES
from opspec_cpu.simd.threads import Tasks
from opspec_cpu.simd.tiling import Tiling, tile, tiled
from opspec_cpu.simd.vector import Floats, Vector, fma, shuffle


def rotary(x: Array, cos: Array, sin: Array, *, interleaved: bool) -> Array:
    """Return `x` with its first channels rotated in pairs."""
    return _rotate(x, cos, sin, interleaved, 1.0)


def rotary_backward(
    dy: Array,
    y: Array,
    x: Array,
    cos: Array,
    sin: Array,
    *,
    needs: Collection[str],
    interleaved: bool,
) -> dict[str, Array]:
    """Return the gradient of `x`."""
    return {"x": _rotate(dy, cos, sin, interleaved, -1.0)}


def _rotate(x: Array, cos: Array, sin: Array, interleaved: bool, direction: float) -> Array:
    order = [*(axis for axis in memory_order(x) if axis != 3), 3]
    y, pairs = empty_in_order(x.shape, x.dtype, order), cos.shape[-1]
    if cos.ndim == 3:
        cos, sin = cos[:, None], sin[:, None]
    for grid, (y_, x_, cos_, sin_) in grids([y, x, cos, sin], x.shape, order):
        tiling = tiled(grid, y_, cycles=0.7, whole_rows=True)
        streaming = tiling.streaming and pairs % 16 == 0
        job = _Job(tiling, y_, x_, cos_, sin_, pairs, interleaved, direction, streaming)
        tiling.run(_kernel, job)
    return y


@primitive
def _evens(low: Vector, high: Vector) -> Vector:
    return Vector(shuffle(low.llvm, high.llvm, range(0, 2 * LANES, 2)))


@primitive
def _odds(low: Vector, high: Vector) -> Vector:
    return Vector(shuffle(low.llvm, high.llvm, range(1, 2 * LANES, 2)))


@primitive
def _zip_low(a: Vector, b: Vector) -> Vector:
    return Vector(shuffle(a.llvm, b.llvm, (i // 2 + i % 2 * LANES for i in range(LANES))))


@primitive
def _zip_high(a: Vector, b: Vector) -> Vector:
    lanes = range(LANES, 2 * LANES)
    return Vector(shuffle(a.llvm, b.llvm, (i // 2 + i % 2 * LANES for i in lanes)))


@record
class _Job(NamedTuple):
    tiling: Tiling
    y: View
    x: View
    cos: View
    sin: View
    pairs: int
    interleaved: bool
    direction: float
    streaming: bool


@Tasks
def _kernel(job: _Job, task: int, scratch: Floats) -> None:
    first, last, _, depth = tile(job.tiling, task)
    pairs = job.pairs
    # A step takes two vectors of `x`: neighbours if interleaved, else one from each half.
    pace, low_end, high_begin = (2, 2 * pairs, LANES) if job.interleaved else (1, pairs, pairs)
    for row in range(first, last):
        a, b, c = position(job.tiling.grid, row)
        x, y = row_of(job.x, a, b, c), row_of(job.y, a, b, c)
        x_low, x_high = part(x, 0, low_end), part(x, high_begin, 2 * pairs)
        y_low, y_high = part(y, 0, low_end), part(y, high_begin, 2 * pairs)
        cosines = part(row_of(job.cos, a, b, c), 0, pairs)
        sines = part(row_of(job.sin, a, b, c), 0, pairs)
        for step in range(0, pairs, LANES):
            # Rotating some pairs twice is quicker than a partial vector.
            j = pairs - LANES if step > pairs - LANES > 0 else step
            has_high = high_begin + pace * j < 2 * pairs
            u = read(x_low, pace * j)
            v = read(x_high, pace * j) if has_high else u
            if job.interleaved:
                u, v = _evens(u, v), _odds(u, v)
            cos, sin = read(cosines, j), read(sines, j) * job.direction
            u, v = u * cos - v * sin, fma(v, cos, u * sin)
            if job.interleaved:
                u, v = _zip_low(u, v), _zip_high(u, v)
            write_result(y_low, pace * j, u, job.streaming)
            if has_high:
                write_result(y_high, pace * j, v, job.streaming)
        for j in range(2 * pairs, depth, LANES):
            write_result(y, j, read(x, j), job.streaming)
    store_fence()
