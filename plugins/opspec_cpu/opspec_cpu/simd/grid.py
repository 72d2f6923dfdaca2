"""Fits arrays of any rank to the three leading axes of a `View`, without copying."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from opspec_cpu.arrays import Array
from opspec_cpu.simd.compiler import inline
from opspec_cpu.simd.record import record
from opspec_cpu.simd.storage import ABSENT, STORAGE, View


@record
class Grid(NamedTuple):
    """How many rows there are, and the sizes of the inner two axes that hold them."""

    rows: int
    size1: int
    size2: int


@inline
def position(grid: Grid, row: int) -> tuple[int, int, int]:
    """Return the three indices of a row."""
    outer = row // grid.size2
    i = outer // grid.size1
    return i, outer - i * grid.size1, row - outer * grid.size2


def grids(
    arrays: Sequence[Array | None], shape: tuple[int, ...], order: Sequence[int]
) -> Iterator[tuple[Grid, list[View]]]:
    """Cover `shape`, to which all `arrays` broadcast, walking its axes in `order`.

    Rows lie along the last axis in `order`. Axes that every array steps through evenly
    are merged, so nearly always one grid is enough.
    """
    if 0 in shape:
        return
    *leading, along = order
    strides = [_broadcast_strides(array, len(shape)) for array in arrays]
    axes = [(1, [0] * len(arrays))] * 3
    for axis in leading:
        size, steps = shape[axis], [each[axis] for each in strides]
        if size == 1:
            continue
        if axes[-1][1] == [size * step for step in steps]:
            size *= axes.pop()[0]
        axes.append((size, steps))
    while len(axes) > 3 and axes[0][0] == 1:
        del axes[0]

    sizes = [size for size, _ in axes]
    grid = Grid(math.prod(sizes[-3:]), *sizes[-2:])
    for index in np.ndindex(*sizes[:-3]):
        views = []
        for n, array in enumerate(arrays):
            if array is None:
                views.append(ABSENT)
                continue
            *outer, stride0, stride1, stride2 = (steps[n] for _, steps in axes)
            offset = sum(i * stride for i, stride in zip(index, outer, strict=True))
            start = STORAGE[array.dtype], array.ctypes.data + offset
            views.append(View(*start, shape[along], stride0, stride1, stride2, strides[n][along]))
        yield grid, views


def _broadcast_strides(array: Array | None, rank: int) -> list[int]:
    if array is None:
        return [0] * rank
    own = zip(array.shape, array.strides, strict=True)
    return [0] * (rank - array.ndim) + [0 if size == 1 else stride for size, stride in own]
