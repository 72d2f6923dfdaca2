"""The interpreter's arrays, which hold the floats that NumPy lacks as their bits."""

import functools
from collections.abc import Callable
from typing import Any, TypeAlias

import ml_dtypes
import numpy as np
import triton.language as tl
from numpy.typing import NDArray
from triton.runtime import interpreter
from triton.runtime.interpreter import TensorHandle

Method: TypeAlias = Callable[..., Any]

_AS_BITS = {
    "bf16": ml_dtypes.bfloat16,
    "fp8e4nv": ml_dtypes.float8_e4m3fn,
    "fp8e5": ml_dtypes.float8_e5m2,
    "fp8e4b8": ml_dtypes.float8_e4m3fnuz,
    "fp8e5b16": ml_dtypes.float8_e5m2fnuz,
}


def wrap(owner: object, name: str, wrapper: Callable[[Method], Method]) -> None:
    setattr(owner, name, wrapper(getattr(owner, name)))


def is_bits(dtype: Any) -> bool:
    return dtype.scalar.name in _AS_BITS


def values_of(handle: Any) -> NDArray[Any]:
    if not is_bits(handle.dtype):
        return handle.data
    return handle.data.view(_AS_BITS[handle.dtype.scalar.name]).astype(np.float32)


def handle_of(values: NDArray[Any], dtype: Any) -> Any:
    """Rounded to nearest. As on a GPU, 8-bit floats saturate."""
    dtype = dtype.scalar
    storage = _storage(dtype.name)
    if not is_bits(dtype):
        return TensorHandle(values.astype(storage, copy=False), dtype)
    values, narrow = values.astype(np.float32, copy=False), _AS_BITS[dtype.name]
    if dtype.is_fp8():
        largest = float(ml_dtypes.finfo(narrow).max)  # type: ignore[no-untyped-call]
        values = np.clip(values, -largest, largest)
    return TensorHandle(values.astype(narrow).view(storage), dtype)


@functools.cache
def _storage(name: str) -> Any:
    return interpreter._get_np_dtype(tl.dtype(name))


def tensor_of(handle: Any, is_scalar: bool = False) -> Any:
    """A scalar is held as an array of one element."""
    dtype = handle.dtype.scalar
    return tl.tensor(handle, dtype if is_scalar else tl.block_type(dtype, list(handle.data.shape)))
