import copy
import functools
import pickle
import random
import runpy
import sys
from pathlib import Path

import pytest
import torch
import transformers
from torch.nn.utils import prune
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForSeq2SeqLM
from transformers.pytorch_utils import Conv1D

import opspec
from opspec_torch.transformers import experts, patch, patching, register, rotary, unpatch, verify
from opspec_torch.transformers.attention import attention

TINY = {
    "vocab_size": 97,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "pad_token_id": 0,
    "eos_token_id": None,
    "initializer_range": 0.2,
}
MODELS = {
    "llama": ({}, {"rms_norm", "swiglu", "cross_entropy"}),
    "mistral": ({"sliding_window": 5}, {"rms_norm", "swiglu", "cross_entropy"}),
    "gemma2": (
        {"sliding_window": 4, "attn_logit_softcapping": 1.5, "query_pre_attn_scalar": 3},
        {"rms_norm", "gelu", "cross_entropy"},
    ),
    "gpt_neox": ({}, {"layer_norm", "gelu", "cross_entropy"}),
    "cohere": ({}, {"layer_norm", "swiglu", "cross_entropy"}),
}
IDS = torch.randint(1, 97, (2, 12), generator=torch.Generator().manual_seed(0))
LEFT_PADDED = (torch.arange(12) >= torch.tensor([[0], [3]])).long()


def on_opspec(stock):
    register()
    ours = copy.deepcopy(stock)
    ours.set_attn_implementation("opspec")
    assert ours.config._attn_implementation == "opspec"
    return ours, patch(ours)


@pytest.fixture(scope="module", params=MODELS)
def pair(request):
    options, operators = MODELS[request.param]
    torch.manual_seed(0)
    config = AutoConfig.for_model(request.param, **TINY, **options)
    stock = AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval()
    for parameter in stock.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter)
    ours, report = on_opspec(stock)
    assert set(report.replaced.values()) == {*operators, "linear"}
    return stock, ours


def assert_same_step(stock, ours, real=..., **inputs):
    found = []
    for model in (ours, stock):
        output = model(**inputs, use_cache=False)
        gradients = torch.autograd.grad(output.loss, list(model.parameters()))
        found.append([output.loss, output.logits[real], *gradients])
    largest_gradient = max(gradient.abs().max().item() for gradient in found[1][2:])
    for got, expected in zip(*found, strict=True):
        scale = max(expected.abs().max().item(), 1e-2 * largest_gradient)
        torch.testing.assert_close(got, expected, rtol=0, atol=2e-4 * scale)


def test_logits_and_gradients_match(pair):
    assert_same_step(*pair, input_ids=IDS, labels=IDS, num_items_in_batch=torch.tensor(40))


def test_left_padding_is_hidden(pair):
    labels = IDS.masked_fill(LEFT_PADDED.roll(1, 1) == 0, -100)
    assert_same_step(
        *pair, LEFT_PADDED > 0, input_ids=IDS, attention_mask=LEFT_PADDED, labels=labels
    )


def test_packed_sequences_do_not_see_each_other(pair):
    stock, ours = pair
    expected = torch.cat([stock(part).logits for part in IDS[:1].split([5, 7], 1)], 1)
    places = torch.cat([torch.arange(5), torch.arange(7)])[None]
    offsets = dict.fromkeys(["cu_seq_lens_q", "cu_seq_lens_k"], torch.tensor([0, 5, 12]))
    for options in ({"use_cache": False}, {"use_cache": True, **offsets}):
        got = ours(IDS[:1], position_ids=places, **options).logits
        torch.testing.assert_close(got, expected, rtol=0, atol=1e-4)


@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("mask", [torch.ones_like(IDS), LEFT_PADDED], ids=["whole", "padded"])
def test_greedy_generation_matches(pair, cache, mask):
    options = {"max_new_tokens": 6, "do_sample": False, "cache_implementation": cache}
    expected, got = (model.generate(IDS, attention_mask=mask, **options) for model in pair)
    assert torch.equal(got, expected)


def test_a_patched_model_is_copied_pickled_and_patched_again(pair):
    stock, ours = pair
    assert str(patch(ours)) == "opspec replaced nothing."
    assert not any("forward" in vars(module) for module in stock.modules())
    for other in (copy.deepcopy(ours), pickle.loads(pickle.dumps(ours))):
        assert torch.equal(other(IDS).logits, ours(IDS).logits)
        other(IDS, labels=IDS).loss.backward()
        assert all(p.grad is not None for p in other.parameters())


def test_position_biases_are_learned():
    sizes = {
        "vocab_size": 97,
        "d_model": 16,
        "d_kv": 4,
        "d_ff": 24,
        "num_layers": 1,
        "num_heads": 4,
    }
    config = transformers.T5Config(**sizes, decoder_start_token_id=0)
    register()
    stock, ours = (
        AutoModelForSeq2SeqLM.from_config(copy.deepcopy(config), attn_implementation=name).eval()
        for name in ("eager", "opspec")
    )
    ours.load_state_dict(stock.state_dict())
    assert_same_step(
        stock,
        ours,
        input_ids=IDS,
        attention_mask=LEFT_PADDED.flip(1),
        labels=IDS[:, :7].contiguous(),
    )


def test_a_model_with_attention_of_its_own_is_refused():
    register()
    config = transformers.BloomConfig(vocab_size=97, hidden_size=16, n_layer=1, n_head=2)
    model = AutoModelForCausalLM.from_config(config, attn_implementation="opspec")
    with pytest.raises(NotImplementedError, match="bloom models compute attention themselves"):
        model(IDS)


def tiny(kind, **options):
    torch.manual_seed(0)
    return AutoModelForCausalLM.from_config(AutoConfig.for_model(kind, **TINY | options)).eval()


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
    return runpy.run_path(str(Path(__file__).parents[3] / "benchmarks/architectures.py"))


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


def test_a_window_that_the_stock_mask_lacks_is_not_applied():
    model = tiny("olmoe", sliding_window=4, num_experts=2, num_experts_per_tok=1)
    assert verify(on_opspec(model)[0], {"input_ids": IDS})


def test_the_last_queries_see_their_past_when_a_model_drops_the_others():
    layers = {"num_hidden_layers": 4, "layer_types": ["sliding_attention", "full_attention"] * 2}
    stock = tiny("gemma4_unified_text", **layers, num_kv_shared_layers=2, global_head_dim=8)
    with torch.no_grad():
        got = on_opspec(stock)[0](IDS, logits_to_keep=3).logits
        torch.testing.assert_close(got, stock(IDS).logits[:, -3:], rtol=0, atol=1e-4)


CHANGES = {
    "chain": lambda x: (3 * (x * 2 / 5).tanh()).float() / 2,
    "in place, then scaled": lambda x: x.div_(3) * 2,
    "capped twice": lambda x: x.tanh().tanh(),
    "negated": lambda x: x * -1,
    "learned scale": lambda x: x * torch.tensor(2.0, requires_grad=True),
    "rounded": lambda x: torch.div(x, 2, rounding_mode="floor"),
    "reciprocal": lambda x: 2 / x,
}


class OwnConfig(transformers.LlamaConfig):
    model_type = "own"


class OwnModel(transformers.LlamaForCausalLM):
    config_class = OwnConfig

    def forward(self, input_ids, labels=None, use="nothing"):
        logits = self.lm_head(self.model(input_ids)[0])
        if use == "in place":
            logits /= 3
        loss = self.loss_function(CHANGES[use](logits) if use in CHANGES else logits, labels, 97)
        return loss + logits.square().sum() if use == "further loss" else loss


def test_a_subclass_of_a_stock_model_keeps_its_attention():
    register()
    model = OwnModel._from_config(OwnConfig(**TINY), attn_implementation="opspec")
    assert verify(model, {"input_ids": IDS, "labels": IDS})


@pytest.mark.parametrize("is_causal", [True, False, None])
def test_a_users_layer_with_a_config_of_its_own_is_causal_if_it_says_so(is_causal):
    layer, q = torch.nn.Module(), torch.zeros(1, 1, 2, 4)
    layer.config = transformers.PreTrainedConfig()
    if is_causal is not None:
        layer.is_causal = is_causal
    weights, _ = attention(layer, q, q, torch.eye(2)[None, None], None)
    assert weights[0, 0, 0].tolist() == ([1, 0] if is_causal else [0.5, 0.5])


def test_a_learned_bias_that_arrives_as_the_mask_is_trained():
    q, bias = torch.randn(1, 2, 5, 4), torch.zeros(1, 2, 5, 5, requires_grad=True)
    attention(torch.nn.Module(), q, q, q, bias)[0].square().sum().backward()
    assert bias.grad.any()


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 2e-2)])
def test_a_training_step_can_leave_out_its_logits(dtype, tolerance):
    stock = AutoModelForCausalLM.from_config(AutoConfig.for_model("llama", **TINY), dtype=dtype)
    ours = copy.deepcopy(stock.train())
    assert patch(ours, keep_logits=False).replaced["loss_function"] == "linear_cross_entropy"
    got, expected = (model(IDS, labels=IDS) for model in (ours, stock))
    assert got.logits.shape == (2, 12, 0)
    torch.testing.assert_close(got.loss, expected.loss, rtol=tolerance, atol=0)
    pairs = ((got, ours), (expected, stock))
    gradients = [torch.autograd.grad(out.loss, model.lm_head.weight) for out, model in pairs]
    torch.testing.assert_close(*gradients, rtol=0, atol=tolerance)
    assert ours(IDS).logits.shape == ours.eval()(IDS, labels=IDS).logits.shape == (2, 12, 97)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("gemma2", {"final_logit_softcapping": 1.5}),
        ("cohere", {"logit_scale": 0.3}),
        ("granite", {"logits_scaling": 4}),
    ],
)
def test_logits_that_the_model_caps_or_scales_are_left_out(kind, options, dtype):
    model = tiny(kind, **options).to(dtype).train()
    patch(model, keep_logits=False)
    assert model(IDS, labels=IDS).logits.shape == (2, 12, 0)
    verdict = verify(model, {"input_ids": IDS, "labels": IDS})
    assert verdict, str(verdict)
    assert "loss without logits" in verdict.errors


def test_any_chain_of_scales_around_a_cap_is_followed():
    model = OwnModel(OwnConfig(**TINY))
    expected = model(IDS, labels=IDS, use="chain")
    patch(model, keep_logits=False)
    torch.testing.assert_close(model(IDS, labels=IDS, use="chain"), expected)


@pytest.mark.parametrize("use", ["in place", "further loss", *sorted(CHANGES.keys() - {"chain"})])
def test_logits_that_have_another_use_cannot_be_left_out(use):
    model = OwnModel(OwnConfig(**TINY))
    patch(model, keep_logits=False)
    with pytest.raises(NotImplementedError, match="keep_logits=True"):
        model(IDS, labels=IDS, use=use).backward()


def test_a_later_hook_on_the_head_gets_the_logits():
    model, seen = tiny("llama").train(), []
    patch(model)
    assert patch(model, keep_logits=False).replaced == {"loss_function": "linear_cross_entropy"}
    model.lm_head.register_forward_hook(lambda _, x, y: seen.append(y.shape))
    model(IDS, labels=IDS)
    assert seen == [(2, 12, 97)]
    unpatch(model)
    assert "logits are kept" in patch(model, keep_logits=False).skipped["lm_head"]


@pytest.mark.extended
def test_a_step_without_logits_compiles():
    model = tiny("gemma2", final_logit_softcapping=1.5).train()
    expected = model(IDS, labels=IDS).loss
    patch(model, keep_logits=False)
    got = torch.compile(model, fullgraph=True, backend="aot_eager")(IDS, labels=IDS)
    assert got.logits.shape == (2, 12, 0)
    torch.testing.assert_close(got.loss, expected)


@pytest.mark.extended
def test_distilgpt2():
    stock = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
    ours, report = on_opspec(stock)
    parts = "cross_entropy (1), dropout (19), layer_norm (13), linear (25), gelu (6)"
    assert str(report) == f"opspec now runs: {parts}."
    ids = torch.tensor([[464, 3139, 286, 4881, 318, 6342, 11, 290, 262, 3139, 286, 8031, 318]])
    assert_same_step(stock, ours, input_ids=ids, labels=ids)
    assert torch.equal(*(m.generate(ids, max_new_tokens=5, do_sample=False) for m in (ours, stock)))


@pytest.mark.parametrize("length", [9, 1])
def test_a_window_of_w_sees_w_keys(length):
    q, k = torch.zeros(1, 1, length, 4), torch.zeros(1, 1, 9, 4)
    weights, _ = attention(
        torch.nn.Module(), q, k, torch.eye(9)[None, None], None, sliding_window=3
    )
    assert weights[0, -1, 0].tolist() == pytest.approx([0] * 6 + [1 / 3] * 3)


@pytest.mark.parametrize(
    ("name", "value"), [("indices", torch.ones(1)), ("output_attentions", True)]
)
def test_an_argument_that_is_not_implemented_raises(name, value):
    with pytest.raises(NotImplementedError, match=f"passes {name} to attention"):
        attention(torch.nn.Module(), *torch.ones(3, 1, 1, 2, 4), None, **{name: value})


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
