"""TensorFlow's operations under the Array API's names, for `opspec.plugin.ArrayNamespace`."""

from collections.abc import Sequence
from typing import Any

import tensorflow as tf
from tensorflow import Tensor

bool, uint8 = tf.bool, tf.uint8
int8, int16, int32, int64 = tf.int8, tf.int16, tf.int32, tf.int64
float16, bfloat16, float32, float64 = tf.float16, tf.bfloat16, tf.float32, tf.float64

abs, negative, floor, ceil = tf.abs, tf.negative, tf.floor, tf.math.ceil
isfinite, isinf, isnan = tf.math.is_finite, tf.math.is_inf, tf.math.is_nan
exp, expm1, log, log1p, sqrt = tf.exp, tf.math.expm1, tf.math.log, tf.math.log1p, tf.sqrt
sin, cos, tanh, erf = tf.sin, tf.cos, tf.tanh, tf.math.erf
add, subtract, multiply, divide, pow = tf.add, tf.subtract, tf.multiply, tf.truediv, tf.pow
floor_divide, remainder = tf.math.floordiv, tf.math.floormod
maximum, minimum, equal, not_equal = tf.maximum, tf.minimum, tf.equal, tf.not_equal
less, less_equal, greater, greater_equal = tf.less, tf.less_equal, tf.greater, tf.greater_equal
logical_not, logical_and, logical_or = tf.logical_not, tf.logical_and, tf.logical_or
logical_xor, bitwise_right_shift = tf.math.logical_xor, tf.bitwise.right_shift
bitwise_and, bitwise_or = tf.bitwise.bitwise_and, tf.bitwise.bitwise_or
bitwise_xor = tf.bitwise.bitwise_xor
sum, max, min, any, all = tf.reduce_sum, tf.reduce_max, tf.reduce_min, tf.reduce_any, tf.reduce_all
asarray, where, argmax = tf.convert_to_tensor, tf.where, tf.argmax
permute_dims, concat = tf.transpose, tf.concat


def full(shape: Sequence[Any], value: Any, dtype: str) -> Tensor:
    if dtype in ("float32", "float64", "int32", "int64", "bool"):
        scalar = tf.constant(type(tf.as_dtype(dtype).as_numpy_dtype(0).item())(value), dtype)
    else:
        scalar = tf.cast(value, dtype)
    return tf.fill(_sizes(shape), scalar) if shape else scalar


def arange(start: Any, stop: Any, step: Any, dtype: str) -> Tensor:
    return tf.range(start, stop, step, dtype=dtype)


def matmul(x1: Tensor, x2: Tensor) -> Tensor:
    if x1.shape.rank == 1:
        return matmul(x1[None, :], x2)[..., 0, :] if x2.shape.rank > 1 else tf.tensordot(x1, x2, 1)
    return tf.linalg.matvec(x1, x2) if x2.shape.rank == 1 else tf.matmul(x1, x2)


def reshape(x: Tensor, shape: Sequence[Any]) -> Tensor:
    return tf.reshape(x, _sizes(shape))


def broadcast_to(x: Tensor, shape: Sequence[Any]) -> Tensor:
    return tf.broadcast_to(x, _sizes(shape))


def take(x: Tensor, indices: Tensor, axis: int) -> Tensor:
    return tf.gather(x, indices, axis=axis)


def take_along_axis(x: Tensor, indices: Tensor, axis: int) -> Tensor:
    last = x.shape.rank - 1
    if axis == last:
        return tf.gather(x, indices, batch_dims=last)
    order = [{axis: last, last: axis}.get(other, other) for other in range(last + 1)]
    taken = take_along_axis(tf.transpose(x, order), tf.transpose(indices, order), last)
    return tf.transpose(taken, order)


def _sizes(shape: Sequence[Any]) -> Tensor:
    return tf.convert_to_tensor(list(shape), tf.int64)
