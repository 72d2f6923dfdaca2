"""`keras.optimizers.AdamW` and `LossScaleOptimizer`. Each call copies its state in and out."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import keras
import tensorflow as tf
from tensorflow import Tensor, Variable

from opspec import Call
from opspec_tf.native import native_kernel
from opspec_tf.private_api import underlying


def adamw(
    params: Sequence[Variable],
    grads: Sequence[Tensor],
    exp_avgs: Sequence[Variable],
    exp_avg_sqs: Sequence[Variable],
    step: Variable,
    *,
    lr: float | Tensor,
    betas: tuple[float, float],
    eps: float,
    weight_decay: float,
) -> None:
    references = tuple(underlying(param).ref() for param in params)
    optimizer = _adamw(
        references, weight_decay=weight_decay, beta_1=betas[0], beta_2=betas[1], epsilon=eps
    )
    iterations, learning_rate, *moments = optimizer.variables
    given = [step, *(moment for pair in zip(exp_avgs, exp_avg_sqs, strict=True) for moment in pair)]
    state = list(zip([iterations, *moments], given, strict=True))
    # Keras keeps the moments in the parameters' dtype.
    for theirs, ours in [*state, (learning_rate, lr)]:
        theirs.assign(keras.ops.cast(ours, theirs.dtype))
    optimizer.apply(list(grads), list(params))
    for theirs, ours in state:
        ours.assign(tf.cast(theirs.value, ours.dtype))


@functools.lru_cache(4)  # A `tf.function` traces twice, and may make variables only once.
def _adamw(references: tuple[Any, ...], **config: float) -> keras.optimizers.AdamW:
    with tf.init_scope():
        optimizer = keras.optimizers.AdamW(**config)
        optimizer.build([reference.deref() for reference in references])
    return optimizer


def declines_adamw(call: Call) -> str | None:
    return "it has one weight decay" if isinstance(call["weight_decay"], tuple) else None


def _copies(call: Call) -> str:
    return "it copies the state in and out, so its time is not Keras's"


def unscale_gradients(
    grads: Sequence[Tensor], scale: float | Tensor
) -> tuple[tuple[Tensor, ...], Tensor]:
    optimizer, _ = _loss_scaler(1)
    optimizer.dynamic_scale.assign(scale)
    unscaled = [keras.ops.divide(grad, optimizer.dynamic_scale) for grad in grads]  # As in `apply`.
    return tuple(unscaled), ~optimizer.check_finite(grads)


def update_loss_scale(
    scale: Tensor, good_steps: Tensor, bad_steps: Tensor, found_inf: Tensor, *, growth_interval: int
) -> tuple[Tensor, Tensor, Tensor]:
    optimizer, parameter = _loss_scaler(growth_interval)
    optimizer.dynamic_scale.assign(scale)
    optimizer.step_counter.assign(good_steps)
    optimizer.apply([tf.where(found_inf, math.inf, 0.0)], [parameter])
    counted = tf.cast(tf.identity(optimizer.step_counter.value), good_steps.dtype)
    return tf.identity(optimizer.dynamic_scale.value), counted, tf.zeros_like(bad_steps)


@functools.cache
def _loss_scaler(interval: int) -> tuple[keras.optimizers.LossScaleOptimizer, keras.Variable]:
    with tf.init_scope():
        parameter = keras.Variable(0.0)
        optimizer = keras.optimizers.LossScaleOptimizer(
            keras.optimizers.SGD(), dynamic_growth_steps=interval
        )
        optimizer.build([parameter])
    return optimizer, parameter


KERNELS = [
    native_kernel("adamw", adamw, declines=declines_adamw, defers=_copies, name="optimizer"),
    native_kernel("unscale_gradients", unscale_gradients, name="optimizer"),
    native_kernel("update_loss_scale", update_loss_scale, name="optimizer"),
]
