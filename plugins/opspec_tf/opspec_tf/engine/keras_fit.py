"""Training through Keras's own `fit`, `evaluate` and `predict`."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import keras
import numpy as np
import tensorflow as tf
from numpy.typing import NDArray

from opspec.plugin import Training, Unavailable
from opspec_tf.engine.model import KerasTrainer

_Batch: TypeAlias = Sequence[NDArray[Any]]

_KERAS_METRICS = {"accuracy": lambda: "accuracy", "binary_accuracy": keras.metrics.BinaryAccuracy}


class KerasFit(KerasTrainer):
    """Feeds arrays to a Sequential model and datasets to a subclassed one, to cover both paths."""

    def __init__(self, training: Training, strategy: tf.distribute.Strategy) -> None:
        super().__init__(training, strategy)

        def in_keras_order(name: str) -> Callable[..., Any]:
            return lambda targets, outputs: training.metrics[name](outputs, targets)

        with strategy.scope():
            metrics = [
                _KERAS_METRICS[name]()
                if name in _KERAS_METRICS
                else keras.metrics.MeanMetricWrapper(in_keras_order(name), name)
                for name in training.metrics
                if name != "loss"
            ]
            loss = in_keras_order("loss")
            self.model.compile(self.optimizer, loss, metrics=metrics, jit_compile=False)

    def step(self, batch: _Batch, rate: float | None) -> Mapping[str, float]:
        return self.loop([batch], None if rate is None else [rate], 1, (), lambda: None)[0]

    def loop(
        self,
        batches: Sequence[_Batch],
        rates: Sequence[float] | None,
        epochs: int,
        validation: Sequence[_Batch],
        after_step: Callable[[], None],
    ) -> Sequence[Mapping[str, float]]:
        options = {**self._data(batches), "verbose": 0}
        if rates is None:
            with self.precision():
                return [self.model.evaluate(**options, return_dict=True)]
        if any(len(inputs) % self.strategy.num_replicas_in_sync for inputs, _ in batches):
            raise Unavailable("fit takes a mean of shard means, which needs shards of one size")
        if validation:
            data = self._data(validation)
            options["validation_data"] = (data["x"], data["y"]) if "y" in data else data["x"]
        with self.precision():
            callbacks = [_EachStep(rates, after_step)]
            history = self.model.fit(**options, epochs=epochs, shuffle=False, callbacks=callbacks)
        return [{name: x[epoch] for name, x in history.history.items()} for epoch in range(epochs)]

    def _data(self, batches: Sequence[_Batch]) -> dict[str, Any]:
        inputs, targets = map(np.concatenate, zip(*batches, strict=True))
        size = len(batches[0][0])
        if self.training.subclassed:
            return {"x": tf.data.Dataset.from_tensor_slices((inputs, targets)).batch(size)}
        return {"x": inputs, "y": targets, "batch_size": size}

    def call(
        self, inputs: Mapping[str, NDArray[Any]], training: bool, cotangent: NDArray[Any] | None
    ) -> Mapping[str, NDArray[Any]]:
        if training or cotangent is not None or len(inputs) > 1:
            return super().call(inputs, training, cotangent)
        with self.precision():
            return {"output": self.model.predict(*inputs.values(), verbose=0)}


class _EachStep(keras.callbacks.Callback):
    def __init__(self, rates: Sequence[float], after_step: Callable[[], None]) -> None:
        super().__init__()
        self._rates, self._after_step = rates, after_step

    def on_train_batch_begin(self, batch: int, logs: Any = None) -> None:
        if batch == 0 or self._rates[batch] != self._rates[batch - 1]:
            self.model.optimizer.learning_rate = self._rates[batch]

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        self._after_step()
