"""Tensors and NumPy arrays over the same memory."""

import functools
from types import SimpleNamespace
from typing import Any

import ml_dtypes
import numpy as np
import paddle
from numpy.lib.stride_tricks import as_strided
from numpy.typing import NDArray
from paddle import Tensor

from opspec_paddle.private_api import mark_written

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


def to_numpy(array: Tensor) -> NDArray[Any]:
    """A view of a CPU tensor, or a copy of any other. `Tensor.numpy` would always copy."""
    dtype = _numpy_dtype(array.dtype)
    if 0 in array.shape:  # It may have no memory to point to.
        return np.empty(array.shape, dtype)
    tensor = array.detach() if array.place.is_cpu_place() else array.detach().cpu()
    if tensor.dtype in _EXTENSIONS:
        tensor = tensor.view(_INTEGERS[dtype.itemsize])
    # The view keeps the memory alive, even if the tensor is later given other memory.
    view = np.from_dlpack(tensor)
    return (view if view.flags.writeable else _writeable_alias(view)).view(dtype)


def _writeable_alias(view: NDArray[Any]) -> NDArray[Any]:
    """NumPy before 2.2.5 takes whatever comes through DLPack for read-only."""
    interface = {**view.__array_interface__, "data": (view.ctypes.data, False)}
    return np.asarray(SimpleNamespace(__array_interface__=interface, owner=view))


@functools.cache
def _numpy_dtype(dtype: paddle.dtype) -> np.dtype[Any]:
    return _EXTENSIONS.get(dtype) or np.dtype(dtype.name.lower())


def _carrier(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """Neither Paddle nor the array interface has NumPy's extension dtypes: they go as integers."""
    return np.dtype(f"i{dtype.itemsize}") if dtype in _PADDLE_EXTENSIONS else dtype


def from_numpy(array: NDArray[Any]) -> Tensor:
    """A view of `array`, or a copy if none of Paddle's own operations gives its layout."""
    array = np.asarray(array)
    if any(stride < 0 or stride % array.itemsize for stride in array.strides):
        array = array.copy()
    extension = _PADDLE_EXTENSIONS.get(array.dtype)
    if extension is None:
        return _wrapped(array)
    return _wrapped(array.view(_carrier(array.dtype))).view(extension)


def _wrapped(array: NDArray[Any]) -> Tensor:
    """A tensor over `array`. `paddle.from_dlpack` can deadlock: it awaits the GIL under a lock."""
    if array.flags.c_contiguous:
        return Tensor(array, _CPU, False, array.size > 0)  # The last flag asks for no copy.
    strides = [stride // array.itemsize for stride in array.strides]
    return paddle.as_strided(_wrapped(_with_gaps(array)), array.shape, strides)


def _with_gaps(view: NDArray[Any]) -> NDArray[Any]:
    """All the memory from a view's first element to its last, as one axis."""
    reach = sum((size - 1) * stride for size, stride in zip(view.shape, view.strides, strict=True))
    span = 1 + reach // view.itemsize
    return as_strided(view.view(_carrier(view.dtype)), (span,), (view.itemsize,)).view(view.dtype)


def to_device(tensor: Tensor, device: str) -> Tensor:
    """Like `Tensor.to`, but it keeps a view's strides, and also moves an empty tensor."""
    if device in (device_of(tensor), device_of(tensor).partition(":")[0]):
        return tensor
    if 0 in tensor.shape:
        with paddle.device.device_guard(device):
            return paddle.empty(tensor.shape, tensor.dtype)
    if tensor.is_contiguous() or not tensor.place.is_cpu_place() or not tensor.stop_gradient:
        return tensor.to(device)
    whole = from_numpy(_with_gaps(to_numpy(tensor)))
    return paddle.as_strided(whole.to(device), tensor.shape, tensor.strides)


def overwrite(target: Any, values: Any) -> None:
    """Write `values` to the memory of `target`, unseen by autograd."""
    if paddle.in_dynamic_mode() and target.place.is_cpu_place():
        # `paddle.assign` would give a view new memory, and leave its base as it was.
        to_numpy(target)[...] = to_numpy(values)
        mark_written([target])
    else:
        with paddle.no_grad():
            paddle.assign(values, target)
