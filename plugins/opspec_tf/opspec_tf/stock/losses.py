"""Keras's two cross entropies."""

import keras
import tensorflow as tf
from tensorflow import Tensor

from opspec import Call
from opspec_tf.native import native_kernel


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


def declines(call: Call) -> str | None:
    return "it takes a batch" if call["logits"].ndim < 2 else None


KERNELS = [
    native_kernel("cross_entropy", sparse, declines=declines, name="sparse"),
    native_kernel("cross_entropy", one_hot, declines=declines, name="one_hot"),
]
