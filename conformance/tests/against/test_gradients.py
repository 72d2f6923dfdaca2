"""`check_against` on backward passes."""

import pytest
import torch
from against_helpers import randn, said, with_backward
from torch.nn import functional as F

from opspec_conformance import check_against


def test_a_wrong_gradient_fails_unless_gradients_are_off():
    kernel = with_backward(F.silu, lambda x, dy: dy * x.sigmoid())
    report = check_against(F.silu, kernel, (randn(8, 32),), level="quick")
    assert {f.output for result in report.failures for f in result.findings} == {"d(input)"}
    report = check_against(F.silu, kernel, (randn(8, 32),), level="quick", gradients=False)
    assert report.ok
    assert "Not tested: gradients" in said(report)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_scalar_result_can_fail(dtype):
    args = randn(2, 8, 32).unbind()
    report = check_against(F.mse_loss, F.l1_loss, args, dtypes=[dtype], level="quick")
    assert report.failures[0].findings[0].output == "result"


def test_a_gradient_that_ignores_its_cotangent_fails():
    kernel = with_backward(torch.sin, lambda x, dy: x.cos())
    assert not check_against(torch.sin, kernel, (randn(8, 32),), level="quick").ok


def test_a_missing_gradient_is_named():
    report = check_against(torch.sin, lambda x: x.detach().sin(), (randn(8, 32),), level="quick")
    assert "autograd finds none" in said(report)


def test_an_autograd_function_with_no_backward_pass_fails():
    class Forward(torch.autograd.Function):
        forward = staticmethod(lambda context, x: x.sin())

    report = check_against(torch.sin, Forward.apply, (randn(8, 32),), level="quick")
    assert report.failures[0].rules == {"no gradient"}


def test_a_backward_pass_may_not_read_what_a_later_call_overwrote():
    workspace = {}

    def forward(x):
        workspace["slope"] = x.cos()
        return x.sin()

    kernel = with_backward(forward, lambda x, dy: dy * workspace["slope"])
    report = check_against(torch.sin, kernel, (randn(8, 32),), level="quick")
    assert "if another call comes between its two passes" in said(report)


def test_gradients_that_cannot_be_taken_are_listed_as_untested():
    with torch.inference_mode():
        report = check_against(torch.sin, torch.sin, (randn(8, 32),), level="quick")
    assert not any(result.gradients for result in report.results)
    assert "inference_mode" in said(report)


def test_only_marked_inputs_need_gradients():
    args = randn(4, 8).requires_grad_(), randn(8)
    assert check_against(torch.mul, lambda x, y: x * y.detach(), args, level="quick").ok
