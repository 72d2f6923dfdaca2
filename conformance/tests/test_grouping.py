"""A report hides no fault behind another, puts the most harmful first, and says what is true."""

import json
from dataclasses import replace
from xml.etree import ElementTree

import numpy as np
import pytest

import opspec
from opspec_conformance import check
from opspec_conformance._cases.case import Case
from opspec_conformance._diagnosis.causes import find_causes
from opspec_conformance._results import Finding, Rule

QUICK = {"dtypes": ["float32"], "level": "quick"}
softmax, rms_norm = (opspec.get(op, backend="reference") for op in ("softmax", "rms_norm"))


def rules(report):
    return [cause.smallest.findings[0].rule for cause in report.causes]


def has_four_faults(x):
    width, y = x.shape[-1], softmax(x).copy()
    if width in (5, 8):
        raise ValueError(f"a width of {width} is too small")
    if width == 17:
        raise ValueError("odd")
    if x.flags.writeable:
        x[...] = 0
    return y + y * y if width == 300 else y * np.float32(1 + 3e-5) + y * y / 1e4


@pytest.fixture(scope="module")
def report():
    return check("softmax", has_four_faults, sizes={"width": [37, 5, 8, 17, 64, 300]}, **QUICK)


def test_every_fault_has_a_group_in_order_of_harm(report):
    assert rules(report) == ["element", "input changed", "element", "raised", "raised"]
    wrong, changed, rounded, *raised = report.causes
    assert all("width=300" in case for case in wrong.cases)
    assert wrong.shared.startswith("only width=300")
    assert set(wrong.cases) <= set(changed.cases)
    assert not set(wrong.cases) & set(rounded.cases)
    # One line raises for two widths, with other numbers in its message.
    assert sorted(len({"width=5" in case for case in each.cases}) for each in raised) == [1, 2]


def test_each_format_shows_the_worst_case_beside_the_smallest(report):
    wrong = report.causes[0]
    ratios = [r.findings[1].ratio for r in report.failures if r.case in wrong.cases]
    assert wrong.worst.findings[0].ratio == max(ratios) > wrong.smallest.findings[0].ratio
    assert f"Worst: {wrong.worst.case}" in str(report)
    assert json.loads(report.to_json())["causes"][0]["worst"]["case"] == wrong.worst.case
    assert f'"worst": ["{wrong.worst.case}"' in report.to_html()
    tests = ElementTree.fromstring(report.to_junit().encode())
    assert tests.find(f".//testcase[@name='{wrong.worst.case}']/failure").get("type") == "element"


def test_a_wrong_gradient_heads_an_overwritten_cotangent_and_a_rare_nan():
    def forward(x):
        return np.where(x.any(), rms_norm(x), np.nan).astype(x.dtype)

    def backward(dy, y, x):
        rstd = 1 / np.sqrt((x.astype(float) ** 2).mean(-1, keepdims=True) + 1e-6)
        dx = rstd * (dy - x * rstd**2 * (dy * x).mean(-1, keepdims=True) + np.roll(dy, 1, -1) / 9)
        if dy.flags.writeable:
            dy[...] = 0
        return {"x": dx.astype(x.dtype)}

    report = check("rms_norm", forward, backward=backward, dtypes=["float32"])
    assert rules(report) == ["element", "special", "input changed"]
    assert [cause.smallest.findings[0].output for cause in report.causes[:2]] == ["d(x)", "y"]
    assert [cause.on_ordinary_input for cause in report.causes[:2]] == [True, False]


def test_cases_that_cannot_fail_invent_no_trait():
    (cause,) = check("rms_norm", lambda x: rms_norm(x) * (2 + np.cos(x)), **QUICK).causes
    assert cause.shared == "every case that is not empty or all zeros"


def test_two_failures_are_too_few_to_share_a_size():
    cases = [f"softmax/float32/width={width}" for width in (7, 9, 16, 32)]
    (cause,) = check("softmax", lambda x: softmax(x) ** (1 + x.shape[-1] % 2), cases=cases).causes
    assert (len(cause.cases), cause.shared) == (2, None)


@np.errstate(all="ignore")
def test_a_nan_is_not_said_to_meet_relaxed():
    def attention(q, k, v, mask):
        s = q.astype("f") @ k.astype("f").mT / np.sqrt(q.shape[-1])
        s = s.astype(q.dtype).astype("f") + np.where(mask, 0, -np.inf)
        e = np.exp(s - s.max(-1, keepdims=True))
        return (e / e.sum(-1, keepdims=True) @ v.astype("f")).astype(q.dtype)

    nan = "attention/float16/values=hidden_huge,mask=bool,mask_shape=outer,hides=end"
    rounded = "attention/float16/values=high,mask=bool"
    causes = check("attention", attention, cases=[nan, rounded]).causes
    assert [(c.cases, c.within_relaxed) for c in causes] == [((nan,), False), ((rounded,), True)]


@pytest.mark.parametrize(
    "names", [("Float", "BFloat16"), ("float", "MLFloat16"), ("Half", "Double")]
)
def test_one_refusal_is_one_group_however_it_spells_the_dtype(names):
    def kernel(x):
        raise TypeError(f"{names[x.itemsize == 2]} exceeds what was expected")

    report = check("softmax", kernel, dtypes=["float32", "float16"], level="quick")
    assert len(report.causes) == 1


def test_cases_that_were_not_run_have_no_trait_and_count_in_none():
    def outcome(result):
        if result.dtype == "float32":
            return result
        is_late = "width" in result.case
        finding = Finding(Rule.NOT_RUN if is_late else Rule.CRASHED, "lost")
        return replace(result, status="crashed", findings=(finding,), share=None)

    results = check("softmax", lambda x: softmax(x), dtypes=["float32", "float16"], level="quick")
    crashed, not_run = find_causes({Case.parse(r.case): outcome(r) for r in results.results})
    assert crashed.shared.endswith("(every such case)")
    assert not_run.shared is None
