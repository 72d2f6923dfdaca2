"""Rotary position embedding. The backward pass rotates the other way."""

from collections.abc import Collection
from typing import NamedTuple

from opspec_cpu.host import Host, Tensor
from opspec_cpu.simd.compiler import primitive
from opspec_cpu.simd.grid import position, quotient
from opspec_cpu.simd.launch import tiled
from opspec_cpu.simd.record import record
from opspec_cpu.simd.storage import View, part, read, row_of, store_fence, write_result
from opspec_cpu.simd.target import LANES
from opspec_cpu.simd.tiling import Tiling, tile
from opspec_cpu.simd.vector import Floats, Vector, fma, shuffle


def rotary(host: Host, x: Tensor, cos: Tensor, sin: Tensor, *, interleaved: bool) -> Tensor:
    y = host.empty_like(x)
    _kernel.run(host.threads, y, x, cos, sin, interleaved, 1.0)
    return y


def rotary_backward(
    host: Host,
    dy: Tensor,
    y: None,
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    *,
    needs: Collection[str],
    interleaved: bool,
) -> dict[str, Tensor]:
    dx = host.empty_like(dy)
    _kernel.run(host.threads, dx, dy, cos, sin, interleaved, -1.0)
    return {"x": dx}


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
    interleaved: bool
    direction: float


@tiled(0.7, whole_rows=True)
def _kernel(job: _Job, task: int, scratch: Floats) -> None:
    first, last, _, depth = tile(job.tiling, task)
    pairs, heads, length = job.cos.length, job.y.size1, job.y.size2
    streaming = job.tiling.streaming and pairs % 16 == 0
    # A step takes two vectors of `x`: neighbours if interleaved, else one from each half.
    pace, low_end, high_begin = (2, 2 * pairs, LANES) if job.interleaved else (1, pairs, pairs)
    for row in range(first, last):
        a, b, c = position(job.tiling.grid, row)
        if job.y.stride1 < job.y.stride2:  # In memory, the heads lie inside the length.
            c = quotient(row - a * heads * length, heads)
            b = row - (a * length + c) * heads
        x, y = row_of(job.x, a, b, c), row_of(job.y, a, b, c)
        x_low, x_high = part(x, 0, low_end), part(x, high_begin, 2 * pairs)
        y_low, y_high = part(y, 0, low_end), part(y, high_begin, 2 * pairs)
        cosines, sines = row_of(job.cos, 0, a, c), row_of(job.sin, 0, a, c)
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
            write_result(y_low, pace * j, u, streaming)
            if has_high:
                write_result(y_high, pace * j, v, streaming)
        for j in range(2 * pairs, depth, LANES):
            write_result(y, j, read(x, j), streaming)
    store_fence()
