"""The Keras layers, against Keras's own and against PyTorch's shells."""

import keras
import numpy as np
import pytest
import tensorflow as tf
import torch

import opspec
from opspec_tf import layers
from opspec_torch import nn as torch_nn

X, CONTEXT = np.random.default_rng(0).normal(size=(2, 2, 3, 8)).astype("float32")
TOKENS = np.array([[1, 2, 0], [3, 0, 0]])


@pytest.fixture(autouse=True)
def _seed():
    keras.utils.set_random_seed(0)


def randomised(layer):
    for weight in layer.trainable_weights:
        weight.assign(np.random.normal(size=weight.shape) / 2)
    return layer


@pytest.mark.parametrize(("context_width", "use_bias"), [(None, True), (6, False)])
def test_it_takes_over_keras_layer_and_its_implicit_masks(context_width, use_bias, near):
    x = keras.layers.Embedding(4, 8, mask_zero=True)(TOKENS)
    source = keras.layers.Embedding(4, 6, mask_zero=True)(TOKENS[::-1]) if context_width else x
    theirs = keras.layers.MultiHeadAttention(2, 3, use_bias=use_bias, output_shape=5, dropout=0.5)
    theirs.build(x.shape, source.shape)
    ours = layers.MultiHeadAttention.from_layer(randomised(theirs))
    y = ours(x, source) if context_width else ours(x)
    near(y[TOKENS > 0], theirs(x, source)[TOKENS > 0])  # Keras also hides padded queries.
    np.testing.assert_array_equal(y._keras_mask, TOKENS > 0)
    assert ours.plan.dropout == 0.5


@pytest.mark.parametrize(
    ("name", "options", "call"),
    [
        (
            "multi_head",
            {"depth": 3, "input_norm": True, "return_bias": True, "batch_first": False},
            {"window": (1, 0), "key_lengths": np.array([2, 1, 2])},
        ),
        ("compositional", {"scorer": "qk", "q_compose": True}, {"padding_mask": TOKENS > 0}),
    ],
)
def test_it_computes_what_pytorchs_shell_does(name, options, call, near):
    config = {"name": name, "width": 8, "heads": 2, **options}
    ours, theirs = randomised(layers.build_attention(config)), torch_nn.build_attention(config)
    theirs.load_state_dict({v.name: torch.tensor(v.numpy()) for v in ours.weights})
    with tf.GradientTape() as tape:
        y = tf.nest.flatten(ours(X, **call))
        loss = sum(tf.reduce_sum(tf.sin(part)) for part in y)
    call = {k: torch.tensor(v) if isinstance(v, np.ndarray) else v for k, v in call.items()}
    expected = tf.nest.flatten(theirs(torch.tensor(X), **call))
    sum(part.sin().sum() for part in expected).backward()
    near(y, [part.detach().numpy() for part in expected])
    gradients = [tf.reshape(g, [-1]) for g in tape.gradient(loss, ours.trainable_weights)]
    near(tf.concat(gradients, 0), torch.cat([p.grad.ravel() for p in theirs.parameters()]).numpy())


@pytest.mark.parametrize("policy", ["mixed_float16", "mixed_bfloat16", "bfloat16"])
def test_mixed_precision_lowers_the_output_and_not_the_state(policy, near):
    plain = layers.MultiHeadAttention(8, 2, input_norm=True)
    mixed = layers.MultiHeadAttention(8, 2, input_norm=True, dtype=policy)
    mixed.set_weights(plain.get_weights())
    near(mixed(X), plain(X), tolerance=3e-2)
    with tf.GradientTape() as tape, opspec.fp8_autocast():
        y = mixed(X, training=True)
    assert y.dtype == mixed.compute_dtype
    assert tape.gradient(y, mixed.qkv_weight).dtype == mixed.variable_dtype
    # From the weight as it is stored, and into float32.
    assert mixed.qkv_fp8_scale[1] == 448 / np.abs(mixed.qkv_weight.numpy().astype("f")).max()


def test_dropout_follows_training_and_the_seed():
    first, second = (layers.CompositionalAttention(8, 2, dropout=0.5, seed=1) for _ in range(2))
    second.set_weights(first.get_weights())
    graph = tf.function(lambda: second(X, training=True))
    draws = [first(X, training=True) for _ in range(2)]
    np.testing.assert_allclose(draws, [graph(), graph()], atol=1e-5)
    assert np.abs(draws[0] - draws[1]).max() > 0.01
    np.testing.assert_array_equal(first(X), first(X))


def test_initialisers_and_regularisers_reach_the_projections_alone():
    start = keras.initializers.RandomNormal()
    layer = layers.CompositionalAttention(8, 2, projections="separate", kernel_initializer=start)
    assert (layer.query_weight.numpy() != layer.key_weight.numpy()).all()
    assert 0.03 < layer.query_weight.numpy().std() < 0.07
    habits = {"kernel_initializer": "ones", "bias_initializer": "ones", "kernel_regularizer": "l1"}
    layer = layers.MultiHeadAttention(8, 2, input_norm=True, **habits)
    assert float(sum(layer.losses)) == pytest.approx(0.01 * 8 * 32)
    assert (layer.qkv_bias[0], layer.norm_weight[0], layer.norm_bias[0]) == (1, 1, 0)


@keras.saving.register_keras_serializable("opspec_tests")
class Doubling(keras.Layer):
    def call(self, query, key, value):
        return query * 2, key, value


def test_a_functional_model_is_saved_with_its_options_masks_and_scales(tmp_path):
    tokens = keras.Input((None,), dtype="int32")
    x = keras.layers.Embedding(4, 8, mask_zero=True)(tokens)
    x, _ = layers.MultiHeadAttention(8, 2, return_bias=True, kernel_regularizer="l2")(x)
    x = layers.CompositionalAttention(8, 2, in_projection=Doubling(), dropout=0.1)(x)
    model = keras.Model(tokens, layers.Linear(8, 2, use_bias=False)(x))
    with tf.GradientTape() as tape, opspec.fp8_autocast():
        y = model(TOKENS, training=True)
    tape.gradient(y, model.trainable_weights)
    model.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    assert int(loaded.layers[-1].fp8_steps) == 1
    assert len(loaded.losses) == 2
    for pair in zip(loaded.weights, model.weights, strict=True):
        np.testing.assert_array_equal(*pair)
    np.testing.assert_allclose(loaded(TOKENS)[:1, :2], model(TOKENS[:1, :2]), atol=1e-6)


def scales_of_three_steps(mode):
    """A layer that is used twice, and so advances twice a step."""
    layer = layers.Linear(8, 8, kernel_initializer=keras.initializers.RandomNormal(seed=0))

    def forward(x):
        with opspec.fp8_autocast(opspec.DelayedScaling(history=3)):
            return layer(layer(x, training=True), training=True)

    def step(x):
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(run(x) * x)
        return tape.gradient(loss, layer.weight)

    graph = tf.function(jit_compile="XLA" in mode)
    run = graph(forward) if "outside" in mode else forward
    step = graph(step) if "inside" in mode else step
    found = []
    for factor in (4, 1, 2):
        step(tf.constant(X * factor))
        found.append([*layer.fp8_scale.numpy(), *layer.fp8_history.numpy()[:3].flat])
    assert int(layer.fp8_steps) == 6
    return found


@pytest.mark.parametrize("mode", ["inside", "outside", "XLA inside", "XLA outside"])
def test_scales_advance_in_a_graph_with_the_tape(mode):
    expected = scales_of_three_steps("eager")
    assert len({tuple(row[:3]) for row in expected}) == 3
    np.testing.assert_allclose(scales_of_three_steps(mode), expected, rtol=1e-5)


@pytest.mark.parametrize("jit_compile", [False, True])
def test_scales_advance_in_fit_and_rest_in_evaluation(jit_compile):
    model = keras.Sequential([layers.Linear(8, 8)])
    model.compile("sgd", "mse", jit_compile=jit_compile)
    with opspec.fp8_autocast(opspec.DelayedScaling(algorithm="most_recent")):
        model.fit(X, CONTEXT, batch_size=1, shuffle=False, verbose=0)
        model.evaluate(X, CONTEXT, verbose=0)
    assert int(model.layers[0].fp8_steps) == 2
    assert float(model.layers[0].fp8_scale[0]) == pytest.approx(448 / np.abs(X[1]).max())


def taken_over(shape=(2, 3, 8), **options):
    layer = keras.layers.MultiHeadAttention(2, 4, **options)
    layer.build(shape, shape)
    return layers.MultiHeadAttention.from_layer(layer)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: layers.MultiHeadAttention(8, 2, casual=True), "casual"),
        (lambda: keras.Sequential([keras.Input((5,)), layers.Linear(8, 2)]), r"\(\.\.\., 8\)"),
        (lambda: taken_over(value_dim=3), "the depth of the queries"),
        (lambda: taken_over(use_gate=True), "a gate"),
        (lambda: taken_over((2, 3, 3, 8)), r"not \(batch, length, width\)"),
        (lambda: layers.MultiHeadAttention.from_layer(keras.layers.Dense(2)), "got .*Dense"),
    ],
)
def test_a_mistake_is_explained(make, message):
    with pytest.raises((TypeError, ValueError), match=message):
        make()


@pytest.mark.extended
@pytest.mark.parametrize(
    "make",
    [
        lambda: layers.Linear(32, 8),
        lambda: layers.MultiHeadAttention(32, 4, causal=True, input_norm=True),
        lambda: layers.CompositionalAttention(32, 4, scorer="nonlinear"),
    ],
    ids=["linear", "multi-head", "compositional"],
)
def test_a_layer_runs_on_tflites_own_operators(make, tmp_path):
    given = keras.Input((12, 32), batch_size=2)
    model = keras.Model(given, make()(given))
    model.export(tmp_path, verbose=False)
    converted = tf.lite.TFLiteConverter.from_saved_model(str(tmp_path)).convert()
    run = tf.lite.Interpreter(model_content=converted).get_signature_runner("serving_default")
    x = np.random.default_rng(0).standard_normal((2, 12, 32), np.float32)
    (y,) = run(**dict.fromkeys(run.get_input_details(), x)).values()
    np.testing.assert_allclose(y, model(x), atol=1e-5)
