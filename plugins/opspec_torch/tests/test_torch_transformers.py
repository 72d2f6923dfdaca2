import copy
import pickle

import pytest
import torch
import transformers
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForSeq2SeqLM

from opspec_torch.transformers import patch, register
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
    "llama": ({}, {"rms_norm", "swiglu", "rotary", "cross_entropy"}),
    "mistral": ({"sliding_window": 5}, {"rms_norm", "swiglu", "rotary", "cross_entropy"}),
    "gemma2": (
        {"sliding_window": 4, "attn_logit_softcapping": 1.5, "query_pre_attn_scalar": 3},
        {"rms_norm", "gelu", "rotary", "cross_entropy"},
    ),
    "gpt_neox": ({}, {"layer_norm", "gelu", "rotary", "cross_entropy"}),
    # Its tables and its rotation are of another kind, so that part must stay.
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
    assert set(report.replaced.values()) == operators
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


@pytest.mark.parametrize(
    ("kind", "options", "kept"),
    [
        ("seed_oss", {"residual_dropout": 0.5}, "swiglu"),
        ("llama", {"rope_parameters": {"rope_theta": 1e4, "mrope_section": [2, 2]}}, "rotary"),
    ],
)
def test_a_part_that_may_do_more_than_the_operator_stays(kind, options, kept):
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(kind, **TINY, **options)).eval()
    replaced = patch(model).replaced.values()
    assert kept not in replaced
    assert model.model.norm(hidden_states=torch.ones(32)).shape == (32,)
    assert "rms_norm" in replaced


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


def test_logits_that_the_model_caps_cannot_be_left_out():
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model("gemma2", **TINY)).train()
    patch(model, keep_logits=False)
    with pytest.raises(NotImplementedError, match="keep_logits=True"):
        model(IDS, labels=IDS)


@pytest.mark.extended
def test_distilgpt2():
    stock = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
    ours, report = on_opspec(stock)
    assert (
        str(report)
        == "opspec now runs: cross_entropy (1), dropout (19), layer_norm (13), gelu (6)."
    )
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


@pytest.mark.parametrize(("name", "value"), [("s_aux", torch.ones(1)), ("output_attentions", True)])
def test_an_argument_that_is_not_implemented_raises(name, value):
    with pytest.raises(NotImplementedError, match=f"passes {name} to attention"):
        attention(torch.nn.Module(), *torch.ones(3, 1, 1, 2, 4), None, **{name: value})
