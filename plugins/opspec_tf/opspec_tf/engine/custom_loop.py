"""Training under a gradient tape. Unlike `fit`, it weighs shards of unequal sizes exactly."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import tensorflow as tf
from numpy.typing import NDArray
from tensorflow import Tensor

from opspec.plugin import Training
from opspec_tf.engine.model import KerasTrainer


class CustomLoop(KerasTrainer):
    def __init__(self, training: Training, strategy: tf.distribute.Strategy) -> None:
        super().__init__(training, strategy)
        self._steps: dict[bool, Callable[..., Any]] = {}
        self._rate: float | None = None

    def step(self, batch: Sequence[NDArray[Any]], rate: float | None) -> Mapping[str, float]:
        updates = rate is not None
        if updates and rate != self._rate:
            self.optimizer.learning_rate = self._rate = rate
        if updates not in self._steps:
            self._steps[updates] = step = partial(self._on_all_replicas, updates)
            if self.training.mode != "eager":
                specs = [tf.TensorSpec((None, *array.shape[1:]), array.dtype) for array in batch]
                graph = tf.function(step, autograph=False)
                self._steps[updates] = graph.get_concrete_function(*specs)
        metrics = self._steps[updates](*map(tf.constant, batch))
        return dict(zip(self.training.metrics, np.asarray(metrics).tolist(), strict=True))

    def _on_all_replicas(self, updates: bool, inputs: Tensor, targets: Tensor) -> Tensor:
        step = tf.autograph.experimental.do_not_convert(partial(self._on_one_replica, updates))
        metrics = self.strategy.run(step, (inputs, targets))
        return tf.add_n(self.strategy.experimental_local_results(metrics))

    def _on_one_replica(self, updates: bool, inputs: Tensor, targets: Tensor) -> Tensor:
        context = tf.distribute.get_replica_context()
        replicas, examples = context.num_replicas_in_sync, tf.shape(inputs)[0]
        if replicas > 1:
            start, stop = (
                index * (examples // replicas) + tf.minimum(index, examples % replicas)
                for index in (context.replica_id_in_sync_group + offset for offset in (0, 1))
            )
            inputs, targets = inputs[start:stop], targets[start:stop]
        with tf.GradientTape(watch_accessed_variables=updates) as tape:
            with self.precision():
                outputs = self.model(inputs, training=updates)
            count = tf.cast(examples, tf.float32)
            metrics = self.training.shares(outputs, targets, self.parameters, count, replicas)
            loss = self.optimizer.scale_loss(metrics["loss"])
        if updates:
            parameters = list(self.parameters.values())
            self.optimizer.apply(tape.gradient(loss, parameters), parameters)
        return tf.stack(list(metrics.values()))
