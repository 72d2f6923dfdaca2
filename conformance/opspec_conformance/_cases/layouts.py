"""The strides and offsets that a case can give its arrays."""

from collections.abc import Sequence

import numpy as np

from opspec_conformance._tolerances.formats import Values

LAYOUTS = ("transposed", "swapped", "stepped", "padded", "broadcast", "reversed", "offset")
"""Those that the layout "mixed" draws from. Case ids depend on this list."""
COMPOUND_LAYOUTS = ("expanded", "spaced", "swapped_spaced", "channels_last", "channels_last_spaced")
BROADCASTS = ("broadcast", "expanded")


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
            return values.swapaxes(*axes).copy().swapaxes(*axes)  # Even an axis of 1 moves.
        case "channels_last":
            if values.ndim < 4:
                return values
            return np.moveaxis(np.ascontiguousarray(np.moveaxis(values, 1, -1)), -1, 1)
        case "spaced":  # A slice of a larger array, so that no two axes can be taken as one.
            return arranged(values, range(values.ndim), [1] * values.ndim)
        case "swapped_spaced" | "channels_last_spaced":
            strides = laid_out(values, layout.removesuffix("_spaced")).strides
            order = np.argsort(np.negative(strides), kind="stable").tolist()
            return arranged(values, order, [1] * values.ndim)
        case "expanded":  # As one head of keys is, to serve all the heads.
            first = values[:, :1] if values.ndim > 2 else values[:1]
            return np.broadcast_to(first.copy(), values.shape)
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


def arranged(values: Values, order: Sequence[int], gaps: Sequence[int]) -> Values:
    """With its axes in this order in memory, outermost first, and each followed by a gap."""
    memory = np.zeros([values.shape[axis] + gaps[axis] for axis in order], values.dtype)
    view = memory.transpose(np.argsort(order))[tuple(map(slice, values.shape))]
    view[...] = values
    return view


def _far_apart(values: Values) -> Values:
    """The last slice lies 2**31 elements after the first. Untouched pages take no memory."""
    step = max(-(-(2**31) // max(len(values) - 1, 1)), values[0].size)
    memory = np.zeros(step * (len(values) - 1) + values[0].size, values.dtype)
    strides = (step * values.itemsize, *np.empty_like(values, order="C").strides[1:])
    view = np.ndarray(values.shape, values.dtype, memory.view(np.uint8), strides=strides)
    view[...] = values
    return view
