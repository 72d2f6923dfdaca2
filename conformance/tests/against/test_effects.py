"""What a kernel may do besides returning values, and the state of modules."""

from itertools import count

import pytest
import torch
from against_helpers import randn, said
from torch import nn
from torch.nn import functional as F

from opspec_conformance import check_against


@pytest.mark.parametrize(
    ("kernel", "words"),
    [
        (lambda x: x.exp().double(), "its dtype is float64, expected float32"),
        (lambda x: x.exp()[None], "its shape is (1, 4, 16), expected (4, 16)"),
        (lambda x: x.exp_(), "the kernel changed arg0"),
        (lambda x: x.exp() * (1 + 2**-23 * torch.randint(2, x.shape)), "a second call gives other"),
        (lambda x: (x.exp(), x), "result.0"),
        (lambda x: x.exp().tolist(), "result"),
        (lambda x: 1 / 0, "raised ZeroDivisionError"),
    ],
)
def test_more_than_values_is_checked(kernel, words):
    report = check_against(torch.exp, kernel, (randn(4, 16),), gradients=False, level="quick")
    assert not report.ok
    assert words in said(report)


@pytest.mark.parametrize(("noise", "is_ok"), [(2**-23, True), (1e-3, False)])
def test_an_unrepeatable_kernel_must_pass_each_time(noise, is_ok):
    calls = count()

    def kernel(x):
        return x.exp() * (1 + noise * (next(calls) % 3 == 1))  # On the refilled buffers.

    options = {"gradients": False, "level": "quick", "repeatable": False}
    assert check_against(torch.exp, kernel, (randn(4, 16),), **options).ok == is_ok


def test_a_result_that_is_cached_by_address_is_found():
    cache = {}

    def kernel(x):
        return cache.setdefault(x.data_ptr(), (x, x.exp()))[1].clone()

    report = check_against(torch.exp, kernel, (randn(4, 16),), gradients=False, level="quick")
    assert "as if cached" in said(report)


def test_an_input_that_the_reference_writes_is_an_output():
    def add_norm(x, residual):
        return F.rms_norm(residual.add_(x), [16], eps=1e-6)

    def forgetful(x, residual):
        return F.rms_norm(residual + x, [16], eps=1e-6)

    x, residual = randn(2, 4, 16)
    before = residual.clone()
    assert check_against(add_norm, add_norm, (x, residual), level="quick").ok
    report = check_against(add_norm, forgetful, (x, residual), level="quick")
    assert report.failures[0].findings[0].output == "residual"
    assert torch.equal(residual, before)


def test_a_kernel_may_be_allowed_to_overwrite_an_input():
    options = {"gradients": False, "level": "quick", "overwrites": ["arg0"]}
    assert check_against(torch.exp, torch.exp_, (randn(4, 16),), **options).ok


def block(momentum=0.1):
    layers = nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4, momentum=momentum), nn.ReLU(), nn.MaxPool2d(2)
    return nn.Sequential(*layers)


def test_modules_share_their_state_and_are_left_as_they_were():
    reference, kernel = block(), nn.Sequential(nn.Identity(), *block())
    before = [{k: v.clone() for k, v in m.state_dict().items()} for m in (reference, kernel)]
    parameters = list(kernel.parameters())
    report = check_against(reference, kernel, (randn(2, 3, 10, 10),), level="quick")
    assert report.ok, report
    assert "d(self.0.weight)" in report.results[0].resolutions
    for module, state in zip((reference, kernel), before, strict=True):
        torch.testing.assert_close(module.state_dict(), state, rtol=0, atol=0)
    assert all(
        a is b and a.grad is None for a, b in zip(parameters, kernel.parameters(), strict=True)
    )


def test_buffers_are_judged():
    report = check_against(block(), block(momentum=0.11), (randn(2, 3, 10, 10),), level="quick")
    assert report.failures[0].findings[0].output == "self.1.running_mean"


def test_a_parameter_with_no_match_is_refused():
    with pytest.raises(ValueError, match=r"nothing to match the reference's parameter weight"):
        check_against(nn.Linear(4, 8), nn.Linear(4, 7), (randn(2, 4),))
