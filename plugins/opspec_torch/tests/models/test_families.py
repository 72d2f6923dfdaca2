"""Models with experts, sinks and recurrences."""

import copy
import pickle
from collections import Counter

import pytest
import torch
from kernels import use_kernel_forward_from_hub, use_kernelized_func
from transformers import AutoConfig, AutoModelForCausalLM, DynamicCache
from transformers.models.falcon_h1.modeling_falcon_h1 import FalconH1RMSNormGated
from transformers.models.mamba2.modeling_mamba2 import causal_conv1d_fn
from transformers.models.mixtral.modeling_mixtral import MixtralExperts, MixtralTopKRouter

from opspec_torch.private_api import kernel_slots
from opspec_torch.transformers import (
    attention,
    experts,
    patch,
    patching,
    recurrences,
    register,
    routers,
    unpatch,
    verify,
)

TINY = {
    "vocab_size": 97,
    "hidden_size": 32,
    "intermediate_size": 24,
    "moe_intermediate_size": 16,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "num_experts_per_tok": 2,
    "pad_token_id": 0,
    "eos_token_id": None,
    "initializer_range": 0.2,
}
MIXTURE = {"attention", "route", "grouped_linear", "swiglu"}
LATENT = {"q_lora_rank": 8, "kv_lora_rank": 8, "qk_rope_head_dim": 4, "qk_nope_head_dim": 4}
GROUPED = {"n_routed_experts": 8, "n_group": 4, "topk_group": 2, "first_k_dense_replace": 1}
DELTA = {
    "layer_types": ["linear_attention", "full_attention"],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 6,
    "shared_expert_intermediate_size": 16,
}
FAMILIES = {
    "gpt_oss": (
        {"num_local_experts": 8, "head_dim": 8, "sliding_window": 5, "swiglu_limit": 1.5},
        MIXTURE - {"swiglu"} | {"glu"},
    ),
    "mixtral": ({"num_local_experts": 8}, MIXTURE),
    "qwen3_moe": ({"num_experts": 8}, MIXTURE),
    "deepseek_v3": ({**LATENT, **GROUPED, "v_head_dim": 6, "num_key_value_heads": 4}, MIXTURE),
    "qwen3_next": (
        {**DELTA, "num_experts": 8, "head_dim": 8},
        MIXTURE | {"causal_conv1d", "gated_delta_rule", "gated_rms_norm"},
    ),
    "mamba2": (
        {"num_heads": 8, "head_dim": 8, "n_groups": 2, "state_size": 6, "chunk_size": 8},
        {"causal_conv1d", "selective_scan", "gated_rms_norm"},
    ),
}
HOMES = {
    "attention": attention,
    "route": routers,
    **dict.fromkeys(["grouped_linear", "glu", "swiglu"], experts),
    **dict.fromkeys(["causal_conv1d", "gated_delta_rule", "selective_scan"], recurrences),
}
IDS = torch.randint(1, 97, (2, 12), generator=torch.Generator().manual_seed(0))
LEFT_PADDED = (torch.arange(12) >= torch.tensor([[0], [3]])).long()
PADDED_STEP = {
    "input_ids": IDS,
    "attention_mask": LEFT_PADDED,
    "labels": IDS.masked_fill(LEFT_PADDED.roll(1, 1) == 0, -100),
}


def tiny(kind, like=None, **options):
    torch.manual_seed(0)
    config = AutoConfig.for_model(kind, **TINY | FAMILIES[like or kind][0] | options)
    implementations = {"attn_implementation": "eager", "experts_implementation": "eager"}
    model = AutoModelForCausalLM.from_config(config, **implementations).eval()
    for name, tensor in model.state_dict().items():
        tensor += (0.03 if "correction" in name else 0.1) * torch.randn_like(tensor)
    return model


def on_opspec(stock, **options):
    register()
    ours = copy.deepcopy(stock)
    if stock.config.model_type != "mamba2":
        ours.set_attn_implementation("opspec")
    assert patch(ours, **options).skipped == {}
    return ours


@pytest.fixture(scope="module", params=FAMILIES)
def pair(request):
    stock = tiny(request.param)
    return stock, on_opspec(stock)


def operators_of(model):
    return FAMILIES[model.config.model_type][1]


def intercept(monkeypatch, op, wrapper):
    """Make the plugin call `wrapper(operator, ...)` for `op`."""
    table, key = (vars(HOMES[op]), f"_{op}") if op in HOMES else (patching._OPERATORS, op)
    operator = table[key]
    monkeypatch.setitem(table, key, lambda *args, **named: wrapper(operator, *args, **named))


@pytest.fixture
def calls(monkeypatch):
    counts = Counter()
    for op in [*HOMES, "gated_rms_norm"]:

        def count(operator, *args, op=op, **named):
            counts[op] += 1
            return operator(*args, **named)

        intercept(monkeypatch, op, count)
    return counts


def training_step(model, **options):
    model = copy.deepcopy(model).train()
    output = model(**PADDED_STEP, use_cache=False, **options)
    return [output.loss, *torch.autograd.grad(output.loss, list(model.parameters()))]


def assert_same(got, expected):
    largest = max(x.abs().max().item() for x in expected[1:])
    for ours, theirs in zip(got, expected, strict=True):
        scale = max(theirs.abs().max().item(), 1e-2 * largest)
        torch.testing.assert_close(ours, theirs, rtol=0, atol=3e-4 * scale)


def test_a_padded_training_step_runs_the_operators_and_matches(pair, calls):
    stock, ours = pair
    expected = training_step(stock)
    assert not calls
    assert_same(training_step(ours), expected)
    assert calls.keys() == operators_of(ours)
    assert ours.state_dict().keys() == stock.state_dict().keys()


def test_verify_accepts_it_and_runs_no_operator_in_the_stock_copy(pair, calls):
    _, ours = pair
    ours(**PADDED_STEP)
    in_one_call = calls.copy()
    calls.clear()
    verdict = verify(ours, PADDED_STEP)
    assert verdict, str(verdict)
    assert calls == in_one_call


def test_greedy_generation_matches_and_each_step_runs_the_operators(pair, calls):
    options = {"do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    pair[1](IDS)
    in_one_call = calls.copy()
    calls.clear()
    expected, got = (
        model.generate(IDS, attention_mask=LEFT_PADDED, max_new_tokens=6, **options)
        for model in pair
    )
    assert torch.equal(got.sequences, expected.sequences)
    torch.testing.assert_close(got.logits, expected.logits, rtol=0, atol=2e-4)
    assert calls == {op: 6 * in_one_call[op] for op in operators_of(pair[1])}


@pytest.mark.parametrize("autocasts", [False, True], ids=["weights", "autocast"])
@pytest.mark.parametrize("kind", FAMILIES)
def test_bfloat16_is_as_accurate_as_stock(kind, autocasts, calls):
    # Nothing may magnify rounding: no choice of experts, no limit, and no norm of a tiny vector.
    smooth = {"num_experts_per_tok": 8, "topk_group": 4, "swiglu_limit": 100.0, "rms_norm_eps": 0.1}
    exact = tiny(kind, **smooth)
    stock = exact if autocasts else copy.deepcopy(exact).bfloat16()
    ours = on_opspec(stock)

    def results(model):
        cache = DynamicCache(config=model.config)
        with torch.no_grad():
            steps = [model(ids, cache=cache).logits for ids in IDS.split([10, 1, 1], 1)]
        return torch.cat(steps, 1), torch.cat([x.flatten() for x in training_step(model)])

    truths = results(exact)
    calls.clear()
    with torch.autocast("cpu", enabled=autocasts):
        for got, expected, truth in zip(results(ours), results(stock), truths, strict=True):
            assert got.dtype == expected.dtype
            assert (got - truth).norm() < 2 * (expected - truth).norm()
    assert calls.keys() >= operators_of(ours) - ({"gated_rms_norm"} if autocasts else set())


def test_a_copy_or_a_pickle_stays_patched_until_it_is_unpatched(pair, calls):
    stock, ours = pair
    assert str(patch(ours)) == "opspec replaced nothing."
    for other in (copy.deepcopy(ours), pickle.loads(pickle.dumps(ours))):
        calls.clear()
        logits = other(IDS).logits
        assert calls.keys() == operators_of(ours)
        unpatch(other)
        calls.clear()
        torch.testing.assert_close(other(IDS).logits, stock(IDS).logits, rtol=0, atol=2e-4)
        assert calls.keys() <= {"attention"}
        assert torch.equal(ours(IDS).logits, logits)


def test_a_model_that_shares_the_config_stays_stock(calls):
    model = tiny("qwen3_next")
    with torch.device("meta"):
        assert patch(type(model)(model.config)).skipped == {}
    calls.clear()
    model(IDS)
    assert not calls


def without(option):
    return lambda right, *args, **named: right(*args, **named | {option: None})


def detaching(place):
    return lambda right, *args, **named: right(
        *args[:place], args[place].detach(), *args[place + 1 :], **named
    )


@pytest.mark.parametrize(
    ("kind", "op", "fault"),
    [
        ("gpt_oss", "attention", without("sinks")),
        ("gpt_oss", "glu", without("limit")),
        ("deepseek_v3", "route", without("bias")),
        ("qwen3_moe", "route", detaching(0)),
        ("mixtral", "grouped_linear", lambda f, x, w, sizes, b: f(x, w, sizes.roll(1), b)),
        ("mixtral", "swiglu", lambda f, gate, up: f(up, gate)),
        ("qwen3_next", "gated_delta_rule", detaching(3)),
        ("qwen3_next", "causal_conv1d", lambda f, x, w, b, **named: f(x, w.flip(0), b, **named)),
        ("mamba2", "gated_rms_norm", without("group_size")),
        ("mamba2", "selective_scan", without("d")),
    ],
)
def test_verify_catches_a_wrong_kernel(monkeypatch, kind, op, fault):
    ours = on_opspec(tiny(kind))
    intercept(monkeypatch, op, fault)
    verdict = verify(ours, {"input_ids": IDS})
    assert not verdict
    assert not verdict.is_inconclusive


@pytest.mark.parametrize("op", ["causal_conv1d", "selective_scan"])
def test_a_part_stays_if_its_kernel_fails_the_probe(monkeypatch, op):
    intercept(monkeypatch, op, without("state"))
    report = patch(tiny("mamba2"))
    step = "causal_conv1d_update" if op == "causal_conv1d" else "selective_state_update"
    assert f"does not give what {op} does" in report.skipped[f"backbone.layers.0.mixer.{step}"]


@pytest.mark.parametrize("kind", ["mixtral", "gpt_oss"])
def test_experts_can_be_chosen_without_patching(monkeypatch, kind):
    register()
    model = tiny(kind)
    model.set_experts_implementation("opspec")
    assert verify(model, PADDED_STEP)
    intercept(monkeypatch, "grouped_linear", detaching(1))
    assert not verify(model, PADDED_STEP)


def test_an_index_past_the_last_expert_means_none():
    layer, x = tiny("mixtral").model.layers[0].mlp.experts, torch.randn(3, 32)
    chosen, weights = torch.tensor([[8, 1], [8, 8], [7, 0]]), torch.rand(3, 2)
    got = experts.experts(layer, x, chosen, weights)
    torch.testing.assert_close(got, layer(x, chosen, weights))
    assert not got[1].any()


@pytest.mark.parametrize("kind", ["gpt_oss", "mixtral", "qwen3_next"])
def test_a_step_without_logits_keeps_the_routers_loss(kind):
    stock = tiny(kind, router_aux_loss_coef=0.5)
    expected = training_step(stock, output_router_logits=True)
    assert expected[0] > training_step(stock)[0] + 0.5
    ours = on_opspec(stock, keep_logits=False).train()
    assert ours(**PADDED_STEP).logits.shape == (2, 12, 0)
    assert_same(training_step(ours, output_router_logits=True), expected)


def test_a_setting_that_changes_after_patching_counts():
    stock = tiny("gpt_oss")
    ours = on_opspec(stock)
    for model in (stock, ours):
        mixture = model.model.layers[0].mlp
        mixture.router.top_k, mixture.experts.limit = 3, 0.5
    assert_same(training_step(ours), training_step(stock))


class OddRouter(MixtralTopKRouter):
    def forward(self, x):
        logits, weights, chosen = super().forward(x)
        if self.twist == "counts":
            self.e_score_correction_bias += 1e-9
        if self.twist == "jitter" and self.training:
            weights = weights * (1 + 1e-7 * torch.rand(()))
        if self.twist == "dtype" and x.dtype == torch.bfloat16:
            weights = weights.half()
        return logits, weights.detach() if self.twist == "gradient" else weights, chosen


@pytest.mark.parametrize(
    ("twist", "reason"),
    [("counts", "records"), ("jitter", "give"), ("gradient", "give"), ("dtype", "bfloat16")],
)
def test_a_router_that_does_more_stays(twist, reason):
    router = OddRouter(AutoConfig.for_model("mixtral", **TINY))
    router.twist = twist
    if twist == "counts":
        router.e_score_correction_bias = torch.nn.Buffer(torch.zeros(8))
    assert reason in patch(router).skipped[""]


def test_a_router_that_rates_groups_by_their_best_stays():
    options = {"topk_method": "group_limited_greedy", "num_experts_per_tok": 3}
    model = tiny("deepseek_v2", "deepseek_v3", **options)
    assert patch(model).skipped.keys() == {"model.layers.1.mlp.gate"}


class DoubledExperts(MixtralExperts):
    def forward(self, x, chosen, weights):
        return 2 * super().forward(x, chosen, weights)


def test_experts_that_do_more_or_are_quantised_stay():
    config = AutoConfig.for_model("mixtral", **TINY)
    assert patch(DoubledExperts(config)).skipped.keys() == {""}
    assert "quantised" in patch(MixtralExperts(config).to(torch.float8_e4m3fn)).skipped[""]


def test_a_slot_that_another_library_has_filled_stays():
    model = tiny("mamba2")
    slot = kernel_slots(model.backbone.layers[0].mixer)["causal_conv1d_fn"]
    slot.forward = theirs = slot.forward
    reason = "another library has patched it"
    assert patch(model).skipped == {"backbone.layers.0.mixer.causal_conv1d_fn": reason}
    unpatch(model)
    assert slot.forward is theirs


def convolving_layer(function):
    @use_kernelized_func(function)
    class Layer(torch.nn.Module):
        def forward(self, *args, **named):
            return function(*args, **named)

    return Layer()


def test_a_function_with_an_unknown_argument_stays():
    @use_kernel_forward_from_hub("causal_conv1d_fn")
    def scaled(hidden_states, weight, bias=None, activation=None, gain=1):
        return gain * causal_conv1d_fn(hidden_states, weight, bias, activation)

    assert "has arguments" in patch(convolving_layer(scaled)).skipped["causal_conv1d_fn"]


def test_a_dilated_convolution_runs_the_stock_function(calls):
    layer, x, weight = convolving_layer(causal_conv1d_fn), torch.randn(1, 3, 9), torch.randn(3, 4)
    assert patch(layer).replaced == {"causal_conv1d_fn": "causal_conv1d"}
    calls.clear()
    assert torch.equal(layer(x, weight, dilation=2), causal_conv1d_fn(x, weight, dilation=2))
    assert not calls


@pytest.mark.parametrize("gates_last", [False, True])
def test_a_gated_norm_keeps_its_groups_and_its_order(gates_last):
    norm = FalconH1RMSNormGated(8, n_groups=2, norm_before_gate=gates_last)
    x, gate = torch.randn(2, 3, 5, 8)
    expected = norm(x, gate), norm(x)
    assert patch(norm).replaced == {"": "gated_rms_norm"}
    torch.testing.assert_close((norm(gate=gate, hidden_states=x), norm(x)), expected)


def test_limits_on_the_step_and_another_activation_are_kept():
    stock = tiny("mamba2", time_step_limit=(0.05, 0.1), hidden_act="relu")
    assert_same(training_step(on_opspec(stock)), training_step(stock))


@pytest.mark.parametrize("kind", ["qwen3_next", "mamba2"])
def test_a_cache_is_continued_and_rolled_back(kind):
    stock, found = tiny(kind), []
    for model in (on_opspec(stock), stock):
        cache = DynamicCache(config=model.config)
        with torch.no_grad():
            model(IDS[:, :2], cache=cache)
            model(IDS[:, 2:5], cache=cache)
            cache.activate_past_recording(recurrent_states_to_keep=3)
            drafted = model(IDS[:, 5:8], cache=cache).logits
            cache.crop(-2)
            found.append([drafted, model(IDS[:, 8:], cache=cache).logits])
    torch.testing.assert_close(*found, rtol=0, atol=2e-4)


@pytest.mark.parametrize(
    ("kind", "packing"),
    [
        ("qwen3_next", {"cu_seq_lens_q": torch.tensor([0, 5, 12])}),
        ("mamba2", {"seq_idx": (torch.arange(12) >= 5).int()[None]}),
    ],
)
def test_packed_sequences_are_never_run_as_one(kind, packing):
    with pytest.raises(ValueError, match="can't keep packed sequences apart"):
        on_opspec(tiny(kind))(IDS[:1], use_cache=False, **packing)


@pytest.mark.extended
def test_a_training_step_with_experts_and_a_recurrence_compiles():
    ours = on_opspec(tiny("qwen3_next"), keep_logits=False).train()
    compiled = torch.compile(ours, fullgraph=True, backend="aot_eager")
    losses = [model(IDS, labels=IDS, use_cache=False).loss for model in (compiled, ours)]
    assert_same(*([loss, *torch.autograd.grad(loss, [*ours.parameters()])] for loss in losses))
