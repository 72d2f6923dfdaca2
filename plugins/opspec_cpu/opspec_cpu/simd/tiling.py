"""Divides the rows of a job's arrays among tasks, and splits the rows if there are too few."""

from typing import NamedTuple

from opspec_cpu.simd.compiler import NUMBA_TYPES, inline, routine, shared
from opspec_cpu.simd.grid import Grid, ceil_quotient, quotient
from opspec_cpu.simd.memory import integer_at, set_integer_at
from opspec_cpu.simd.record import record
from opspec_cpu.simd.storage import FLOAT32, SIZES, STRIDES, View
from opspec_cpu.simd.target import LANES
from opspec_cpu.simd.threads import JOB, RESULT, set_plan, threads_for
from opspec_cpu.simd.vector import padded

CUT = 64  # Rows are cut at multiples of this, so that no two tasks write to one cache line.
STREAMING_SIZE = 1 << 22  # No cache would still hold a result of so many elements when it is read.
_TASKS_PER_THREAD = 4  # So that a thread which starts late does not hold the others up.


@record
class Tiling(NamedTuple):
    """Each task takes one of the `cuts` pieces of each row in one of the `bands`."""

    grid: Grid
    length: int
    bands: int
    cuts: int
    streaming: bool  # Whether to use non-temporal stores in all of each row,
    streaming_rows: bool  # or from each row's first cache line boundary on.


@record
class Rule(NamedTuple):
    """How a kernel's jobs are tiled. The first `View` that is present has the shape to cover."""

    cycles: int = 0  # For 16 elements.
    whole_rows: bool = False
    any_order: bool = False  # Whether all arrays have one shape, and the axes mean nothing.
    scratch_rows: int = 0  # Each is a row's length in whole vectors, and one vector more.
    views: int = 0


_VIEW, _FIRST_VIEW = 8 * NUMBA_TYPES[View].words, JOB + 8 * NUMBA_TYPES[Tiling].words


@shared
def task_count(threads: int) -> int:
    """Return how many equal tasks to give `threads`."""
    return 1 if threads == 1 else _TASKS_PER_THREAD * threads


@inline
def tile(tiling: Tiling, task: int) -> tuple[int, int, int, int]:
    """Return a task's range of rows, and then its range of columns."""
    band = quotient(task, tiling.cuts)
    width = ceil_quotient(tiling.length, tiling.cuts * CUT) * CUT
    begin = (task - band * tiling.cuts) * width
    end = begin + width if begin + width < tiling.length else tiling.length
    rows, bands = tiling.grid.rows, tiling.bands
    return quotient(rows * band, bands), quotient(rows * (band + 1), bands), begin, end


@inline
def _size(view: int, axis: int) -> int:
    return integer_at(view + SIZES + 8 * axis)


@inline
def _stride(view: int, axis: int) -> int:
    return integer_at(view + STRIDES + 8 * axis)


@inline
def _set_axis(view: int, axis: int, size: int, stride: int) -> None:
    set_integer_at(view + SIZES + 8 * axis, size)
    set_integer_at(view + STRIDES + 8 * axis, stride)


@routine
def _sort_axes(first: int, end: int) -> None:
    """Order the axes of the views from `first` to `end` as those of the first lie in memory."""
    for turn in range(9):
        axis = turn % 3
        is_inner = _size(first, axis) > 1 and _stride(first, axis) < _stride(first, axis + 1)
        if is_inner or _size(first, axis + 1) == 1:
            for view in range(first, end, _VIEW):
                size, stride = _size(view, axis), _stride(view, axis)
                _set_axis(view, axis, _size(view, axis + 1), _stride(view, axis + 1))
                _set_axis(view, axis + 1, size, stride)


@routine
def _lengthen_rows(first: int, end: int) -> None:
    """Merge into the rows each axis that every view steps through evenly."""
    for axis in range(2, -1, -1):
        for view in range(first, end, _VIEW):
            if _stride(view, axis) != _size(view, 3) * _stride(view, 3):
                return
        for view in range(first, end, _VIEW):
            _set_axis(view, 3, _size(view, axis) * _size(view, 3), _stride(view, 3))
            _set_axis(view, axis, 1, 0)


@routine
def plan_tiles(rule: Rule, frame: int) -> None:
    """Fill in the job's tiling, and the frame's counts of tasks, threads and scratch floats."""
    first = frame + _FIRST_VIEW
    end = first + rule.views * _VIEW
    while not integer_at(first):
        first += _VIEW
    if rule.any_order:
        _sort_axes(first, end)
        _lengthen_rows(first, end)
    rows, length = _size(first, 0) * _size(first, 1) * _size(first, 2), _size(first, 3)
    threads = threads_for(frame, (rows * length * rule.cycles >> 4) + 30 * rows)
    tasks = task_count(threads)
    bands = min(rows, tasks) if length else 0
    cuts = 1 if rule.whole_rows or not bands else ceil_quotient(tasks, bands)
    starts = integer_at(first + 8) | _stride(first, 0) | _stride(first, 1) | _stride(first, 2)
    is_large = rows * length >= STREAMING_SIZE and integer_at(first) == FLOAT32
    streaming, streaming_rows = is_large and not starts & 63, is_large and length >= 256

    grid = rows, _size(first, 1), _size(first, 2)
    tiling = (*grid, length, bands, cuts, int(streaming), int(streaming_rows))
    set_plan(frame, bands * cuts, threads, rule.scratch_rows * (padded(length) + LANES), tiling)
    set_integer_at(frame + RESULT, bands * cuts)
