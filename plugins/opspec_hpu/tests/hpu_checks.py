"""Tests that need the device "hpu". `test_hpu_stand_in.py` runs them beside the stand-in."""

import math

import pytest
import torch
from habana_frameworks.torch import _chip
from habana_frameworks.torch.hpex.kernels import FusedSDPA

import opspec
from opspec._dispatch import registry
from opspec.plugin import Unavailable, fallback_kernels
from opspec_conformance import check
from opspec_hpu import backend, fused_softmax, fused_softmax_bias

FUSED = {b.kernel.op: b.kernel for b in registry.kernels("hpu") if b.kernel.name == "fused"}


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture
def model(request, monkeypatch):
    monkeypatch.setattr(_chip, "NAME", request.param)


def on(*models):
    return pytest.mark.parametrize("model", models, indirect=True)


def randn(*shape, **options):
    return torch.randn(*shape).to("hpu", **options)


def rules_broken(op, function, *cases):
    report = check(
        op, function, framework="torch", device="hpu", cases=[f"{op}/{c}" for c in cases]
    )
    return {rule for result in report.results for rule in result.rules}


@pytest.mark.parametrize("op", sorted(FUSED.keys() - {"mha"}))
def test_each_fused_kernel_conforms_in_bfloat16(op):
    report = check(FUSED[op], dtypes=["bfloat16"], level="quick")
    assert report.ok, report


@on("GAUDI2", "GAUDI3")
def test_fp8_products_conform_in_either_mode(model):
    cases = [f"fp8_linear/float16/{choice}" for choice in ("plain", "format=e4m3")]
    report = check(FUSED["fp8_linear"], cases=cases)
    assert [result.status for result in report.results] == ["passed"] * 2, report


def test_adamw_follows_the_reference_with_a_few_graphs_in_either_mode():
    options = {"lr": 0.1, "betas": (0.5, 0.99), "eps": 1e-3}
    plain = opspec.get("adamw", backend="reference")
    theirs = [torch.randn(5), torch.zeros(5), torch.zeros(5), torch.tensor(0)]
    ours, mean, square, step = (tensor.to("hpu") for tensor in theirs)
    param, *moments, count = (tensor.numpy() for tensor in theirs)
    _chip.adamw_graphs.clear()
    for _ in range(40):
        grad = torch.randn(5) * 1e-3  # As small as epsilon, so that its form matters.
        opspec.get("adamw")([ours], [grad.to("hpu")], [mean], [square], step, **options)
        assert _chip.queued == 0
        plain([param], [grad.numpy()], moments[:1], moments[1:], count, **options)
    torch.testing.assert_close(ours.cpu(), theirs[0])
    assert len(_chip.adamw_graphs) == 4


def test_fastfolds_softmaxes_match_the_cpu_with_a_random_cotangent():
    x, bias, mask = (
        torch.randn(1, 6, 4, 8, 16),
        torch.randn(1, 1, 4, 8, 16),
        torch.randn(1, 6, 1, 1, 16),
    )
    dy = torch.randn_like(x)

    def results(function, device):
        leaves = [tensor.to(device, copy=True).requires_grad_() for tensor in (x, bias)]
        y = function(*leaves, mask.to(device))
        gradients = torch.autograd.grad(y, leaves, dy.to(device), materialize_grads=True)
        return [tensor.cpu() for tensor in (y, *gradients)]

    assert opspec.explain("softmax", x.to("hpu"), mask=mask.to("hpu")).chosen == "hpu/fused"
    for ours, plain in [
        (lambda x, b, m: fused_softmax(x, m, -1), lambda x, b, m: (x + m).softmax(-1)),
        (lambda x, b, m: fused_softmax_bias(x, m, b, -1), lambda x, b, m: (x + m + b).softmax(-1)),
        (lambda x, b, m: fused_softmax_bias(x, m, b, 2), lambda x, b, m: (x + m + b).softmax(2)),
    ]:
        torch.testing.assert_close(results(ours, "hpu"), results(plain, "cpu"), atol=1e-6, rtol=0)


@pytest.mark.parametrize(
    "call",
    [
        lambda get, x: get("attention")(x, x, x, causal=True),
        lambda get, x: get("attention")(x, x, x, window=(1, 0)),
        lambda get, x: get("rms_norm")(x, x[0, 0, 0]),
        lambda get, x: get("softmax")(x, bias=x[0]),
    ],
)
def test_second_derivatives_match_the_cpu(call):
    x = torch.randn(1, 2, 3, 4)

    def second(device, backend):
        leaf = x.to(device, copy=True).requires_grad_()
        y = call(lambda op: opspec.get(op, backend=backend), leaf)
        (first,) = torch.autograd.grad(y.square().sum(), leaf, create_graph=True)
        return torch.autograd.grad(first.square().sum(), leaf)[0].cpu()

    torch.testing.assert_close(second("hpu", "hpu"), second("cpu", "torch"), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_attention_does_not_round_its_scores(dtype):
    # The scores are 4096 and 4097, which are one number in 16 bits.
    rows = [[64, 1]], [[64, 0], [64, 1]], [[0, 0], [1, 1]]
    q, k, v = (torch.tensor([[x]], dtype=dtype).to("hpu") for x in rows)
    assert opspec.explain("attention", q, k, v).chosen == "hpu/fused"
    y = opspec.get("attention")(q, k, v, scale=1.0)
    torch.testing.assert_close(y.cpu(), torch.ones(y.shape).sigmoid().to(dtype))


def test_attention_takes_a_query_of_one_element():
    q, v = randn(1, 1, 1, 1), randn(1, 1, 1, 1)
    assert torch.equal(opspec.get("attention")(q, q, v).cpu(), v.cpu())


@pytest.mark.parametrize(
    ("op", "shapes", "options"),
    [
        ("rotary", [(1, 2, 3, 4), (3, 2), (3, 2)], {"interleaved": False}),
        ("rotary", [(1, 2, 3, 4), (3, 2), (3, 2)], {"interleaved": True}),
        ("fp8_linear", [(2, 3), (3, 3)], {}),
    ],
)
def test_a_result_that_the_gradient_does_not_need_may_be_overwritten(op, shapes, options):
    x, *others = (randn(*shape) for shape in shapes)
    assert opspec.explain(op, x.requires_grad_(), *others).chosen == "hpu/fused"
    (once,) = torch.autograd.grad(opspec.get(op)(x, *others, **options).sum(), x)
    (twice,) = torch.autograd.grad(opspec.get(op)(x, *others, **options).mul_(2).sum(), x)
    torch.testing.assert_close(twice.cpu(), 2 * once.cpu())


def test_a_learned_bias_goes_to_a_kernel_that_gives_its_gradient():
    q, bias = randn(1, 2, 3, 4), randn(3, 3).requires_grad_()
    explanation = opspec.explain("attention", q, q, q, bias=bias)
    assert explanation.passed_over["hpu/fused"] == "the bridge gives a bias no gradient"
    opspec.get("attention")(q, q, q, bias=bias).square().sum().backward()
    assert bias.grad.abs().sum() > 0


def test_no_backend_takes_float64():
    with pytest.raises(NotImplementedError, match="a Gaudi computes float64 as float32"):
        opspec.get("gelu")(randn(3, dtype=torch.float64))


@on("GAUDI2")
def test_no_backend_casts_to_gaudi2s_narrower_e4m3(model):
    with pytest.raises(NotImplementedError, match="ends at 240 on Gaudi2"):
        opspec.get("quantize_fp8")(randn(7), 1.0)
    assert opspec.explain("quantize_fp8", randn(7), 1.0, format="e5m2").chosen == "hpu/fused"


@on("GAUDI2", "GAUDI3")
def test_fp8_linear_keeps_the_whole_range_of_e4m3(model):
    codes = torch.arange(127, dtype=torch.uint8).view(torch.float8_e4m3fn).float()
    x = torch.cat([codes, (codes[1:] + codes[:-1]) / 2, torch.tensor([500, math.inf])])[:, None]
    y = opspec.get("fp8_linear")(x.to("hpu"), torch.ones(1, 1).to("hpu"))
    assert torch.equal(y.cpu(), x.clamp(max=448).to(torch.float8_e4m3fn).float())


@on("GAUDI")
def test_the_first_gaudi_has_neither_float16_nor_fp8(model):
    x = randn(2, 2)
    assert opspec.explain("fp8_linear", x, x).chosen is None
    assert opspec.explain("rms_norm", x).chosen == "hpu/fused"
    half = opspec.Call("rms_norm", {"x": opspec.ArrayInfo((2,), "float16", "hpu:0")})
    assert FUSED["rms_norm"].declines(half) == "float16 needs Gaudi2 or later"


@on("")
def test_a_bridge_without_a_card_is_unavailable(model):
    with pytest.raises(Unavailable, match="finds no Gaudi"):
        backend.kernels()


def test_loading_the_backend_leaves_the_card_to_other_processes(monkeypatch):
    monkeypatch.setattr(_chip, "is_acquired", False)
    backend.kernels()
    assert registry.framework("torch").device_processes("hpu") == 1
    assert "hpu" in registry.framework("torch").devices()
    assert not _chip.is_acquired


# The stand-in is worth something only if it fails a binding that misses a quirk.


def test_the_stand_in_fails_a_bias_that_travels_in_the_mask():
    def attention(q, k, v, bias):
        return FusedSDPA.apply(q, k, v, bias.expand(*q.shape[:3], k.shape[2]))

    assert rules_broken("attention", attention, "float32/bias=normal") == {"no gradient"}


def test_the_stand_in_fails_tables_in_the_contracts_order():
    def rotary(x, cos, sin, order):
        tables = [torch.cat([table, table], -1)[:, None, None] for table in (sin, cos)[::order]]
        turned = torch.ops.hpu.rotary_pos_embedding(x.permute(2, 0, 1, 3), *tables, None, 0, 0)
        return turned.permute(1, 2, 0, 3)

    case = "float32/gradients=off"
    assert not rules_broken("rotary", lambda x, cos, sin: rotary(x, cos, sin, 1), case)
    assert rules_broken("rotary", lambda x, cos, sin: rotary(x, cos, sin, -1), case) == {"element"}


def test_the_stand_in_fails_the_contracts_epsilon(monkeypatch):
    monkeypatch.setattr("opspec_hpu.ops.adamw._epsilon", lambda eps, root: (eps, 1.0))
    assert not check(FUSED["adamw"], dtypes=["float32"], level="quick").ok


def test_the_stand_in_fails_the_other_modes_signature_in_either_mode(monkeypatch):
    monkeypatch.setattr("opspec_hpu.ops.adamw.IS_LAZY", not _chip.IS_LAZY)
    assert rules_broken("adamw", FUSED["adamw"], "float32/plain") == {"raised"}


@on("GAUDI2")
def test_the_stand_in_fails_a_plain_cast_to_e4m3(model):
    (plain,) = (kernel for kernel in fallback_kernels("torch") if kernel.op == "quantize_fp8")
    assert not check(plain, device="hpu", dtypes=["float32"], level="quick").ok


def test_the_stand_in_fails_pytorchs_exact_gelu():
    assert "element" in rules_broken("gelu", lambda x: torch.nn.functional.gelu(x), "float32/plain")


def test_the_stand_in_fails_float64():
    (plain,) = (kernel for kernel in fallback_kernels("torch") if kernel.op == "gelu")
    assert "element" in rules_broken("gelu", plain, "float64/plain")


def test_dispatch_says_that_no_kernel_has_run_on_a_gaudi():
    explanation = opspec.explain("rms_norm", randn(3, 8))
    assert "runs hpu/fused, which has never run on this hardware" in str(explanation)
    assert explanation.passed_over["torch/native"] == "it has never run on this hardware"
    assert not opspec.explain("rms_norm", torch.ones(3, 8)).unproven


def test_dispatch_keeps_the_exact_gelu_from_pytorchs():
    x = randn(100)
    torch.testing.assert_close(opspec.get("gelu")(x).cpu(), torch.nn.functional.gelu(x.cpu()))
    assert opspec.explain("gelu", x, approximate=True).chosen == "torch/native"
