"""An element is judged, or its case says that it was not. No wrong answer passes in silence."""

import numpy as np
import pytest

import opspec
from opspec_conformance import check
from opspec_conformance._cases.case import Case
from opspec_conformance._oracles.contract import ContractOracle

attention = opspec.get("attention", backend="reference")
mha = opspec.get("mha", backend="reference")


def result_of(case, kernel, precision="relaxed"):
    (result,) = check(case.split("/")[0], kernel, cases=[case], precision=precision).results
    return result


def oracle_of(case, precision="strict"):
    return Case.parse(case).prepared().oracle(precision, None)


@np.errstate(all="ignore")
def with_float16_scores(q, k, v, mask):
    scores = q.astype("f") @ k.astype("f").mT / np.sqrt(q.shape[-1])
    scores = scores.astype(q.dtype).astype("f") + np.where(mask, 0, -np.inf)
    powers = np.exp(scores - scores.max(-1, keepdims=True))
    return (powers / powers.sum(-1, keepdims=True) @ v.astype("f")).astype(q.dtype)


def test_a_hidden_score_that_overflows_leaves_its_row_unjudged_unless_the_row_is_right():
    case = "attention/float16/values=hidden_huge,mask=bool,mask_shape=outer,hides=end"
    result = result_of(case, with_float16_scores)
    assert result.status == "unjudged"
    assert "overflows" in result.note
    assert result_of(case, with_float16_scores, "strict").status == "failed"
    assert result_of(case, lambda q, k, v, mask: attention(q, k, v, mask=mask)).status == "passed"


def test_an_overflow_excuses_only_the_rows_that_it_reaches():
    inputs = Case.parse("rms_norm/float16/gradients=off").build()
    inputs.arguments["x"][1, 0] = 300
    oracle = ContractOracle(inputs, "relaxed", None, False)
    for row in range(3):
        got = oracle.expected("y").value.copy()
        got[row] = 0
        outcome = oracle.compare("y", got)
        assert (outcome.finding is None) == (row == 1)
        assert outcome.finding or "overflows" in outcome.why_unjudged


def test_a_mask_that_overflows_downwards_excuses_nothing():
    inputs = Case.parse("softmax/float16/mask=float32,hides=nothing,gradients=off").build()
    inputs.arguments["mask"][..., 0] = -1e9
    oracle = ContractOracle(inputs, "relaxed", None, False)
    assert np.all(oracle.error_ratios("y", np.full(inputs.outputs["y"].shape, np.nan)) > 1)


def test_zeros_that_a_useless_tolerance_lets_through_are_unjudged():
    case = "mha/bfloat16/values=overflow,gradients=off"
    result = result_of(case, lambda x, weights, heads: mha(x, weights, heads=heads) * 0)
    assert result.status == "unjudged"
    assert "as large as the answer" in result.note
    result = result_of(case, lambda x, weights, heads: mha(x, weights, heads=heads))
    assert result.status == "passed"


def test_infinity_is_no_way_around_the_rms_rule():
    def kernel(x, weights, heads):
        return np.full_like(mha(x, weights, heads=heads), np.inf)

    assert result_of("mha/float16/values=overflow,gradients=off", kernel, "strict").rules == {"rms"}


def test_a_rule_that_is_switched_off_says_so():
    def gaps(case, name, precision="strict", factor=1.0):
        oracle = oracle_of(case, precision)
        return " ".join(oracle.compare(name, oracle.expected(name).value * factor).gaps)

    assert gaps("softmax/float32/plain", "y") == ""
    assert "RMS error of float64" in gaps("softmax/float64/plain", "y")
    flushed = "adamw/float16/values=small,step=0,lr=0.1"
    assert "NaN or infinity" in gaps(flushed, "params.0", "relaxed", 1.01)


@pytest.mark.parametrize(("factor", "rule"), [(0, "rms"), (1.03, "gain")])
def test_a_failure_on_average_names_no_element_and_skips_what_is_left_open(factor, rule):
    oracle = oracle_of("mha/bfloat16/batch=1,length=128,width=256,depth=64")
    name = "d(weights.query)"
    right = oracle.expected(name).value
    wrong = np.broadcast_to(np.arange(len(right))[:, None] > 20, right.shape)
    got = np.where(wrong, right * factor, right)
    finding = oracle.compare(name, got).finding
    assert (finding.rule, finding.worst) == (rule, None)
    assert "is allowed" in finding.message
    assert oracle.compare(name, got, wrong).finding is None
