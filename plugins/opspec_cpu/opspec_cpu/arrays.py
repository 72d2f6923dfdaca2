"""Allocation of the arrays that kernels write, and where arrays lie in memory."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from opspec_cpu.private_api import data_address as data_address
from opspec_cpu.recycling import allocate

Array = NDArray[Any]

_CACHE_LINE = 64  # TensorFlow aborts on less, and a vector then never spans two lines.
_HUGE_PAGE = 2 << 20


def memory_order(array: Array) -> list[int]:
    """Return the axes from the outermost in memory to the innermost."""
    axes = list(range(array.ndim))
    if array.flags.c_contiguous or 0 in array.strides:
        return axes
    return sorted(axes, key=lambda axis: (array.shape[axis] > 1, -abs(array.strides[axis])))


def empty(shape: tuple[int, ...], dtype: DTypeLike) -> Array:
    """Return an aligned, C-contiguous array. NumPy asks for huge pages for a large one."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    # An unaligned start and end would be faulted in as hundreds of small pages.
    alignment = _HUGE_PAGE if size >= 2 * _HUGE_PAGE else _CACHE_LINE
    memory = allocate(-(-size // alignment) * alignment + alignment)
    return np.ndarray(shape, dtype, memory, -data_address(memory) % alignment)


def is_as_allocated(array: Array) -> bool:
    """Whether it is aligned and C-contiguous, as `empty` would give it."""
    return array.flags.c_contiguous and data_address(array) % _CACHE_LINE == 0


def empty_in_order(shape: tuple[int, ...], dtype: DTypeLike, order: Sequence[int]) -> Array:
    """Return what `empty` does, but with its axes lying in memory in `order`."""
    array = empty(tuple([shape[axis] for axis in order]), dtype)
    return array.transpose(sorted(range(len(order)), key=order.__getitem__))


def result_like(x: Array, dtype: DTypeLike | None = None) -> Array:
    """Return an array whose axes lie in memory as those of `x` do, so one walk suits both."""
    if x.flags.c_contiguous:
        return empty(x.shape, dtype or x.dtype)
    return empty_in_order(x.shape, dtype or x.dtype, memory_order(x))


def empty_each(shapes: Sequence[tuple[int, ...]], dtype: DTypeLike) -> list[Array]:
    """Return aligned arrays of `shapes`, for the price of one allocation."""
    dtype, starts = np.dtype(dtype), [0]
    for shape in shapes:
        size = math.prod(shape) * dtype.itemsize
        starts.append(starts[-1] + -(-size // _CACHE_LINE) * _CACHE_LINE)
    memory = empty((starts.pop(),), np.uint8)
    return [
        np.ndarray(shape, dtype, memory, start) for shape, start in zip(shapes, starts, strict=True)
    ]


def zeros(shape: tuple[int, ...], dtype: DTypeLike) -> Array:
    """Return what `empty` does, filled with zeros."""
    array = empty(shape, dtype)
    array.reshape(-1).view(np.uint8).fill(0)
    return array
