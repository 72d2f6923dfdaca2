"""A mistake's number is fitted to the kernel, and a mistake that is not known gets no name."""

import math
from typing import Literal

import numpy as np
import pytest

import opspec
from opspec import ArrayInfo, Contract, validation
from opspec_conformance import check, declare
from opspec_conformance.cases import Cases, option, size

QUICK = {"dtypes": ["float32"], "level": "quick"}
attention, layer_norm, linear, rms_norm, softmax = (
    opspec.get(op, backend="reference")
    for op in ("attention", "layer_norm", "linear", "rms_norm", "softmax")
)


def mistakes(report):
    return [cause.suggestion and cause.suggestion.mistake for cause in report.causes]


def window_too_wide(q, k, v, window):
    return attention(q, k, v, window=(window[0], window[1] + 1))


@pytest.mark.parametrize(
    ("op", "kernel", "said"),
    [
        ("attention", window_too_wide, "`window[1]` were 1 more than it is"),
        (
            "attention",
            lambda q, k, v: attention(q, k, v, scale=0.7 / math.sqrt(q.shape[3])),
            "the scale were 0.7 times what it is",
        ),
        ("softmax", lambda x, scale: softmax(x, scale=scale * scale), "applied twice"),
        ("layer_norm", lambda x: layer_norm(x, eps=1e-12), "`eps` were 1e-12"),
        ("layer_norm", lambda x, weight: layer_norm(x, weight + 1), "`weight` were 1 more"),
        ("linear", lambda x, weight: linear(x, weight) * 1.07, "`y` is 1.07 times"),
    ],
)
def test_the_number_is_fitted(op, kernel, said):
    (mistake,) = mistakes(check(op, kernel, **QUICK))
    assert said in mistake


def test_gemmas_norm_is_told_how_to_conform_and_its_wrong_gradient_still_shows():
    def gemma(x, weight):
        return rms_norm(x, weight, offset=1.0)

    def backward(dy, y, x, weight):
        return {"x": np.roll(dy, 1, -1), "weight": weight + 1}

    report = check("rms_norm", gemma, backward=backward, **QUICK)
    named = next(cause for cause in report.causes if cause.suggestion)
    assert 'If that is meant, say fixed={"offset": 1.0}.' in named.remarks
    assert any(cause.smallest.findings[0].output == "d(x)" for cause in report.causes)
    assert check("rms_norm", gemma, fixed={"offset": 1.0}, **QUICK).ok


def leaky(xp, x, *, slope: float = 0.01, side: Literal["below", "above"] = "below"):
    return xp.where(x < 0 if side == "below" else x > 0, x * slope, x)


@pytest.mark.parametrize(
    ("kernel", "said"),
    [
        (lambda x: leaky(np, x, slope=0.2), "`slope` were 0.2."),
        (lambda x, slope: leaky(np, x, slope=slope / 3), "`slope` were 0.33333"),
        (lambda x: leaky(np, x, side="above"), '`side` were "above".'),
    ],
)
def test_the_options_of_any_contract_are_fitted(kernel, said):
    def build(choice, draw):
        return {"x": draw.stored(draw.normal((3, choice["width"]))), "slope": choice["slope"]}

    contract = Contract(
        leaky,
        validate=lambda call: validation.floating(call, "x"),
        results=lambda call: {"y": ArrayInfo(call["x"].shape, call.dtype)},
        cases=Cases({"width": size(17, 5, 200), "slope": option(0.01, 0.5, 0.125)}, build),
    )
    (mistake,) = mistakes(check(contract, kernel, dtypes=["float32"]))
    assert said in mistake


def padding_keys_count(q, k, v):
    pad = [(0, 0), (0, 0), (0, -k.shape[2] % 32), (0, 0)]
    return attention(q, np.pad(k, pad), np.pad(v, pad))


def in_chunks(x):
    return np.concatenate([rms_norm(part) for part in np.split(x, [256], -1)], -1)


@pytest.mark.parametrize(
    ("op", "kernel"),
    [
        ("attention", padding_keys_count),
        ("rms_norm", in_chunks),
        ("softmax", lambda x: np.zeros_like(x)),
    ],
)
def test_an_unknown_mistake_is_not_named_for_a_nan_or_a_zero_that_it_shares(op, kernel):
    found = mistakes(check(op, kernel, **QUICK))
    assert found
    assert not any(found)


def test_an_unknown_mistake_is_located():
    def capped_grid(x):
        y = rms_norm(x).copy()
        y[64:] = 0
        return y

    cases = [f"rms_norm/float32/rows={rows}" for rows in (8, 64, 200, 257)]
    (cause,) = check("rms_norm", capped_grid, cases=cases).causes
    assert cause.suggestion is None
    assert "are all 0 and lie in rows from 64 on (axis 0)" in cause.remarks[0]


@np.errstate(all="ignore")
def fused_flash(q, k, v):
    c = np.float32(q.shape[3] ** -0.5 * math.log2(math.e))
    s = q.astype("f") @ k.astype("f").mT
    p = np.exp2((s.astype("d") * c - s.max(-1, keepdims=True) * c).astype("f"))
    return (p @ v.astype("f") / p.sum(-1, keepdims=True)).astype(q.dtype)


def test_a_fused_multiply_add_is_not_taken_for_a_missing_maximum():
    values = ("high", "low", "overflow", "last_key_huge")
    cases = [f"attention/bfloat16/values={each},gradients=off" for each in values]
    (cause,) = check("attention", fused_flash, cases=cases).causes
    assert cause.suggestion.fault == "fused-multiply-add"
    assert not check(
        "attention", declare(leaves_open=["huge-scores"])(fused_flash), cases=cases
    ).failures


def test_a_count_is_not_fitted_to_a_value_that_the_contract_refuses():
    """With no group kept, the reference too would give the first k experts."""

    def first_experts(logits, k):
        experts = np.tile(np.arange(k), (len(logits), 1))
        return softmax(logits[:, :k]), experts

    cases = [f"route/float32/{factors}" for factors in ("plain", "k=3", "tokens=33")]
    report = check("route", first_experts, cases=cases)
    assert not report.ok
    assert not any("keep_groups" in (mistake or "") for mistake in mistakes(report))
