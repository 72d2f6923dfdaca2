"""Helpers for the kernels that are made of TensorFlow's own operations."""

from collections.abc import Callable
from functools import partial

import tensorflow as tf
from tensorflow import Tensor

from opspec import Kernel
from opspec.plugin import FLOAT_DTYPES
from opspec_tf import primitives

native_kernel: Callable[..., Kernel] = partial(
    Kernel, framework="tf", devices=None, dtypes=FLOAT_DTYPES, name="native"
)


def as_dtype(tensor: Tensor, dtype: tf.DType) -> Tensor:
    """`tf.cast`, but free of overhead when `tensor` already has that dtype."""
    return tensor if tensor.dtype == dtype else tf.raw_ops.Cast(x=tensor, DstT=dtype)


def widened(tensor: Tensor) -> Tensor:
    """`tensor` in at least float32."""
    return as_dtype(tensor, tf.float32) if tensor.dtype.size == 2 else tensor


def number(value: float, like: Tensor) -> Tensor:
    """`value` in the dtype of `like`. TensorFlow takes 40 µs to convert a Python number."""
    return primitives.scalar(value, like.dtype.name)
