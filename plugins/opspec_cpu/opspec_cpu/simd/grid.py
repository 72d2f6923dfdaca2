"""Fits arrays of any rank to the three leading axes of a `View`, without copying."""

import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from opspec_cpu.arrays import Array, data_address
from opspec_cpu.simd.compiler import builder, inline, primitive
from opspec_cpu.simd.memory import int32_at, integer_at
from opspec_cpu.simd.record import record
from opspec_cpu.simd.storage import ABSENT, INTEGERS, STORAGE, Row, View, address_of, row_of

_Layout = tuple[np.dtype[Any], tuple[int, ...], tuple[int, ...]]  # Dtype, shape and strides.


@record
class Grid(NamedTuple):
    """How many rows there are, and the sizes of the inner two axes that hold them."""

    rows: int
    size1: int
    size2: int


@primitive
def quotient(count: int, divisor: int) -> int:
    """Return `count // divisor` in one instruction, which needs both to be natural numbers."""
    return builder().udiv(count, divisor)


@inline
def ceil_quotient(count: int, divisor: int) -> int:
    return quotient(count + divisor - 1, divisor)


@inline
def unravel(row: int, size1: int, size2: int) -> tuple[int, int, int]:
    """Return the three indices of a row."""
    outer = quotient(row, size2)
    i = quotient(outer, size1)
    return i, outer - i * size1, row - outer * size2


@inline
def position(grid: Grid, row: int) -> tuple[int, int, int]:
    return unravel(row, grid.size1, grid.size2)


@inline
def row_at(array: View, row: int) -> Row:
    """Return a row of `array`, counting through its first three axes."""
    if array.size0 * array.size1 == 1:
        return row_of(array, 0, 0, row)
    i, j, k = unravel(row, array.size1, array.size2)
    return row_of(array, i, j, k)


@inline
def index_at(array: View, row: int, column: int) -> int:
    """Return an element of a vector or a matrix of int32 or int64."""
    address = address_of(array, 0, 0, row) + column * array.step
    return integer_at(address) if array.storage == INTEGERS else int32_at(address)


def grids(
    arrays: Sequence[Array | None], shape: tuple[int, ...], order: Sequence[int]
) -> Iterator[tuple[Grid, list[View]]]:
    """Cover `shape`, to which all `arrays` broadcast, walking its axes in `order`.

    Rows lie along the last axis in `order`. Axes that every array steps through evenly
    are merged, so nearly always one grid is enough.
    """
    if 0 in shape:
        return
    layouts = [None if x is None else (x.dtype, x.shape, x.strides) for x in arrays]
    grid, templates, outer = _fit(shape, tuple(order), *layouts)
    starts = [0 if array is None else data_address(array) for array in arrays]
    for moves in itertools.product(*outer):
        addresses = map(sum, zip(starts, *moves, strict=True)) if moves else starts
        pairs = zip(templates, addresses, strict=True)
        yield grid, [View(view.storage, address, *view[2:]) for view, address in pairs]


@functools.lru_cache(256)  # A model repeats a few layouts, and this takes longer than a small call.
def _fit(
    shape: tuple[int, ...], order: tuple[int, ...], *layouts: _Layout | None
) -> tuple[Grid, list[View], list[list[list[int]]]]:
    """Return the grid, views without addresses, and each array's offsets along any further axes."""
    *leading, along = order
    strides = [_broadcast_strides(layout, len(shape)) for layout in layouts]
    axes = [(1, [0] * len(layouts))] * 3
    for axis in leading:
        size, steps = shape[axis], [each[axis] for each in strides]
        if size == 1:
            continue
        if axes[-1][1] == [size * step for step in steps]:
            size *= axes.pop()[0]
        axes.append((size, steps))

    (size0, steps0), (size1, steps1), (size2, steps2) = axes[-3:]
    sizes = size0, size1, size2, shape[along]
    views = [
        View(STORAGE[layout[0]], 0, *sizes, steps0[n], steps1[n], steps2[n], strides[n][along])
        if layout
        else ABSENT
        for n, layout in enumerate(layouts)
    ]
    outer = [
        [[index * step for step in steps] for index in range(size)]
        for size, steps in axes[:-3]
        if size > 1
    ]
    return Grid(size0 * size1 * size2, size1, size2), views, outer


def _broadcast_strides(layout: _Layout | None, rank: int) -> list[int]:
    if layout is None:
        return [0] * rank
    _, shape, strides = layout
    own = zip(shape, strides, strict=True)
    return [0] * (rank - len(shape)) + [0 if size == 1 else stride for size, stride in own]
