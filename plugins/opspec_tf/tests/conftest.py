import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import pytest
import tensorflow as tf

import opspec


@dataclass
class Case:
    """A call of an operator, and the same mathematics in TensorFlow's own operations."""

    ours: Callable
    formula: Callable
    shapes: list[tuple[int, ...]]

    @property
    def inputs(self):
        rng = np.random.default_rng(0)
        return [tf.constant(rng.normal(size=shape), tf.float32) for shape in self.shapes]

    def check(self, measure):
        """`measure(function, *inputs)` must give the same for both."""
        assert_near(measure(self.ours, *self.inputs), measure(self.formula, *self.inputs))


def assert_near(got, expected, tolerance=1e-4):
    for pair in zip(tf.nest.flatten(got), tf.nest.flatten(expected), strict=True):
        ours, theirs = (tf.cast(tf.convert_to_tensor(x), tf.float64).numpy() for x in pair)
        assert np.abs(theirs).max() > 0
        np.testing.assert_allclose(ours, theirs, rtol=0, atol=tolerance * np.abs(theirs).max())


def with_gradients(function, *inputs):
    with tf.GradientTape() as tape:
        tape.watch([x for x in inputs if isinstance(x, tf.Tensor)])
        y = function(*inputs)
        loss = tf.reduce_sum(tf.sin(3 * y))
    return y, tape.gradient(loss, inputs)


def causal_attention(q, k, v):
    scores = tf.matmul(q, k, transpose_b=True) / math.sqrt(q.shape[-1])
    places = tf.range(tf.shape(q)[2])
    return tf.nn.softmax(tf.where(places <= places[:, None], scores, -math.inf)) @ v


def linear_loss(x, weight):
    return tf.reduce_mean(tf.reduce_logsumexp(x @ weight, -1) - (x @ weight)[..., 1])


def second_class(x):
    return tf.ones(tf.shape(x)[:-1], tf.int32)


CASES = {
    "softmax": Case(
        lambda x, bias: opspec.get("softmax")(x, bias=bias, scale=0.5),
        lambda x, bias: tf.nn.softmax(x * 0.5 + bias),
        [(2, 3, 5), (5,)],
    ),
    "attention": Case(
        lambda q, k, v: opspec.get("attention")(q, k, v, causal=True),
        causal_attention,
        [(2, 1, 3, 4)] * 3,
    ),
    "gelu": Case(opspec.get("gelu"), tf.nn.gelu, [(2, 3, 5)]),
    "linear_cross_entropy": Case(
        lambda x, weight: opspec.get("linear_cross_entropy")(x, weight, second_class(x)),
        linear_loss,
        [(2, 3, 4), (4, 5)],
    ),
}


@pytest.fixture(params=CASES)
def case(request):
    return CASES[request.param]


@pytest.fixture
def near():
    return assert_near


@pytest.fixture
def differentiated():
    return with_gradients
