"""TensorFlow's operations under the Array API's names, for `opspec.plugin.ArrayNamespace`.

An eager call of a raw operation costs less than half as much as one of its usual wrapper.
"""

import builtins
import functools
import inspect
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow import Tensor

from opspec_tf.private_api import in_xla

bool, uint8 = tf.bool, tf.uint8
int8, int16, int32, int64 = tf.int8, tf.int16, tf.int32, tf.int64
float16, bfloat16, float32, float64 = tf.float16, tf.bfloat16, tf.float32, tf.float64


def _raw(names: str) -> list[Callable[..., Tensor]]:
    """These raw operations, without the decorator that forbids positional arguments."""
    return [inspect.unwrap(getattr(tf.raw_ops, name)) for name in names.split()]


abs, negative, floor, ceil, isfinite, isinf, isnan = _raw("Abs Neg Floor Ceil IsFinite IsInf IsNan")
exp, expm1, log, log1p, sqrt = _raw("Exp Expm1 Log Log1p Sqrt")
sin, cos, tanh, erf = _raw("Sin Cos Tanh Erf")
add, subtract, multiply, pow = _raw("AddV2 Sub Mul Pow")
floor_divide, remainder, equal, not_equal = _raw("FloorDiv FloorMod Equal NotEqual")
less, less_equal, greater, greater_equal = _raw("Less LessEqual Greater GreaterEqual")
logical_not, logical_and, logical_or = _raw("LogicalNot LogicalAnd LogicalOr")
bitwise_and, bitwise_or, bitwise_xor = _raw("BitwiseAnd BitwiseOr BitwiseXor")
logical_xor, bitwise_right_shift, where = _raw("NotEqual RightShift SelectV2")
asarray, argmax, cumulative_sum = tf.convert_to_tensor, tf.argmax, tf.cumsum


def divide(x1: Tensor, x2: Tensor) -> Tensor:
    return tf.raw_ops.RealDiv(x=x1, y=x2) if x1.dtype.is_floating else tf.truediv(x1, x2)


def _reduction(operation: Callable[..., Tensor]) -> Callable[..., Tensor]:
    return lambda x, axes, keepdims: operation(x, _integers(axes, "int32"), keepdims)


sum, any, all, _max, _min = map(_reduction, _raw("Sum Any All Max Min"))


def _loses_nan(x: Tensor) -> builtins.bool:
    """Whether `x` is a float under XLA, whose maxima and minima ignore a NaN."""
    return not tf.executing_eagerly() and x.dtype.is_floating and in_xla()


def _nan_where(condition: Tensor, x: Tensor) -> Tensor:
    return where(condition, scalar(math.nan, x.dtype.name), x)


def _nan_safe_reduction(reduce: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def function(x: Tensor, axes: Sequence[int], keepdims: builtins.bool) -> Tensor:
        found = reduce(x, axes, keepdims)
        return _nan_where(any(isnan(x), axes, keepdims), found) if _loses_nan(x) else found

    return function


def _nan_safe_binary(choose: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def function(x1: Tensor, x2: Tensor) -> Tensor:
        found = choose(x1, x2)
        return _nan_where(isnan(x1) | isnan(x2), found) if _loses_nan(x1) else found

    return function


max, min = _nan_safe_reduction(_max), _nan_safe_reduction(_min)
maximum, minimum = map(_nan_safe_binary, _raw("Maximum Minimum"))


def scalar(value: Any, dtype: str) -> Tensor:
    is_negative_zero = value == 0 and math.copysign(1, value) < 0  # The cache would take it for 0.
    is_cached = tf.executing_eagerly() and not is_negative_zero
    return _cached_constant(value, dtype) if is_cached else _constant(value, dtype)


def _constant(value: Any, dtype: str) -> Tensor:
    with np.errstate(over="ignore"):
        return tf.constant(np.asarray(value, tf.as_dtype(dtype).as_numpy_dtype))


_cached_constant = functools.lru_cache(1024)(_constant)


def _integers(values: Sequence[Any], dtype: str = "int64") -> Tensor:
    """Sizes or axes as a tensor. It is cached, since converting costs more than most operations."""
    if tf.executing_eagerly() and builtins.all(type(value) is int for value in values):
        return _cached_constant(tuple(values), dtype)
    return tf.convert_to_tensor(list(values), dtype)


def full(shape: Sequence[Any], value: Any, dtype: str) -> Tensor:
    filling = tf.cast(value, dtype) if isinstance(value, Tensor) else _constant(value, dtype)
    return tf.fill(_integers(shape), filling) if shape else filling


def arange(start: Any, stop: Any, step: Any, dtype: str) -> Tensor:
    def limit(value: Any) -> Tensor:
        return tf.cast(value, dtype) if isinstance(value, Tensor) else scalar(value, dtype)

    return tf.raw_ops.Range(start=limit(start), limit=limit(stop), delta=limit(step))


def matmul(x1: Tensor, x2: Tensor) -> Tensor:
    if x1.shape.rank == 1:
        return matmul(x1[None, :], x2)[..., 0, :] if x2.shape.rank > 1 else tf.tensordot(x1, x2, 1)
    if x2.shape.rank == 1:
        return tf.linalg.matvec(x1, x2)
    if x2.shape.rank > 2:
        return tf.raw_ops.BatchMatMulV2(x=x1, y=x2)
    if x1.shape.rank == 2:
        return tf.raw_ops.MatMul(a=x1, b=x2)
    # One product: the gradient of a batched one would hold a copy of `x2` for each item.
    (*leading, width), columns = sizes(x1), sizes(x2)[1]
    return reshape(matmul(reshape(x1, (math.prod(leading), width)), x2), (*leading, columns))


def sizes(array: Tensor) -> tuple[Any, ...]:
    """Integers, and a 0-d tensor for each size that the graph does not know."""
    known = tuple(array.shape)
    if None not in known:
        return known
    found = tf.shape(array, tf.int64)  # Indexed below, since TFLite cannot unstack int64.
    return tuple(found[axis] if size is None else size for axis, size in enumerate(known))


def reshape(x: Tensor, shape: Sequence[Any]) -> Tensor:
    return tf.raw_ops.Reshape(tensor=x, shape=_integers(shape))


def broadcast_to(x: Tensor, shape: Sequence[Any]) -> Tensor:
    return tf.raw_ops.BroadcastTo(input=x, shape=_integers(shape))


def permute_dims(x: Tensor, axes: Sequence[int]) -> Tensor:
    return tf.raw_ops.Transpose(x=x, perm=_integers(axes, "int32"))


def concat(parts: Sequence[Tensor], axis: int) -> Tensor:
    return tf.concat(parts, scalar(axis, "int32"))


def unstack(x: Tensor, axis: int) -> list[Tensor]:
    return tf.unstack(x, axis=axis)


def scan(
    step: Callable[..., Tensor], first: Tensor, arrays: Sequence[Tensor], reverse: builtins.bool
) -> Tensor:
    """`Framework.scan` as one loop of a graph."""
    count = tf.shape(arrays[0])[0]

    def body(done: Tensor, state: Tensor, states: Any) -> tuple[Tensor, Tensor, Any]:
        index = count - 1 - done if reverse else done
        after = step(state, *(tf.gather(x, index) for x in arrays))
        return done + 1, tf.ensure_shape(after, first.shape), states.write(index, state)

    start = 0, first, tf.TensorArray(first.dtype, count, element_shape=first.shape)
    *_, states = tf.while_loop(lambda done, *_: done < count, body, start, maximum_iterations=count)
    return tf.ensure_shape(states.stack(), (arrays[0].shape[0], *first.shape))


def take(x: Tensor, indices: Tensor, axis: int) -> Tensor:
    # The reshape sums the gradient's slices here. A cast would otherwise round each one first.
    return tf.gather(reshape(x, sizes(x)), indices, axis=axis)


def take_along_axis(x: Tensor, indices: Tensor, axis: int) -> Tensor:
    last = x.shape.rank - 1
    if axis != last:
        order = [{axis: last, last: axis}.get(other, other) for other in range(last + 1)]
        taken = take_along_axis(permute_dims(x, order), permute_dims(indices, order), last)
        return permute_dims(taken, order)
    # The gradient of a flat gather is one scatter, while a batched gather's also transposes twice.
    *leading, width = sizes(x)
    starts = arange(0, math.prod(leading), 1, "int64") * width
    offsets = add(reshape(starts, (*leading, 1)), indices)
    return tf.gather_nd(reshape(x, (-1,)), reshape(offsets, (*sizes(offsets), 1)))


def argsort(x: Tensor) -> Tensor:
    # `top_k` puts the first of equal elements first. XLA's ranks -0 below +0, so those are merged.
    return tf.math.top_k(tf.where(x == 0, tf.zeros_like(x), -x), tf.shape(x)[-1]).indices
