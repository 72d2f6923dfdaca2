"""Products of a few rows with a weight that is read where it lies, once, and never copied.

The time is that of reading the weight from memory. So each loop is emitted for each format, has no
branch, and prefetches what the next call will read: past the caches, if it `is_fleeting`.
"""

from collections.abc import Iterator
from typing import Any

from llvmlite import ir

from opspec_cpu.private_api import alloca_value, for_range, for_range_slice
from opspec_cpu.simd.compiler import (
    INT64,
    Value,
    builder,
    inline,
    integer,
    primitive,
    routine,
    switch,
)
from opspec_cpu.simd.grid import ceil_quotient, quotient
from opspec_cpu.simd.matrix import Matrix, corner, sums_across
from opspec_cpu.simd.storage import (
    BFLOAT16,
    BYTES,
    FLOAT16,
    FLOAT32,
    load_dense,
    load_dense_bytes,
    prefetch_at,
)
from opspec_cpu.simd.target import LANES, PREFETCHES_PAST_CACHE, REGISTERS
from opspec_cpu.simd.vector import Floats, Vector, first_lanes, fma, splat, to_floats, where

NIBBLES = 32 + 1  # A storage code of this module's, for two 4-bit codes in a byte.
DOT_COLUMNS, DOT_ROWS = 4, 3 if REGISTERS == 16 else 4
_LINE = 64  # Bytes.
STRIP_ROWS, STRIP_WIDTH = REGISTERS // 4, 2 * LANES
_FLEETING = (0, 1) if PREFETCHES_PAST_CACHE else (0,)


class _Prefetch(Value):
    """Streams that take turns. Its fields are the first's start, the bytes to the next, the bytes
    in a step of each, and whether their lines are fleeting."""

    llvm_type = ir.LiteralStructType([INT64] * 4)

    def hints(self) -> Iterator[int]:
        """Emit a branch for each kind of prefetch, which is quicker than one inside the loop."""
        return switch(self.fields()[3], *_FLEETING)

    def emit(self, stream: Any, step: Any, byte: int, hint: int) -> None:
        start, across, pace, _ = self.fields()
        prefetch_at(_offset(_offset(_offset(start, step, pace), stream, across), byte, 1), hint)


@primitive
def _prefetch(start: int, across: int, pace: int, is_fleeting: int) -> _Prefetch:
    return _Prefetch.of(start, across, pace, is_fleeting)


@inline
def _is_one_stream(pitch: int, length: int) -> bool:
    """Short rows that lie end to end are fetched in order, so the processor prefetches too."""
    return pitch == length and length <= 2048


def _offset(address: Any, count: Any, size: Any) -> Any:
    return builder().add(address, builder().mul(integer(count), integer(size)))


@primitive
def _add_dot_tile(
    sums: Matrix,
    x: Matrix,
    rows: int,
    inner: int,
    storage: int,
    address: int,
    pitch: int,
    fetch: _Prefetch,
) -> None:
    """Add the products of up to `DOT_ROWS` rows with `DOT_COLUMNS` dense columns of a weight.

    The columns start at `address`, `pitch` bytes apart, and `inner` is a whole number of vectors.
    `fetch` has as many streams, and one of them takes a step for each cache line read.
    """
    for format in switch(storage, FLOAT32, BFLOAT16, FLOAT16):
        for height in switch(rows, *range(1, DOT_ROWS + 1)):
            for hint in fetch.hints():
                _emit_dots(sums, x, height, inner, format, address, pitch, fetch, hint)


def _emit_dots(
    sums: Matrix,
    x: Matrix,
    rows: int,
    inner: int,
    storage: int,
    address: int,
    pitch: int,
    fetch: _Prefetch,
    hint: int,
) -> None:
    llvm, columns = builder(), integer(DOT_COLUMNS)
    lines = max(DOT_COLUMNS * LANES * (storage & 7) // _LINE, 1)  # That one step reads.
    slots = [[alloca_value(llvm, splat(0.0).llvm) for _ in range(DOT_COLUMNS)] for _ in range(rows)]
    with for_range_slice(llvm, integer(0), inner, integer(LANES)) as (k, count):
        for line in range(lines):
            turn = _offset(integer(line), count, lines)
            fetch.emit(llvm.urem(turn, columns), llvm.udiv(turn, columns), 0, hint)
        left = [x[i][k] for i in range(rows)]
        for j in range(DOT_COLUMNS):
            weight = load_dense(_offset(_offset(address, k, storage & 7), j, pitch), storage)
            for value, row in zip(left, slots, strict=True):
                llvm.store(fma(value, weight, Vector(llvm.load(row[j]))).llvm, row[j])
    for i, row in enumerate(slots):
        totals = sums_across([Vector(llvm.load(slot)) for slot in row])
        sums[i][0] += where(first_lanes(integer(DOT_COLUMNS)), totals, splat(0.0))


@routine
def add_dots(
    sums: Matrix,
    x: Matrix,
    rows: int,
    inner: int,
    columns: int,
    storage: int,
    address: int,
    pitch: int,
    ahead: int,
    is_fleeting: int,
) -> None:
    """Add the products of some rows with dense columns of a weight, which are `pitch` bytes apart.

    `inner` is a whole number of vectors, and `columns` a multiple of `DOT_COLUMNS`. Each row of
    `sums` has a vector to spare. What lies `ahead` bytes on is prefetched.
    """
    passes, size = ceil_quotient(rows, DOT_ROWS), storage & 7
    # Each pass over some columns fetches its share of the next, so that memory is never idle.
    pace = ceil_quotient(min(DOT_COLUMNS * LANES * size, _LINE), passes)
    share, tallest = quotient(inner * size, passes), ceil_quotient(rows, passes)
    across = pitch
    if _is_one_stream(pitch, inner * size):
        across, pace, share = pace, DOT_COLUMNS * pace, DOT_COLUMNS * share
    for j in range(0, columns, DOT_COLUMNS):
        start = address + j * pitch
        for number in range(passes):
            fetch = _prefetch(start + ahead + number * share, across, pace, is_fleeting)
            i = number * tallest
            target, left, height = corner(sums, i, j), corner(x, i, 0), min(tallest, rows - i)
            _add_dot_tile(target, left, height, inner, storage, start, pitch, fetch)


@primitive
def _add_strip(
    sums: Matrix,
    x: Matrix,
    rows: int,
    columns: int,
    storage: int,
    address: int,
    pitch: int,
    fetch: _Prefetch,
    scales: Floats,
    offsets: Floats,
) -> None:
    llvm, formats = builder(), switch(storage, FLOAT32, BFLOAT16, FLOAT16, NIBBLES, BYTES)
    for format, hint in ((f, hint) for f in formats for hint in fetch.hints()):
        lines, size = STRIP_ROWS // 2 if format == NIBBLES else STRIP_ROWS, format & 7
        with for_range_slice(llvm, integer(0), columns, integer(STRIP_WIDTH)) as (start, _):
            for line in range(lines):
                for byte in range(0, STRIP_WIDTH * size, _LINE):
                    fetch.emit(line, start, byte, hint)
            places = [start, llvm.add(start, integer(LANES))]
            weights = [
                _strip(format, _offset(address, j, size), pitch, scales + j, offsets + j)
                for j in places
            ]
            with for_range(llvm, rows) as loop:
                i = loop.index
                left = [splat(llvm.load(x.pointer_to(i, k).llvm)) for k in range(STRIP_ROWS)]
                totals = [sums[i][j] for j in places]
                for k, value in enumerate(left):
                    totals = [fma(value, w[k], t) for w, t in zip(weights, totals, strict=True)]
                for j, total in zip(places, totals, strict=True):
                    sums[i][j] = total


def _strip(storage: int, address: Any, pitch: int, scale: Floats, offset: Floats) -> list[Vector]:
    """Return one vector from each of `STRIP_ROWS` rows."""
    if storage == NIBBLES:
        pairs = [load_dense_bytes(_offset(address, k, pitch)) for k in range(STRIP_ROWS // 2)]
        codes = [half for pair in pairs for half in (pair & 15, pair >> 4)]
    elif storage == BYTES:
        codes = [load_dense_bytes(_offset(address, k, pitch)) for k in range(STRIP_ROWS)]
    else:
        return [load_dense(_offset(address, k, pitch), storage) for k in range(STRIP_ROWS)]
    return [fma(to_floats(code), scale[0], offset[0]) for code in codes]


@routine
def add_strips(
    sums: Matrix,
    x: Matrix,
    rows: int,
    inner: int,
    columns: int,
    storage: int,
    address: int,
    pitch: int,
    ahead: int,
    is_fleeting: int,
    scales: Floats,
) -> None:
    """Add the products of some rows with dense rows of a weight, which are `pitch` bytes apart.

    `inner` is a multiple of `STRIP_ROWS`, and `columns` of `STRIP_WIDTH`. What lies `ahead` bytes
    on is prefetched. For codes, `scales` has each column's factor, and then each one's offset.
    """
    size, is_packed = storage & 7, int(storage == NIBBLES)
    across, pace = pitch, size
    if _is_one_stream(pitch, columns * size):
        across, pace = STRIP_WIDTH * size, (STRIP_ROWS >> is_packed) * size
    for k in range(0, inner, STRIP_ROWS):
        start, left = address + (k >> is_packed) * pitch, corner(x, 0, k)
        fetch = _prefetch(start + ahead, across, pace, is_fleeting)
        _add_strip(
            sums, left, rows, columns, storage, start, pitch, fetch, scales, scales + columns
        )
