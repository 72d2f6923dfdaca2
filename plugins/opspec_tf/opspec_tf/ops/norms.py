import tensorflow as tf
from tensorflow import Tensor

from opspec_tf.native import as_dtype, native_kernel, number, widened


def layer_norm(
    x: Tensor, weight: Tensor | None = None, bias: Tensor | None = None, *, eps: float
) -> Tensor:
    wide = widened(x)
    y = _normalised(wide - tf.reduce_mean(wide, -1, keepdims=True), eps)
    if weight is not None:
        y *= as_dtype(weight, y.dtype)
    return as_dtype(y if bias is None else y + as_dtype(bias, y.dtype), x.dtype)


def rms_norm(x: Tensor, weight: Tensor | None = None, *, eps: float, offset: float) -> Tensor:
    y = _normalised(widened(x), eps)
    if weight is not None:
        y *= as_dtype(weight, y.dtype) + number(offset, y)
    return as_dtype(y, x.dtype)


def _normalised(x: Tensor, eps: float) -> Tensor:
    deviation = tf.sqrt(tf.reduce_mean(tf.square(x), -1, keepdims=True) + number(eps, x))
    # The gradient of a division takes three more passes over `x`, and that of `rsqrt` underflows.
    return x * (number(1, x) / deviation)


KERNELS = [native_kernel("layer_norm", layer_norm), native_kernel("rms_norm", rms_norm)]
