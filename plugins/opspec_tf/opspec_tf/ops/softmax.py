import math

import tensorflow as tf
from tensorflow import Tensor

from opspec_tf import primitives
from opspec_tf.native import as_dtype, native_kernel, number, widened


def softmax(
    x: Tensor,
    *,
    mask: Tensor | None = None,
    bias: Tensor | None = None,
    scale: float = 1.0,
    axis: int = -1,
) -> Tensor:
    # Not `tf.nn.softmax`, which leaves zeros beside a NaN, and takes at most five axes.
    scores = _scaled(widened(x), scale)
    zero, lowest = number(0, scores), number(-math.inf, scores)
    if bias is not None:
        scores += as_dtype(bias, scores.dtype)
    if mask is not None:  # Added, because a `where` that broadcasts is slow.
        is_boolean = mask.dtype == tf.bool
        scores += tf.where(mask, zero, lowest) if is_boolean else as_dtype(mask, scores.dtype)
    peak = tf.stop_gradient(tf.reduce_max(scores, axis, keepdims=True))
    powers = tf.exp(scores - tf.where(peak == lowest, zero, peak))
    total, one = primitives.sum(powers, (axis,), True), number(1, scores)
    return as_dtype(powers * (one / tf.where(total == zero, one, total)), x.dtype)


def backward(
    dy: Tensor,
    y: Tensor,
    x: Tensor,
    *,
    mask: Tensor | None = None,
    bias: Tensor | None = None,
    scale: float = 1.0,
    axis: int = -1,
) -> dict[str, Tensor]:
    dy, y = widened(dy), widened(y)
    dscores = (dy - primitives.sum(dy * y, (axis,), True)) * y
    gradients = {"x": as_dtype(_scaled(dscores, scale), x.dtype)}
    if bias is not None:
        axes, _ = tf.raw_ops.BroadcastGradientArgs(s0=tf.shape(bias), s1=tf.shape(x))
        summed = tf.reshape(tf.reduce_sum(dscores, axes), tf.shape(bias))
        gradients["bias"] = as_dtype(summed, bias.dtype)
    return gradients


def _scaled(x: Tensor, scale: float) -> Tensor:
    return x if scale == 1 else x * number(scale, x)


KERNELS = [native_kernel("softmax", softmax, backward=backward)]
