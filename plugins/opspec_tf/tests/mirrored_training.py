"""fp8 training on one device and on two, which needs a fresh process. Prints each copy's state."""

import json

import keras
import numpy as np
import tensorflow as tf

import opspec
from opspec_tf import layers, optimizers

cpu = tf.config.list_physical_devices("CPU")[0]
tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 2)


def train(strategy):
    with strategy.scope():
        layer = layers.Linear(4, 2, kernel_initializer=keras.initializers.RandomNormal(seed=0))
        scaling = opspec.LossScaling(initial_scale=8.0)
        optimizer = optimizers.AdamW(0.01, global_clipnorm=0.5, loss_scaling=scaling)

    def step(x, penalties):
        replica = tf.distribute.get_replica_context().replica_id_in_sync_group
        x, penalties = (
            tf.stack(tf.split(whole, strategy.num_replicas_in_sync))[replica]
            for whole in (x, penalties)
        )
        with tf.GradientTape() as tape, opspec.fp8_autocast():
            loss = tf.reduce_sum(layer(x, training=True) * x[:, :2])
            loss = optimizer.scale_loss(loss + tf.reduce_sum(penalties * layer.bias[0]))
        optimizer.apply(tape.gradient(loss, layer.trainable_weights), layer.trainable_weights)

    run = tf.function(lambda *arguments: strategy.run(step, arguments))
    for index, x in enumerate(np.random.default_rng(0).normal(size=(3, 4, 4))):
        overflow = np.inf if index == 1 else 0.0  # On the second replica alone.
        run(tf.constant(x, tf.float32), tf.constant([0.0, overflow]))
    copies = {
        v.name: strategy.experimental_local_results(v.value)
        for v in (*layer.weights, *optimizer.variables)
    }
    return [
        {name.removeprefix(layer.name): c[replica].numpy().tolist() for name, c in copies.items()}
        for replica in range(strategy.num_replicas_in_sync)
    ]


strategies = tf.distribute.get_strategy(), tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"])
print(json.dumps(list(map(train, strategies))))
