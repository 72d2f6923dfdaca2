"""The Paddle layers, against Paddle's own and against PyTorch's shells."""

import copy

import numpy as np
import paddle
import pytest
import torch

import opspec
from opspec_paddle import nn
from opspec_torch import nn as torch_nn

X = np.random.default_rng(0).normal(size=(2, 3, 8)).astype("float32")
REAL = np.array([[True, True, False], [True, False, False]])


@pytest.fixture(autouse=True)
def _seed():
    paddle.seed(0)


def randomised(layer):
    for parameter in layer.parameters():
        parameter.set_value(paddle.randn(parameter.shape) / 2)
    return layer


def near(got, expected):
    np.testing.assert_allclose(got, expected, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize(("width", "bias_attr"), [(8, None), (6, False)])
def test_it_takes_over_paddles_layer(width, bias_attr):
    theirs = paddle.nn.MultiHeadAttention(8, 2, 0.5, width, width, bias_attr=bias_attr)
    ours = nn.MultiHeadAttention.from_layer(randomised(theirs).eval())
    x, context, real = map(paddle.to_tensor, (X, X[..., :width], REAL))
    y = ours(x, None if width == 8 else context, padding_mask=real)
    near(y, theirs(x, context, context, real.reshape((2, 1, 1, 3))))
    assert not np.allclose(y, ours.train()(x, None if width == 8 else context, padding_mask=real))


@pytest.mark.parametrize("fp8", [False, True])
@pytest.mark.parametrize(
    ("name", "options"),
    [("multi_head", {"depth": 3, "input_norm": True}), ("compositional", {"scorer": "nonlinear"})],
)
def test_it_computes_what_pytorchs_shell_does(name, options, fp8):
    config = {"name": name, "width": 8, "heads": 2, **options}
    ours, theirs = randomised(nn.build_attention(config)), torch_nn.build_attention(config)
    theirs.load_state_dict({k: torch.tensor(v.numpy()) for k, v in ours.state_dict().items()})
    found = []
    for layer, tensor in ((ours, paddle.to_tensor), (theirs, torch.tensor)):
        with opspec.fp8_autocast(enabled=fp8):
            y = layer(tensor(X), padding_mask=tensor(REAL))
        y.sin().sum().backward()
        found.append([y.detach(), *(p.grad for p in layer.parameters()), *layer.buffers()])
    for got, expected in zip(*found, strict=True):
        near(got.numpy(), expected.numpy())


def test_param_attrs_reach_the_projections_alone():
    attr = paddle.ParamAttr("shared", paddle.nn.initializer.Constant(2), trainable=False)
    layer = nn.MultiHeadAttention(8, 2, input_norm=True, weight_attr=attr, bias_attr=False)
    found = {k: (float(p.mean()), p.stop_gradient) for k, p in layer.named_parameters()}
    frozen = {"qkv_weight": (2, True), "output_weight": (2, True)}
    assert found == {**frozen, "norm_weight": (1, False), "norm_bias": (0, False)}
    assert layer.qkv_weight.name == "shared.qkv_weight"


def test_a_copy_runs_on_its_own_parameters():
    layer = nn.Linear(8, 2)
    copied = copy.deepcopy(layer)
    copied.bias.set_value(paddle.ones((2,)))
    near(copied(paddle.to_tensor(X)), layer(paddle.to_tensor(X)) + 1)


CASTS = {
    "to": lambda layer: layer.to(dtype="bfloat16"),
    # What `amp.decorate` does on an accelerator. On a CPU it does nothing.
    "decorate": lambda layer: paddle.amp.auto_cast.__globals__["amp_initialize"](
        [layer], "bfloat16", None
    ),
}


@pytest.mark.parametrize("cast", CASTS)
def test_scales_survive_a_cast_and_a_checkpoint(cast, tmp_path):
    model, fresh = (paddle.nn.Sequential(nn.Linear(8, 2)) for _ in range(2))
    with opspec.fp8_autocast():
        model(paddle.to_tensor(X)).sum().backward()
    for each in (model, fresh):
        each.clear_gradients(False)
        CASTS[cast](each)
    paddle.save(model.state_dict(), str(tmp_path / "model"))
    assert fresh.set_state_dict(paddle.load(str(tmp_path / "model"))) == ([], [])
    assert fresh[0].fp8_scale[0].item() == np.float32(448) / np.abs(X).max()
    assert fresh[0].fp8_steps.dtype == paddle.int64
    assert fresh(paddle.to_tensor(X).astype("bfloat16")).dtype == fresh[0].weight.dtype
    assert fresh[0].weight.dtype == paddle.bfloat16


def scales_of_three_steps(wrap):
    """A layer that is used twice, and so advances twice a step."""
    paddle.seed(0)
    layer, context = nn.Linear(8, 8), opspec.fp8_autocast(opspec.DelayedScaling(history=3))

    def forward(x):
        with context:
            return layer(layer(x))

    run, found = wrap(forward), []
    for x in (paddle.to_tensor(X * factor) for factor in (4, 1, 2)):
        (run(x) * x).sum().backward()
        found.append([*layer.fp8_scale.numpy(), *layer.fp8_history.numpy()[:3].flat])
    assert int(layer.fp8_steps) == 6
    return found


@pytest.mark.parametrize("full_graph", [False, True])
def test_scales_advance_under_to_static(full_graph):
    expected = scales_of_three_steps(lambda forward: forward)
    assert len({tuple(row[:3]) for row in expected}) == 3
    found = scales_of_three_steps(lambda f: paddle.jit.to_static(f, full_graph=full_graph))
    np.testing.assert_allclose(found, expected, rtol=1e-5)


def test_the_default_mode_of_to_static_notices_the_context_and_the_mode():
    layer, steps = nn.Linear(8, 2), []
    graph = paddle.jit.to_static(lambda x: layer(x * 2))
    for fp8, layer.training in ((False, True), (True, True), (False, True), (True, False)):
        with opspec.fp8_autocast(enabled=fp8):
            y = graph(paddle.to_tensor(X))
        assert "Dy2St" in y.grad_fn.name() or not fp8  # Paddle runs a small graph eagerly.
        y.sum().backward()
        steps.append(int(layer.fp8_steps))
    assert steps == [0, 1, 1, 1]


def test_scales_advance_in_a_static_program():
    main, startup, scope = paddle.static.Program(), paddle.static.Program(), paddle.static.Scope()
    with paddle.base.framework._dygraph_guard(None), paddle.static.scope_guard(scope):
        with paddle.static.program_guard(main, startup), opspec.fp8_autocast():
            layer = nn.Linear(8, 2)
            paddle.optimizer.SGD(0.1).minimize(layer(paddle.static.data("x", X.shape)).sum())
        executor = paddle.static.Executor()
        executor.run(startup)
        executor.run(main, {"x": X})
        scale = np.array(scope.find_var(layer.fp8_scale.name).get_tensor())
    near(scale[[0, 2]], [448 / np.abs(X).max(), 57344])


def test_jit_save_keeps_sizes_open(tmp_path):
    attentions = nn.MultiHeadAttention(8, 2, causal=True), nn.CompositionalAttention(8, 2)
    model = paddle.nn.Sequential(*attentions, nn.Linear(8, 2)).eval()
    expected = model(paddle.to_tensor(X))
    paddle.jit.save(model, str(tmp_path / "model"), [paddle.static.InputSpec([None, None, 8])])
    near(paddle.jit.load(str(tmp_path / "model"))(paddle.to_tensor(X)), expected)
