"""Nothing in a reference escapes the recording: it is followed, or refused with its line."""

import random

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F

from opspec_conformance import check_against

X = torch.randn(6, 12, generator=torch.Generator().manual_seed(0))
OWN_GENERATOR = np.random.default_rng(0)
FEW = {"level": "quick", "keep": ["shapes", "strides"]}


@torch.library.custom_op("test_against::double", mutates_args=())
def double(x: torch.Tensor) -> torch.Tensor:
    return torch.from_numpy(x.numpy() * 2)


class StraightThrough(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return (x * 4).round() / 4

    @staticmethod
    def backward(context, dy):
        return dy


class BackwardInNumPy(StraightThrough):
    @staticmethod
    def backward(context, dy):
        return torch.from_numpy(dy.numpy() * 0.3)


@pytest.mark.parametrize(
    ("reference", "words"),
    [
        (lambda x: torch.tensor(x.exp().tolist()), "through tolist, at test_recording.py"),
        (lambda x: torch.from_numpy(x.detach().numpy() ** 2), r"through numpy, .*x.detach\(\)"),
        (lambda x: torch.as_tensor(np.asarray(x.detach()) ** 2), "through NumPy"),
        (lambda x: x / x.sum().item(), "a Python number at test_recording.py"),
        (lambda x: double(x.detach()), "custom operator test_against.double"),
        (BackwardInNumPy.apply, r"through numpy, .*dy.numpy\(\)"),
        (lambda x: F.dropout(x, 0.5), "draws random numbers, .*Call eval"),
        (lambda x: x + torch.rand_like(x), "draws random numbers, with rand_like, at"),
        (lambda x: x * random.random(), "draws random numbers from Python's"),
        (lambda x: x * OWN_GENERATOR.normal(), "changes from call to call"),
        (lambda x: x.detach().clone().apply_(abs), "through apply_"),
        (lambda x: (x, 3), "must return only arrays. result.1"),
        (lambda x: torch.fft.rfft(x), "complex"),
        (lambda x: x @ x, "On the example's arguments, the reference raised RuntimeError"),
    ],
)
def test_what_cannot_be_followed_is_refused(reference, words):
    with pytest.raises(ValueError, match=words):
        check_against(reference, reference, (X,), **FEW)


def written_through_views(x):
    y = x.clone()
    y[1:].mul_(x[:-1])
    y.T[0] += 1
    return y


def loop(x):
    state = torch.zeros_like(x[0])
    for row in x:
        state = 0.9 * state + row.tanh()
    return state


@pytest.mark.parametrize(
    "reference",
    [
        StraightThrough.apply,
        written_through_views,
        loop,
        lambda x: x.exp() if x.abs().sum() > 1e-9 else x,
        lambda x: x[x > 0.5].sin(),
        lambda x: torch.cat([part.softmax(0) for part in x.split(torch.tensor([2, 4]).tolist())]),
        lambda x: torch.fft.irfft(torch.fft.rfft(x) ** 2),
        lambda x: torch.linalg.solve(x @ x.T + torch.eye(6), x),
        lambda x: x.logcumsumexp(-1) * x.sigmoid().cumprod(0),
        lambda x: torch.einsum("ij,kj->ik", x, x).tril(),
        lambda x: F.interpolate(x[None], scale_factor=1.5, mode="linear"),
        lambda x: x * (x == x.amax(-1, keepdim=True)),
        lambda x: torch.utils.checkpoint.checkpoint(F.mish, x, use_reentrant=False),
        lambda x: x.to(torch.float8_e4m3fn).float() + x,
    ],
)
def test_what_can_be_followed_is_judged_finely(reference):
    report = check_against(reference, reference, (X,), **FEW)
    assert report.ok, report
    assert not any("fails its own" in note for note in report.notes)
    assert not check_against(reference, lambda x: reference(x) * 1.001, (X,), **FEW).ok


def test_a_custom_gradient_is_the_one_expected():
    report = check_against(StraightThrough.apply, lambda x: (x * 4).round() / 4, (X,), **FEW)
    assert report.failures[0].findings[0].output == "d(arg0)"


def test_a_kernel_may_not_skip_a_cast_to_fp8():
    def fake_quantised(x):
        return x.to(torch.float8_e4m3fn).float()

    assert not check_against(fake_quantised, torch.clone, (X,), gradients=False, **FEW).ok


@pytest.mark.parametrize(
    "build",
    [
        lambda: nn.Sequential(nn.Linear(12, 8), nn.Dropout(0.5)).eval(),
        lambda: nn.TransformerEncoderLayer(12, 2, 16).eval(),
        lambda: nn.LSTM(12, 5),
        lambda: nn.GRU(12, 5, bidirectional=True),
    ],
    ids=["dropout", "transformer", "lstm", "gru"],
)
def test_stock_modules_are_judged(build):
    report = check_against(build(), build(), (X,), **FEW)
    assert report.ok, report


def test_a_lambda_bound_to_the_module_reaches_its_parameters():
    class Bound(nn.Module):
        def __init__(self):
            super().__init__()
            self.scale = nn.Parameter(torch.randn(12))
            self.forward = lambda x: x * self.scale

    report = check_against(Bound(), Bound(), (X,), **FEW)
    assert report.ok
    assert report.results[0].resolutions["d(self.scale)"] < 1e-5


def test_a_compiled_reference_is_recorded():
    reference = torch.compile(lambda x: x.sin() * 3, backend="eager")
    assert check_against(reference, lambda x: 3 * x.sin(), (X,), **FEW).ok
    assert not check_against(reference, lambda x: 3.001 * x.sin(), (X,), **FEW).ok


def test_an_intermediate_past_the_limit_is_refused():
    def outer(x):
        return (x.flatten()[:, None] * x.flatten()).sum()

    with pytest.raises(ValueError, match=r"5,2\d\d elements at once, and the limit is 1,000"):
        check_against(outer, outer, (X,), max_elements=1000)


def test_the_callers_settings_and_generator_are_left_alone():
    state = torch.get_rng_state()
    with torch.no_grad():
        report = check_against(torch.exp, torch.exp, lambda: (torch.randn(4, 8),), **FEW)
    assert "d(arg0)" in report.results[0].resolutions
    assert torch.equal(torch.get_rng_state(), state)
    assert (torch.get_default_dtype(), torch.backends.mkldnn.enabled) == (torch.float32, True)
