"""Whole rows and blocks, moved between the caller's arrays and scratch memory."""

from opspec_cpu.simd.compiler import inline, routine
from opspec_cpu.simd.grid import row_at, unravel
from opspec_cpu.simd.matrix import Matrix, corner, matrix, transpose_square
from opspec_cpu.simd.memory import stack_words
from opspec_cpu.simd.storage import (
    Row,
    View,
    column_of,
    moved,
    part,
    prefetch_far,
    read,
    row_of,
    write,
)
from opspec_cpu.simd.target import LANES
from opspec_cpu.simd.vector import Floats, fill, first_lanes, floats_at, splat, sum_across, where

_AHEAD = 8  # Rows. Each may be on another page, where the processor's prefetching does not follow.


@routine
def widen_row(target: Floats, array: View, length: int, default: float, offset: float) -> None:
    """Copy a 1-d array, or `default` if it is absent, plus `offset`. A vector of zeros follows."""
    row = row_of(array, 0, 0, 0)
    for j in range(0, length, LANES):
        value = read(row, j) if array.storage else splat(default)
        target[j] = where(first_lanes(length - j), value + offset, splat(0.0))
    target[length] = splat(0.0)


@routine
def write_row(array: View, i: int, j: int, k: int, source: Floats, scale: float) -> None:
    """Set `array[i, j, k, :]` to `source * scale`."""
    row = row_of(array, i, j, k)
    for start in range(0, array.length, LANES):
        write(row, start, source[start] * scale)


@routine
def add_to_row(
    array: View, offset: int, i: int, j: int, k: int, source: Floats, begin: int, end: int
) -> None:
    """Add `source` to `array[i, j, k, begin:end]`, in the copy that lies `offset` bytes on.

    A row that is one broadcast element gets the sum. `source` is zero past the row's end.
    """
    row = moved(row_of(array, i, j, k), offset)
    if array.step != 0:
        for start in range(begin, end, LANES):
            write(row, start, read(row, start) + source[start - begin])
        return
    total = splat(0.0)
    for start in range(0, end - begin, LANES):
        total += source[start]
    write(row, 0, read(row, 0) + sum_across(total))


@inline
def _lies_by_columns(array: View, top: int, rows: int) -> bool:
    """Whether these rows are in one matrix, whose columns are dense."""
    if array.stride2 != (array.storage & 7) or array.step == array.stride2 or rows < 2:
        return False
    return top % array.size2 + rows <= array.size2


@inline
def _column(array: View, top: int, rows: int, index: int) -> Row:
    i, j, start = unravel(top, array.size1, array.size2)
    return part(column_of(array, i, j, index), start, start + rows)


@routine
def load_block(target: Matrix, array: View, top: int, rows: int, left: int, columns: int) -> None:
    """Copy a block of `array`, whose rows count through its first three axes, in either layout.

    Each row is padded with zeros to whole vectors. `target` has room for `padded(rows)` rows.
    """
    if not _lies_by_columns(array, top, rows):
        for i in range(rows):
            row = part(row_at(array, top + i), left, left + columns)
            upcoming, line = moved(row, _AHEAD * array.stride2), target[i]
            for j in range(0, columns, LANES):
                prefetch_far(upcoming, j)
                line[j] = read(row, j)
        return
    square, first = matrix(floats_at(stack_words()), LANES), _column(array, top, rows, left)
    for j in range(0, columns, LANES):
        count = min(LANES, columns - j)
        fill(square[count], (LANES - count) * LANES, 0.0)
        for i in range(0, rows, LANES):
            for lane in range(count):
                column = moved(first, (j + lane) * array.step)
                prefetch_far(moved(column, LANES * array.step), i)
                square[lane][0] = read(column, i)
            transpose_square(corner(target, i, j), square)


@routine
def store_block(array: View, top: int, rows: int, left: int, columns: int, source: Matrix) -> None:
    """The inverse of `load_block`."""
    if not _lies_by_columns(array, top, rows):
        for i in range(rows):
            row, line = part(row_at(array, top + i), left, left + columns), source[i]
            for j in range(0, columns, LANES):
                write(row, j, line[j])
        return
    square, first = matrix(floats_at(stack_words()), LANES), _column(array, top, rows, left)
    for j in range(0, columns, LANES):
        for i in range(0, rows, LANES):
            transpose_square(square, corner(source, i, j))
            for lane in range(min(LANES, columns - j)):
                write(moved(first, (j + lane) * array.step), i, square[lane][0])
