"""Seeing what a kernel has written."""

import numpy as np
from numpy.lib.stride_tricks import as_strided

from opspec_conformance._tolerances.formats import Values

_GUARD = 256  # Bytes on each side of a copy: more than any vector register.


class GuardedCopy:
    """A copy with the original's strides and alignment, between bytes that read as NaN."""

    def __init__(self, values: Values) -> None:
        reaches = [s * max(n - 1, 0) for n, s in zip(values.shape, values.strides, strict=True)]
        before = -sum(reach for reach in reaches if reach < 0)
        extent = sum(map(abs, reaches)) + values.itemsize
        fill = 1 if values.dtype == np.bool_ else 0xFF
        is_vast = extent >= 2**32  # Its gaps are too large to fill or to compare.
        self._memory = np.zeros(extent + 3 * _GUARD, np.uint8)
        self._watched = self._memory[: _GUARD if is_vast else None]
        self._watched[:] = fill
        start = _GUARD + -self._memory.ctypes.data % 64 + before
        start += values.ctypes.data % 16 if values.flags.c_contiguous and values.size else 0
        first = self._memory[start : start + values.itemsize].view(f"u{values.itemsize}")
        self.array = as_strided(first, values.shape, values.strides).view(values.dtype)
        self.array[...] = values
        self._values, self._original = values, self._watched.tobytes()

    def is_intact(self) -> bool:
        """Whether the memory around the elements is as it was."""
        now = self.array.copy()
        self.array[...] = self._values
        intact = self._watched.tobytes() == self._original
        self.array[...] = now
        return intact


def same_bits(a: Values, b: Values) -> bool:
    unsigned = f"u{a.itemsize}"
    return a.dtype == b.dtype and np.array_equal(a.view(unsigned), b.view(unsigned))
