"""Softmax, `dot_product_attention`, and the two paths through `MultiHeadAttention`."""

from functools import partial

import keras
import tensorflow as tf
from tensorflow import Tensor

from opspec import Call, MhaWeights
from opspec_tf.native import native_kernel
from opspec_tf.stock.binding import call_layer


def softmax(
    x: Tensor, *, mask: Tensor | None, bias: Tensor | None, scale: float, axis: int
) -> Tensor:
    scores = x if scale == 1 else x * scale
    if bias is not None:
        scores = keras.ops.add(scores, bias)
    if mask is not None and mask.dtype != tf.bool:
        scores, mask = keras.ops.add(scores, mask), None
    return tf.cast(keras.layers.Softmax(axis, dtype=scores.dtype.name)(scores, mask=mask), x.dtype)


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    mask: Tensor | None,
    bias: Tensor | None,
    causal: bool | str,
    scale: float | None,
) -> Tensor:
    if mask is not None and mask.dtype != tf.bool:
        mask, bias = None, mask
    q, k, v = (tf.transpose(x, (0, 2, 1, 3)) for x in (q, k, v))
    output = keras.ops.dot_product_attention(q, k, v, bias, mask, scale, is_causal=bool(causal))
    return tf.transpose(output, (0, 2, 1, 3))


def declines_attention(call: Call) -> str | None:
    if call["causal"] == "bottom_right":
        return "it aligns a causal mask to the top left"
    if _has_float_mask(call) and call["bias"] is not None:
        return "it takes one array to add"
    return None


def _has_float_mask(call: Call) -> bool:
    return call["mask"] is not None and call["mask"].dtype != "bool"


def mha(
    with_scores: bool,
    x: Tensor,
    weights: MhaWeights,
    *,
    heads: int,
    context: Tensor | None,
    mask: Tensor | None,
    causal: bool | str,
) -> Tensor:
    config = {
        "num_heads": heads,
        "key_dim": weights.query.shape[1] // heads,
        "value_dim": weights.value.shape[1] // heads,
        "output_shape": weights.output.shape[1],
    }
    values = []
    for weight, bias in zip(weights[:4], weights[4:], strict=True):
        values += [weight, tf.zeros_like(weight[0]) if bias is None else bias]
    returned = call_layer(
        keras.layers.MultiHeadAttention,
        config,
        values,
        x,
        x if context is None else context,
        attention_mask=None if mask is None else mask[(None,) * (4 - mask.shape.rank)],
        use_causal_mask=bool(causal),
        return_attention_scores=with_scores,
    )
    return returned[0] if with_scores else returned


def declines_mha(call: Call) -> str | None:
    if call["weights"].key.shape[1] != call["weights"].query.shape[1]:
        return "it has a key head for each query head"
    return "its mask is boolean" if _has_float_mask(call) else declines_attention(call)


KERNELS = [
    native_kernel("softmax", softmax, name="layer"),
    native_kernel("attention", attention, declines=declines_attention, name="keras"),
    native_kernel("mha", partial(mha, False), declines=declines_mha, name="layer"),
    native_kernel("mha", partial(mha, True), declines=declines_mha, name="with_scores"),
]
