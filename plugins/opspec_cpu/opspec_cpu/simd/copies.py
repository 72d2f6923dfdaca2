"""Whole rows, moved between the caller's arrays and scratch memory."""

from opspec_cpu.simd.compiler import inline, routine
from opspec_cpu.simd.storage import (
    Row,
    View,
    first_streamable,
    moved,
    read,
    row_of,
    stream,
    write,
    write_lanes,
)
from opspec_cpu.simd.target import LANES
from opspec_cpu.simd.vector import Floats, Vector, splat, sum_across


@routine
def read_row(target: Floats, array: View, i: int, j: int, k: int, scale: float) -> None:
    """Copy `array[i, j, k, :] * scale` to scratch memory, padded with zeros to whole vectors."""
    row = row_of(array, i, j, k)
    for start in range(0, array.length, LANES):
        target[start] = read(row, start) * scale


@routine
def write_row(array: View, i: int, j: int, k: int, source: Floats, scale: float) -> None:
    """Set `array[i, j, k, :]` to `source * scale`."""
    row = row_of(array, i, j, k)
    for start in range(0, array.length, LANES):
        write(row, start, source[start] * scale)


@inline
def stream_row(row: Row, length: int, source: Floats, scale: Vector, past_cache: bool) -> None:
    """Set `row` to `source * scale`. `source` is read up to a vector past the row's end.

    An output too large for the cache is best written `past_cache`, which saves reading it first.
    The task must then end with `finish_streams`.
    """
    begin = first_streamable(row) if past_cache else length
    end = length - (length - begin) % 16  # Whole lines.
    if begin == length:
        for start in range(0, length, LANES):
            write(row, start, source[start] * scale)
        return
    for start in range(0, begin, LANES):
        write_lanes(row, start, min(begin - start, LANES), source[start] * scale)
    for start in range(begin, end, LANES):
        stream(row, start, source[start] * scale)
    for start in range(end, length, LANES):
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
