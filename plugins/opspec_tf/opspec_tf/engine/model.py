"""A Keras model and its optimiser, built from a framework-neutral `Training`."""

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import keras
import tensorflow as tf
from numpy.typing import NDArray
from tensorflow import Tensor

import opspec
from opspec.plugin import Trainer, Training
from opspec_tf import layers, memory, optimizers
from opspec_tf.engine.stock_adamw import StockAdamW
from opspec_tf.private_api import underlying


class _Subclassed(keras.Model):
    def __init__(self, stack: list[keras.Layer]) -> None:
        super().__init__(name="subclassed")
        self.stack, self.built = stack, True

    def call(self, x: Tensor, training: bool | None = None) -> Tensor:
        for layer in self.stack:
            x = layer(x, training=training)
        return x


class KerasTrainer(Trainer):
    """The model, the optimiser and their state. A subclass takes the steps."""

    def __init__(self, training: Training, strategy: tf.distribute.Strategy) -> None:
        self.training, self.strategy = training, strategy
        policy = training.dtype
        if training.dtype != training.parameter_dtype:
            policy = f"mixed_{policy}"
        with strategy.scope():
            self.layers = [
                _layer(config, policy, training.l2.get(f"{index}.weight"))
                for index, config in enumerate(training.layers)
            ]
            self.model = (_Subclassed if training.subclassed else keras.Sequential)(self.layers)
            self.model.dtype_policy = policy
            owned = {
                f"{index}.{variable.name}": variable
                for index, layer in enumerate(self.layers)
                for variable in layer.weights
            }
            self.parameters = {name: owned[name] for name in training.weights}
            for name, values in training.weights.items():
                self.parameters[name].assign(values)
            self.optimizer, slots = _optimizer(training, self.parameters)
        self._copies = {
            name: strategy.experimental_local_results(underlying(variable))
            for name, variable in ((owned if training.fp8 else self.parameters) | slots).items()
        }

    def precision(self) -> AbstractContextManager[None]:
        return opspec.fp8_autocast(self.training.fp8) if self.training.fp8 else nullcontext()

    def call(
        self, inputs: Mapping[str, NDArray[Any]], training: bool, cotangent: NDArray[Any] | None
    ) -> Mapping[str, NDArray[Any]]:
        tensors = {name: tf.constant(array) for name, array in inputs.items()}
        floats = {name: x for name, x in tensors.items() if x.dtype.is_floating}
        (_, x), *others = tensors.items()
        tape = tf.GradientTape()
        with self.precision(), nullcontext() if cotangent is None else tape:
            if cotangent is not None:
                tape.watch(floats)
            y = self.layers[0](x, **dict(others), training=training)
            for layer in self.layers[1:]:
                y = layer(y, training=training)
            found = {"output": y[0], "output bias": y[1]} if isinstance(y, tuple) else {"output": y}
            total = sum(found.values())
        if cotangent is not None:
            gradients = tape.gradient(total, floats | self.parameters, tf.constant(cotangent))
            found |= {f"d({name})": gradient for name, gradient in gradients.items()}
        return {name: memory.to_numpy(tensor) for name, tensor in found.items()}

    def states(self) -> Sequence[Mapping[str, NDArray[Any]]]:
        return [
            {name: copy.numpy() for name, copy in zip(self._copies, replica, strict=True)}
            for replica in zip(*self._copies.values(), strict=True)
        ]


def _layer(config: Mapping[str, Any], policy: str, l2: float | None) -> keras.Layer:
    name, options = config["name"], {key: x for key, x in config.items() if key != "name"}
    if name in ("relu", "sigmoid"):
        return keras.layers.Activation(name, dtype=policy)
    if name == "linear":
        penalty = l2 and keras.regularizers.L2(l2)
        return layers.Linear(**options, dtype=policy, kernel_regularizer=penalty)
    return layers.build_attention({**config, "dtype": policy})


def _optimizer(training: Training, parameters: Mapping[str, Any]) -> tuple[Any, dict[str, Any]]:
    """The optimiser, and its variables under the names that scenarios use."""
    if training.optimizer == "sgd":
        optimizer = keras.optimizers.SGD()
        optimizer.build(list(parameters.values()))
        return optimizer, {}
    given = {"betas": (0.9, 0.999), "eps": 1e-8, "weight_decay": 0.01, **training.optimizer_options}
    options = dict(zip(("beta_1", "beta_2"), given["betas"], strict=True))
    options |= {"epsilon": given["eps"], "weight_decay": given["weight_decay"]}
    if training.optimizer == "adamw":
        stock = StockAdamW(parameters, training.loss_scaling, **options)
        return stock, stock.slots
    optimizer = optimizers.AdamW(**options, loss_scaling=training.loss_scaling)
    optimizer.build(list(parameters.values()))
    slots = {
        f"{name}.{kind.removesuffix('s')}": slot
        for name, own_slots in zip(parameters, optimizer._slots, strict=True)
        for kind, slot in own_slots.items()
    }
    return optimizer, slots | dict(zip(["loss_scale"], optimizer._scaling_state, strict=False))
