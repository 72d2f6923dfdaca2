"""The adapter, and gradient tapes."""

import keras
import ml_dtypes
import numpy as np
import pytest
import tensorflow as tf

import opspec
from opspec._dispatch import registry
from opspec_cpu.ops import softmax as simd_softmax

FRAMEWORK = registry.framework("tf")
softmax = opspec.get("softmax")


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
def test_the_simd_kernels_read_and_write_the_tensors_own_memory(dtype, monkeypatch):
    seen, run = [], simd_softmax.rows.forward_in_order.run

    def spy(threads, x, mask, bias, y, *options):
        seen.extend([x, y])
        run(threads, x, mask, bias, y, *options)

    monkeypatch.setattr(simd_softmax.rows.forward_in_order, "run", spy)
    x = tf.Variable(tf.ones((4, 32), dtype))
    y = softmax(x)
    assert np.shares_memory(seen[0], np.asarray(x.read_value()))
    assert np.shares_memory(seen[1], np.asarray(y))
    assert y.dtype == dtype


@pytest.mark.parametrize("dtype", [np.float32, ml_dtypes.bfloat16, ml_dtypes.float8_e5m2, bool])
@pytest.mark.parametrize("part", [np.s_[1:], np.s_[::2], np.s_[:0], np.s_[3, ...]])
def test_any_array_crosses_and_comes_back(dtype, part):
    array = np.arange(9).astype(dtype)[part]
    back = FRAMEWORK.to_numpy(tf.reshape(FRAMEWORK.from_numpy(array), array.shape))
    assert (back.dtype, back.shape, back.tobytes()) == (array.dtype, array.shape, array.tobytes())


@pytest.mark.parametrize(
    ("make", "remedy"),
    [
        (lambda: keras.Input((4,)), "`call` of a layer"),
        (lambda: tf.sparse.eye(2), "to_dense"),
        (lambda: tf.ragged.constant([[1.0], []]), "to_tensor"),
    ],
)
def test_other_kinds_of_tensor_are_refused_with_a_remedy(make, remedy):
    with pytest.raises(TypeError, match=remedy):
        softmax(make())


def test_a_reused_constant_keeps_the_sign_of_its_zero():
    xp = opspec.namespace(tf.ones(1))
    signs = [np.signbit(xp.multiply(tf.ones(()), zero)) for zero in (0.0, -0.0, 0.0)]
    assert signs == [False, True, False]


@pytest.mark.parametrize("kind", [tf.identity, tf.Variable, keras.Variable])
def test_gradients_reach_tensors_and_variables(case, kind, differentiated):
    case.check(lambda function, *inputs: differentiated(function, *map(kind, inputs)))


def test_a_persistent_tape_gives_several_gradients(case):
    def twice(function, *inputs):
        with tf.GradientTape(persistent=True) as tape:
            tape.watch(inputs)
            y = function(*inputs)
        return [tape.gradient(y, inputs, cotangent) for cotangent in (y, tf.cos(y))]

    case.check(twice)


def test_second_derivatives(case, differentiated):
    case.check(lambda f, *inputs: differentiated(lambda *x: differentiated(f, *x)[1][0], *inputs))


def test_forward_mode(case):
    def tangent(function, *inputs):
        with tf.autodiff.ForwardAccumulator(inputs, tuple(map(tf.cos, inputs))) as accumulator:
            y = function(*inputs)
        return accumulator.jvp(y)

    case.check(tangent)


@pytest.mark.parametrize("vectorised", [True, False])
def test_jacobian(vectorised, near):
    x = tf.constant([1.0, 2.0, 4.0])
    with tf.GradientTape(persistent=True) as tape:
        tape.watch(x)
        y = softmax(x)
    near(tape.jacobian(y, x, experimental_use_pfor=vectorised), np.diag(y) - np.outer(y, y))


def test_a_cotangent_may_be_sparse(differentiated, near):
    def rows_of(function):
        return differentiated(lambda x: tf.gather(function(x), [2, 0, 2]), tf.eye(3))

    near(rows_of(softmax), rows_of(tf.nn.softmax))


def test_a_hidden_row_has_second_derivatives_of_zero_in_a_graph(differentiated):
    def gradient(x):
        mask = tf.constant([[True], [False]])
        return differentiated(lambda x: softmax(x, mask=mask), x)[1][0]

    _, (second,) = tf.function(lambda x: differentiated(gradient, x))(tf.eye(2, 3))
    assert np.all(second[0] != 0)
    assert np.all(second[1] == 0)
