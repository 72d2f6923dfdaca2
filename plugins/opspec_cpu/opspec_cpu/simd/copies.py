"""Whole rows, moved between the caller's arrays and scratch memory."""

from opspec_cpu.simd.compiler import routine
from opspec_cpu.simd.storage import View, read, row_of, write
from opspec_cpu.simd.target import LANES
from opspec_cpu.simd.vector import Floats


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
