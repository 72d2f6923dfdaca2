import keras
import numpy as np
import pytest
import tensorflow as tf

import opspec
from opspec._dispatch import registry

ONES = tf.ones((4, 64))


def dropped(seed=None):
    return opspec.get("dropout")(ONES, rate=0.5, seed=seed)


@pytest.mark.parametrize("jit_compile", [False, True])
def test_a_tensor_seed_gives_the_eager_bits_from_one_trace(jit_compile):
    graph = tf.function(dropped, jit_compile=jit_compile)
    for seed in (1, -(2**40)):
        np.testing.assert_array_equal(graph(tf.constant(seed, tf.int64)), dropped(seed))
    assert graph.experimental_get_tracing_count() == 1


@pytest.mark.parametrize("set_seed", [tf.random.set_seed, keras.utils.set_random_seed])
@pytest.mark.parametrize("wrap", [lambda function: function, tf.function], ids=["eager", "graph"])
def test_no_seed_follows_the_global_one(set_seed, wrap):
    def two_calls(seed):
        set_seed(seed)
        function = wrap(lambda: dropped())
        return [function().numpy().tobytes() for _ in range(2)]

    first, again, other = two_calls(1), two_calls(1), two_calls(2)
    assert first == again
    assert len({*first, *other}) == 4


@pytest.mark.parametrize("wrap", [lambda f: f, tf.function, tf.function(jit_compile=True)])
def test_no_seed_differs_from_call_to_call_without_a_global_one(wrap):
    tf.random.set_seed(None)
    function = wrap(lambda: dropped())
    assert np.any(function() != function())


def test_seeded_repeats_draws_and_leaves_the_callers_sequence_alone():
    def draws():
        return dropped().numpy().tobytes(), tf.random.normal(()).numpy()

    def seeded_draws():
        with registry.framework("tf").seeded(7):
            return draws()

    tf.random.set_seed(1)
    expected = [draws(), draws()]
    tf.random.set_seed(1)
    first = draws()
    assert seeded_draws() == seeded_draws() != first
    assert [first, draws()] == expected
