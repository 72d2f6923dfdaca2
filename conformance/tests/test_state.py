"""Faults that need a second backward pass, arguments that share memory, or a seed's high bits."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from opspec import Kernel
from opspec._dispatch import registry
from opspec_conformance import check
from opspec_conformance._cases.case import Case
from opspec_conformance._cases.generation import generate
from opspec_conformance._judge.judge import judge


def default_cases(op, factor, value=None):
    cases = generate(registry.contract(op), "float32", "standard")
    found = [c.id for c in cases if factor in c.non_defaults and value in (None, c.choice[factor])]
    assert found
    return found


def gelu_with(scaled):
    class Gelu(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.slope = torch.ops.aten.gelu_backward(torch.ones_like(x), x)
            return F.gelu(x)

        @staticmethod
        def backward(ctx, dy):
            return scaled(ctx.slope, dy).clone()

    return lambda x: Gelu.apply(x)


def test_a_backward_pass_may_not_spoil_what_a_second_one_needs():
    how = {"framework": "torch", "cases": default_cases("gelu", "calls")}
    assert check("gelu", gelu_with(torch.mul), **how).ok
    report = check("gelu", gelu_with(torch.Tensor.mul_), **how)
    assert [result.case for result in report.failures] == ["gelu/float32/calls=twice"]
    assert 'leaves_open=["second-backward"]' in str(report)


def test_a_kernels_own_backward_is_called_twice_too():
    def softmax(x):
        powers = np.exp(x - x.max(-1, keepdims=True))
        return powers / powers.sum(-1, keepdims=True)

    def backward(dy, y, x):
        kept = y.copy()
        y *= dy  # It takes its own result for scratch space.
        gradient = y - kept * y.sum(-1, keepdims=True)
        y[...] = kept if not seen else y
        return {"x": gradient}

    how = {"framework": "numpy", "devices": ["cpu"], "dtypes": ["float32"], "backward": backward}
    for seen in (False, True):
        report = check(Kernel("softmax", softmax, **how), cases=["softmax/float32/calls=twice"])
        assert any(f.output == "d(x)" for r in report.results for f in r.findings) == seen


def attention(q, k, v):
    return F.scaled_dot_product_attention(q, k, v, enable_gqa=True)


def takes_self_attention_for_granted(q, k, v):
    return attention(q, k, q if q is k else v)


def takes_one_storage_for_one_array(q, k, v):
    is_shared = k.untyped_storage().data_ptr() == v.untyped_storage().data_ptr()
    return attention(q, k, k if is_shared and k.shape == v.shape else v)


def forgets_the_offset(q, k, v):
    return attention(q, k, v.as_strided(v.shape, v.stride(), 0))


@pytest.mark.parametrize(
    ("kernel", "memories"),
    [
        (attention, set()),
        (takes_self_attention_for_granted, {"first_two"}),
        (takes_one_storage_for_one_array, {"packed", "flat"}),
        (forgets_the_offset, {"packed", "flat"}),
    ],
)
def test_arguments_share_memory(kernel, memories):
    cases = [case for case in default_cases("attention", "memory") if "bias" not in case]
    report = check("attention", kernel, framework="torch", cases=cases)
    assert {Case.parse(r.case).choice["memory"] for r in report.failures} == memories


def test_a_kernel_that_destroys_its_inputs_gets_no_shared_ones_and_no_second_pass():
    def swiglu(gate, up):
        return F.silu(gate, inplace=True).mul_(up)

    cases = [*default_cases("swiglu", "memory"), *default_cases("swiglu", "calls", "twice")]
    assert check("swiglu", swiglu, framework="torch", overwrites=["gate"], cases=cases).ok


@pytest.mark.parametrize("bits", [32, 48, 64])
def test_every_bit_of_a_seed_counts(bits):
    def dropout(x, rate, seed):
        kept = np.random.default_rng(seed % 2**bits).random(x.shape) >= rate
        return x * kept / np.float32(1 - rate)

    cases = [case for case in default_cases("dropout", "seed") if case.count("=") == 1]
    report = check("dropout", dropout, cases=cases)
    assert report.ok == (bits == 64)
    assert report.ok or "the seed without its bit" in str(report)


@pytest.mark.parametrize("backend", ["reference", "cpu", "torch", "tf", "paddle"])
def test_every_backend_takes_them(backend):
    for kernel in registry.kernels(backend):
        op = kernel.kernel.op
        if kernel.runs_on("cpu") and op in ("attention", "swiglu", "adamw", "linear_cross_entropy"):
            twice = default_cases(op, "calls", "twice") if op != "adamw" else []
            for case in (*default_cases(op, "memory"), *twice):
                assert judge(kernel, Case.parse(case).prepared()).findings == [], case
