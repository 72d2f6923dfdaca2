"""The behaviour that the plugin relies on in each private interface of TensorFlow and Keras."""

import keras
import pytest
import tensorflow as tf

from opspec_tf import private_api

X, OTHER = tf.constant(2.0), tf.constant(3.0)


def test_a_recorded_operation_replaces_what_ran_while_recording_was_stopped():
    with tf.GradientTape(persistent=True) as tape:
        tape.watch(X)
        with private_api.stop_recording():
            hidden, y = X * X, X * X
        private_api.record_operation("Seven", [y], [X], lambda dy: [7 * dy])
    assert tape.gradient(hidden, X) is None
    assert float(tape.gradient(y, X)) == 7


def test_a_tape_or_an_accumulator_is_seen_with_what_it_watches():
    assert not private_api.is_recording()
    with tf.GradientTape() as tape:
        tape.watch(X)
        assert private_api.is_recording()
        assert [private_api.is_watched(x) for x in (X, OTHER)] == [True, False]
    with tf.autodiff.ForwardAccumulator(X, OTHER):
        assert private_api.is_recording()
        assert private_api.is_watched(X)


@pytest.mark.parametrize("jit_compile", [False, True])
def test_in_xla(jit_compile):
    assert bool(tf.function(private_api.in_xla, jit_compile=jit_compile)()) == jit_compile


def test_a_write_in_a_backward_graph_runs_once_it_is_a_control_output():
    written = tf.Variable(0.0)

    @tf.function
    @tf.custom_gradient
    def identity(x):
        def backward(dy):
            write = tf.raw_ops.AssignVariableOp(resource=written.handle, value=dy)
            private_api.control_outputs().append(write)
            return dy

        assert private_api.control_outputs() is None
        return tf.identity(x), backward

    with tf.GradientTape() as tape:
        tape.watch(X)
        y = identity(X)
    tape.gradient(y, X)
    assert float(written) == 1
    assert private_api.control_outputs() is None


def test_the_seeded_generator_follows_set_seed():
    def first_draw(seed):
        tf.random.set_seed(seed)
        return private_api.seeded_generator().random()

    assert first_draw(1) == first_draw(1) != first_draw(2)
    tf.random.set_seed(None)
    assert private_api.seeded_generator() is None


def test_seeded_repeats_tensorflows_draws_and_restores_the_generator():
    def draw(seed):
        with private_api.seeded(seed):
            return float(tf.random.uniform(()))

    before = private_api.seeded_generator()
    assert draw(1) == draw(1) != draw(2)
    assert private_api.seeded_generator() is before


def test_the_underlying_variable_is_uncast_and_writable():
    class Writes(keras.layers.Dense):
        def call(self, x):
            assert self.bias.value.dtype == tf.float16
            private_api.underlying(self.bias).assign([1 + 2**-20])
            return x

    layer = Writes(1, dtype="mixed_float16")
    layer(tf.ones((1, 1)))
    assert layer.bias.numpy() == [1 + 2**-20]


def test_keras_mask():
    tokens = tf.constant([[1, 0]])
    embedded = keras.layers.Embedding(2, 1, mask_zero=True)(tokens)
    assert private_api.keras_mask(embedded).numpy().tolist() == [[True, False]]
    assert private_api.keras_mask(tokens) is None


def test_a_fused_step_gets_each_gradient_unclipped_and_each_variable_undecayed():
    steps = []

    class Recorder(private_api.FusedOptimizer):
        def _fused_step(self, updates, learning_rate):
            steps.append([(index, float(v), float(grad)) for index, v, grad in updates])
            assert float(learning_rate) == 0.5

    first, second = keras.Variable(1.0), keras.Variable(5.0)
    optimizer = Recorder(0.5, weight_decay=1.0, clipvalue=1.0)
    optimizer.build([first, second])
    optimizer.apply([X, OTHER], [second, first])
    assert steps == [[(1, 5, 2), (0, 1, 3)]]
    assert float(optimizer._clip([X])[0]) == 1
    assert optimizer._key(first) == optimizer._key(first.value) != optimizer._key(second)


@pytest.mark.parametrize("wrap", [lambda function: function, tf.function])
def test_a_variables_gradient_is_passed_on(wrap):
    variable = tf.Variable(2.0)
    with tf.GradientTape() as tape:
        tape.watch(X)
        private_api.pass_gradient_on(variable, X)
        y = wrap(lambda: 5 * variable + variable * variable)()
    assert float(tape.gradient(y, X)) == 9


def test_the_lists_in_which_keras_tracks_attributes_come_last():
    layer = keras.Layer()
    layer.inner, layer.own = keras.Layer(), layer.add_weight(())
    attributes = private_api.own_attributes(layer)
    tracking = [list(attributes.pop(key)) for key in list(attributes)[-3:]]
    assert {id(x) for items in tracking for x in items} == {id(layer.inner), id(layer.own)}
    assert {"inner", "own"} <= attributes.keys()
