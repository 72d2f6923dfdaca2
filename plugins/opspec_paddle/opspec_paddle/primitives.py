"""Paddle's operations under the Array API's names, for `opspec.plugin.ArrayNamespace`.

A function with a docstring repairs a result that Paddle gets wrong on a CPU.
"""

import builtins
import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import paddle
from paddle import Tensor
from paddle.nn import functional

from opspec_paddle import private_api
from opspec_paddle.casts import DTYPE_NAMES, cast, scaled
from opspec_paddle.graphs import sizes
from opspec_paddle.private_api import constant, masked_fill

bool, uint8 = paddle.bool, paddle.uint8
int8, int16, int32, int64 = paddle.int8, paddle.int16, paddle.int32, paddle.int64
float16, bfloat16 = paddle.float16, paddle.bfloat16
float32, float64 = paddle.float32, paddle.float64

abs, floor, ceil = paddle.abs, paddle.floor, paddle.ceil
isfinite, isinf, isnan = paddle.isfinite, paddle.isinf, paddle.isnan
expm1, log, log1p = paddle.expm1, paddle.log, paddle.log1p
sin, cos, tanh, erf = paddle.sin, paddle.cos, paddle.tanh, paddle.erf
add, subtract, multiply, divide = paddle.add, paddle.subtract, paddle.multiply, paddle.divide
floor_divide, remainder, pow = paddle.floor_divide, paddle.remainder, paddle.pow
maximum, minimum = paddle.maximum, paddle.minimum
less, less_equal = paddle.less_than, paddle.less_equal
greater, greater_equal = paddle.greater_than, paddle.greater_equal
logical_not, logical_and, logical_or = paddle.logical_not, paddle.logical_and, paddle.logical_or
logical_xor, bitwise_right_shift = paddle.logical_xor, paddle.bitwise_right_shift
bitwise_and, bitwise_or, bitwise_xor = paddle.bitwise_and, paddle.bitwise_or, paddle.bitwise_xor
argmax, max, min, any, all = paddle.argmax, paddle.amax, paddle.amin, paddle.any, paddle.all
arange, concat, take, unstack = paddle.arange, paddle.concat, paddle.index_select, paddle.unbind
permute_dims, cumulative_sum = paddle.transpose, paddle.cumsum

_UNDERFLOW = {float32: -88.7, float64: -709.7}


def negative(x: Tensor) -> Tensor:
    return scaled(x, -1)


def exp(x: Tensor) -> Tensor:
    """`paddle.exp` never reaches 0, so a masked key would keep a weight."""
    x = x if x.dtype in _UNDERFLOW else cast(x, "float32")
    if x.dtype == float32 and not paddle.in_dynamic_mode():  # Faster, but has no second derivative.
        return functional.thresholded_relu(paddle.exp(x), math.exp(_UNDERFLOW[float32]), 0.0)
    is_nonzero = greater(x, constant(_UNDERFLOW[x.dtype], x.dtype))
    return multiply(paddle.exp(x), paddle.cast(is_nonzero, x.dtype))


def sqrt(x: Tensor) -> Tensor:
    """`paddle.sqrt` gives NaN for infinity."""
    return where(less(x, constant(math.inf, x.dtype)), paddle.sqrt(x), x)


def equal(x1: Tensor, x2: Tensor) -> Tensor:
    """`paddle.equal` compares floats with a tolerance."""
    if x1.dtype not in _UNDERFLOW:
        return paddle.equal(x1, x2)
    return logical_and(less_equal(x1, x2), greater_equal(x1, x2))


def not_equal(x1: Tensor, x2: Tensor) -> Tensor:
    return logical_not(equal(x1, x2))


def where(condition: Tensor, x1: Tensor, x2: Tensor) -> Tensor:
    """In a graph, `paddle.where` broadcasts by adding zeros, which is slow and turns -0 into +0."""
    if x1.ndim == 0 and x1.stop_gradient and x2.ndim >= condition.ndim:
        return masked_fill(x2, condition, x1)
    if x2.ndim == 0 and x2.stop_gradient and x1.ndim >= condition.ndim:
        return masked_fill(x1, logical_not(condition), x2)
    return private_api.where(*_broadcast(condition, x1, x2))


def _broadcast(*arrays: Tensor) -> Sequence[Tensor]:
    shapes = {tuple(x.shape) for x in arrays}
    if len(shapes) == 1 and -1 not in shapes.pop():
        return arrays
    columns = itertools.zip_longest(*(reversed(sizes(x)) for x in arrays), fillvalue=1)
    shape = [functools.reduce(_broadcast_size, column) for column in columns][::-1]
    return [paddle.expand(x, shape) for x in arrays]


def _broadcast_size(a: Any, b: Any) -> Any:
    for one, other in ((a, b), (b, a)):
        if isinstance(one, int):
            return other if one == 1 else one
    return private_api.where(a == 1, b, a)


def matmul(x1: Tensor, x2: Tensor) -> Tensor:
    if 0 not in (*x1.shape, *x2.shape):
        return paddle.matmul(x1, x2)
    # The backward pass of an empty product raises unless both gradients are wanted. They are zero,
    # like those of a sum over none of an operand's elements.
    product = paddle.matmul(x1.detach(), x2.detach())
    for x in (x1, x2):
        if not x.stop_gradient:
            product = product + x.flatten()[:0].sum()
    return product


def sum(x: Tensor, axes: Sequence[int], keepdims: builtins.bool) -> Tensor:
    return paddle.sum(x, axes, keepdim=keepdims)


def asarray(values: Any) -> Tensor:
    return paddle.to_tensor(values) if isinstance(values, np.ndarray) else paddle.assign(values)


def full(shape: Sequence[Any], value: Any, dtype: str) -> Tensor:
    if dtype == "float16":
        return cast(full(shape, value, "float32"), dtype)
    return paddle.full(shape, value, dtype)


def scalar(value: float, dtype: str) -> Tensor:
    return constant(value, getattr(paddle, dtype))


def reshape(x: Tensor, shape: Sequence[Any]) -> Tensor:
    """In a graph, `paddle.reshape` takes a size of 0 to mean that of the same axis of `x`."""
    if paddle.in_dynamic_mode() or 0 not in [size for size in shape if isinstance(size, int)]:
        return paddle.reshape(x, shape)
    link = paddle.sum(cast(x, "float32"))  # It is 0, and gives `x` a gradient.
    return cast(paddle.zeros(shape, "float32") + link, DTYPE_NAMES[x.dtype])


def broadcast_to(x: Tensor, shape: Sequence[Any]) -> Tensor:
    if x.dtype in (float16, bfloat16):
        return cast(broadcast_to(cast(x, "float32"), shape), DTYPE_NAMES[x.dtype])
    return paddle.broadcast_to(x, shape)


def take_along_axis(x: Tensor, indices: Tensor, axis: int) -> Tensor:
    return paddle.take_along_axis(x, indices, axis, broadcast=False)


def argsort(x: Tensor) -> Tensor:
    return paddle.argsort(x, stable=True)
