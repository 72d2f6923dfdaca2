"""Each rule, and each check beyond values, catches what it is there for."""

import ml_dtypes
import numpy as np
import pytest

import opspec
from opspec._dispatch import registry
from opspec_conformance import check
from opspec_conformance._cases.case import Case
from opspec_conformance._judge.judge import judge
from opspec_conformance._oracles.contract import ContractOracle
from opspec_conformance._oracles.inputs import Inputs
from opspec_conformance._test_kernels.kernel import TestKernel
from opspec_conformance._tolerances.rules import compare, error_ratios

softmax = opspec.get("softmax", backend="reference")


def expected(case, name, precision="strict"):
    return Case.parse(case).prepared().oracle(precision, None).expected(name)


def rule_broken(got, wanted):
    finding = compare(got, wanted).finding
    return finding and finding.rule


def test_one_element_past_its_tolerance_fails():
    y = expected("softmax/float32/plain", "y")
    got = y.value.copy()
    got[1, 2, 3] += 3.9 * y.bound[1, 2, 3]
    assert rule_broken(got, y) is None
    got[1, 2, 3] += 0.2 * y.bound[1, 2, 3]
    finding = compare(got, y).finding
    assert (finding.rule, finding.worst.index) == ("element", (1, 2, 3))
    assert finding.ratio == pytest.approx(4.1 / 4)


def test_rms_catches_zeros_that_the_bound_of_a_chain_of_products_lets_through():
    case = "mha/bfloat16/batch=1,length=128,width=256,depth=64"
    gradient = expected(case, "d(weights.query)")
    zeros = np.zeros_like(gradient.value)
    assert error_ratios(zeros, gradient).max() < 1
    assert rule_broken(zeros, gradient) == "rms"
    assert rule_broken(gradient.value * 1.02, gradient) == "gain"
    assert rule_broken(gradient.value.astype(ml_dtypes.bfloat16), gradient) is None


def test_gain_catches_truncation():
    y = expected("linear/bfloat16/rows=64,columns=64", "y")
    truncated = (y.value.astype(np.float32).view(np.uint32) & 0xFFFF0000).view(np.float32)
    assert rule_broken(truncated, y) == "gain"


def test_special_values_must_match_in_kind_and_sign():
    y = expected("linear/float32/values=inf,gradients=off", "y")
    infinite = np.isinf(y.value)
    assert infinite.any()
    assert rule_broken(y.value, y) is None
    for wrong in (-y.value, np.nan, 3e38):
        assert rule_broken(np.where(infinite, wrong, y.value), y) == "special"
    assert rule_broken(np.where(infinite, y.value, np.nan), y) == "special"


def test_infinity_passes_only_where_the_dtype_overflows():
    y = expected("linear/float16/values=overflow,gradients=off", "y")
    with np.errstate(over="ignore"):
        rounded = y.value.astype(np.float16)
    assert np.isinf(rounded).any()
    assert rule_broken(rounded, y) is None
    assert rule_broken(rounded.clip(-65504, 65504), y) == "element"
    assert rule_broken(rounded * np.float16("inf"), y) == "special"


def test_a_float32_weight_beside_float64_data_gets_a_float32_tolerance():
    gradient = expected("linear/float64/weight=float32", "d(weight)")
    assert rule_broken(gradient.value.astype(np.float32), gradient) is None
    assert rule_broken(gradient.value * (1 + 1e-6), gradient) == "element"


def test_a_hidden_weight_must_be_exactly_zero():
    y = expected("softmax/float32/mask=bool", "y")
    assert rule_broken(np.maximum(y.value, 1e-37), y) == "element"


def test_tf32_products_are_relaxed_and_not_strict():
    def tf32(x):
        return ((x.view(np.uint32) + 0x1000) & 0xFFFFE000).view(np.float32)

    def linear(x, weight):
        return tf32(np.ascontiguousarray(x)) @ tf32(np.ascontiguousarray(weight))

    options = {"dtypes": ["float32"], "level": "quick", "fixed": {"values": "normal"}}
    assert check("linear", linear, precision="relaxed", **options).ok
    assert "miss strict but meet relaxed" in str(check("linear", linear, **options))


def test_repeated_rows_get_the_tolerances_of_the_whole_array():
    case = "softmax/float32/rank=5,rows=3,width=9,repeats=40,bias=normal,bias_shape=inner"
    small = Case.parse(case).build()
    full = Inputs(
        small.contract,
        small.arguments | {"x": small.repeats.expand(small.arguments["x"])},
        small.needs,
        {"y": small.repeats.expand(small.cotangents["y"])},
    )
    cheap, costly = (
        ContractOracle(inputs, "strict", None, False).expected("d(bias)")
        for inputs in (small, full)
    )
    np.testing.assert_allclose(cheap.value, costly.value, rtol=1e-12, atol=1e-15)
    np.testing.assert_allclose(cheap.bound, costly.bound, rtol=1e-9)

    def wrong_at_the_end(results, arguments):
        results["y"][0, 39, 3, 2, 8] *= 1.001
        return results

    kernel = TestKernel("", results=wrong_at_the_end).kernel(small.contract)
    (finding,) = judge(registry.bind(kernel, ""), Case.parse(case).prepared()).findings
    assert finding.worst.index == (0, 39, 3, 2, 8)


def overwrites_its_input(x):
    y = softmax(x)
    x[...] = 0
    return y


def writes_past_its_input(x):
    np.lib.stride_tricks.as_strided(x, (x.size + 1,), (x.itemsize,))[-1] = 0
    return softmax(x)


def keeps_one_buffer(x, buffer=np.empty((2, 5, 37), np.float32)):  # noqa: B008
    buffer[...] = softmax(x)
    return buffer


def jitters(x, rng=np.random.default_rng(0)):  # noqa: B008
    return np.nextafter(softmax(x), rng.random(x.shape, np.float32) - 0.5)


@pytest.mark.parametrize(
    ("function", "rule"),
    [
        (lambda x: softmax(x).astype(np.float64), "dtype"),
        (lambda x: softmax(x)[None], "shape"),
        (lambda x: softmax(x).tolist(), "type"),
        (lambda x: None, "type"),
        (lambda x: exit(3), "raised"),
        (overwrites_its_input, "input changed"),
        (writes_past_its_input, "stray write"),
        (keeps_one_buffer, "shared buffer"),
        (jitters, "unrepeatable"),
    ],
)
def test_checks_beyond_values(function, rule):
    (result,) = check("softmax", function, cases=["softmax/float32/plain"]).results
    assert [finding.rule for finding in result.findings] == [rule]
