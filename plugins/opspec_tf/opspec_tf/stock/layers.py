"""Linear maps, norms, activations, dropout, the casts to fp8 and Keras's two cross entropies."""

import keras
import tensorflow as tf
from tensorflow import Tensor

from opspec import Call
from opspec.plugin import FP8_FORMATS
from opspec_tf.native import native_kernel
from opspec_tf.stock.binding import call_layer


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    config = {"units": weight.shape[1], "use_bias": bias is not None}
    return call_layer(keras.layers.Dense, config, [weight, bias], x)


def declines_linear(call: Call) -> str | None:
    if call["x"].ndim < 2 or call["weight"].shape[1] == 0:
        return "it takes a batch, and gives at least one unit"
    return None


def layer_norm(
    x: Tensor, weight: Tensor | None = None, bias: Tensor | None = None, *, eps: float
) -> Tensor:
    config = {"epsilon": eps, "scale": weight is not None, "center": bias is not None}
    return call_layer(keras.layers.LayerNormalization, config, [weight, bias], x)


def rms_norm(x: Tensor, weight: Tensor | None = None, *, eps: float) -> Tensor:
    if weight is None:
        return keras.ops.rms_normalization(x, epsilon=eps)
    return call_layer(keras.layers.RMSNormalization, {"epsilon": eps}, [weight], x)


def gelu(x: Tensor, *, approximate: bool) -> Tensor:
    return keras.ops.gelu(x, approximate=approximate)


def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    return keras.ops.silu(gate) * up


def dropout(x: Tensor, *, rate: float, seed: int | Tensor | None) -> Tensor:
    if seed is None:
        return tf.nn.dropout(x, rate)
    bits = tf.cast(
        seed if isinstance(seed, Tensor) else tf.constant(seed % 2**64, "uint64"), "int64"
    )
    return tf.nn.experimental.stateless_dropout(x, rate, tf.stack([bits, 0]))


def declines_dropout(call: Call) -> str | None:
    return "it takes a rate below 1" if call["rate"] == 1 else None


def quantize_fp8(x: Tensor, scale: float | Tensor, *, format: str) -> tuple[Tensor, Tensor]:
    wide = tf.cast(x, tf.float32)
    return tf.cast(wide * scale, FP8_FORMATS[format].dtype), tf.reduce_max(tf.abs(wide))


def sparse(logits: Tensor, labels: Tensor, *, ignore_index: int, reduction: str) -> Tensor:
    loss = keras.losses.SparseCategoricalCrossentropy(
        from_logits=True, ignore_class=ignore_index, reduction=reduction
    )
    return tf.cast(loss(labels, logits), logits.dtype)


def one_hot(
    logits: Tensor, labels: Tensor, *, ignore_index: int, label_smoothing: float, reduction: str
) -> Tensor:
    loss = keras.losses.CategoricalCrossentropy(
        from_logits=True,
        label_smoothing=label_smoothing,
        reduction="mean_with_sample_weight" if reduction == "mean" else reduction,
    )
    labels = tf.cast(labels, tf.int64)
    targets = tf.one_hot(labels, logits.shape[-1])
    return tf.cast(loss(targets, logits, sample_weight=labels != ignore_index), logits.dtype)


def declines_loss(call: Call) -> str | None:
    return "it takes a batch" if call["logits"].ndim < 2 else None


KERNELS = [
    native_kernel("linear", linear, declines=declines_linear, name="dense"),
    native_kernel("layer_norm", layer_norm, name="layer"),
    native_kernel("rms_norm", rms_norm, name="layer"),
    native_kernel("gelu", gelu, name="gelu"),
    native_kernel("swiglu", swiglu, name="silu"),
    native_kernel("dropout", dropout, declines=declines_dropout, name="dropout"),
    native_kernel("quantize_fp8", quantize_fp8, name="cast"),
    native_kernel("cross_entropy", sparse, declines=declines_loss, name="sparse"),
    native_kernel("cross_entropy", one_hot, declines=declines_loss, name="one_hot"),
]
