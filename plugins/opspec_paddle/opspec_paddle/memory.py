"""Tensors and NumPy arrays over the same memory."""

from typing import Any

import ml_dtypes
import numpy as np
import paddle
from numpy.typing import NDArray
from paddle import Tensor

# NumPy's DLPack does not carry its extension dtypes, so they cross as integers of the same width.
_EXTENSIONS = {
    paddle.bfloat16: np.dtype(ml_dtypes.bfloat16),
    paddle.float8_e4m3fn: np.dtype(ml_dtypes.float8_e4m3fn),
    paddle.float8_e5m2: np.dtype(ml_dtypes.float8_e5m2),
}
_PADDLE_EXTENSIONS = {extension: dtype for dtype, extension in _EXTENSIONS.items()}
_CPU = paddle.CPUPlace()
_INTEGERS = {1: paddle.int8, 2: paddle.int16}


def device_of(array: Any) -> str:
    """Such as "cpu" or "gpu:1". A graph's values go to the current device."""
    if not paddle.in_dynamic_mode():
        return paddle.get_device()
    place = array.place
    return "cpu" if place.is_cpu_place() else str(place).removeprefix("Place(").removesuffix(")")


def to_numpy(tensor: Tensor) -> NDArray[Any]:
    """A view of a CPU tensor, or a copy of any other. `Tensor.numpy` would always copy."""
    extension = _EXTENSIONS.get(tensor.dtype)
    if 0 in tensor.shape:  # It may have no memory to point to.
        return np.empty(tensor.shape, extension or tensor.dtype.name.lower())
    tensor = tensor.detach()
    if extension is None:
        return np.from_dlpack(tensor if tensor.place.is_cpu_place() else tensor.cpu())
    return to_numpy(tensor.view(_INTEGERS[extension.itemsize])).view(extension)


def from_numpy(array: NDArray[Any]) -> Tensor:
    """A view of `array`, or a copy if none of Paddle's own operations gives its layout."""
    array = np.asarray(array)
    if any(stride < 0 or stride % array.itemsize for stride in array.strides):
        array = array.copy()
    extension = _PADDLE_EXTENSIONS.get(array.dtype)
    if extension is None:
        return _adopted(array)
    return _adopted(array.view(f"i{array.itemsize}")).view(extension)


def _adopted(array: NDArray[Any]) -> Tensor:
    """`paddle.from_dlpack` can deadlock: to free memory, it waits for the GIL under a lock."""
    if array.flags.c_contiguous:
        return Tensor(array, _CPU, False, array.size > 0)  # The last flag asks for no copy.
    strides = [stride // array.itemsize for stride in array.strides]
    span = 1 + sum((size - 1) * stride for size, stride in zip(array.shape, strides, strict=True))
    whole = np.lib.stride_tricks.as_strided(array, (span,), (array.itemsize,))
    return paddle.as_strided(_adopted(whole), array.shape, strides)


def overwrite(target: Any, values: Any) -> None:
    """Write `values` to the memory of `target`, unseen by autograd."""
    if paddle.in_dynamic_mode() and target.place.is_cpu_place():
        # `paddle.assign` would give a view new memory, and leave its base as it was.
        to_numpy(target)[...] = to_numpy(values)
        target._bump_inplace_version()
    else:
        with paddle.no_grad():
            paddle.assign(values, target)
