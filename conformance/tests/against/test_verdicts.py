"""What is said beyond pass or fail: the precision, the mistaken step, or why it cannot tell."""

import json

import pytest
import torch
from against_helpers import randn, said
from torch.nn import functional as F

from opspec_conformance import check_against
from opspec_conformance._judge.errors import Unaffordable


def test_a_kernel_in_16_bits_is_told_how_it_would_pass():
    def narrow(a, b):
        return (a.bfloat16() @ b.bfloat16()).float()

    args, options = (randn(24, 64), randn(64, 40)), {"level": "quick"}
    assert "It would pass in bfloat16" in said(check_against(torch.mm, narrow, args, **options))
    assert check_against(torch.mm, narrow, args, precision="bfloat16", **options).ok


def test_tf32_is_recognised():
    def tf32(a, b):
        return torch.mm(*((x.view(torch.int32) & -(2**13)).view(torch.float32) for x in (a, b)))

    args, options = (randn(24, 64), randn(64, 40)), {"level": "quick", "gradients": False}
    assert "It would pass as TF32" in said(check_against(torch.mm, tf32, args, **options))
    assert check_against(torch.mm, tf32, args, precision="relaxed", **options).ok


def test_a_running_sum_in_16_bits_fails():
    def running(x):
        return sum(x.unbind(-1))

    x = randn(16, 512, dtype=torch.bfloat16)
    assert not check_against(lambda x: x.sum(-1), running, (x,), level="quick").ok


def test_a_constant_reference_is_never_a_pass():
    def constant(x):
        return x.sum(-1, keepdim=True).softmax(-1)

    report = check_against(constant, constant, (randn(8, 16),))
    assert {result.status for result in report.results} == {"unjudged"}
    assert not report.ok
    assert "Not judged" in said(report)
    assert json.loads(report.to_json())["ok"] is False


def test_an_output_lost_in_rounding_is_never_a_pass():
    def lost(x):
        return (x.sin() + 400) - 400

    x = randn(8, 64, dtype=torch.bfloat16)
    report = check_against(lost, lost, (x,), gradients=False)
    assert not report.ok
    assert not report.failures


def test_a_reference_that_fails_its_own_tolerance_does_not_blame_the_kernel():
    def lookup(ids, table):  # On a CPU, its gradient is a running sum in 16 bits.
        return F.embedding(ids, table)

    args = torch.zeros(4096, dtype=torch.long), randn(1, 8, dtype=torch.bfloat16)
    report = check_against(lookup, lookup, args, level="quick")
    assert not report.failures
    assert "The reference lookup fails its own tolerance for d(table)" in said(report)


def test_a_kernel_may_decline():
    def kernel(x):
        if not x.is_contiguous():
            raise NotImplementedError("dense only")
        return x.exp()

    report = check_against(torch.exp, kernel, (randn(4, 16),), level="quick")
    assert report.ok
    assert [r.note for r in report.results if r.status == "declined"] == ["dense only"]


def test_a_kernel_that_the_suite_stops_is_unjudged():
    def kernel(x):
        raise Unaffordable("too large to interpret")

    report = check_against(torch.exp, kernel, (randn(4, 16),), level="quick")
    assert not report.ok
    assert {(r.status, r.note) for r in report.results} == {("unjudged", "too large to interpret")}


def test_a_kernel_may_not_decline_values():
    example = randn(4, 16)

    def kernel(x):
        if not torch.equal(x, example):
            raise NotImplementedError
        return x.exp()

    assert "it declines these values" in said(check_against(torch.exp, kernel, (example,)))


@pytest.mark.parametrize(
    ("kernel", "words"),
    [
        (lambda x, b: F.gelu(x * 0.5).sum(0), "The `add` at test_verdicts.py"),
        (lambda x, b: F.gelu((x + b) * 0.5, approximate="tanh").sum(0), "approximate='tanh'"),
        (lambda x, b: F.gelu((x + b) * 0.25).sum(0), "has about 0.25 in place of 0.5"),
        (lambda x, b: F.gelu((x + b) * 0.5).mean(0), "is computed as `mean`"),
        (lambda x, b: F.gelu((x + b) * 0.5)[:-1].sum(0), "leaves out its last term"),
    ],
)
def test_one_mistaken_step_is_named(kernel, words):
    def reference(x, b):
        return F.gelu((x + b) * 0.5).sum(0)

    report = check_against(reference, kernel, (randn(9, 32), randn(32)), level="quick")
    assert words in said(report)


def test_no_step_is_blamed_for_an_error_that_none_explains():
    def kernel(x):
        return x.tanh().index_fill(1, torch.arange(63, x.shape[1], 64), 0.5)

    report = check_against(torch.tanh, kernel, (randn(8, 256),), level="quick")
    assert report.causes[0].suggestion is None
    assert "every 64th column, from 63" in said(report)


def test_a_case_replays_alone_and_a_seed_changes_the_data():
    def run(**options):
        return check_against(torch.abs, torch.clone, (randn(8, 32).abs(),), **options)

    failure = run(level="quick", seed=3).failures[0]
    assert failure.case == "against/float32/values=signed@3"
    assert run(cases=[failure.case]).results == (failure,)
    assert run(level="quick").failures[0].findings != failure.findings


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"level": "qiuck"}, "quick"),
        ({"precision": "tf32"}, "precision"),
        ({"keep": ["y"]}, "keep: .*'y'"),
        ({"ranges": {"x": (1, 0)}}, "ranges: x must have a low and a higher bound"),
        ({"dtypes": ["int8"]}, "int8"),
        ({"cases": ["softmax/float32/plain"]}, "not the id of a case against a reference"),
        ({"max_elements": 10}, "the limit is 10. Use a smaller example"),
    ],
)
def test_bad_options_are_refused(options, words):
    with pytest.raises(ValueError, match=words):
        check_against(lambda x: x.exp(), torch.exp, (randn(4, 16),), **options)


def test_an_array_in_place_of_a_tuple_is_refused():
    with pytest.raises(TypeError, match=r"write \(x,\)"):
        check_against(torch.exp, torch.exp, randn(4, 16))
