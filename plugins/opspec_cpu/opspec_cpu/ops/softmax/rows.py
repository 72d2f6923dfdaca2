"""Softmax, vectorised along its axis.

Each row crosses the memory bus once. The passes are software-pipelined over consecutive rows.
Where all arrays are plain (dense float32), the passes are fused in one loop, so that reading,
arithmetic and writing overlap. General loops handle the rest of each row, and other layouts.
"""

import math
from typing import NamedTuple

from opspec_cpu.ops.softmax.plan import START, BiasReuse, Plan, advance, make_plan, row_count
from opspec_cpu.simd.compiler import inline, shared
from opspec_cpu.simd.functions import add_mask, exp, reciprocal_or_zero, shift_for
from opspec_cpu.simd.grid import Grid, position
from opspec_cpu.simd.launch import Tasks, planned
from opspec_cpu.simd.record import record
from opspec_cpu.simd.storage import (
    FLOAT32,
    Row,
    View,
    first_streamable,
    floats_of,
    moved,
    part,
    prefetch,
    prefetch_far,
    read,
    row_of,
    store_fence,
    stream,
    write,
    write_lanes,
    write_result,
)
from opspec_cpu.simd.target import LANES
from opspec_cpu.simd.threads import set_plan, threads_for
from opspec_cpu.simd.vector import (
    Floats,
    Vector,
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

_STREAMING_SIZE = 1 << 23  # Elements of an output that no cache would still hold when it is read.
_AHEAD = 1024  # How many elements ahead memory is fetched. Past a row's end lies the next row.
_LINE = 16  # Floats in a cache line.
_GROUP = 4 * LANES  # Enough vectors to hide the latency of `exp`, and a whole number of lines.


def forward(
    grid: Grid,
    x: View,
    mask: View,
    bias: View,
    y: View,
    reuse: BiasReuse,
    scale: float,
    threads: int,
) -> None:
    """Fill `y`."""
    plan = make_plan(grid, reuse, y.length, threads)
    job = _Forward(plan, x, mask, bias, y, scale, _streams(grid, y))
    _forward.run(job, tasks=plan.slices, threads=threads, scratch=2 * pad(y.length) + LANES)


def backward(
    grid: Grid,
    dy: View,
    y: View,
    dx: View,
    dbias: View,
    reuse: BiasReuse,
    scale: float,
    threads: int,
) -> None:
    """Fill `dx` and add to `dbias`. Either may be absent."""
    plan = make_plan(grid, reuse, y.length, threads)
    plain = all(map(_is_plain, (dy, y, dx, dbias)))
    job = _Backward(plan, dy, y, dx, dbias, scale, plain, _streams(grid, dx))
    _backward.run(job, tasks=plan.slices * reuse.parts, threads=threads)


@shared
def _is_plain(array: View) -> bool:
    return not array.storage or (array.storage == FLOAT32 and array.step == 4)


def _streams(grid: Grid, output: View) -> bool:
    is_large = output.length >= _GROUP and grid.rows * output.length >= _STREAMING_SIZE
    return is_large and _is_plain(output)


@inline
def _whole_lines(row: Row, width: int, streaming: bool) -> tuple[int, int]:
    """Return the range of a row that gets non-temporal stores."""
    if not streaming:
        return 0, 0
    begin = first_streamable(row)
    return begin, begin + ((width - begin) & -_LINE)


@inline
def _put(row: Row, start: int, value: Vector, streaming: bool) -> None:
    """Store a whole vector in a plain row."""
    if streaming:
        stream(row, start, value)
    else:
        floats_of(row)[start] = value


@record
class _Forward(NamedTuple):
    plan: Plan
    x: View
    mask: View
    bias: View
    y: View
    scale: float
    streaming: bool


@inline
def _score(
    job: _Forward, x: Row, mask: Row, bias: Row, scale: Vector, j: int, plain: bool
) -> Vector:
    score = (floats_of(x)[j] if plain else read(x, j)) * scale
    if job.bias.storage:
        score += floats_of(bias)[j] if plain else read(bias, j)
    if job.mask.storage:
        score = add_mask(score, floats_of(mask)[j] if plain else read(mask, j))
    if not plain and job.y.length - j < LANES:
        score = where(first_lanes(job.y.length - j), score, splat(-math.inf))
    return score


def _forward_rows(job: _Forward, task: int, weights: Floats) -> None:
    """Step `n` computes the scores of row `n`, exponentiates row `n - 1` and writes `n - 2`."""
    plan, width, scale = job.plan, job.y.length, splat(job.scale)
    count, cursor = row_count(plan, task), START
    scores = weights + (padded(width) + LANES if count > 1 else 0)
    shift = norm = splat(0.0)
    plain = _is_plain(job.x) and _is_plain(job.y)
    plain &= _is_plain(job.mask) and _is_plain(job.bias)
    y = next_y = row_of(job.y, 0, 0, 0)
    for step in range(count + 2):
        cursor = advance(plan, task, cursor) if step < count else cursor
        a, b, c = position(plan.grid, cursor[1])
        x, mask, bias = row_of(job.x, a, b, c), row_of(job.mask, a, b, c), row_of(job.bias, a, b, c)
        mask, bias = part(mask, 0, width), part(bias, 0, width)  # They may broadcast along the row.
        peak, total = splat(-math.inf), splat(0.0)

        prefetch(next_y, width - 1)  # The one line that a streamed row may share with the next.
        begin, end = _whole_lines(y, width, job.streaming and step > 1)
        for j in range(0, begin, LANES):
            write_lanes(y, j, min(begin - j, LANES), weights[j] * norm)

        done = (width - begin) & -_GROUP if plain and 1 < step < count else 0
        for j in range(0, done, _GROUP):
            for i in range(0, _GROUP, LANES):
                _put(y, begin + j + i, weights[begin + j + i] * norm, job.streaming)
            for i in range(0, _GROUP, LANES):
                weight = exp(scores[j + i] - shift)
                weights[j + i], total = weight, total + weight
            for i in range(0, _GROUP, LANES):
                prefetch_far(x, j + i + _AHEAD)
                score = _score(job, x, mask, bias, scale, j + i, True)
                scores[j + i], peak = score, larger(score, peak)

        if step > 1:
            for j in range(begin + done, width, LANES):
                write_result(y, j, weights[j] * norm, j < end)
        if 0 < step <= count:
            for j in range(done, width, LANES):
                prefetch_far(x, j + _AHEAD)
                weight = exp(scores[j] - shift)
                weights[j], total = weight, total + weight
        if step < count:
            for j in range(done, width, LANES):
                score = _score(job, x, mask, bias, scale, j, False)
                scores[j], peak = score, larger(score, peak)  # It skips a NaN; the total will not.

        shift, norm = shift_for(max_across(peak)), reciprocal_or_zero(sum_across(total))
        y, next_y = next_y, row_of(job.y, a, b, c)
    store_fence()


def _plan_in_order(job: _Forward, frame: int) -> None:
    y = job.y
    rows = y.size0 * y.size1 * y.size2 if y.length else 0
    threads = threads_for(frame, rows * (y.length + 100))
    grid, reuse, slices = (rows, y.size1, y.size2), (rows, 1, 0), threads if rows else 0
    set_plan(frame, slices, threads, 2 * padded(y.length) + LANES, (*grid, *reuse, slices))


_forward = Tasks(_forward_rows)
forward_in_order = planned(_plan_in_order)(_forward_rows)
"""`forward` for small arrays of up to four axes, on their rows as they come."""


@record
class _Backward(NamedTuple):
    plan: Plan
    dy: View
    y: View
    dx: View
    dbias: View
    scale: float
    plain: bool
    streaming: bool


@inline
def _add_to_dbias(job: _Backward, dbias: Row, j: int, gradient: Vector) -> None:
    if job.dbias.step:
        write(dbias, j, read(dbias, j) + gradient)
    elif job.dbias.storage:  # One element serves the whole row.
        write(dbias, 0, read(dbias, 0) + sum_across(gradient))


@Tasks
def _backward(job: _Backward, task: int, _: Floats) -> None:
    """Each step finds one row's mean of `dy`, and the gradients of the row before."""
    plan, width, scale = job.plan, job.y.length, splat(job.scale)
    offset = task // plan.slices * plan.reuse.part_stride
    count, cursor = row_count(plan, task), START
    mean = zero = splat(0.0)
    a = b = c = 0
    for step in range(count + 1):
        y, dy, dx = row_of(job.y, a, b, c), row_of(job.dy, a, b, c), row_of(job.dx, a, b, c)
        dbias = moved(row_of(job.dbias, a, b, c), offset)
        cursor = advance(plan, task, cursor) if step < count else cursor
        a, b, c = position(plan.grid, cursor[1])
        next_y, next_dy, total = row_of(job.y, a, b, c), row_of(job.dy, a, b, c), zero

        prefetch(row_of(job.dx, a, b, c), width - 1)
        begin, end = _whole_lines(dx, width, job.streaming and step > 0)
        for j in range(0, begin, LANES):
            gradient = read(y, j) * (read(dy, j) - mean)
            write_lanes(dx, j, min(begin - j, LANES), gradient * scale)
            _add_to_dbias(job, dbias, j, where(first_lanes(begin - j), gradient, zero))

        done = (width - begin) & -_LINE if job.plain and 0 < step < count else 0
        for j in range(0, done, LANES):
            gradient = floats_of(y)[begin + j] * (floats_of(dy)[begin + j] - mean)
            if job.dx.storage:
                _put(dx, begin + j, gradient * scale, job.streaming)
            if job.dbias.storage:
                floats_of(dbias)[begin + j] += gradient
            prefetch_far(next_y, j + _AHEAD)
            prefetch_far(next_dy, j + _AHEAD)
            total = fma(floats_of(next_y)[j], floats_of(next_dy)[j], total)

        if step > 0:
            for j in range(begin + done, width, LANES):
                gradient = read(y, j) * (read(dy, j) - mean)
                if job.dx.storage:
                    write_result(dx, j, gradient * scale, j < end)
                _add_to_dbias(job, dbias, j, gradient)
        if step < count:
            for j in range(done, width, LANES):
                prefetch_far(next_y, j + _AHEAD)
                prefetch_far(next_dy, j + _AHEAD)
                total = fma(read(next_y, j), read(next_dy, j), total)
        mean = sum_across(total)
    store_fence()
