"""Tensors and NumPy arrays over the same memory."""

from typing import Any

import numpy as np
import tensorflow as tf
from numpy.typing import NDArray

_ALIGNMENT = 64  # Bytes. An operation on a less aligned tensor aborts the process.


def to_numpy(tensor: tf.Tensor) -> NDArray[Any]:
    """A view of a CPU tensor, or a copy of any other. `Tensor.numpy` would always copy."""
    return np.asarray(tensor if tensor.shape.rank else tensor.numpy())


def from_numpy(array: NDArray[Any]) -> tf.Tensor:
    """A view of `array`, or a copy unless it is dense and aligned."""
    array = np.asarray(array)
    is_dense = array.flags.c_contiguous and array.flags.writeable and array.size > 0
    # Neither DLPack nor `bitcast` gives booleans or fp8.
    if not is_dense or array.ctypes.data % _ALIGNMENT or array.itemsize == 1:
        return tf.convert_to_tensor(array)
    if array.dtype.isbuiltin == 1:
        return tf.experimental.dlpack.from_dlpack(array.__dlpack__())
    # DLPack does not carry NumPy's extension dtypes, so they cross as integers.
    return tf.bitcast(from_numpy(array.view(f"u{array.itemsize}")), tf.as_dtype(array.dtype))
