"""`filter_logits` against transformers, at its thresholds, and the conventions that differ."""

import math
import tracemalloc

import numpy as np
import pytest
import torch
from transformers import (
    MinPLogitsWarper,
    TemperatureLogitsWarper,
    TopKLogitsWarper,
    TopPLogitsWarper,
)

import opspec
from opspec_conformance import check

QUICK = {"framework": "torch", "level": "quick"}
WARPERS = {
    "temperature": lambda value: TemperatureLogitsWarper(float(value)),
    "top_k": TopKLogitsWarper,
    "top_p": TopPLogitsWarper,
    "min_p": MinPLogitsWarper,
}
filter_logits = opspec.get("filter_logits")


def in_order(*names):
    def warp(row, options):
        for name in names:
            row = row if options[name] is None else WARPERS[name](options[name])(None, row)
        return row

    return warp


warped = in_order(*WARPERS)


def by_rows(warp):
    def kernel(logits, temperature=1.0, top_k=None, top_p=None, min_p=None):
        given = dict(zip(WARPERS, (temperature, top_k, top_p, min_p), strict=True))
        z = logits.to(torch.promote_types(logits.dtype, torch.float32), copy=True)
        for row in range(len(z)):
            options = {n: x[row].item() if torch.is_tensor(x) else x for n, x in given.items()}
            z[row] = warp(z[row : row + 1], options)
        return z.to(logits.dtype)

    return kernel


def test_the_warpers_of_transformers_conform():
    dtypes = ["float64", "float32", "bfloat16"]
    report = check("filter_logits", by_rows(warped), dtypes=dtypes, **QUICK)
    assert report.ok, report
    assert {result.status for result in report.results} == {"passed"}


@pytest.mark.parametrize("options", [{"top_p": 0.9}, {"top_k": 50, "top_p": 0.9}, {"min_p": 0.01}])
def test_they_keep_the_same_tokens_of_a_real_vocabulary(options):
    logits = torch.randn(2, 151936, generator=torch.Generator().manual_seed(0)).double() * 3
    expected = by_rows(warped)(logits, 0.7, **options)
    torch.testing.assert_close(filter_logits(logits, temperature=0.7, **options), expected)
    # In float32 too, although most probabilities are below one rounding of their sum.
    kept = filter_logits(logits.float().numpy(), temperature=0.7, **options) > -np.inf
    assert np.count_nonzero(kept != expected.isfinite().numpy()) <= 2


def test_memory_grows_only_as_the_vocabulary_does():
    logits = np.random.default_rng(0).standard_normal((1, 151936), np.float32)
    filter_logits(logits[:, :9])
    tracemalloc.start()
    filter_logits(logits, top_k=1000, top_p=0.9, min_p=0.01)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 16 * logits.nbytes


@pytest.mark.parametrize(
    ("options", "kept"),
    [
        ({"top_k": 2}, [0, 1, 1, 1, 0]),
        ({"top_k": 99}, [1, 1, 1, 1, 1]),
        ({"top_p": 0}, [0, 0, 1, 0, 0]),
        ({"top_p": 0.5}, [0, 1, 1, 1, 0]),
        ({"top_p": 0.95}, [1, 1, 1, 1, 0]),
        ({"top_p": 1}, [1, 1, 1, 1, 1]),
        ({"top_k": 3, "top_p": 0.42}, [0, 0, 1, 0, 0]),
        ({"min_p": 1}, [0, 0, 1, 0, 0]),
        ({"min_p": 0.3}, [0, 1, 1, 1, 0]),
        ({"min_p": 0}, [1, 1, 1, 1, 1]),
    ],
)
def test_ties_and_the_most_probable_token_stay(options, kept):
    logits = np.log(np.float32([[0.1, 0.25, 0.4, 0.25, 1e-30]]))
    np.testing.assert_array_equal(filter_logits(logits, **options), np.where(kept, logits, -np.inf))


def keeping(*tokens):
    return lambda logits: torch.isin(torch.arange(logits.shape[1]), torch.tensor(tokens).long())


def of_rank(*ranks):
    return lambda logits: keeping(*ranks)(logits)[logits.argsort(descending=True).argsort()]


EQUAL = "vocabulary=8,values=zeros"


@pytest.mark.parametrize(
    ("case", "keeps", "status"),
    [
        # Any four reach 0.5, if only just, and a fifth may be needed. All of them tie.
        (f"{EQUAL},top_p=0.5", keeping(0, 3, 4, 7), "passed"),
        (f"{EQUAL},top_p=0.5", keeping(1, 2, 3, 4, 5), "passed"),
        (f"{EQUAL},top_p=0.5", keeping(0, 3, 4), "failed"),
        (f"{EQUAL},top_p=0.0", keeping(6), "passed"),
        (f"{EQUAL},top_p=0.0", keeping(), "failed"),
        (f"{EQUAL},top_k=5", keeping(0, 1, 2, 3, 4), "failed"),
        (f"{EQUAL},min_p=1", keeping(0), "failed"),
        ("top_k=5", of_rank(0, 1, 2, 3, 4), "passed"),
        ("top_k=5", of_rank(0, 1, 2, 3), "failed"),
        ("top_k=5", of_rank(0, 1, 2, 3, 4, 5), "failed"),
        ("top_p=0.0", of_rank(0), "passed"),
        ("top_p=0.0", of_rank(1), "failed"),
        ("top_p=0.0", of_rank(0, 1), "failed"),
        # Logits that differ in their last bit may tie once they are divided.
        ("values=near,top_k=1", lambda x: x.round() == x.round().amax(1, True), "passed"),
        ("values=near,top_k=1", lambda x: x.round() >= x.round().amax(1, True) - 1, "failed"),
    ],
)
def test_a_verdict_passes_only_if_rounding_or_a_tie_allows_it(case, keeps, status):
    def kernel(logits, top_k=None, top_p=None, min_p=None):
        return logits.masked_fill(~keeps(logits), -math.inf)

    cases = [f"filter_logits/float32/{case}"]
    assert (
        check("filter_logits", kernel, framework="torch", cases=cases).results[0].status == status
    )


def test_a_kernel_with_room_for_few_candidates_fails():
    def capped(logits, top_k=None):
        if top_k is not None:
            k = torch.as_tensor(top_k).long().expand(len(logits))
            top_k = k.where(k >= logits.shape[1], k.clamp(max=2**14))
        return filter_logits(logits, top_k=top_k)

    assert not check("filter_logits", capped, framework="torch", dtypes=["float32"]).ok


def jointly(row, options):
    return in_order("temperature", "top_k", "min_p")(row, options).minimum(
        in_order("temperature", "top_p")(row, options)
    )


def exactly_k(row, options):
    best = row.sort(descending=True, stable=True).indices[:, : options["top_k"]]
    return warped(torch.full_like(row, -math.inf).scatter(1, best, row.gather(1, best)), options)


@pytest.mark.parametrize(
    ("warp", "words"),
    [
        (jointly, "joint order"),
        (exactly_k, "Exactly `top_k`"),
        (in_order("top_k", "top_p", "min_p", "temperature"), "before `temperature`"),
        (in_order("temperature", "top_k", "min_p", "top_p"), "Apply `min_p` last"),
        (lambda row, options: warped(row, options).softmax(-1), "survivors' probabilities"),
        (lambda row, options: warped(row, options).log_softmax(-1), "log-probabilities"),
    ],
)
def test_a_convention_is_named(warp, words):
    report = check("filter_logits", by_rows(warp), dtypes=["float32"], **QUICK)
    assert (named := report.causes[0].suggestion), report
    assert words in named.mistake
    assert named.is_convention


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"logits": torch.ones(5)}, r"logits must have the axes \(rows, vocabulary\)"),
        ({"logits": torch.ones(2, 0)}, "logits has no tokens"),
        ({"temperature": 0}, "temperature must be positive and finite, got 0. For greedy decoding"),
        ({"temperature": None}, "temperature must be a Python float"),
        (
            {"temperature": torch.tensor([1, math.nan])},
            "temperature must be positive and finite, got nan",
        ),
        ({"top_k": -1}, "top_k must be at least 1, got -1. To keep all, pass None"),
        ({"top_k": [1, 2]}, "top_k must be a number or an array"),
        ({"top_k": 2.0}, "top_k must be an integer"),
        ({"top_k": torch.tensor([3, 0])}, "top_k must be at least 1, got 0"),
        ({"top_k": torch.ones(2)}, "top_k must have dtype int64"),
        ({"top_p": math.nan}, "top_p must be from 0 to 1, got nan. To keep all"),
        ({"min_p": -math.inf}, "min_p must be from 0 to 1, got -inf"),
        ({"temperature": math.inf}, "temperature must be positive and finite, got inf"),
        ({"top_p": 90}, "top_p must be from 0 to 1, got 90"),
        ({"top_p": torch.ones(2, 1)}, r"top_p must have shape \(2,\)"),
        ({"min_p": torch.tensor([0.5, -0.5])}, "min_p must be from 0 to 1, got -0.5"),
    ],
)
def test_refusals(changes, message):
    with pytest.raises((TypeError, ValueError), match=f"filter_logits: {message}"):
        filter_logits(**{"logits": torch.ones(2, 5)} | changes)
