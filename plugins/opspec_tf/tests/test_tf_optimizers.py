"""The Keras AdamW, against Keras's own and against PyTorch's shell."""

import copy
import json
import pickle
import subprocess
import sys
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf
import torch

import opspec
from opspec_tf import layers
from opspec_tf.optimizers import AdamW
from opspec_torch import optim as torch_optim

START, *GRADS = np.random.default_rng(0).normal(size=(5, 2, 6)).astype("float32")


def variables(dtype="float32"):
    return [keras.Variable(x, dtype=dtype, name=n) for x, n in zip(START, "wb", strict=True)]


@pytest.mark.parametrize(
    "options", [{"global_clipnorm": 2.0}, {"gradient_accumulation_steps": 2, "use_ema": True}]
)
def test_it_steps_as_keras_own_does(options):
    def run(kind, **own):
        schedule = keras.optimizers.schedules.ExponentialDecay(0.1, 1, 0.5)
        params, optimizer = variables(), kind(schedule, 0.8, 0.9, 0.0, **options, **own)
        optimizer.weight_decay = 0.3
        optimizer.exclude_from_weight_decay(var_names=["b"])
        for grads in GRADS:
            optimizer.apply([optimizer.scale_loss(tf.constant(g)) for g in grads], params)
        optimizer.finalize_variable_values(params)
        return params

    def theirs(rate, beta_1, beta_2, epsilon, **options):
        return keras.optimizers.AdamW(rate, 0.0, beta_1, beta_2, epsilon, **options)

    ours = run(AdamW, loss_scaling=opspec.LossScaling(growth_interval=1))
    np.testing.assert_allclose(ours, run(theirs), rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("in_graph", [False, True])
def test_groups_master_weights_and_an_overflow_go_as_in_pytorch(in_graph):
    scaling = opspec.LossScaling(initial_scale=8.0)
    params, ours = variables("float16"), AdamW(0.01, loss_scaling=scaling)
    ours.add_group(params[1:], learning_rate_factor=3.0, beta_1=0.5)
    tensors = [torch.tensor(x).half() for x in START]
    groups = [{"params": tensors[:1]}, {"params": tensors[1:], "lr": 0.03, "betas": (0.5, 0.999)}]
    theirs = torch_optim.AdamW(groups, 0.01, loss_scaling=scaling)

    def step(grads):
        ours.scale_loss(1.0)
        ours.apply(tf.unstack(grads), params)

    step = tf.function(step) if in_graph else step
    for grads in (GRADS[0], GRADS[1] * [[1], [np.inf]], GRADS[2]):
        step(tf.constant(grads, tf.float16))
        for tensor, grad in zip(tensors, grads, strict=True):
            tensor.grad = torch.tensor(grad).half()
        theirs.scale_loss(torch.ones(()))
        theirs.step()
    assert [int(v) for v in ours.variables if v.name == "step"] == [2, 2]
    assert float(ours.loss_scale) == 4
    for key in ("exp_avg", "exp_avg_sq", "master_param"):
        found = [v for v in ours.variables if v.name.endswith(key)]
        # A float32 beta of 0.999 is 1.3e-5 off in 1 - beta.
        np.testing.assert_allclose(found, [theirs.state[t][key] for t in tensors], rtol=3e-5)


def test_a_master_copy_adds_up_small_steps_and_follows_an_assignment():
    param = keras.Variable([1.0, 1.0], dtype="bfloat16")
    optimizer = AdamW(1e-3, weight_decay=0.0)
    for _ in range(4):
        optimizer.apply([tf.ones(2, tf.bfloat16)], [param])
    param.assign([param[0], 3.0])
    optimizer.apply([tf.ones(2, tf.bfloat16)], [param])
    assert param.numpy().tolist() == [1 - 2**-8, 3]


@keras.saving.register_keras_serializable("opspec_tests")
class Subclassed(keras.Model):
    def __init__(self, **options):
        super().__init__(**options)
        self.embedding = keras.layers.Embedding(4, 8)
        self.linear = layers.Linear(8, 2, dtype=self.dtype_policy)

    def call(self, tokens):
        return self.linear(self.embedding(tokens))


def test_fit_keeps_one_loss_scale_and_resumes_bit_for_bit(tmp_path):
    batch = np.array([[1, 2, 3], [3, 0, 0]]), START.reshape(2, 3, 2)
    model = Subclassed(dtype="mixed_float16")
    optimizer = AdamW(loss_scaling=opspec.LossScaling(initial_scale=2.0**40, backoff_factor=2**-32))
    optimizer.add_group([model.linear.weight], learning_rate_factor=5.0)
    model.compile(optimizer, "mse", jit_compile=False)
    assert model.optimizer is optimizer
    assert optimizer
    model.fit(*batch, epochs=2, verbose=0)
    assert (float(optimizer.loss_scale), int(optimizer.variables[-1])) == (256, 1)
    model.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    model.save_weights(tmp_path / "model.weights.h5")
    loaded.train_on_batch(*batch)
    loaded.load_weights(tmp_path / "model.weights.h5")
    for each in (model, loaded):
        each.train_on_batch(*batch)
    states = ([*each.weights, *each.optimizer.variables] for each in (model, loaded))
    for pair in zip(*states, strict=True):
        np.testing.assert_array_equal(*pair)


@keras.saving.register_keras_serializable("opspec_tests")
class AlwaysScaled(AdamW):
    def __init__(self, **options):
        super().__init__(**{**options, "loss_scaling": opspec.LossScaling()})


@pytest.mark.parametrize("kind", [AdamW, AlwaysScaled])
def test_with_loss_scaling_it_is_keras_loss_scale_optimizer_under_its_own_name(kind):
    optimizer, model = kind(loss_scaling=opspec.LossScaling()), Subclassed(dtype="mixed_float16")
    model.compile(optimizer, "mse")
    assert model.optimizer is optimizer is optimizer.inner_optimizer
    assert isinstance(optimizer, keras.optimizers.LossScaleOptimizer)
    assert float(optimizer.dynamic_scale) == 65536
    config = keras.optimizers.serialize(optimizer)
    assert config["registered_name"] == keras.saving.get_registered_name(kind)
    assert keras.saving.get_registered_object(config["registered_name"]) is kind
    assert type(keras.optimizers.deserialize(config)) is type(optimizer) is kind


@pytest.mark.parametrize("kind", [AdamW, AlwaysScaled])
def test_with_loss_scaling_it_can_be_pickled_and_copied(kind):
    optimizer = kind(loss_scaling=opspec.LossScaling())
    rebuilt = optimizer.__class__.from_config(optimizer.get_config())
    for made in (pickle.loads(pickle.dumps(optimizer)), copy.deepcopy(optimizer), rebuilt):
        assert (type(made), made.get_config()) == (kind, optimizer.get_config())


def test_without_loss_scaling_it_is_left_for_keras_to_wrap():
    scaled = AdamW(loss_scaling=opspec.LossScaling())
    for plain in (AdamW(), scaled.__class__()):
        assert not isinstance(plain, keras.optimizers.LossScaleOptimizer)
        assert not hasattr(plain, "inner_optimizer")


def test_replicas_agree_with_one_device():
    command = [sys.executable, Path(__file__).with_name("mirrored_training.py")]
    done = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    alone, (first, second) = json.loads(done.stdout)
    assert first == second
    assert (first["step"], first["loss_scale"], first["fp8_steps"]) == (2, 4, 3)
    for name, values in alone[0].items():
        np.testing.assert_allclose(first[name], values, rtol=1e-4, err_msg=name)


def step_with(optimizer, **group):
    if group:
        optimizer.add_group(**group)
    optimizer.apply(list(map(tf.constant, START)), variables())


@pytest.mark.parametrize(
    ("act", "message"),
    [
        (lambda: AdamW(beta_2=1.0), "beta_2 must be .* got 1.0"),
        (lambda: AdamW(loss_scaling=True), "opspec.LossScaling, got True"),
        (lambda: step_with(AdamW(), var_names=["w"], lr=0.1), "learning_rate_factor.* got lr"),
        (lambda: step_with(AdamW(), var_names=["gamma"], beta_1=0.1), "gamma.* has none"),
        (lambda: step_with(AdamW(loss_scaling=opspec.LossScaling())), "scale_loss"),
    ],
)
def test_a_mistake_is_explained(act, message):
    with pytest.raises((TypeError, ValueError, RuntimeError), match=message):
        act()


def test_the_example_in_the_manual_trains():
    manual = (Path(__file__).parents[3] / "docs/guides/training.md").read_text()
    names = {}
    exec(manual.partition("## Keras\n\n```python")[2].partition("```")[0], names)
    assert int(names["attention"].qkv_fp8_steps) == 1
