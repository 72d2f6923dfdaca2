"""`glu` and the fused norms against PyTorch and transformers, and the conventions that differ."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from transformers.models.gpt_oss.modeling_gpt_oss import GptOssExperts
from transformers.models.mamba2.modeling_mamba2 import Mamba2RMSNormGated
from transformers.models.qwen3_next.modeling_qwen3_next import Qwen3NextRMSNormGated

import opspec
from opspec_conformance import check

QUICK = {"framework": "torch", "level": "quick"}
ACTIVATIONS = {
    "gelu": F.gelu,
    "gelu_tanh": lambda x: F.gelu(x, approximate="tanh"),
    "relu": F.relu,
    "sigmoid": torch.sigmoid,
    "silu": F.silu,
}


def wide(x):
    return x if x.dtype == torch.float64 else x.float()


def torch_glu(operands=lambda gate, up: (gate, up), **swapped):
    def glu(gate, up, activation="silu", alpha=1.0, limit=None, up_offset=0.0):
        g, u = operands(wide(gate), wide(up))
        if limit is not None:
            g, u = g.clamp(max=limit), u.clamp(-limit, limit)
        opened = ACTIVATIONS[swapped.get(activation, activation)](alpha * g) / alpha
        return (opened * (u + up_offset)).to(gate.dtype)

    return glu


def torch_add_rms_norm(rounds):
    def add_rms_norm(x, residual, weight=None, eps=1e-6, offset=0.0):
        total = wide(x) + wide(residual)
        normalised = wide(total.to(x.dtype)) if rounds else total
        gain = None if weight is None else weight.to(total.dtype) + offset
        return F.rms_norm(normalised, x.shape[-1:], gain, eps).to(x.dtype), total.to(residual.dtype)

    return add_rms_norm


def torch_gated_rms_norm(is_first=lambda gate_first: gate_first):
    def norm(x, gate, weight=None, eps=1e-6, group_size=None, gate_first=False, activation="silu"):
        opened, size = ACTIVATIONS[activation](wide(gate)), group_size or x.shape[-1]
        before, after = (opened, 1) if is_first(gate_first) else (1, opened)
        y = F.rms_norm((wide(x) * before).unflatten(-1, (-1, size)), (size,), eps=eps).flatten(-2)
        return (y * after * (1 if weight is None else weight)).to(x.dtype)

    return norm


@pytest.mark.parametrize(
    ("op", "kernel"),
    [
        ("glu", torch_glu()),
        ("add_rms_norm", torch_add_rms_norm(rounds=False)),
        ("add_rms_norm", torch_add_rms_norm(rounds=True)),
        ("gated_rms_norm", torch_gated_rms_norm()),
    ],
)
def test_pytorch_agrees_with_the_results_and_the_gradients(op, kernel):
    report = check(op, kernel, dtypes=["float64", "bfloat16"], **QUICK)
    assert report.ok, report


def assert_same_with_gradients(ours, theirs, leaves):
    cotangent = torch.randn_like(theirs)
    got, expected = ((y, *torch.autograd.grad(y, leaves, cotangent)) for y in (ours, theirs))
    torch.testing.assert_close(got, expected, rtol=1e-5, atol=1e-5)


def test_gpt_oss_gate_on_alternating_channels():
    torch.manual_seed(0)
    both = (torch.randn(9, 64) * 6).requires_grad_()
    theirs = GptOssExperts._apply_gate(SimpleNamespace(alpha=1.702, limit=7.0), both)
    ours = opspec.get("glu")(both[:, ::2], both[:, 1::2], alpha=1.702, limit=7.0, up_offset=1.0)
    assert_same_with_gradients(ours, theirs, [both])


@pytest.mark.parametrize(
    ("layer", "options"),
    [
        (Qwen3NextRMSNormGated(48), {}),
        (Mamba2RMSNormGated(48, 48), {"gate_first": True}),
        (Mamba2RMSNormGated(48, 16), {"gate_first": True, "group_size": 16}),
    ],
)
def test_the_gated_norms_of_transformers(layer, options):
    torch.manual_seed(0)
    torch.nn.init.normal_(layer.weight)
    x, gate = (torch.randn(2, 5, 48, requires_grad=True) for _ in range(2))
    ours = opspec.get("gated_rms_norm")(x, gate, layer.weight, **options)
    assert_same_with_gradients(ours, layer(x, gate), [x, gate, layer.weight])


def test_a_kernel_may_round_the_offset_as_pytorchs_addition_does():
    def narrow(gate, up, up_offset=0.0):
        return F.silu(gate) * (up + up_offset)

    cases = [
        f"glu/{d}/up_offset=-0.3@{seed}" for d in ("bfloat16", "float16") for seed in (1, 2, 3)
    ]
    report = check("glu", narrow, framework="torch", cases=cases)
    assert {result.status for result in report.results} == {"passed"}, report


def read_as_alternating(gate, up):
    return torch.cat([gate, up], -1).unflatten(-1, (-1, 2)).unbind(-1) if gate.ndim else (gate, up)


def read_as_halves(gate, up):
    return torch.stack([gate, up], -1).flatten(-2).chunk(2, -1) if gate.ndim else (gate, up)


@pytest.mark.parametrize(
    ("op", "kernel", "words"),
    [
        ("glu", torch_glu(gelu="gelu_tanh"), "This is the tanh approximation"),
        ("glu", torch_glu(gelu_tanh="gelu"), "This is the exact erf form"),
        ("glu", torch_glu(lambda gate, up: (up, gate)), "operands are exchanged"),
        ("glu", torch_glu(read_as_alternating), "read as alternating"),
        ("glu", torch_glu(read_as_halves), "read as halves"),
        ("gated_rms_norm", torch_gated_rms_norm(lambda _: False), "always comes after"),
        ("gated_rms_norm", torch_gated_rms_norm(lambda _: True), "always comes before"),
        ("gated_rms_norm", torch_gated_rms_norm(lambda first: not first), "opposite sense"),
    ],
)
def test_a_convention_is_named(op, kernel, words):
    report = check(op, kernel, dtypes=["float32"], gradients=False, **QUICK)
    assert (named := report.causes[0].suggestion), report
    assert words in named.mistake
    assert named.is_convention


def test_a_kernel_that_overwrites_both_inputs_is_told_so_and_may_declare_it():
    def in_place(x, residual, weight=None, eps=1e-6):
        y, total = torch_add_rms_norm(rounds=False)(x, residual, weight, eps)
        return x.copy_(y), residual.copy_(total)

    options = {"dtypes": ["float32"], "gradients": False, **QUICK}
    assert check("add_rms_norm", in_place, **options).causes[0].suggestion.fault == (
        "input-overwritten"
    )
    report = check("add_rms_norm", in_place, overwrites=["x", "residual"], **options)
    assert report.ok, report


def test_a_float32_residual_keeps_its_digits():
    x, residual = np.ones((2, 4), np.float16), np.full((2, 4), 2.0**-20, np.float32)
    y, total = opspec.get("add_rms_norm")(x, residual)
    assert (y.dtype, total.dtype) == (np.float16, np.float32)
    np.testing.assert_array_equal(total, 1 + 2.0**-20)


X = np.ones((2, 6), np.float32)


@pytest.mark.parametrize(
    ("op", "second", "options", "message"),
    [
        ("glu", X[:, :3], {}, r"up must have shape \(2, 6\)"),
        ("glu", X, {"activation": "swish"}, "activation must be \"silu\" or .* got 'swish'"),
        ("glu", X, {"activation": "gelu", "alpha": 1.702}, "alpha=1.702 applies only to"),
        ("glu", X, {"limit": 0}, "limit must be a number from 1e-30 .* 0. For no limit, pass None"),
        ("glu", X, {"up_offset": None}, "up_offset must be a Python float"),
        ("add_rms_norm", X[:1], {}, r"residual must have shape \(2, 6\), like x; got \(1, 6\)"),
        ("add_rms_norm", X.astype("float16"), {}, "residual must have dtype float32, got float16"),
        ("add_rms_norm", X, {"offset": 1.0}, "offset=1.0 is added to weight, which is None"),
        ("gated_rms_norm", X[:1], {}, r"gate must have shape \(2, 6\)"),
        ("gated_rms_norm", X.astype("float16"), {}, "gate must have dtype float32"),
        ("gated_rms_norm", X, {"group_size": 4}, "group_size must divide 6, .* got 4"),
        ("gated_rms_norm", X, {"group_size": 0}, "group_size must be at least 1, .* pass None"),
        ("gated_rms_norm", X, {"group_size": 3, "weight": X[0, :3]}, r"weight must have shape \(6"),
        ("gated_rms_norm", X, {"gate_first": 1}, "gate_first must be True or False"),
        ("gated_rms_norm", X, {"activation": "relu"}, 'must be "silu" or "sigmoid"'),
    ],
)
def test_refusals(op, second, options, message):
    with pytest.raises((TypeError, ValueError), match=f"{op}: .*{message}"):
        opspec.get(op)(X, second, **options)
