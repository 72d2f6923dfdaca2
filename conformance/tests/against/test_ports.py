"""`check_against` on ports of a PyTorch reference to other frameworks."""

import textwrap

import keras
import numpy as np
import paddle
import pytest
import tensorflow as tf
import torch
from torch import nn

from opspec._dispatch import registry
from opspec_conformance import check_against

pytestmark = pytest.mark.filterwarnings("ignore:When training, we now always track")


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def judged(reference, kernel, framework, *args, **options):
    args = [torch.randn(x) if isinstance(x, tuple) else x for x in args]
    options = {"level": "quick", "keep": ["shapes"]} | options
    return check_against(reference, kernel, args, framework=framework, **options)


def wrong_outputs(report):
    return {finding.output for result in report.failures for finding in result.findings}


def assert_all_judged(report, reference):
    """It passes, and so does the gradient of every parameter."""
    assert report.ok, report
    gradients = {f"d(self.{name})" for name, _ in reference.named_parameters()}
    assert gradients <= report.results[0].resolutions.keys()


def text(report):
    return " ".join(str(report).split())


# Functions


def gated(x, gate, scale=0.5):
    return x * torch.sigmoid(gate * scale)


SIGMOIDS = {
    "numpy": lambda x: 1 / (1 + np.exp(-x)),
    "tf": tf.sigmoid,
    "paddle": paddle.nn.functional.sigmoid,
}


@pytest.mark.parametrize("framework", SIGMOIDS)
def test_a_function(framework):
    def port(x, gate, scale=0.5):
        return x * SIGMOIDS[framework](gate * scale)

    report = judged(gated, port, framework, (3, 5), (3, 5), keep=[])
    assert report.ok, report
    assert {result.gradients for result in report.results} == {framework != "numpy"}
    assert ("numpy has no autograd" in text(report)) == (framework == "numpy")
    faulty = judged(gated, lambda x, gate: port(x, gate, 0.501), framework, (3, 5), (3, 5))
    assert wrong_outputs(faulty) == {"result"}


@pytest.mark.parametrize(
    ("framework", "stop"), [("tf", tf.stop_gradient), ("paddle", paddle.Tensor.detach)]
)
def test_a_function_whose_gradient_alone_is_wrong(framework, stop):
    report = judged(lambda x: x * x, lambda x: x * stop(x), framework, (3, 5))
    assert wrong_outputs(report) == {"d(x)"}


def test_a_function_that_lacks_the_modules_weights_is_told_so():
    report = judged(nn.Linear(4, 4), lambda x: x @ np.eye(4, dtype=x.dtype), "numpy", (3, 4))
    assert "It may lack the reference's weights" in text(report)


@pytest.mark.skipif("jax" in registry.loaders(), reason="The example plugin is installed.")
def test_jax_without_its_plugin_says_how_to_get_it():
    with pytest.raises(ValueError, match=r"pip install \./examples/opspec_jax"):
        judged(gated, gated, "jax", (3, 5), (3, 5))


# Stock layers. Their weights are square, so that a wrong layout would still fit.


def stack():
    layers = [nn.Embedding(4, 4), nn.Linear(4, 4), nn.Tanh(), nn.LayerNorm(4), nn.Linear(4, 4)]
    return nn.Sequential(*layers)


def keras_stack(epsilon=1e-5, dtype=None):
    layers = keras.layers
    return keras.Sequential(
        [
            layers.Embedding(4, 4, dtype=dtype),
            layers.Dense(4, "tanh", dtype=dtype),
            layers.LayerNormalization(epsilon=epsilon, dtype=dtype),
            layers.Dense(4, dtype=dtype),
        ]
    )


def paddle_stack(epsilon=1e-5):
    layers = paddle.nn
    first = [layers.Embedding(4, 4), layers.Linear(4, 4), layers.Tanh()]
    return layers.Sequential(*first, layers.LayerNorm(4, epsilon), layers.Linear(4, 4))


TOKENS = torch.tensor([[0, 3, 1], [2, 2, 0]])


@pytest.mark.parametrize(("framework", "build"), [("tf", keras_stack), ("paddle", paddle_stack)])
def test_stock_layers_get_the_weights_in_their_own_layouts(framework, build):
    reference = stack()
    report = judged(reference, build(), framework, TOKENS)
    assert_all_judged(report, reference)
    assert "transposed" not in text(report)
    assert wrong_outputs(judged(reference, build(epsilon=1e-3), framework, TOKENS)) == {"result"}


def test_a_keras_layer_is_judged_in_the_dtype_of_its_policy_alone():
    def statuses(policy):
        reference, port = nn.Linear(16, 16), keras.layers.Dense(16, dtype=policy)
        report = judged(reference, port, "tf", (3, 16), dtypes=["bfloat16"])
        return {(result.status, result.note) for result in report.results}

    assert statuses("mixed_bfloat16") == statuses("bfloat16") == {("passed", None)}
    ((status, note),) = statuses("float32")
    assert status == "declined"
    assert "computes in float32" in note


class KerasImages(keras.Layer):
    """Takes and returns channels first."""

    def __init__(self, *layers, training=False):
        super().__init__()
        self.steps, self.is_training = list(layers), training

    def call(self, x):
        x = tf.transpose(x, [0, 2, 3, 1])
        for layer in self.steps:
            x = layer(x, training=self.is_training)
        return tf.transpose(x, [0, 3, 1, 2])


def test_keras_convolutions():
    reference = nn.Sequential(
        nn.Conv2d(3, 3, 3), nn.ConvTranspose2d(3, 3, 3), nn.Conv2d(3, 6, 3, groups=3)
    )
    port = KerasImages(
        keras.layers.Conv2D(3, 3),
        keras.layers.Conv2DTranspose(3, 3),
        keras.layers.DepthwiseConv2D(3, depth_multiplier=2),
    )
    assert_all_judged(judged(reference, port, "tf", (2, 3, 5, 5)), reference)


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.q, self.k, self.v, self.out = (nn.Linear(8, 8) for _ in range(4))

    def forward(self, x):
        q, k, v = (f(x).unflatten(-1, (2, 4)).transpose(1, 2) for f in (self.q, self.k, self.v))
        return self.out(((q @ k.mT / 2).softmax(-1) @ v).transpose(1, 2).flatten(2))


def test_keras_attention_whose_weights_are_split_into_heads():
    x, reference = keras.Input((None, 8)), Attention()
    port = keras.Model(x, keras.layers.MultiHeadAttention(2, 4)(x, x))
    assert_all_judged(judged(reference, port, "tf", (2, 3, 8)), reference)


def test_a_recurrent_paddle_layer():
    reference = nn.LSTM(4, 4, batch_first=True)
    assert_all_judged(judged(reference, paddle.nn.LSTM(4, 4), "paddle", (2, 3, 4)), reference)


# Batch norm


def batch_norm(framework, training):
    if framework == "tf":
        norm = keras.layers.BatchNormalization(momentum=0.9, epsilon=1e-5)
        port = KerasImages(norm, training=training)
        port(tf.ones((2, 3, 2, 2)))
        return port
    port = paddle.nn.BatchNorm2D(3)
    port.train() if training else port.eval()
    return port


@pytest.mark.parametrize("framework", ["tf", "paddle"])
def test_batch_norm_gets_the_references_statistics(framework):
    reference = nn.BatchNorm2d(3)
    reference(5 + 3 * torch.randn(4, 3, 2, 2))
    report = judged(reference.eval(), batch_norm(framework, False), framework, (4, 3, 2, 2))
    assert_all_judged(report, reference)


@pytest.mark.parametrize("framework", ["tf", "paddle"])
def test_batch_norm_in_training_differs_only_by_its_biased_running_variance(framework):
    port = batch_norm(framework, True)

    def weights():
        return [
            (id(x), x.numpy()) for x in (port.weights if framework == "tf" else port.parameters())
        ]

    before = weights()
    report = judged(nn.BatchNorm2d(3), port, framework, (4, 3, 2, 2))
    assert wrong_outputs(report) == {"self.running_var"}
    np.testing.assert_equal(weights(), before)


@pytest.mark.parametrize("framework", ["tf", "paddle"])
def test_batch_norms_in_different_modes(framework):
    idle = judged(nn.BatchNorm2d(3), batch_norm(framework, False), framework, (4, 3, 2, 2))
    assert "Put both in one mode" in text(idle)
    busy = judged(nn.BatchNorm2d(3).eval(), batch_norm(framework, True), framework, (4, 3, 2, 2))
    assert "the kernel changed self.running_mean" in text(busy)


# Weights of the port's own making


class Perceptron(tf.Module):
    def __init__(self, hidden, activation=tf.tanh):
        self.up, self.down = tf.Variable(tf.ones((4, hidden))), tf.Variable(tf.ones((hidden, 4)))
        self.activation = activation

    @tf.function
    def __call__(self, x):
        return self.activation(x @ self.up) @ self.down


def perceptron(hidden):
    return nn.Sequential(nn.Linear(4, hidden, False), nn.Tanh(), nn.Linear(hidden, 4, False))


@pytest.mark.parametrize("hidden", [4, 6])
def test_a_traced_tf_module_whose_weights_are_transposed(hidden):
    reference, port = perceptron(hidden), Perceptron(hidden)
    port(tf.ones((3, 4)))
    report = judged(reference, port, "tf", (3, 4))
    assert_all_judged(report, reference)
    assert "was given 0.weight, 2.weight transposed" in text(report)
    assert all((weight.numpy() == 1).all() for weight in port.variables)


def test_if_no_layout_fits_the_report_says_what_was_assumed():
    said = text(judged(perceptron(4), Perceptron(4, tf.cos), "tf", (3, 4)))
    assert "By order, it got 0.weight as up, 2.weight as down" in said
    assert "whether it keeps 0.weight, 2.weight transposed" in said


def test_a_pytorch_kernel_is_not_forgiven_a_transposed_weight():
    class Transposed(nn.Linear):
        def forward(self, x):
            return x @ self.weight + self.bias

    assert not judged(nn.Linear(4, 4), Transposed(4, 4), "torch", (3, 4)).ok


class Gate(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate, self.up, self.down = (nn.Linear(4, 4) for _ in range(3))

    def forward(self, x):
        return self.down(self.gate(x).sigmoid() * self.up(x))


class PaddleGate(paddle.nn.Layer):
    def __init__(self):
        super().__init__()
        self.up, self.gate, self.out = (paddle.nn.Linear(4, 4) for _ in range(3))

    def forward(self, x):
        return self.out(paddle.nn.functional.sigmoid(self.gate(x)) * self.up(x))


@pytest.mark.parametrize("wrap", [lambda layer: layer, paddle.jit.to_static])
def test_names_go_before_order(wrap):
    reference, port = Gate(), wrap(PaddleGate())
    port(paddle.ones((3, 4)))
    assert_all_judged(judged(reference, port, "paddle", (3, 4)), reference)


def test_a_parameter_with_no_counterpart_is_refused():
    with pytest.raises(
        ValueError, match=r"parameter weight, of shape \(3, 4\). It has left: weight \(5, 4\)"
    ):
        judged(nn.Linear(4, 3), keras.layers.Dense(5), "tf", (3, 4))


# The command

PROBLEM = """
    import torch
    Model = torch.nn.Linear
    get_inputs = lambda: [torch.randn(3, 4)]
    get_init_inputs = lambda: [4, 4]
"""
KERAS_PORT = """
    import keras

    class ModelNew(keras.layers.Dense):
        def __init__(self, inputs, outputs):
            super().__init__(outputs)
"""


def test_the_command_finds_the_framework_and_builds_the_layer(installation):
    for name, source in (("problem.py", PROBLEM), ("port.py", KERAS_PORT)):
        (installation.folder / name).write_text(textwrap.dedent(source))
    status, output = installation.run(
        "conform", "port.py", "--against", "problem.py", "--level", "quick"
    )
    assert status == 0, output
    assert "the kernel is not a module" not in output
