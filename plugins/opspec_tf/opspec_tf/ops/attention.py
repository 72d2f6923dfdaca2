import math

import tensorflow as tf
from tensorflow import Tensor

from opspec_tf.native import as_dtype, native_kernel, number, widened
from opspec_tf.primitives import arange, reshape, sizes


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    mask: Tensor | None = None,
    bias: Tensor | None = None,
    causal: bool | str = False,
    scale: float | None = None,
) -> Tensor:
    """The masks and the bias are merged into one addend, often far smaller than the scores.

    Fully masked rows are found in the addend, so only one addition and the softmax read the scores.
    """
    dtype, (q, k, v) = q.dtype, map(widened, (q, k, v))
    (batch, heads, length, depth), (_, kv_heads, keys, value_depth) = sizes(q), sizes(v)
    rows = (batch, kv_heads, heads // kv_heads * length)  # Query heads that share a key head.
    q *= number(max(depth, 1) ** -0.5 if scale is None else scale, q)
    scores = tf.matmul(reshape(q, (*rows, depth)), k, transpose_b=True)

    addend, is_hidden = _addend(q, mask, bias, causal, length, keys), None
    if mask is not None or bias is not None or causal == "bottom_right":
        is_hidden = tf.reduce_all(addend == number(-math.inf, q), -1, keepdims=True)
        addend = tf.where(is_hidden, number(0, q), addend)
    if addend is not None:
        scores = reshape(reshape(scores, (batch, heads, length, keys)) + addend, (*rows, keys))

    output = reshape(tf.matmul(tf.nn.softmax(scores), v), (batch, heads, length, value_depth))
    if is_hidden is not None:
        output = tf.where(is_hidden, number(0, q), output)
    return as_dtype(output, dtype)


def _addend(
    q: Tensor, mask: Tensor | None, bias: Tensor | None, causal: bool | str, length: int, keys: int
) -> Tensor | None:
    if mask is None and bias is None and not causal:
        return None
    addend = tf.zeros((1, 1), q.dtype)
    if bias is not None:
        addend += as_dtype(bias, q.dtype)
    if mask is not None and mask.dtype == tf.bool:
        addend = tf.where(mask, addend, number(-math.inf, q))
    elif mask is not None:
        addend += tf.stop_gradient(as_dtype(mask, q.dtype))
    if causal:
        first = keys - length if causal == "bottom_right" else 0
        positions = reshape(arange(first, first + length, 1, "int64"), (length, 1))
        addend = tf.where(arange(0, keys, 1, "int64") <= positions, addend, number(-math.inf, q))
    return addend


KERNELS = [native_kernel("attention", attention)]
