"""Divides the rows of a grid among tasks, and splits the rows if there are too few."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from opspec_cpu.arrays import Array, data_address, empty, empty_in_order, memory_order
from opspec_cpu.simd.compiler import inline
from opspec_cpu.simd.grid import Grid, grids, quotient
from opspec_cpu.simd.record import record
from opspec_cpu.simd.storage import ABSENT, STORAGE, View
from opspec_cpu.simd.threads import Tasks, thread_count

CUT = 64  # Rows are cut at multiples of this, so that no two tasks write to one cache line.
_STREAMING_SIZE = 1 << 22
_TASKS_PER_THREAD = 4  # So that a thread which starts late does not hold the others up.
_ONE_ROW = Grid(1, 1, 1)


@record
class Tiling(NamedTuple):
    """Each task takes one of the `cuts` pieces of each row in one of the `bands`."""

    grid: Grid
    length: int
    bands: int
    cuts: int
    threads: int
    streaming: bool

    @property
    def tasks(self) -> int:
        return self.bands * self.cuts

    def run(self, kernel: Tasks[Any], job: tuple[Any, ...], scratch: int = 0) -> None:
        kernel.run(job, tasks=self.tasks, threads=self.threads, scratch=scratch)


def task_count(threads: int) -> int:
    """Return how many equal tasks to give `threads`."""
    return 1 if threads == 1 else _TASKS_PER_THREAD * threads


def is_large(size: int) -> bool:
    """Whether no cache would still hold a result of so many elements when it is read."""
    return size >= _STREAMING_SIZE


def streams_rows(result: Array | None) -> bool:
    """Whether to use non-temporal stores in each row, from its first cache line boundary on."""
    if result is None or result.dtype != np.float32:
        return False
    return is_large(result.size) and result.shape[-1] >= 256


def tiled(grid: Grid, result: View, cycles: float, *, whole_rows: bool = False) -> Tiling:
    """Plan the writing of `result`, at a cost of about `cycles` an element."""
    size = grid.rows * result.length
    threads = thread_count(int(size * cycles) + 30 * grid.rows)
    tasks = task_count(threads)
    bands = min(grid.rows, tasks)
    cuts = 1 if whole_rows else -(-tasks // bands)
    on_lines = (result.address | result.stride0 | result.stride1 | result.stride2) % 64 == 0
    return Tiling(grid, result.length, bands, cuts, threads, on_lines and is_large(size))


@inline
def tile(tiling: Tiling, task: int) -> tuple[int, int, int, int]:
    """Return a task's range of rows, and then its range of columns."""
    band = quotient(task, tiling.cuts)
    width = quotient(tiling.length + tiling.cuts * CUT - 1, tiling.cuts * CUT) * CUT
    begin = (task - band * tiling.cuts) * width
    end = begin + width if begin + width < tiling.length else tiling.length
    rows, bands = tiling.grid.rows, tiling.bands
    return quotient(rows * band, bands), quotient(rows * (band + 1), bands), begin, end


def result_like(x: Array, dtype: DTypeLike | None = None) -> Array:
    """Return an array whose axes lie in memory as those of `x` do, so one walk suits both."""
    if x.flags.c_contiguous:
        return empty(x.shape, dtype or x.dtype)
    return empty_in_order(x.shape, dtype or x.dtype, memory_order(x))


def element_grids(arrays: Sequence[Array | None], like: Array) -> Iterable[tuple[Grid, list[View]]]:
    """Cover arrays of one shape in the memory order of `like`, with rows as long as can be."""
    present = [array for array in arrays if array is not None]
    if like.size == 0:
        return []
    if all(array.flags.c_contiguous for array in present):
        return [(_ONE_ROW, [ABSENT if array is None else _flat(array) for array in arrays])]
    *order, along = (axis for axis in memory_order(like) if like.shape[axis] > 1)
    shape = list(like.shape)
    while order and all(x.strides[order[-1]] == shape[along] * x.strides[along] for x in present):
        shape[along] *= shape[order.pop()]
    return grids(arrays, tuple(shape), [*order, along])


def _flat(array: Array) -> View:
    return View(STORAGE[array.dtype], data_address(array), array.size, 0, 0, 0, array.itemsize)
