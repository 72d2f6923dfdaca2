"""What checkpoints hold. Stored ones must open in every release, so none of this may change.

Keras stores variables by position, so their order counts too.
"""

import keras
import pytest
import tensorflow as tf
import torch

import opspec
import opspec_paddle.nn
import opspec_paddle.optimizer
import opspec_tf.layers
import opspec_tf.optimizers
import opspec_torch.nn
import opspec_torch.optim

F, COUNT = "float32", "int64"
LAYERS = [
    ("Linear", {}, {"": (6, 2)}, [""]),
    (
        "MultiHeadAttention",
        {"depth": 4, "input_norm": True},
        {"qkv_": (6, 24), "output_": (8, 6), "norm_": (6,)},
        ["qkv_", "output_"],
    ),
    (
        "MultiHeadAttention",
        {"cross": True, "context_width": 5},
        {"query_": (6, 6), "kv_": (5, 12), "output_": (6, 6)},
        ["query_", "kv_", "output_"],
    ),
    (
        "CompositionalAttention",
        {"scorer": "qk", "q_compose": True, "dropout": 0.1},
        {"query_": (6, 6), "selection_": (3, 3), "score_": (3, 3), "output_": (6, 6)},
        ["query_", "output_"],
    ),
    (
        "CompositionalAttention",
        {"scorer": "nonlinear", "projections": "separate", "value_width": 4},
        {"query_": (6, 6), "key_": (6, 6), "value_": (6, 4), "selection_": (6, 6)}
        | {"hidden_": (5, 3), "score_": (3, 1), "output_": (4, 6)},
        ["query_", "key_", "value_", "output_"],
    ),
]


def layout(pairs):
    return [(name, tuple(x.shape), str(x.dtype).split(".")[-1]) for name, x in pairs]


def named(variables):
    return [(variable.name, variable) for variable in variables]


@pytest.mark.parametrize(("kind", "options", "maps", "fp8_maps"), LAYERS)
def test_layers(kind, options, maps, fp8_maps):
    expected = []
    for name, shape in maps.items():
        expected += [(f"{name}weight", shape, F), (f"{name}bias", shape[-1:], F)]
    for name in fp8_maps:
        expected += [(f"{name}fp8_scale", (3,), F), (f"{name}fp8_history", (1024, 3), F)]
        expected += [(f"{name}fp8_steps", (), COUNT)]
    for module in (opspec_torch.nn, opspec_paddle.nn):
        assert layout(getattr(module, kind)(6, 2, **options).state_dict().items()) == expected
    assert layout(named(getattr(opspec_tf.layers, kind)(6, 2, **options).weights)) == expected


SCALING = opspec.LossScaling(initial_scale=1.0)
MOMENTS = [("exp_avg", (3,), F), ("exp_avg_sq", (3,), F), ("master_param", (3,), F)]
STEP, COUNTS = ("step", (), COUNT), [("good_steps", (), COUNT), ("bad_steps", (), COUNT)]


def test_pytorchs_optimiser():
    param = torch.ones(3, dtype=torch.bfloat16, requires_grad=True)
    optimizer = opspec_torch.optim.AdamW([param], loss_scaling=SCALING)
    optimizer.scale_loss(param.sum()).backward()
    optimizer.step()
    saved = optimizer.state_dict()
    assert set(saved) == {"state", "param_groups", "loss_scaling"}
    assert layout(saved["state"][0].items()) == [*MOMENTS, STEP]
    assert layout(saved["loss_scaling"].items()) == [("scale", (), F), *COUNTS]
    options = {"params", "lr", "betas", "eps", "weight_decay", "master_weights"}
    assert set(saved["param_groups"][0]) == options | {"loss_scale", "good_steps", "bad_steps"}


def test_paddles_optimiser():
    param = opspec_paddle.nn.Linear(1, 3, dtype="bfloat16").bias
    optimizer = opspec_paddle.optimizer.AdamW(parameters=[param], loss_scaling=SCALING)
    optimizer.scale_loss(param.astype(F).sum()).backward()
    optimizer.step()
    parts = {"0": [*MOMENTS, STEP], "loss_scaling": [("scale", (), F), *COUNTS]}
    expected = [(f"{p}.{key}", *rest) for p, entries in parts.items() for key, *rest in entries]
    assert layout(optimizer.state_dict().items()) == expected


def test_keras_optimiser():
    optimizer = opspec_tf.optimizers.AdamW(loss_scaling=SCALING)
    optimizer.build([keras.Variable(tf.ones(3), dtype="bfloat16", name="w")])
    own = [("loss_scale", (), F), *COUNTS, *((f"w_{key}", *rest) for key, *rest in MOMENTS), STEP]
    assert layout(named(optimizer.variables[2:])) == own  # After Keras's count and rate.
    base = keras.optimizers.Optimizer(0.1).get_config()
    options = {"beta_1", "beta_2", "epsilon", "master_weights", "loss_scaling"}
    assert set(optimizer.get_config()) - set(base) == {*options, "groups", "undecayed", "overrides"}
    assert keras.saving.get_registered_name(type(optimizer)) == "opspec>AdamW"
