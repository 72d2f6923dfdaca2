"""Faults that the example's own inputs hide."""

from dataclasses import dataclass

import pytest
import torch
from against_helpers import failed_cases, gated_norm, gated_norm_inputs, randn, rewritten, said
from torch import nn
from torch.nn import functional as F

from opspec_conformance import check_against


def test_a_wrong_epsilon_is_found_on_tiny_values_and_named_with_its_line():
    def kernel(x, gate, weight):
        return rewritten(x, gate, weight, eps=1.1e-6)

    report = check_against(gated_norm, kernel, gated_norm_inputs())
    assert "values=tiny" in failed_cases(report)
    assert "example" not in failed_cases(report)
    assert "has about 1.1e-06 in place of 1e-06" in said(report)
    assert "against_helpers.py:" in said(report)
    assert "y.square().mean(-1, keepdim=True) + eps" in said(report)


@pytest.mark.parametrize(
    ("reference", "kernel", "case"),
    [
        (F.leaky_relu, lambda x: x * 1, "values=signed"),
        (lambda x: x.softmax(-1), lambda x: x.exp() / x.exp().sum(-1, True), "values=huge"),
        (lambda x: x.var(-1, False), lambda x: (x * x).mean(-1) - x.mean(-1) ** 2, "values=offset"),
        (lambda x: x.sin(), lambda x: x * (x.sin() / x), "values=zeros"),
    ],
)
def test_other_values_find_what_positive_ones_hide(reference, kernel, case):
    report = check_against(reference, kernel, (randn(8, 64).abs() + 0.1,), gradients=False)
    assert case in failed_cases(report)
    assert "example" not in failed_cases(report)


@dataclass
class Batch:
    x: torch.Tensor


@pytest.mark.parametrize(
    ("reference", "kernel", "args"),
    [
        (torch.relu, torch.clone, (torch.ones(4, 9),)),
        (torch.mul, lambda a, b: a * a, (randn(4, 9),) * 2),
        (lambda masked: masked.relu(), torch.clone, (randn(4, 9).abs(),)),
        (
            lambda w, i: w[i],
            lambda w, i: w[[3, 0, 5, 1, 4]],
            (randn(7, 4), torch.tensor([3, 0, 5, 1, 4])),
        ),
        (lambda batch: batch.x.relu(), lambda batch: batch.x * 1, (Batch(randn(4, 9).abs()),)),
    ],
    ids=["constant", "passed twice", "named like a mask", "indices", "dataclass"],
)
def test_inputs_of_every_kind_are_varied(reference, kernel, args):
    report = check_against(reference, kernel, args, gradients=False, level="quick")
    assert failed_cases(report)[0] == "values=signed"


def test_parameters_in_a_closure_are_listed_as_untested():
    norm = nn.LayerNorm(8)
    report = check_against(lambda x: norm(x), lambda x: norm(x), (randn(4, 8),), level="quick")
    assert "pass both as modules" in said(report)


def test_a_range_pins_the_values():
    x = randn(8, 64).abs()
    assert check_against(F.leaky_relu, lambda x: x * 1, (x,), ranges={"input": (0.01, 9)}).ok


def test_a_reference_that_needs_positive_values_gets_them():
    x = randn(8, 64).abs() + 0.1
    report = check_against(lambda x: x.log(), lambda x: x.log2() * 0.6931471805599453, (x,))
    assert report.ok, report
    assert "against/float32/values=large" in [result.case for result in report.results]


def test_constant_parameters_are_varied():
    class Unweighted(nn.LayerNorm):
        def forward(self, x):
            return F.layer_norm(x, [32], None, self.bias)

    report = check_against(nn.LayerNorm(32), Unweighted(32), (randn(4, 32),), gradients=False)
    assert "example" not in failed_cases(report)
    assert "leaves out its weight" in said(report)


def test_a_failure_on_new_shapes_is_reported_apart_and_located():
    def tiled(x):
        whole = x.shape[-1] // 64 * 64
        return F.pad(x[:, :whole].tanh(), (0, x.shape[-1] - whole))

    report = check_against(torch.tanh, tiled, (randn(8, 128),), level="quick")
    assert failed_cases(report) == ["values=signed,arg0=8x129"]
    assert "on new shapes" in said(report)
    assert "the last column (axis 1)" in said(report)
    for keep in ("shapes", "arg0:1", "arg0:-1"):
        assert check_against(torch.tanh, tiled, (randn(8, 128),), level="quick", keep=[keep]).ok


def test_a_kernel_that_ignores_strides_fails_on_them_alone():
    def dense(x):
        return x.as_strided(x.shape, (x.shape[1], 1)).exp()

    def run(**options):
        return check_against(torch.exp, dense, (randn(8, 32),), gradients=False, **options)

    assert all("layout=" in case for case in failed_cases(run()))
    assert "on other strides" in said(run(level="quick"))
    assert run(keep=["strides"]).ok


def test_non_finite_input_is_judged_apart_at_the_full_level():
    def kernel(x):
        return torch.where(x > 0, x, 0)

    assert check_against(torch.relu, kernel, (randn(4, 16),)).ok
    report = check_against(torch.relu, kernel, (randn(4, 16),), level="full")
    assert failed_cases(report) == ["values=nan"]
    assert "on non-finite input" in said(report)
