"""The backend `c`: one C kernel, called through ctypes. There is no autograd to lean on."""

import ctypes
import functools
import math
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from opspec import Backend, Kernel
from opspec.plugin import hookimpl

Array = NDArray[Any]


@functools.cache
def library() -> ctypes.CDLL:
    loaded = np.ctypeslib.load_library("library", Path(__file__).parent)
    floats, doubles = (np.ctypeslib.ndpointer(t, flags="C") for t in (np.float32, np.float64))
    sizes: list[Any] = [ctypes.c_size_t, ctypes.c_size_t, ctypes.c_double]
    loaded.forward.argtypes = [*[floats] * 3, *sizes]
    loaded.backward.argtypes = [*[floats] * 4, doubles, *sizes]
    return loaded


def operands(x: Array, weight: Array | None) -> tuple[Array, Array]:
    """The C code knows no strides, and always takes a weight."""
    weight = np.ones(x.shape[-1], np.float32) if weight is None else weight
    return np.ascontiguousarray(x), np.ascontiguousarray(weight)


# It has no parameter `offset`, so calls with one go to another backend.
def rms_norm(x: Array, weight: Array | None = None, *, eps: float) -> Array:
    y = np.empty(x.shape, np.float32)
    library().forward(*operands(x, weight), y, math.prod(x.shape[:-1]), x.shape[-1], eps)
    return y


def rms_norm_backward(
    dy: Array, y: Array, x: Array, weight: Array | None = None, *, eps: float
) -> dict[str, Array]:
    dx, dweight = np.empty(x.shape, np.float32), np.zeros(x.shape[-1])
    sizes = math.prod(x.shape[:-1]), x.shape[-1]
    library().backward(np.ascontiguousarray(dy), *operands(x, weight), dx, dweight, *sizes, eps)
    return {"x": dx, "weight": dweight.astype(np.float32)}


@hookimpl
def opspec_backends() -> list[Backend]:
    kernel = Kernel(
        "rms_norm",
        rms_norm,
        backward=rms_norm_backward,
        framework="numpy",
        devices=["cpu"],
        dtypes=["float32"],
    )
    return [Backend("c", [kernel], api_version=1, framework="numpy")]
