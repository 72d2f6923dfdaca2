"""Running a Keras layer on weights that are passed as arguments."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import keras
import tensorflow as tf
from tensorflow import Tensor


def call_layer(
    kind: Callable[..., keras.Layer],
    config: dict[str, Any],
    given: Sequence[Tensor | None],
    *inputs: Tensor,
    **options: Any,
) -> Any:
    """Float32 weights beside 16-bit data select the mixed-precision policy."""
    dtype, weights = inputs[0].dtype, [weight for weight in given if weight is not None]
    is_mixed = dtype.size == 2 and any(weight.dtype == tf.float32 for weight in weights)
    policy = f"mixed_{dtype.name}" if is_mixed else dtype.name
    shapes = tuple((None,) * (x.shape.rank - 1) + (x.shape[-1],) for x in inputs)
    layer = _built(kind, shapes, dtype=policy, **config)
    values = [
        tf.reshape(tf.cast(weight, layer.variable_dtype), variable.shape)
        for weight, variable in zip(weights, layer.trainable_variables, strict=True)
    ]
    with keras.StatelessScope(list(zip(layer.trainable_variables, values, strict=True))):
        return layer(*inputs, **options)


@functools.lru_cache(64)
def _built(kind: Callable[..., keras.Layer], shapes: tuple[Any, ...], **config: Any) -> keras.Layer:
    with tf.init_scope():
        layer = kind(**config)
        layer.build(*shapes)
    return layer
