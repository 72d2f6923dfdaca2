"""Softmax with a scale, a bias and a mask.

Each row crosses the memory bus once. Its other passes run over scratch memory, in cache,
while the next row is prefetched.
"""

import math
from collections.abc import Collection
from typing import NamedTuple

import numpy as np

from opspec_cpu.arrays import Array, empty, sum_parts, zeros
from opspec_cpu.simd.functions import add_mask, exp, reciprocal_or_zero, shift_for
from opspec_cpu.simd.record import record
from opspec_cpu.simd.rows import Grid, grids, position
from opspec_cpu.simd.storage import View, add_to_row, moved, prefetch, read, row_of, write
from opspec_cpu.simd.target import LANES
from opspec_cpu.simd.threads import Tasks, thread_count
from opspec_cpu.simd.vector import (
    Floats,
    first_lanes,
    fma,
    larger,
    max_across,
    pad,
    padded,
    splat,
    sum_across,
    where,
)

_TASKS_PER_THREAD = 4  # Enough to even out the load, and few enough to own whole pages.


def softmax(x: Array, *, mask: Array | None, bias: Array | None, scale: float, axis: int) -> Array:
    """Return the softmax of `x * scale + bias`, masked, along `axis`."""
    y = empty(x.shape, x.dtype)
    if y.size == 0:
        return y
    axis %= x.ndim
    order = [*(other for other in range(x.ndim) if other != axis), axis]
    for grid, (x_, mask_, bias_, y_) in grids([x, mask, bias, y], x.shape, order):
        threads = _threads(grid, x.shape[axis])
        tasks = min(grid.rows, threads * _TASKS_PER_THREAD)
        job = _Forward(grid, tasks, x_, mask_, bias_, y_, scale)
        _forward.run(job, tasks=tasks, threads=threads, scratch=pad(x.shape[axis]))
    return y


def softmax_backward(
    dy: Array,
    y: Array,
    x: Array,
    *,
    needs: Collection[str],
    mask: Array | None,
    bias: Array | None,
    scale: float,
    axis: int,
) -> dict[str, Array]:
    """Return the gradients named in `needs`, from the output `y` and its cotangent."""
    axis %= x.ndim
    gradients = {"x": empty(x.shape, x.dtype)} if "x" in needs else {}
    if bias is None or "bias" not in needs:
        if y.size:
            _run_backward(dy, y, gradients.get("x"), None, scale, axis)
        return gradients
    if y.size == 0:
        return gradients | {"bias": zeros(bias.shape, bias.dtype)}
    parts = _run_backward(dy, y, gradients.get("x"), bias, scale, axis)
    return gradients | {"bias": sum_parts(parts, bias.dtype)}


def _run_backward(
    dy: Array, y: Array, dx: Array | None, bias: Array | None, scale: float, axis: int
) -> Array:
    """Fill `dx`, and return the partial sums of the bias's gradient.

    Rows that share a row of the bias go to one task, so that no two threads add to one
    element. Only if the bias has too few rows for that is it summed in several parts.
    """
    width = y.shape[axis]
    bias_shape = y.shape if bias is None else (1,) * (y.ndim - bias.ndim) + bias.shape
    leading = [other for other in range(y.ndim) if other != axis]
    shared = [other for other in leading if bias_shape[other] == 1]
    owned = [other for other in leading if bias_shape[other] != 1]
    bias_rows = math.prod(y.shape[other] for other in owned)

    threads = thread_count(y.size)
    few_rows = bias_rows * width < _SMALL_BIAS or bias_rows < threads
    parts = min(threads, y.size // (width * bias_rows)) if few_rows else 1
    dbias = np.empty(0)
    if bias is not None:
        dbias = zeros((parts, *bias.shape), bias.dtype if bias.size == y.size else np.float32)

    arrays = [dy, y, dx, None if bias is None else dbias[0, ...]]
    for grid, (dy_, y_, dx_, dbias_) in grids(arrays, y.shape, [*shared, *owned, axis]):
        rows = min(bias_rows, grid.rows)
        slices = min(rows, 1 if parts == threads else threads)
        job = _Backward(grid, rows, slices, parts, dbias.strides[0], dy_, y_, dx_, dbias_, scale)
        _backward.run(job, tasks=slices * parts, threads=threads, scratch=2 * pad(width))
    return dbias


_SMALL_BIAS = 1 << 16  # A copy for each thread of a bias this small costs nothing.


def _threads(grid: Grid, width: int) -> int:
    return thread_count(grid.rows * (pad(width) + 100))


@record
class _Forward(NamedTuple):
    grid: Grid
    tasks: int
    x: View
    mask: View
    bias: View
    y: View
    scale: float


@Tasks
def _forward(job: _Forward, task: int, scores: Floats) -> None:
    rows, width = job.grid.rows, job.x.length
    for row in range(rows * task // job.tasks, rows * (task + 1) // job.tasks):
        a, b, c = position(job.grid, row)
        x, y = row_of(job.x, a, b, c), row_of(job.y, a, b, c)
        mask, bias = row_of(job.mask, a, b, c), row_of(job.bias, a, b, c)

        peak = splat(-math.inf)
        for j in range(0, width, LANES):
            score = read(x, j) * job.scale
            if job.bias.storage:
                score += read(bias, j)
            if job.mask.storage:
                score = add_mask(score, read(mask, j))
            score = where(first_lanes(width - j), score, splat(-math.inf))
            scores[j] = score
            peak = larger(score, peak)  # This skips a NaN, but the sum will not.

        next_x, next_bias = row_of(job.x, a, b, c + 1), row_of(job.bias, a, b, c + 1)
        shift, total = shift_for(max_across(peak)), splat(0.0)
        for j in range(0, width, LANES):
            prefetch(next_x, j)
            if job.bias.storage:
                prefetch(next_bias, j)
            prefetch(y, j)
            weight = exp(scores[j] - shift)
            scores[j] = weight
            total += weight

        norm = reciprocal_or_zero(sum_across(total))
        for j in range(0, width, LANES):
            write(y, j, scores[j] * norm)


@record
class _Backward(NamedTuple):
    grid: Grid
    bias_rows: int  # Row `r` of the grid adds to row `r % bias_rows` of the bias.
    slices: int  # Tasks that share out the bias's rows.
    parts: int  # Tasks that share out its repeats, each adding to a copy of its own.
    part_stride: int
    dy: View
    y: View
    dx: View
    dbias: View
    scale: float


@Tasks
def _backward(job: _Backward, task: int, scratch: Floats) -> None:
    width, repeats = job.y.length, job.grid.rows // job.bias_rows
    weights, gradients = scratch, scratch + padded(width)
    part, piece = task // job.slices, task % job.slices
    begin, end = job.bias_rows * piece // job.slices, job.bias_rows * (piece + 1) // job.slices
    for repeat in range(repeats * part // job.parts, repeats * (part + 1) // job.parts):
        for row in range(begin, end):
            a, b, c = position(job.grid, repeat * job.bias_rows + row)
            y, dy, dx = row_of(job.y, a, b, c), row_of(job.dy, a, b, c), row_of(job.dx, a, b, c)

            total = splat(0.0)
            for j in range(0, width, LANES):
                weight, gradient = read(y, j), read(dy, j)
                weights[j], gradients[j] = weight, gradient
                total = fma(weight, gradient, total)

            mean = sum_across(total)
            next_y, next_dy = row_of(job.y, a, b, c + 1), row_of(job.dy, a, b, c + 1)
            for j in range(0, width, LANES):
                prefetch(next_y, j)
                prefetch(next_dy, j)
                gradient = weights[j] * (gradients[j] - mean)
                gradients[j] = gradient
                if job.dx.storage:
                    write(dx, j, gradient * job.scale)

            if job.dbias.storage:
                dbias = moved(row_of(job.dbias, a, b, c), part * job.part_stride)
                add_to_row(job.dbias, dbias, gradients, 0, width)
