"""Softmax with the lanes along its axis.

Each row crosses the memory bus once. Its other passes run over scratch memory, in cache.
"""

import math
from typing import NamedTuple

from opspec_cpu.simd.copies import add_to_row
from opspec_cpu.simd.functions import add_mask, exp, reciprocal_or_zero, shift_for
from opspec_cpu.simd.grid import Grid, position
from opspec_cpu.simd.record import record
from opspec_cpu.simd.storage import View, prefetch, read, row_of, write
from opspec_cpu.simd.target import LANES
from opspec_cpu.simd.threads import Tasks, pieces, share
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


@record
class Sharing(NamedTuple):
    """How the rows of a grid add to the bias's gradient."""

    rows: int  # Row `r` of the grid adds to row `r % rows` of the gradient.
    parts: int = 1  # The repeats are shared out among this many copies of it,
    part_stride: int = 0  # which lie this many bytes apart.


def forward(
    grid: Grid, x: View, mask: View, bias: View, y: View, scale: float, threads: int
) -> None:
    """Fill `y`."""
    tasks = min(grid.rows, threads * _TASKS_PER_THREAD)
    job = _Forward(grid, tasks, x, mask, bias, y, scale)
    _forward.run(job, tasks=tasks, threads=threads, scratch=pad(y.length))


def backward(
    grid: Grid,
    dy: View,
    y: View,
    dx: View,
    dbias: View,
    sharing: Sharing,
    scale: float,
    threads: int,
) -> None:
    """Fill `dx` and add to `dbias`. Either may be absent."""
    slices = min(sharing.rows, pieces(sharing.parts, threads))
    job = _Backward(grid, sharing, slices, dy, y, dx, dbias, scale)
    _backward.run(job, tasks=slices * sharing.parts, threads=threads, scratch=2 * pad(y.length))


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
    width = job.y.length
    begin, end = share(job.grid.rows, task, job.tasks)
    for row in range(begin, end):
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
            if width - j < LANES:
                score = where(first_lanes(width - j), score, splat(-math.inf))
            scores[j] = score
            peak = larger(score, peak)  # This skips a NaN, but the total will not.

        # The memory bus would idle through this pass, so it fetches the next row.
        next_x, next_bias = row_of(job.x, a, b, c + 1), row_of(job.bias, a, b, c + 1)
        shift, total = shift_for(max_across(peak)), splat(0.0)
        for j in range(0, width, LANES):
            prefetch(next_x, j)
            if job.bias.storage:
                prefetch(next_bias, j)
            weight = exp(scores[j] - shift)
            scores[j] = weight
            total += weight

        norm = reciprocal_or_zero(sum_across(total))
        for j in range(0, width, LANES):
            write(y, j, scores[j] * norm)


@record
class _Backward(NamedTuple):
    grid: Grid
    sharing: Sharing
    slices: int  # A task is one part, and one slice of the bias's rows.
    dy: View
    y: View
    dx: View
    dbias: View
    scale: float


@Tasks
def _backward(job: _Backward, task: int, scratch: Floats) -> None:
    width, sharing, part = job.y.length, job.sharing, task // job.slices
    weights, gradients = scratch, scratch + padded(width)
    first_repeat, end_repeat = share(job.grid.rows // sharing.rows, part, sharing.parts)
    begin, end = share(sharing.rows, task % job.slices, job.slices)
    # Slices start on different repeats. In step, they would fault in the same pages of `dx`.
    repeats = end_repeat - first_repeat
    head_start = repeats * (task % job.slices) // job.slices
    for turn in range(repeats):
        repeat = first_repeat + (turn + head_start) % repeats
        for row in range(begin, end):
            a, b, c = position(job.grid, repeat * sharing.rows + row)
            y, dy, dx = row_of(job.y, a, b, c), row_of(job.dy, a, b, c), row_of(job.dx, a, b, c)

            total = splat(0.0)
            for j in range(0, width, LANES):
                weight, gradient = read(y, j), read(dy, j)
                weights[j], gradients[j] = weight, gradient
                total = fma(weight, gradient, total)

            mean = sum_across(total)
            for j in range(0, width, LANES):
                gradient = weights[j] * (gradients[j] - mean)
                gradients[j] = gradient
                if job.dx.storage:
                    write(dx, j, gradient * job.scale)

            if job.dbias.storage:
                add_to_row(job.dbias, part * sharing.part_stride, a, b, c, gradients, 0, width)
