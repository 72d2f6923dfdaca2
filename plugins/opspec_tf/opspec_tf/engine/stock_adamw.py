"""Keras's AdamW and loss scaling, which the fused optimiser is compared with."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import keras
import tensorflow as tf
from tensorflow import Tensor

import opspec


class StockAdamW:
    """Keras's AdamW, stepped eagerly on float32 copies of 16-bit variables."""

    def __init__(
        self, parameters: Mapping[str, Any], scaling: opspec.LossScaling | None, **options: Any
    ) -> None:
        self._masters = [
            p if p.dtype == "float32" else keras.Variable(tf.cast(p, tf.float32), dtype="float32")
            for p in parameters.values()
        ]
        self._outer = self._inner = keras.optimizers.AdamW(**options)
        if scaling is not None:
            self._outer = keras.optimizers.LossScaleOptimizer(
                self._inner, scaling.initial_scale, scaling.growth_interval
            )
        self._outer.build(self._masters)
        self._epsilon, self.scale_loss = self._inner.epsilon, self._outer.scale_loss
        self.learning_rate = 0.0

        self.slots = {"loss_scale": self._outer.dynamic_scale} if scaling else {}
        _iterations, _learning_rate, *moments = self._inner.variables
        for index, (name, parameter) in enumerate(parameters.items()):
            self.slots[f"{name}.exp_avg"] = moments[2 * index]
            self.slots[f"{name}.exp_avg_sq"] = moments[2 * index + 1]
            if self._masters[index] is not parameter:
                self.slots[f"{name}.master_param"] = self._masters[index]

    def apply(self, gradients: Sequence[Tensor], parameters: Sequence[Any]) -> None:
        # Keras adds its epsilon before the bias correction, and the contract after.
        step = int(self._inner.iterations) + 1
        self._inner.epsilon = self._epsilon * math.sqrt(1 - self._inner.beta_2**step)
        self._inner.learning_rate = self.learning_rate
        self._outer.apply([tf.cast(gradient, tf.float32) for gradient in gradients], self._masters)
        for parameter, master in zip(parameters, self._masters, strict=True):
            parameter.assign(tf.cast(master, parameter.dtype))
