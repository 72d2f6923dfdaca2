"""Copies of the caller's rows in scratch memory: float32, dense and padded with zeros.

Each copy also prefetches a row that is needed soon. In a (batch, length, heads, depth) array
every row is on another page, where the processor's own prefetching does not follow.
"""

from opspec_cpu.ops.attention.scores import ROWS, Scores, locate
from opspec_cpu.simd import formats
from opspec_cpu.simd.compiler import inline, primitive, routine
from opspec_cpu.simd.grid import index_at, quotient
from opspec_cpu.simd.matrix import Matrix, corner, transpose_square
from opspec_cpu.simd.storage import (
    FLOAT8_E4M3,
    Row,
    View,
    prefetch_far,
    read,
    read_bytes,
    row_of,
)
from opspec_cpu.simd.target import LANES
from opspec_cpu.simd.vector import Floats, Vector, Words, fill, padded, splat_word, where

KEYS_AHEAD = 16


@inline
def _copy(target: Floats, row: Row, upcoming: Row, length: int, scale: float) -> None:
    for d in range(0, length, LANES):
        prefetch_far(upcoming, d)
        target[d] = read(row, d) * scale


@routine
def pack_queries(
    target: Matrix,
    array: View,
    s: Scores,
    batch: int,
    kv_head: int,
    top: int,
    rows: int,
    scale: float,
) -> None:
    """Copy a tile's rows of `q`, or of an array laid out like it, times `scale`."""
    ahead = max(ROWS // s.group, 1)
    for i in range(rows):
        head, query = locate(s, kv_head, top + i)
        row, upcoming = row_of(array, batch, head, query), row_of(array, batch, head, query + ahead)
        _copy(target[i], row, upcoming, array.length, scale)


@primitive
def _widen_float8(codes: Words, storage: int) -> Vector:
    is_e4m3 = splat_word(storage) == FLOAT8_E4M3
    return where(is_e4m3, formats.from_float8_e4m3(codes), formats.from_float8_e5m2(codes))


@inline
def key_row(array: View, s: Scores, batch: int, kv_head: int, key: int) -> Row:
    if not s.pages.storage:
        return row_of(array, batch, kv_head, key)
    key = min(key, s.keys - 1)  # The table may end here.
    entry = quotient(key, array.size1)
    # In a graph nothing has checked the table, and it must lead to no read outside the pool.
    page = min(max(index_at(s.pages, batch, entry), 0), array.size0 - 1)
    return row_of(array, page, key - entry * array.size1, kv_head)


@routine
def pack_keys(
    target: Matrix, array: View, s: Scores, batch: int, kv_head: int, begin: int, end: int
) -> None:
    """Copy rows `begin:end` of `k` or `v`, padded to whole vectors both ways."""
    for key in range(begin, end):
        row, line = key_row(array, s, batch, kv_head, key), target[key - begin]
        upcoming = key_row(array, s, batch, kv_head, key + KEYS_AHEAD)
        if (array.storage & 7) > 1:  # Not fp8.
            _copy(line, row, upcoming, array.length, 1.0)
            continue
        for d in range(0, array.length, LANES):
            prefetch_far(upcoming, d)
            line[d] = _widen_float8(read_bytes(row, d), array.storage)
    for i in range(end - begin, padded(end - begin)):
        fill(target[i], array.length, 0.0)


@routine
def pack_transposed(
    target: Matrix,
    strip: Matrix,
    array: View,
    s: Scores,
    batch: int,
    kv_head: int,
    begin: int,
    end: int,
) -> None:
    """Copy rows `begin:end` of `k` or `v` into columns, through a `strip` of `LANES` rows."""
    for key in range(begin, end, LANES):
        pack_keys(strip, array, s, batch, kv_head, key, min(key + LANES, end))
        for d in range(0, array.length, LANES):
            transpose_square(corner(target, d, key - begin), corner(strip, 0, d))
