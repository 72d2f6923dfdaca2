"""What needs a process in which neither TensorFlow nor opspec has started. Prints JSON."""

import json
import os
import sys

import numpy as np

import opspec
import opspec_tf

os.environ["TF_XLA_FLAGS"] = "--tf_xla_enable_xla_devices"  # They stand in for an accelerator.
opspec_tf.opspec_frameworks()[0].load()  # So opspec imports TensorFlow, but discovers nothing.
tf = sys.modules["tensorflow"]
cpu = tf.config.list_physical_devices("CPU")[0]
tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 2)
tf.config.threading.set_intra_op_parallelism_threads(1)


class Model(tf.Module):
    def __init__(self):
        shapes = (4, 12), (4, 4), (4, 4), (4, 5)
        self.weights = [tf.Variable(tf.random.normal(shape, seed=1) / 2) for shape in shapes]

    @tf.function(
        input_signature=[tf.TensorSpec((None, None, 4)), tf.TensorSpec((None, None), "int32")]
    )
    def __call__(self, x, labels):
        qkv, output, hidden, classes = self.weights
        weights = opspec.MhaWeights.from_packed(qkv, output)
        x = opspec.namespace(x).add(x, opspec.get("mha")(x, weights, heads=2, causal=True))
        x = opspec.get("gelu")(opspec.get("fp8_linear")(opspec.get("layer_norm")(x), hidden))
        x = opspec.get("swiglu")(x, opspec.get("softmax")(x))
        return opspec.get("linear_cross_entropy")(x, classes, labels)


def saved_model():
    model, x = Model(), tf.reshape(tf.sin(tf.range(24.0)), (2, 3, 4))
    with tf.GradientTape() as tape:
        loss = model(x, tf.ones((2, 3), tf.int32))
    tf.saved_model.save(model, sys.argv[1])
    return [loss, *tape.gradient(loss, model.weights)]


def devices():
    here = tf.ones((2, 3))
    with tf.device("/device:XLA_CPU:0"):
        there = tf.identity(here)
    with tf.device("CPU:1"):
        second_cpu = tf.identity(here)
    pairs = (here, second_cpu), (there, here), (here, there)
    return [opspec.explain("softmax", x, bias=bias).passed_over.get("tf/simd") for x, bias in pairs]


def mirrored(betas):
    strategy = tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"])
    with strategy.scope():
        summed = tf.VariableAggregation.SUM
        param, m = tf.Variable([1.0, 2.0], aggregation=summed), tf.Variable([0.0, 0.0])
        v, step = tf.keras.Variable(np.zeros(2, "float32")), tf.Variable(0, aggregation=summed)

    def update():
        grads = [tf.constant([0.5, -1.0])]
        opspec.get("adamw")([param], grads, [m], [v], step, lr=0.1, betas=betas)

    strategy.run(update)
    tf.function(lambda: strategy.run(update))()
    with strategy.scope():
        update()
    return [strategy.experimental_local_results(x) for x in (param, step)]


found = {
    "saved_model": saved_model(),
    "devices": devices(),
    "mirrored": [mirrored((0.9, 0.999)), mirrored((0.0, 0.999))],
    "threads": opspec._dispatch.registry.framework("tf").thread_count(),
}
print(json.dumps(found, default=lambda tensor: tensor.numpy().tolist()))
