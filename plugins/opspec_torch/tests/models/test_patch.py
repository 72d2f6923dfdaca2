"""What `patch` replaces, and what it leaves."""

import copy
import functools
import pickle
import random

import pytest
import torch
from model_helpers import IDS, assert_same_step, on_opspec, tiny
from torch.nn.utils import prune
from transformers import AutoModelForCausalLM
from transformers.pytorch_utils import Conv1D

from opspec_torch.transformers import patch, patching, rotary, unpatch


def test_a_patched_model_is_copied_pickled_and_patched_again(pair):
    stock, ours = pair
    assert str(patch(ours)) == "opspec replaced nothing."
    assert not any("forward" in vars(module) for module in stock.modules())
    for other in (copy.deepcopy(ours), pickle.loads(pickle.dumps(ours))):
        assert torch.equal(other(IDS).logits, ours(IDS).logits)
        other(IDS, labels=IDS).loss.backward()
        assert all(p.grad is not None for p in other.parameters())


def test_a_part_that_may_do_more_than_the_operator_stays():
    model = tiny("seed_oss", residual_dropout=0.5)
    report = patch(model)
    assert "does not give what swiglu does" in report.skipped["model.layers.0.mlp"]
    assert set(report.replaced.values()) == {"rms_norm", "linear", "cross_entropy"}
    assert model.model.norm(hidden_states=torch.ones(32)).shape == (32,)


@pytest.mark.parametrize("hooked", ["before", "after"])
def test_a_hook_on_an_activation_sees_the_models_data_and_no_other(hooked):
    model, seen = tiny("llama"), []
    if hooked == "after":
        patch(model)
    model.model.layers[0].mlp.act_fn.register_forward_hook(lambda _, x, y: seen.append(y.shape))
    patch(model)
    model(IDS)
    assert seen == [(2, 12, 48)]


def test_trying_a_part_leaves_its_buffers_alone():
    norm = torch.nn.BatchNorm1d(5)
    before = copy.deepcopy(norm.state_dict())
    assert patch(norm).skipped == {"": "it has buffers"}
    torch.testing.assert_close(norm.state_dict(), before, rtol=0, atol=0)


class OddNorm(torch.nn.Module):
    """An RMS norm, but for one `twist`."""

    def __init__(self, twist):
        super().__init__()
        self.weight, self.eps = torch.nn.Parameter(torch.rand(4)), 1e-6
        self.twist, self.seen = twist, []

    def forward(self, x):
        axis = 1 if self.twist == "images" and x.ndim == 4 else -1
        scale = (x.square().mean(axis, keepdim=True) + self.eps).rsqrt()
        y = x * (scale.detach() if self.twist == "gradient" else scale) * self.weight
        if self.twist == "records":
            self.seen.append(random.random())
        if self.twist == "rare dropout":
            return torch.nn.functional.dropout(y, 1e-6, self.training)
        return y / 2 if self.twist == "eval" and not self.training else y


@pytest.mark.parametrize("twist", ["gradient", "records", "rare dropout", "eval"])
def test_a_part_that_differs_in_more_than_its_values_stays(twist):
    norm, states = OddNorm(twist), (random.getstate(), torch.get_rng_state().tolist())
    assert set(patch(norm).skipped) == {""}
    assert norm.seen == []
    assert states == (random.getstate(), torch.get_rng_state().tolist())


def test_a_patched_part_leaves_other_kinds_of_input_to_its_own_forward():
    norm, x = OddNorm("images"), torch.randn(2, 4, 4, 4)
    expected = norm(x)
    assert patch(norm).replaced == {"": "rms_norm"}
    assert torch.equal(norm(x), expected)
    layer_norm = torch.nn.LayerNorm(4)
    patch(layer_norm)
    assert layer_norm(torch.nested.nested_tensor([x[0, 0]], layout=torch.jagged)).is_nested


def test_a_model_is_patched_before_it_has_memory():
    with torch.device("meta"):
        assert "rms_norm" in patch(tiny("llama")).replaced.values()


def test_a_global_hook_still_sees_the_activation():
    model, seen = tiny("llama"), []
    patch(model)
    with torch.nn.modules.module.register_module_forward_hook(lambda part, *_: seen.append(part)):
        model(IDS)
    assert model.model.layers[0].mlp.act_fn in seen


def test_unpatch_reaches_under_a_later_wrapper(monkeypatch):
    norm = torch.nn.LayerNorm(4)
    patch(norm)
    inner = norm.forward
    norm.forward = lambda x: inner(x) * 2
    unpatch(norm)
    monkeypatch.delitem(patching._OPERATORS, "layer_norm")
    assert norm(torch.tensor([1.0, -1, 1, -1])).tolist() == pytest.approx([2, -2, 2, -2], 1e-4)


def test_a_model_that_the_first_release_patched_and_pickled_runs():
    model = tiny("llama")
    expected, layer = model(IDS).logits, model.model.layers[0]
    layer.self_attn.forward = functools.partial(rotary._forward, layer.self_attn)
    layer.mlp.forward = functools.partial(patching._on_its_input, patching._swiglu, layer.mlp)
    model = pickle.loads(pickle.dumps(model))
    torch.testing.assert_close(model(IDS).logits, expected)
    unpatch(model)
    assert not any("forward" in vars(module) for module in model.modules())


def test_unpatch_gives_back_the_stock_model():
    stock, model = tiny("llama").train(), tiny("llama").train()
    first = patch(model, keep_logits=False)
    unpatch(model)
    assert not any("forward" in vars(module) for module in model.modules())
    assert not model._forward_pre_hooks
    got, expected = (each(IDS, labels=IDS) for each in (model, stock))
    assert torch.equal(got.logits, expected.logits)
    assert patch(model, keep_logits=False) == first


@pytest.mark.extended
def test_distilgpt2():
    stock = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
    ours, report = on_opspec(stock)
    parts = "cross_entropy (1), dropout (19), layer_norm (13), linear (25), gelu (6)"
    assert str(report) == f"opspec now runs: {parts}."
    ids = torch.tensor([[464, 3139, 286, 4881, 318, 6342, 11, 290, 262, 3139, 286, 8031, 318]])
    assert_same_step(stock, ours, input_ids=ids, labels=ids)
    assert torch.equal(*(m.generate(ids, max_new_tokens=5, do_sample=False) for m in (ours, stock)))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_linear_layers_run_on_opspec_only_where_that_can_gain(dtype, monkeypatch):
    stock = torch.nn.Sequential(torch.nn.Linear(8, 12), Conv1D(5, 12)).to(dtype)
    ours, x, seen = copy.deepcopy(stock), torch.randn(2, 3, 8, dtype=dtype), []
    assert patch(ours).replaced == {"0": "linear", "1": "linear"}
    monkeypatch.setattr("opspec._dispatch.operators.observers", [seen.append])

    def calls(model):
        seen.clear()
        torch.testing.assert_close(model(x), stock(x))
        return len(seen)

    assert calls(ours) == (0 if dtype == torch.float32 else 2)
    with torch.no_grad():
        assert calls(ours) == calls(pickle.loads(pickle.dumps(ours))) == 2
        with torch.autocast("cpu"):
            assert calls(ours) == 0
        unpatch(ours)
        assert calls(ours) == 0


@torch.no_grad()
def test_a_linear_layer_follows_pruning_and_a_change_of_class():
    class Doubled(torch.nn.Linear):
        def forward(self, x):
            return 2 * super().forward(x)

    layer, x = torch.nn.Linear(8, 4), torch.randn(2, 8)
    patch(layer)
    prune.l1_unstructured(layer, "bias", 2)
    expected = x @ layer.weight.T + layer.bias
    torch.testing.assert_close(layer(x), expected)
    prune.remove(layer, "bias")
    layer.__class__ = Doubled
    torch.testing.assert_close(layer(x), 2 * expected)
