"""Models whose attention is opspec's."""

import copy

import pytest
import torch
import transformers
from model_helpers import (
    IDS,
    LEFT_PADDED,
    TINY,
    OwnConfig,
    OwnModel,
    assert_same_step,
    on_opspec,
    tiny,
)
from transformers import AutoModelForCausalLM, AutoModelForSeq2SeqLM

from opspec_torch.transformers import register, verify
from opspec_torch.transformers.attention import attention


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


def test_a_window_that_the_stock_mask_lacks_is_not_applied():
    model = tiny("olmoe", sliding_window=4, num_experts=2, num_experts_per_tok=1)
    assert verify(on_opspec(model)[0], {"input_ids": IDS})


def test_the_last_queries_see_their_past_when_a_model_drops_the_others():
    layers = {"num_hidden_layers": 4, "layer_types": ["sliding_attention", "full_attention"] * 2}
    stock = tiny("gemma4_unified_text", **layers, num_kv_shared_layers=2, global_head_dim=8)
    with torch.no_grad():
        got = on_opspec(stock)[0](IDS, logits_to_keep=3).logits
        torch.testing.assert_close(got, stock(IDS).logits[:, -3:], rtol=0, atol=1e-4)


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
