"""Whole rows, moved from scratch memory to the caller's arrays."""

from opspec_cpu.simd.compiler import routine
from opspec_cpu.simd.storage import View, moved, read, row_of, write
from opspec_cpu.simd.target import LANES
from opspec_cpu.simd.vector import Floats, splat, sum_across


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
