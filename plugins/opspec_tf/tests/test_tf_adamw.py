import keras
import numpy as np
import pytest
import tensorflow as tf

import opspec

adamw = opspec.get("adamw")
START, GRADIENT = np.float32([[1, -2], [3, 4]]), np.float32([[0.5, -1], [0, 0]])


def state(make):
    return [make(START)], [make(0 * START)], [make(0 * START)], make(np.array(0, np.int32))


def keras_variable(values):
    return keras.Variable(values, dtype=values.dtype.name, trainable=False)


@pytest.mark.parametrize(("betas", "kernel"), [((0.9, 0.99), "native"), ((0.0, 0.99), "reference")])
@pytest.mark.parametrize("make", [tf.Variable, keras_variable])
@pytest.mark.parametrize("wrap", [lambda f: f, tf.function, tf.function(jit_compile=True)])
def test_it_steps_and_skips_as_on_numpy(wrap, make, betas, kernel, near):
    def step(state, gradient, skip, function=adamw):
        return function(state[0], [gradient], *state[1:], lr=0.1, betas=betas, skip=skip)

    ours, expected = state(make), state(np.array)
    sparse = tf.IndexedSlices(tf.constant(GRADIENT[:1]), tf.constant([0]), tf.constant([2, 2]))
    explanation = step(ours, sparse, None, lambda *a, **k: opspec.explain("adamw", *a, **k))
    assert explanation.chosen == f"tf/{kernel}"
    function = wrap(lambda skip: step(ours, sparse, skip))
    for skip in (False, True, False):
        function(tf.constant(skip))
        step(expected, GRADIENT, np.array(skip))
    near(ours, expected, tolerance=1e-6)


def test_tensors_that_share_a_variables_memory_keep_their_values():
    zeros = tf.zeros((2, 2))
    param, m, v = (tf.Variable(zeros) for _ in range(3))
    adamw([param], [zeros + 1], [m], [v], tf.Variable(0), weight_decay=0.0)
    assert not np.any(zeros)
    np.testing.assert_allclose([param[0, 0], m[0, 0], v[0, 0]], [-1e-3, 0.1, 1e-3], rtol=1e-4)


def test_it_refuses_a_tensor_and_a_variable_listed_twice():
    params, ms, vs, step = state(keras_variable)
    grads = [tf.constant(GRADIENT)]
    with pytest.raises(ValueError, match=r"params\.0 .* Pass a copy, or a variable"):
        adamw(grads, grads, ms, vs, step)
    with pytest.raises(ValueError, match="are one array"):
        adamw(params, grads, ms, [ms[0].value], step)
