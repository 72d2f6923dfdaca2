"""`verify`, and the sweep of architectures that rests on it."""

import copy
import runpy
import sys
from pathlib import Path

import pytest
import torch
import transformers
from model_helpers import IDS, LEFT_PADDED, TINY, on_opspec, tiny
from transformers import AutoConfig

import opspec
from opspec_torch.transformers import experts, patch, patching, register, verify
from opspec_torch.transformers.attention import attention


def test_verify_accepts_a_right_model_and_leaves_it_alone(pair):
    _, ours = pair
    assert verify(
        ours,
        {
            "input_ids": IDS,
            "attention_mask": LEFT_PADDED,
            "labels": IDS.masked_fill(LEFT_PADDED.roll(1, 1) == 0, -100),
        },
    )
    assert ours.config._attn_implementation == "opspec"
    assert all(p.grad is None for p in ours.parameters())


def test_verify_leaves_a_model_that_rescales_its_weights_in_eval_mode_alone():
    sizes = {"vocab_size": 97, "hidden_size": 8, "num_hidden_layers": 2, "rescale_every": 1}
    model, seen = transformers.RwkvModel(transformers.RwkvConfig(**sizes)), []
    model.embeddings.weight.register_hook(seen.append)
    before = copy.deepcopy(model.state_dict())
    assert verify(model, {"input_ids": IDS, "use_cache": False})
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert not seen


def test_verify_takes_gradients_in_inference_mode_and_without_logits():
    model = tiny("llama")
    patch(model, keep_logits=False)
    with torch.inference_mode():
        verdict = verify(model, {"input_ids": IDS, "labels": IDS})
    assert verdict
    assert {"d(lm_head.weight)", "d(lm_head.weight) without logits"} <= verdict.errors.keys()


def test_verify_allows_for_an_autocast_inside_the_model():
    model = on_opspec(tiny("llama", initializer_range=0.02))[0]
    model.forward = torch.autocast("cpu")(type(model).forward).__get__(model)
    assert verify(model, {"input_ids": IDS})


def test_verify_refuses_what_it_cannot_compare():
    model = tiny("llama")
    with pytest.raises(ValueError, match="nothing can be compared"):
        verify(model, {"input_ids": IDS, "attention_mask": torch.zeros_like(IDS)})
    inner = model.forward
    model.forward = lambda **inputs: inner(**inputs)
    with pytest.raises(ValueError, match="still calls the model itself"):
        verify(model, {"input_ids": IDS})


def break_attention(monkeypatch, fault):
    right = opspec.get("attention")

    def wrong(q, k, v, causal, **options):
        if fault == "future":
            return right(q, k, v, **options)
        if fault == "slight":
            return right(q, k, v, causal=causal, **options) * 1.002
        return right(q, k.detach(), v, causal=causal, **options)

    monkeypatch.setattr(sys.modules[attention.__module__], "_attention", wrong)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("fault", ["future", "gradient"])
def test_verify_names_what_is_wrong(monkeypatch, fault, dtype):
    break_attention(monkeypatch, fault)
    verdict = verify(on_opspec(tiny("llama").to(dtype))[0], {"input_ids": IDS})
    assert not verdict
    assert not verdict.is_inconclusive
    assert (verdict.errors["logits"] > verdict.tolerance) == (fault == "future")
    assert verdict.errors["d(model.layers.0.self_attn.k_proj.weight)"] > 0.1
    assert "differ" in str(verdict)


class NearTie(torch.nn.Module):
    """One input of its ReLU is exactly 0, so the last bit of the norm decides a gradient."""

    def __init__(self):
        super().__init__()
        self.norm, self.gelu = torch.nn.LayerNorm(4), torch.nn.GELU()
        self.packed = torch.nn.Parameter(torch.ones(4).to(torch.float8_e4m3fn), requires_grad=False)
        self.x = torch.tensor([-1.0, 0.0, 1.0, 2.0])
        self.threshold = self.norm(self.x)[2].item()

    def forward(self):
        return (self.norm(self.x) - self.threshold).relu(), self.gelu(self.x)


@pytest.mark.parametrize("has_a_fault", [False, True])
def test_verify_tells_a_near_tie_from_a_fault_beside_it(monkeypatch, has_a_fault):
    def rounded_up(x, weight, bias, eps):
        return torch.nn.functional.layer_norm(x, (4,), weight, bias, eps) * (1 + 2**-22)

    model = NearTie()
    patch(model)
    monkeypatch.setitem(patching._OPERATORS, "layer_norm", rounded_up)
    if has_a_fault:
        monkeypatch.setitem(patching._OPERATORS, "gelu", lambda x, approximate: x.relu())
    verdict = verify(model, {})
    assert not verdict
    assert verdict.is_inconclusive == ("cannot tell" in str(verdict)) == (not has_a_fault)


class Towers(torch.nn.Module):
    """BERT gets a boolean mask, as in Grounding DINO. Splinter has no `sdpa`."""

    def __init__(self):
        super().__init__()
        configs = (AutoConfig.for_model(kind, **TINY) for kind in ("bert", "splinter"))
        self.bert, self.splinter = (
            transformers.AutoModel.from_config(config, attn_implementation="opspec")
            for config in configs
        )

    def forward(self, ids):
        mask = torch.ones(2, 1, 12, 12, dtype=torch.bool).tril()
        return self.bert(ids, attention_mask=mask)[0], self.splinter(ids)[0]


def test_verify_gives_each_tower_the_stock_attention_that_it_supports():
    register()
    assert verify(Towers(), {"ids": IDS})


@pytest.fixture(scope="module")
def sweep():
    return runpy.run_path(str(Path(__file__).parents[4] / "benchmarks/architectures.py"))


# A decoder and an encoder whose `is_causal` is untrue, learned biases in a mask, and audio.
@pytest.mark.parametrize("model_type", ["pegasus_x", "splinter", "beit", "wav2vec2", "bart"])
def test_a_sample_of_the_sweep_of_architectures(sweep, model_type):
    assert sweep["outcome"](model_type) == ("matches", "")


def test_experts_with_a_norm_and_no_gate_can_be_loaded_on_opspec(monkeypatch, sweep):
    register()
    model = sweep["build"](sweep["tiny"]("ergo")[0], "eager")
    model.set_experts_implementation("opspec")
    assert verify(model, {"input_ids": IDS})
    monkeypatch.setattr(experts, "_grouped_linear", lambda x, weight, *_: x @ weight[0])
    assert not verify(model, {"input_ids": IDS})


@pytest.mark.parametrize("fault", ["future", "gradient", "slight"])
def test_the_sweep_calls_a_fault_wrong(monkeypatch, sweep, fault):
    break_attention(monkeypatch, fault)
    assert sweep["outcome"]("llama")[0] == "wrong"
