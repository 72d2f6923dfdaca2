"""NumPy's adapter."""

import functools
import math
from collections.abc import Callable, Hashable
from contextlib import AbstractContextManager
from typing import Any

import array_api_compat.numpy
import numpy as np
from numpy.typing import NDArray

from opspec._adapters.framework import Arrays, Framework
from opspec._base.call import ArrayInfo


@functools.cache  # NumPy takes microseconds to spell one.
def _dtype_name(dtype: np.dtype[Any]) -> str:
    # A swapped byte order has the same name, and a kernel would misread it.
    return dtype.name if dtype.isnative else dtype.str


class NumpyFramework(Framework):
    name = "numpy"
    plain_types = (np.ndarray,)

    def owns(self, value: object) -> bool:
        # These two subclasses change what the operators of a reference mean.
        return isinstance(value, np.ndarray) and not isinstance(
            value, np.matrix | np.ma.MaskedArray
        )

    def to_numpy(self, array: NDArray[Any]) -> NDArray[Any]:
        return array

    def from_numpy(self, array: NDArray[Any]) -> NDArray[Any]:
        return array

    def describe(self, array: NDArray[Any]) -> ArrayInfo:
        strides = tuple(stride // max(array.itemsize, 1) for stride in array.strides)
        return ArrayInfo(array.shape, _dtype_name(array.dtype), "cpu", strides)

    def fingerprint(self, array: NDArray[Any]) -> Hashable:
        return array.shape, array.strides, array.dtype

    def recognizer(self, arrays: Arrays, exactly: bool = False) -> Callable[..., bool]:
        if exactly:
            layouts = _layouts(arrays)
            return lambda *others: _layouts(others) == layouts
        dtypes = [array.dtype for array in arrays]
        return lambda *others: [x.dtype for x in others if type(x) is np.ndarray] == dtypes

    def empty(self, like: NDArray[Any], shape: tuple[int, ...]) -> NDArray[Any]:
        return np.empty(shape, like.dtype)

    def modes(self) -> Hashable:
        return ()

    def namespace(self) -> Any:
        return array_api_compat.numpy

    def cast(self, array: NDArray[Any], dtype: str) -> NDArray[Any]:
        if dtype not in np.sctypeDict:
            import ml_dtypes  # noqa: F401  Teaches NumPy these names, and takes a second to load.
        return np.asarray(array, dtype)

    def take_rows(self, array: NDArray[Any], indices: NDArray[Any]) -> NDArray[Any]:
        return array[indices]  # `take` would first copy all of a view.

    def erf(self, array: NDArray[Any]) -> NDArray[Any]:
        return np.vectorize(math.erf, [array.dtype])(array)

    def is_writable(self, array: NDArray[Any]) -> bool:
        return array.flags.writeable

    def draw_seed(self, like: NDArray[Any]) -> int:
        return int(super().draw_seed(like))

    def plain_arithmetic(self, device: str) -> AbstractContextManager[Any]:
        return np.errstate(all="ignore")


NUMPY = NumpyFramework()


def _layouts(arrays: Arrays) -> list[Hashable]:
    """Each ends with the place where the same array is last listed."""
    places = {id(x): place for place, x in enumerate(arrays)}
    return [
        type(x) is np.ndarray and (x.dtype, x.shape, x.strides, x.flags.writeable, places[id(x)])
        for x in arrays
    ]
