"""Operators whose arrays are quantised, and those that choose near a tie."""

import numpy as np
import pytest

from opspec import ArrayInfo, Contract
from opspec_conformance import check
from opspec_conformance.cases import Cases, option, size

NARROW = ["int8", "uint8", "int4", "float8_e4m3fn", "float8_e5m2", "float4_e2m1fn"]
FRAMEWORKS = ["numpy", "torch", "tf", "paddle"]


def contract(reference, result, build, **cases):
    def results(call):
        return {"y": ArrayInfo(call["x"].shape, result or call.dtype)}

    factors = {"width": size(64, 5)}
    return Contract(
        reference, validate=lambda _: None, results=results, cases=Cases(factors, build, **cases)
    )


def data(choice, draw):
    return {"x": draw.stored(draw.normal((3, choice["width"]), spread=3))}


def dequantise(xp, x):
    return xp.astype(x, xp.float32) * 0.3


def shrink(xp, x):
    return xp.clip(xp.astype(x, xp.float32) * 0.3, -6.0, 6.0)


@pytest.mark.parametrize("dtype", NARROW)
def test_a_quantised_input_is_judged_as_tightly_as_its_result_allows(dtype):
    operator = contract(dequantise, "float32", data, dtypes=[dtype])
    report = check(operator, lambda x: x.astype(np.float32) * np.float32(0.3), level="quick")
    assert report.ok, report
    assert {result.dtype for result in report.results} == {dtype}
    assert not check(operator, lambda x: x.astype(np.float32) * 0.30001, level="quick").ok


@pytest.mark.parametrize("framework", FRAMEWORKS)
@pytest.mark.parametrize("dtype", ["int8", "float8_e4m3fn", "float8_e5m2"])
def test_the_reference_runs_on_each_frameworks_quantised_arrays(framework, dtype):
    operator = contract(dequantise, "bfloat16", data)
    report = check(operator, framework=framework, dtypes=[dtype], level="quick")
    assert report.ok, report


@pytest.mark.parametrize("dtype", NARROW)
def test_a_quantised_result_may_not_be_one_code_off(dtype):
    def right(x):
        return (x.astype(np.float32) * np.float32(0.3)).clip(-6, 6).astype(dtype)

    def wrong(x):
        y = right(x)
        y.view(np.uint8)[0, 0] ^= 1
        return y

    operator = contract(shrink, None, data, dtypes=[dtype])
    assert check(operator, right, level="quick").ok
    assert {r.status for r in check(operator, wrong, level="quick").results} == {"failed"}


def test_a_code_may_go_either_way_at_a_near_tie():
    def build(choice, draw):  # 0.3 times this is 1.25, between the codes 1 and 1.5.
        return {"x": draw.stored(np.full(choice["width"], 1.25 / 0.3))}

    operator = contract(shrink, "float4_e2m1fn", build, dtypes=["float32"])
    for code, is_right in ((0.5, False), (1, True), (1.5, True), (2, False)):
        report = check(
            operator, lambda x, y=code: np.full(x.shape, y, "float4_e2m1fn"), level="quick"
        )
        assert report.ok == is_right


def test_an_option_gives_the_dtype_where_all_arrays_are_quantised():
    def decode(xp, x, *, dtype):
        return x * 0.3

    def build(choice, draw):
        x = draw.stored(draw.normal((choice["width"],)), "float8_e4m3fn")
        return {"x": x, "dtype": draw.dtype}

    operator = Contract(
        decode,
        validate=lambda _: None,
        results=lambda call: {"y": ArrayInfo(call["x"].shape, call.dtype)},
        dtype_from="dtype",
        cases=Cases({"width": size(64)}, build),
    )
    report = check(operator, lambda x, dtype: (x.astype(float) * 0.3).astype(dtype), level="quick")
    assert report.ok, report
    assert {result.dtype for result in report.results} == {"float32", "bfloat16", "float16"}


# Choices


def pick(xp, x, payload):
    scores = xp.exp(x)
    best = xp.argsort(xp.exact(scores), descending=True)[..., :1]
    top = xp.max(scores, axis=-1, keepdims=True)
    best = xp.chosen("best", best, lambda own: xp.take_along_axis(scores, own) >= top)
    return xp.take_along_axis(payload, best) * 0.3, best


def nearly_tied(choice, draw):
    x = np.tile([1.0, 1.0 + choice["gap"], 0.0], (4, 1))
    return {"x": draw.stored(x), "payload": draw.stored(draw.normal(x.shape))}


PICK = Contract(
    pick,
    validate=lambda _: None,
    results=lambda call: {"y": ArrayInfo((4, 1), call.dtype), "index": ArrayInfo((4, 1), "int64")},
    cases=Cases(
        {"gap": option(2e-7, 1e-3)},
        nearly_tied,
        choices=lambda arguments, got: {"best": got["index"].clip(0, 2)},
    ),
)


@pytest.mark.parametrize(
    ("gap", "index", "taken", "is_right"),
    [
        (2e-7, 1, 1, True),
        (2e-7, 0, 0, True),
        (2e-7, 0, 1, False),  # The rest does not follow from its own choice.
        (2e-7, 2, 2, False),
        (2e-7, -1, 0, False),
        (1e-3, 1, 1, True),
        (1e-3, 0, 0, False),
    ],
)
@pytest.mark.parametrize("precision", ["strict", "relaxed"])
def test_a_kernel_is_judged_on_its_own_choice_if_rounding_allows_it(
    gap, index, taken, is_right, precision
):
    def kernel(x, payload):
        return payload[:, taken, None] * np.float32(0.3), np.full((4, 1), index)

    report = check(PICK, kernel, cases=[f"pick/float32/gap={gap}"], precision=precision)
    assert report.results[0].status == ("passed" if is_right else "failed")


def test_an_order_that_rounding_decides_is_not_judged():
    def order(xp, x):
        return xp.argsort(x * 0.3)

    operator = contract(order, "int64", lambda choice, draw: {"x": draw.stored(np.ones(3))})
    (result,) = check(operator, lambda x: np.arange(3), cases=["order/float32/plain"]).results
    assert result.status == "unjudged"
