"""How arrays lie in memory."""

import numpy as np
from numpy.lib.stride_tricks import as_strided

from opspec_conformance._tracked import Values

LAYOUTS = ("transposed", "swapped", "stepped", "padded", "broadcast", "reversed", "offset")

_GUARD = 256  # Bytes on each side of a copy: more than any vector register.


def laid_out(values: Values, layout: str) -> Values:
    """`values` as a view of the kind named. A broadcast keeps only the first slice's values."""
    if layout == "dense" or values.ndim == 0 or values.size == 0:
        return values
    width = values.shape[-1]
    match layout:
        case "transposed" | "swapped":  # The last two axes, or heads and length.
            axes = (-1, -2) if layout == "transposed" else (-2, -3)
            if values.ndim < -axes[1]:
                return laid_out(values, "stepped")
            return np.ascontiguousarray(values.swapaxes(*axes)).swapaxes(*axes)
        case "stepped":
            return np.repeat(values, 2, axis=-1)[..., ::2]
        case "padded":
            padding = np.zeros((*values.shape[:-1], 3), values.dtype)
            return np.concatenate([values, padding], axis=-1)[..., :width]
        case "offset":  # Dense, but one element past an aligned address.
            return np.concatenate([values.ravel()[:1], values.ravel()])[1:].reshape(values.shape)
        case "far":
            return _far_apart(values)
        case "broadcast":
            return np.broadcast_to(values[:1], values.shape)
        case _:
            return np.ascontiguousarray(values[..., ::-1])[..., ::-1]


def _far_apart(values: Values) -> Values:
    """The last slice lies 2**31 elements after the first. Untouched pages take no memory."""
    step = max(-(-(2**31) // max(len(values) - 1, 1)), values[0].size)
    memory = np.zeros(step * (len(values) - 1) + values[0].size, values.dtype)
    strides = (step * values.itemsize, *np.empty_like(values, order="C").strides[1:])
    view = np.ndarray(values.shape, values.dtype, memory.view(np.uint8), strides=strides)
    view[...] = values
    return view


class GuardedCopy:
    """A copy that lies as the original does. The bits around it are set: NaN, in a float."""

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
