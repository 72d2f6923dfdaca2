"""Softmax with the lanes along its axis.

Each row crosses the memory bus once. Its other passes run over scratch memory, in cache.
"""

import math
from typing import NamedTuple

from opspec_cpu.simd.compiler import inline
from opspec_cpu.simd.copies import add_to_row, stream_row
from opspec_cpu.simd.functions import add_mask, exp, reciprocal_or_zero, shift_for
from opspec_cpu.simd.grid import Grid, position
from opspec_cpu.simd.record import record
from opspec_cpu.simd.storage import View, finish_streams, prefetch, read, row_of
from opspec_cpu.simd.target import LANES
from opspec_cpu.simd.threads import Tasks, pieces, share
from opspec_cpu.simd.vector import (
    Floats,
    first_lanes,
    fma,
    larger,
    max_across,
    pad,
    splat,
    sum_across,
    where,
)

_PAST_CACHE = 1 << 23  # Elements of an output that no cache would still hold when it is read.
_SLICE = 1 << 16  # Elements of a bias, or of its gradient, that stay in a core's own cache.


@record
class Sharing(NamedTuple):
    """How the rows of a grid share the rows of a bias."""

    rows: int  # Row `r` of the grid uses row `r % rows` of the bias.
    parts: int = 1  # The repeats are shared out among this many copies of its gradient,
    part_stride: int = 0  # which lie this many bytes apart.


@record
class _Plan(NamedTuple):
    """A task takes one slice of the bias's rows through one part of their repeats."""

    grid: Grid
    sharing: Sharing
    slices: int
    past_cache: int


def _plan(grid: Grid, sharing: Sharing, width: int, threads: int) -> _Plan:
    shares = pieces(sharing.parts, threads)
    # Without repeats there is nothing to keep in cache, and a few slices even out the load.
    cuts = 1 + sharing.rows * width // (shares * _SLICE) if sharing.rows < grid.rows else 4
    return _Plan(grid, sharing, min(sharing.rows, shares * cuts), grid.rows * width >= _PAST_CACHE)


@inline
def _turns(plan: _Plan, task: int) -> int:
    first, end = share(plan.grid.rows // plan.sharing.rows, task // plan.slices, plan.sharing.parts)
    return end - first


@inline
def _rows(plan: _Plan, task: int, turn: int) -> tuple[int, int]:
    """Return the range of the grid's rows that a task takes in one of its turns."""
    sharing, piece = plan.sharing, task % plan.slices
    first, last = share(plan.grid.rows // sharing.rows, task // plan.slices, sharing.parts)
    # Neighbouring slices start on different repeats. In step, they would fault in the same pages.
    repeat = first + (turn + (last - first) // 2 * piece) % (last - first)
    begin, end = share(sharing.rows, piece, plan.slices)
    return repeat * sharing.rows + begin, repeat * sharing.rows + end


def forward(
    grid: Grid,
    x: View,
    mask: View,
    bias: View,
    y: View,
    sharing: Sharing,
    scale: float,
    threads: int,
) -> None:
    """Fill `y`."""
    job = _Forward(_plan(grid, sharing, y.length, threads), x, mask, bias, y, scale)
    _forward.run(job, tasks=job.plan.slices, threads=threads, scratch=pad(y.length) + LANES)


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
    job = _Backward(_plan(grid, sharing, y.length, threads), dy, y, dx, dbias, scale)
    tasks = job.plan.slices * sharing.parts
    _backward.run(job, tasks=tasks, threads=threads, scratch=pad(y.length) + LANES)


@record
class _Forward(NamedTuple):
    plan: _Plan
    x: View
    mask: View
    bias: View
    y: View
    scale: float


@Tasks
def _forward(job: _Forward, task: int, scores: Floats) -> None:
    width = job.y.length
    for turn in range(_turns(job.plan, task)):
        begin, end = _rows(job.plan, task, turn)
        for row in range(begin, end):
            a, b, c = position(job.plan.grid, row)
            x, y = row_of(job.x, a, b, c), row_of(job.y, a, b, c)
            mask, bias = row_of(job.mask, a, b, c), row_of(job.bias, a, b, c)

            prefetch(y, width - 1)  # The one line that a streamed row may share with the next.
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
            stream_row(y, width, scores, norm, job.plan.past_cache != 0)
    finish_streams()


@record
class _Backward(NamedTuple):
    plan: _Plan
    dy: View
    y: View
    dx: View
    dbias: View
    scale: float


@Tasks
def _backward(job: _Backward, task: int, gradients: Floats) -> None:
    width, part = job.y.length, task // job.plan.slices
    for turn in range(_turns(job.plan, task)):
        begin, end = _rows(job.plan, task, turn)
        for row in range(begin, end):
            a, b, c = position(job.plan.grid, row)
            y, dy, dx = row_of(job.y, a, b, c), row_of(job.dy, a, b, c), row_of(job.dx, a, b, c)

            prefetch(dx, width - 1)
            total = splat(0.0)
            for j in range(0, width, LANES):
                total = fma(read(y, j), read(dy, j), total)

            mean = sum_across(total)
            next_y, next_dy = row_of(job.y, a, b, c + 1), row_of(job.dy, a, b, c + 1)
            for j in range(0, width, LANES):
                prefetch(next_y, j)
                prefetch(next_dy, j)
                gradients[j] = read(y, j) * (read(dy, j) - mean)

            if job.dx.storage:
                stream_row(dx, width, gradients, splat(job.scale), job.plan.past_cache != 0)
            if job.dbias.storage:
                offset = part * job.plan.sharing.part_stride
                add_to_row(job.dbias, offset, a, b, c, gradients, 0, width)
    finish_streams()
