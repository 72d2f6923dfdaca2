import copy
import itertools

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import opspec
from opspec_torch import nn

close = torch.testing.assert_close


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


def randomised(module):
    for parameter in module.parameters():
        torch.nn.init.normal_(parameter, std=0.3)
    return module


@pytest.mark.parametrize("batch_first", [True, False])
@pytest.mark.parametrize(("kdim", "bias"), [(None, True), (16, False), (10, True)])
def test_it_takes_over_pytorchs_layer(batch_first, kdim, bias):
    theirs = torch.nn.MultiheadAttention(
        16, 4, kdim=kdim, vdim=kdim, bias=bias, batch_first=batch_first, dtype=torch.float64
    )
    ours = nn.MultiHeadAttention.from_layer(randomised(theirs), cross=kdim is not None)
    x, context = torch.randn(3, 5, 16).double(), torch.randn(3, 7, kdim or 16).double()
    keys = 7 if kdim else 5
    if not batch_first:
        x, context = x.transpose(0, 1), context.transpose(0, 1)
    source = context if kdim else x.requires_grad_()
    padding = torch.arange(keys) < torch.tensor([[2], [keys], [4]])
    mask = torch.rand(5, keys).index_fill(1, torch.tensor(0), 1) > 0.3
    expected, _ = theirs(x.requires_grad_(), source, source, ~padding, attn_mask=~mask)
    got = ours(x, context if kdim else None, attention_mask=mask, padding_mask=padding)
    close(got, expected)
    close(*(torch.autograd.grad(y.square().sum(), x) for y in (got, expected)))


def test_the_options_of_transformer_engine():
    layer = randomised(
        nn.MultiHeadAttention(
            12, 2, depth=5, causal=True, input_norm=True, return_bias=True, return_normalized=True
        )
    )
    x = torch.randn(2, 6, 12)
    y, bias, normal = layer(x, attention_mask=torch.zeros(6, 6), padding_mask=torch.ones(2, 6) > 0)
    close(normal, torch.nn.functional.layer_norm(x, (12,), layer.norm_weight, layer.norm_bias))
    weights = opspec.MhaWeights.from_packed(
        layer.qkv_weight, layer.output_weight, layer.qkv_bias, interleaved_heads=2
    )
    close(y, opspec.get("mha")(normal, weights, heads=2, causal=True))
    close(bias, layer.output_bias)


@pytest.mark.parametrize("name", ["multi_head", "compositional"])
def test_dropout_follows_the_mode_and_autocast_lowers_the_output(name):
    layer = nn.build_attention(
        {"name": name, "width": 8, "heads": 2, "dropout": 0.5, "causal": None}
    )
    x = torch.randn(2, 6, 8)
    assert not torch.equal(layer(x), layer(x))
    assert torch.equal(layer.eval()(x), layer(x))
    for fp8 in (False, True):
        with torch.autocast("cpu", torch.bfloat16), opspec.fp8_autocast(enabled=fp8):
            assert layer(x).dtype == torch.bfloat16


@pytest.mark.parametrize(
    ("scorer", "q_compose"), list(itertools.product(["linear", "nonlinear", "qk"], [False, True]))
)
def test_a_custom_projection_gives_what_the_operator_gives(scorer, q_compose):
    options = {"rules": 3, "value_width": 9, "scorer": scorer, "q_compose": q_compose}
    whole = nn.CompositionalAttention(8, 2, projections="separate", **options)

    def project(*inputs):
        names = zip(["query", "key", "value"], inputs, strict=True)
        return [x @ getattr(whole, f"{n}_weight") + getattr(whole, f"{n}_bias") for n, x in names]

    parts = nn.CompositionalAttention(8, 2, in_projection=project, **options)
    assert not parts.load_state_dict(whole.state_dict(), strict=False).missing_keys
    inputs = torch.randn(2, 4, 8), torch.randn(2, 5, 8), torch.randn(2, 5, 8)
    mask = torch.rand(4, 5) > 0.3
    close(parts(*inputs, attention_mask=mask), whole(*inputs, attention_mask=mask))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (
            lambda: nn.build_attention(
                {"name": "compositional", "width": 8, "heads": 2, "seq_len": 4}
            ),
            "unknown option 'seq_len'",
        ),
        (lambda: nn.build_attention({"name": "multihead"}), "Did you mean 'multi_head'"),
        (lambda: nn.build_attention({"name": "multi_head", "widht": 8}), "Did you mean 'width'"),
        (lambda: nn.build_attention({"name": "multi_head", "dropuot": None}), "'dropuot'"),
        (lambda: nn.build_attention({"name": "multi_head", "width": 8}), "lacks 'heads'"),
        (lambda: nn.build_attention({"width": 8}), 'with a "name"'),
        (lambda: nn.register_attention("multi_head")(dict), "already"),
        (lambda: nn.MultiHeadAttention(10, 4), "heads must divide width=10"),
        (lambda: nn.MultiHeadAttention(8, 2)(torch.ones(3, 8)), r"x must be \(batch, length, 8\)"),
        (lambda: nn.MultiHeadAttention(8, 2)(*torch.ones(2, 1, 3, 8)), "cross=True"),
        (
            lambda: nn.MultiHeadAttention(8, 2)(torch.ones(1, 3, 8), padding_mask=torch.ones(1, 3)),
            "padding_mask != 0",
        ),
        (lambda: nn.CompositionalAttention(8, 2, value_width=4), 'projections="separate"'),
        (lambda: opspec.DelayedScaling(format="e5m2"), 'format must be "hybrid" or "e4m3"'),
        (lambda: opspec.DelayedScaling(history=2000), "from 1 to 1024, got 2000"),
        (lambda: opspec.fp8_autocast(True), "Pass `enabled` by name"),
    ],
)
def test_a_mistake_is_explained(make, message):
    with pytest.raises((TypeError, ValueError), match=message):
        make()


def test_a_mask_of_three_axes_is_one_for_each_item():
    layer, x, mask = nn.MultiHeadAttention(8, 2), torch.randn(2, 4, 8), torch.rand(2, 4, 4) > 0.4
    close(layer(x, attention_mask=mask), layer(x, attention_mask=mask[:, None]))


def test_a_third_party_adds_a_layer_by_name():
    @nn.register_attention("pooling")
    def pooling(width):
        return torch.nn.AvgPool1d(width)

    assert isinstance(nn.build_attention({"name": "pooling", "width": 2}), torch.nn.AvgPool1d)
    with pytest.raises(TypeError, match="unknown option 'heads'"):
        nn.build_attention({"name": "pooling", "width": 2, "heads": None})


def scales_after(layer, maxima, recipe, run=None):
    seen = []
    for amax in maxima:
        with opspec.fp8_autocast(recipe):
            y = (run or layer)(torch.full((2, 4), float(amax)))
        (y * 4).sum().backward()
        seen.append(layer.fp8_scale[0].item())
    return seen


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, [224, 56, 56, 56, 448]),
        ({"power_of_two": True}, [128, 32, 32, 32, 256]),
        ({"algorithm": "most_recent", "margin": 1}, [112, 28, 224, 224, 224]),
        ({"interval": 2, "algorithm": "most_recent"}, [1, 56, 56, 448, 448]),
    ],
)
def test_scales_follow_the_recipe(options, expected):
    recipe = opspec.DelayedScaling(history=3, **options)
    assert scales_after(nn.Linear(4, 3), [2, 8, 1, 1, 1], recipe) == expected


@pytest.mark.parametrize(("format", "largest"), [("hybrid", 57344), ("e4m3", 448)])
def test_a_step_uses_the_scales_of_the_step_before(format, largest):
    layer, x, dy = nn.Linear(4, 3), torch.randn(5, 4, requires_grad=True), torch.randn(5, 3)
    with opspec.fp8_autocast(opspec.DelayedScaling(format=format)):
        layer(x).backward(dy)
        before = layer.fp8_scale.clone()
        maxima = torch.stack([array.abs().max() for array in (x, layer.weight, dy)])
        close(before, torch.tensor([448, 448, largest]) / maxima, rtol=0, atol=0)
        got = layer(3 * x).relu_()
    scales = dict(zip(["x_scale", "weight_scale", "gradient_scale"], before, strict=True))
    expected = opspec.get("fp8_linear")(3 * x, layer.weight, layer.bias, format=format, **scales)
    close(got, expected.relu(), rtol=0, atol=0)
    close(*(torch.autograd.grad(y, x, 5 * dy) for y in (got, expected.relu())), rtol=0, atol=0)


def test_an_overflow_does_not_freeze_the_scale():
    assert scales_after(nn.Linear(4, 3), [1, "inf", "nan", 4], None) == [448, 448, 448, 112]


def test_scales_advance_once_a_step_when_compiled_or_checkpointed():
    def recomputed(layer):
        def inner(x):
            with opspec.fp8_autocast():
                return layer(x).sin()

        return lambda x: checkpoint(inner, x, use_reentrant=False)

    def compiled(layer):
        return torch.compile(lambda x: layer(x).sin(), fullgraph=True, backend="aot_eager")

    first = nn.Linear(4, 3)
    layers = [copy.deepcopy(first) for _ in range(2)]
    scales_after(first, [2, 8, 1], None, lambda x: first(x).sin())
    for layer, wrap in zip(layers, (recomputed, compiled), strict=True):
        scales_after(layer, [2, 8, 1], None, wrap(layer))
        close(layer.state_dict(), first.state_dict())
        close(layer.weight.grad, first.weight.grad)


def test_scales_are_saved_survive_a_cast_and_rest_in_evaluation():
    layer = nn.Linear(4, 3)
    scales_after(layer, [3], None)
    other = nn.Linear(4, 3)
    other.load_state_dict(layer.state_dict())
    assert scales_after(other.eval(), [100], None) == [layer.fp8_scale[0].item()]
    close(other.half().fp8_scale, layer.fp8_scale, rtol=0, atol=0)
