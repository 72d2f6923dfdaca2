"""Allocation of the arrays that kernels write."""

import ctypes
import math
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from opspec_cpu.recycling import allocate

Array = NDArray[Any]

_CACHE_LINE = 64  # TensorFlow aborts on less, and a vector then never spans two lines.
_HUGE_PAGE = 2 << 20


def data_address(array: Array) -> int:
    """Return `array.ctypes.data` in a fifth of the time, from where NumPy's C macros read it."""
    if not isinstance(array, np.ndarray):
        raise TypeError(f"expected a NumPy array, got {type(array).__name__}")
    return ctypes.c_size_t.from_address(id(array) + object.__basicsize__).value


def empty(shape: tuple[int, ...], dtype: DTypeLike) -> Array:
    """Return an aligned, C-contiguous array. NumPy asks for huge pages for a large one."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    # An unaligned start and end would be faulted in as hundreds of small pages.
    alignment = _HUGE_PAGE if size >= 2 * _HUGE_PAGE else _CACHE_LINE
    memory = allocate(-(-size // alignment) * alignment + alignment)
    return np.ndarray(shape, dtype, memory, -data_address(memory) % alignment)


def zeros(shape: tuple[int, ...], dtype: DTypeLike) -> Array:
    """Return what `empty` does, filled with zeros."""
    array = empty(shape, dtype)
    array.reshape(-1).view(np.uint8).fill(0)
    return array


def sum_parts(parts: Array, dtype: DTypeLike) -> Array:
    """Add up the partial results that tasks left along the first axis, and round once."""
    total: Array = parts[0, ...]
    if len(parts) == 1 and parts.dtype == dtype:
        return total
    result = empty(total.shape, dtype)
    with np.errstate(all="ignore"):
        for part in parts[1:]:
            total += part
        result[...] = total
    return result
