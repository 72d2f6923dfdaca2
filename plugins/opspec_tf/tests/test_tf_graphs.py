"""`tf.function`, XLA and Keras."""

import re

import keras
import numpy as np
import pytest
import tensorflow as tf

import opspec

attention = opspec.get("attention")
with_and_without_xla = pytest.mark.parametrize("jit_compile", [False, True], ids=["graph", "xla"])


@with_and_without_xla
def test_a_graph_may_not_know_the_batch_or_the_length(case, jit_compile, differentiated, near):
    def open_shape(shape):
        return {3: (None, None, shape[-1]), 4: (None, 1, None, 4)}.get(len(shape), shape)

    graph = tf.function(
        lambda *inputs: differentiated(case.ours, *inputs),
        [tf.TensorSpec(open_shape(shape)) for shape in case.shapes],
        jit_compile=jit_compile,
    )
    near(graph(*case.inputs), differentiated(case.formula, *case.inputs))


@with_and_without_xla
def test_a_postponed_check_fires_with_its_message_and_the_shapes(jit_compile):
    graph = tf.function(
        lambda q, k: attention(q, k, k, causal=True),
        [tf.TensorSpec((None, 1, None, 4))] * 2,
        jit_compile=jit_compile,
    )
    q = tf.ones((2, 1, 3, 4))
    np.testing.assert_allclose(graph(q, q), q, rtol=1e-6)
    # TensorFlow's own operations would accept both: one batch item broadcasts.
    for shape, problem in [
        ((2, 1, 5, 4), "needs equal query"),
        ((1, 1, 3, 4), "k must have shape"),
    ]:
        with pytest.raises(tf.errors.InvalidArgumentError) as raised:
            graph(q, tf.ones(shape))
        words = re.sub(r"[\W_]+", " ", raised.value.message)
        assert problem in words
        assert "2 1 3 4" in words
        assert " ".join(map(str, shape)) in words


def test_an_unknown_rank_or_width_is_refused_while_tracing():
    graph = tf.function(lambda x: opspec.get("rotary")(x, tf.ones((3, 1)), tf.ones((3, 1))))
    with pytest.raises(ValueError, match="needs each tensor's rank"):
        graph.get_concrete_function(tf.TensorSpec(None))
    with pytest.raises(ValueError, match="Declare the others in the input signature"):
        graph.get_concrete_function(tf.TensorSpec((1, 1, 3, None)))


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_xla_keeps_a_nan_in_a_maximum(dtype):
    def extremes(x):
        xp = opspec.namespace(x)
        return [xp.max(x), xp.min(x), xp.maximum(x, 0.0)[1], xp.minimum(0.0, x)[1]]

    x = tf.constant([1, np.nan, 2], dtype)
    assert np.isnan(tf.function(extremes, jit_compile=True)(x)).all()


class Block(keras.Layer):
    def build(self, shape):
        self.gain = self.add_weight(shape[-1:], "ones", autocast=False)
        self.qkv, self.out = self.add_weight((8, 24)), self.add_weight((8, 8))

    def call(self, x):
        weights = opspec.MhaWeights.from_packed(self.qkv, self.out)
        x += opspec.get("mha")(opspec.get("rms_norm")(x, self.gain), weights, heads=2, causal=True)
        return opspec.get("gelu")(x)


@pytest.mark.parametrize("policy", ["mixed_float16", "mixed_bfloat16"])
def test_a_functional_keras_model_trains_in_mixed_precision(policy, near):
    keras.utils.set_random_seed(0)
    block, inputs = Block(dtype=policy), keras.Input((None, 8))
    model = keras.Model(inputs, block(inputs))
    assert (model.output.shape, model.output.dtype) == ((None, None, 8), policy[len("mixed_") :])

    x = np.random.normal(size=(5, 3, 8)).astype("float32")
    before = model.get_weights()
    model.compile(keras.optimizers.SGD(0.5), "mse")
    losses = model.fit(x, np.zeros_like(x), batch_size=3, epochs=4, verbose=0).history["loss"]
    assert losses[-1] < 0.9 * losses[0]
    assert all(np.any(old != new) for old, new in zip(before, model.get_weights(), strict=True))

    wide = Block()
    wide.build(x.shape)
    wide.set_weights(block.get_weights())
    near(model(x), wide(x), tolerance=0.03)
