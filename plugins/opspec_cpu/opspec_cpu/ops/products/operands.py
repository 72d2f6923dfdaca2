"""A factor of a matrix product: an array of floats, or of codes with their scales."""

from typing import Any, NamedTuple

from opspec_cpu.host import Tensor
from opspec_cpu.simd.compiler import inline, primitive, routine
from opspec_cpu.simd.copies import load_block
from opspec_cpu.simd.matrix import Matrix
from opspec_cpu.simd.record import record
from opspec_cpu.simd.storage import (
    BYTES,
    Given,
    moved,
    part,
    prefetch_far,
    read,
    read_bytes,
    row_of,
)
from opspec_cpu.simd.target import LANES
from opspec_cpu.simd.vector import Floats, Vector, Words, fma, padded, splat, to_floats

_AHEAD = 8  # Rows of codes.


@record
class Operand(NamedTuple):
    values: Given
    scales: Given = None
    zeros: Given = None
    bits: int = 0  # Of a code, or 0 for floats.
    group_size: int = 0


def floats(values: Tensor) -> tuple[Any, ...]:
    """`Operand(values)` as a plain tuple, which is several times quicker to make."""
    return values, None, None, 0, 0


@primitive
def _bits_of(codes: Words, shift: int, mask: int) -> Vector:
    return to_floats((codes >> shift) & mask)


@routine
def load_scales(target: Floats, operand: Operand, group: int, left: int, columns: int) -> None:
    """Set one row of factors and one of offsets, so that a weight is `code * factor + offset`."""
    scales = part(row_of(operand.scales, 0, 0, group), left, left + columns)
    zeros = part(row_of(operand.zeros, 0, 0, group), left, left + columns)
    for j in range(0, columns, LANES):
        prefetch_far(moved(scales, operand.scales.stride2), j)
        if not operand.zeros.storage:
            zero = splat(1 << (operand.bits - 1))
        elif operand.zeros.storage == BYTES:
            zero = to_floats(read_bytes(zeros, j))
        else:
            zero = read(zeros, j)
        target[j] = scale = read(scales, j)
        target[padded(columns) + j] = zero * scale * -1.0


@inline
def _decode(
    target: Matrix, operand: Operand, top: int, rows: int, left: int, columns: int, spare: Floats
) -> None:
    is_packed, offsets = int(operand.bits == 4), spare + padded(columns)
    for row in range(top, top + rows):
        if row == top or row % operand.group_size == 0:
            load_scales(spare, operand, row // operand.group_size, left, columns)
        codes = part(row_of(operand.values, 0, 0, row >> is_packed), left, left + columns)
        shift, mask, line = 4 * (row & is_packed), (1 << operand.bits) - 1, target[row - top]
        for j in range(0, columns, LANES):
            prefetch_far(moved(codes, _AHEAD * operand.values.stride2), j)
            line[j] = fma(_bits_of(read_bytes(codes, j), shift, mask), spare[j], offsets[j])


@routine
def load_operand(
    target: Matrix, operand: Operand, top: int, rows: int, left: int, columns: int, spare: Floats
) -> None:
    """`load_block`, of floats or of decoded weights. `spare` has room for two of its rows."""
    if operand.bits:
        _decode(target, operand, top, rows, left, columns, spare)
    else:
        load_block(target, operand.values, top, rows, left, columns)
