"""`declare`: what each keyword excuses, and that it excuses nothing else."""

import functools
import json
import math

import numpy as np
import pytest
import torch

import opspec
from opspec._dispatch import registry
from opspec_conformance import assert_conforms, check, check_against, declare, load_case
from opspec_conformance._cases.suite import suite_for

QUICK = {"level": "quick", "dtypes": ["float32"]}
HIDDEN_ROW = "attention/float32/mask=bool,hides=row"


def softmax(x):
    x64 = x.astype(np.float64)
    powers = np.exp(x64 - x64.max(-1, keepdims=True, initial=-np.inf))
    return (powers / powers.sum(-1, keepdims=True)).astype(x.dtype)


def attention(q, k, v, mask=None, *, causal=False):
    """As most libraries have it: NaN where a row sees nothing."""
    dtype, (q, k, v) = q.dtype, (x.float() for x in (q, k, v))
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    scores = q @ k.mT * q.shape[3] ** -0.5
    if causal:
        scores = scores.masked_fill(torch.ones(scores.shape[2:]).triu(1).bool(), -math.inf)
    if mask is not None:
        scores = scores.masked_fill(~mask, -math.inf) if mask.dtype == torch.bool else scores + mask
    return (scores.softmax(-1) @ v).to(dtype)


def masked(q, k, v, mask=None):
    return attention(q, k, v, mask)


def statuses(report):
    return {result.case: result.status for result in report.results}


def pasted(report, function):
    """`function` under the line that the report offers."""
    (remedy,) = json.loads(report.to_json())["remedies"]
    assert f"\n  {remedy['declaration']}\n" in f"{report}\n"
    return eval(remedy["declaration"].removeprefix("@"))(function)


def test_a_declaration_is_the_whole_configuration_and_an_argument_wins():
    @declare(
        op="attention",
        framework="torch",
        dtypes=["bfloat16"],
        fixed={"causal": True},
        sizes={"depth": [8]},
        gradients=False,
    )
    def causal(q, k, v):
        return attention(q, k, v, causal=True)

    report = check(causal, level="quick")
    assert report.ok, report
    assert all("bfloat16/" in c and "depth=8" in c and "causal=true" in c for c in statuses(report))
    assert not any(result.gradients for result in report.results)
    line = '@declare(op="attention", framework="torch", dtypes=["bfloat16"], fixed={"causal": True}'
    for form in (" ".join(str(report).split()), *json.loads(report.to_json())["notes"]):
        assert line in form
    assert "@declare(" in report.to_html()
    assert "@declare(" in report.to_junit()

    report = check(causal, sizes={"length": [3]}, gradients=True, **QUICK)
    assert report.ok, report
    assert all("float32/" in c and "length=3" in c and "depth=8" in c for c in statuses(report))
    assert any(result.gradients for result in report.results)

    (result,) = check(causal, cases=["attention/float32/plain"]).results
    assert (result.status, result.note) == ("declined", "it is declared for causal=True")


def test_declared_sizes_are_not_refused_for_the_suites_own_long_axes():
    def shy(q, k, v):
        raise NotImplementedError

    report = check("attention", shy, dtypes=["float32"], sizes={"keys": ["same"]})
    assert any("length=300" in case for case in statuses(report))
    with pytest.raises(ValueError, match="length=100000"):
        check("attention", shy, sizes={"length": [5, 100_000]})


def test_declaring_leaves_the_function_as_it_was():
    lenient = declare(op="attention", framework="torch", leaves_open=["hidden-rows"])(masked)
    assert check(lenient, cases=[HIDDEN_ROW]).ok
    assert not check("attention", masked, framework="torch", cases=[HIDDEN_ROW]).ok
    assert not check(lenient, leaves_open=[], cases=[HIDDEN_ROW]).ok
    assert check(declare(op="gelu", framework="torch")(torch.nn.GELU()), cases="gelu/float32/plain")


def test_a_kernel_object_can_be_declared():
    def in_place(x):
        x[...] = softmax(x)
        return x

    kernel = opspec.Kernel("softmax", in_place, framework="numpy", devices=None, dtypes=["float32"])
    assert check(declare(overwrites=["x"])(kernel), level="quick").ok
    assert not check(kernel, level="quick").ok


def test_overwrites_excuses_only_the_inputs_that_it_names():
    def swiglu(gate, up):
        return torch.nn.functional.silu(gate, inplace=True).mul_(up)

    def both(gate, up):
        result = swiglu(gate, up)
        up.detach().zero_()
        return result

    options = {"framework": "torch", "overwrites": ["gate"], "leaves_open": ["infinity"]}
    cases = ["swiglu/float32/layout=broadcast,gradients=off", "swiglu/float32/calls=refilled"]
    assert check("swiglu", swiglu, cases=cases, **options).ok
    (result,) = check("swiglu", both, cases=cases[1:], **options).results
    assert [finding.message for finding in result.findings] == ["the kernel changed up"]


def test_an_in_place_kernel_has_its_gradients_judged():
    def scaled(x, scale=1.0):
        return x.mul_(scale).softmax(-1)

    def wrong(x, scale=1.0):
        x.detach().mul_(scale)
        return x.softmax(-1)

    options = {"framework": "torch", "overwrites": ["x"], "cases": "softmax/float32/scale=0.3"}
    (result,) = check("softmax", scaled, **options).results
    assert (result.status, result.gradients) == ("passed", True)
    (result,) = check("softmax", wrong, **options).results
    assert [finding.output for finding in result.findings] == ["d(x)"]


@pytest.mark.parametrize(
    ("dtype", "returned"),
    [("bfloat16", "float32"), ("float32", "bfloat16"), ("float16", "float64")],
)
def test_a_result_of_another_dtype_is_judged_in_that_dtype(dtype, returned):
    def kernel(x):
        return x.float().softmax(-1).to(getattr(torch, returned))

    options = {"framework": "torch", "cases": [f"softmax/{dtype}/plain"]}
    assert check("softmax", kernel, **options).results[0].rules == {"dtype"}
    declared = options | {"result_dtypes": {"y": returned}}
    (result,) = check("softmax", kernel, **declared).results
    assert (result.status, result.gradients) == ("passed", True)
    assert not check("softmax", lambda x: kernel(x) * 1.1, **declared).ok
    assert check("softmax", lambda x: x.softmax(-1), **declared).results[0].rules == {"dtype"}


@pytest.mark.parametrize("part", ["output", "gradient"])
def test_only_the_elements_that_an_open_input_decides_go_unjudged(part):
    def wrong_in_one_visible_row(q, k, v, mask=None):
        factor = torch.ones(*q.shape[:3], 1)
        factor[tuple(mask.any(-1).nonzero()[-1])] = 1.01
        if part == "output":
            return masked(q, k, v, mask) * factor
        return masked(q * factor - (q * factor - q).detach(), k, v, mask)

    options = {"framework": "torch", "leaves_open": ["hidden-rows"], "cases": [HIDDEN_ROW]}
    report = check("attention", masked, **options)
    assert statuses(report) == {HIDDEN_ROW: "passed"}
    assert "the elements that hidden-rows decides" in str(report)
    (result,) = check("attention", wrong_in_one_visible_row, **options).results
    assert result.findings[0].output == ("output" if part == "output" else "d(q)")


def test_a_case_that_is_wholly_open_is_unjudged_and_no_pass():
    def never(q, k, v, mask=None):
        return masked(q, k, v, mask) if q.numel() else pytest.fail("an empty input was run")

    cases = ["attention/float32/batch=0", "attention/float32/mask=bool,hides=all"]
    options = {"framework": "torch", "leaves_open": ["hidden-rows", "empty"]}
    report = check("attention", never, cases=cases, **options)
    assert set(statuses(report).values()) == {"unjudged"}
    assert not report.ok
    assert check("attention", never, cases=[*cases, HIDDEN_ROW], **options).ok


@pytest.mark.parametrize("op", registry.contracts())
def test_leaving_every_kind_open_excuses_no_ordinary_call(op):
    reference = next(k.kernel for k in registry.kernels("reference") if k.kernel.op == op)
    kinds = list(suite_for(registry.contract(op)).input_kinds)
    report = check(reference, leaves_open=kinds, **QUICK)
    assert report.ok, report
    plain = next(result for result in report.results if result.case.endswith("/plain"))
    assert plain.status == "passed"
    assert not plain.gaps or "scale" in op  # An ordinary loss scale is huge.


def test_not_implemented_declines_a_case_or_its_gradients():
    def narrow(x):
        if x.shape[-1] > 8:
            raise NotImplementedError("too wide")
        if x.requires_grad:
            raise NotImplementedError("no backward")
        return x.softmax(-1) * (1 + (x.shape[-1] == 7))

    cases = [f"softmax/float32/width={width}" for width in (9, 8, 7)]
    report = check("softmax", narrow, framework="torch", cases=cases)
    assert [(result.status, result.note) for result in report.results] == [
        ("declined", "NotImplementedError: too wide"),
        ("passed", "gradients declined: NotImplementedError: no backward"),
        ("failed", "gradients declined: NotImplementedError: no backward"),
    ]
    assert not check("softmax", narrow, framework="torch", cases=cases[:1]).ok


def test_the_offered_line_turns_the_run_green():
    def kernel(q, k, v, mask=None):
        assert q.numel() and k.numel()  # noqa: PT018
        result = masked(q, k.clone(), v, mask).double()
        k.detach().zero_()
        return result

    report = check("attention", kernel, framework="torch", **QUICK)
    cured = check(pasted(report, kernel), level="quick")
    assert f"All {len(report.failures)} failures" in str(report)
    assert {result.dtype for result in cured.results} > {"float32"}  # A selection is no promise.
    assert cured.ok, cured


def test_no_line_is_offered_for_wrong_values():
    def kernel(x):
        x[...] = result = softmax(x)
        return result * (1 + (x.shape[-1] == 17))

    options = QUICK | {"sizes": {"width": [5, 17]}}
    report = check("softmax", kernel, **options)
    left = check(pasted(report, kernel), **QUICK).failures
    assert left
    assert all("width=17" in result.case for result in left)
    assert f"{len(report.failures) - len(left)} of the {len(report.failures)} " in str(report)
    assert "@declare" not in str(check("softmax", lambda x: x * 0, **options))


def test_assert_conforms_reads_the_declaration():
    data = load_case(HIDDEN_ROW, framework="torch")
    q, k, v, mask = (data.arguments[name] for name in ("q", "k", "v", "mask"))
    assert_conforms("attention", declare(leaves_open=["hidden-rows"])(masked), q, k, v, mask=mask)
    with pytest.raises(AssertionError, match="NaN"):
        assert_conforms("attention", masked, q, k, v, mask=mask)


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"leaves_open": ["hiden-rows"]}, "leaves_open: .*Did you mean 'hidden-rows'"),
        ({"overwrites": ["q"]}, "overwrites: unknown input 'q'"),
        ({"overwrites": [0]}, r"overwrites is \[0\]. Give a list of names"),
        ({"result_dtypes": {"lse": "float32"}}, "result_dtypes: unknown result 'lse'"),
        ({"result_dtypes": {"y": "f32"}}, "result_dtypes: unknown dtype 'f32'"),
        ({"result_dtypes": "float32"}, "result_dtypes is 'float32'. Give a dict"),
        ({"dtypes": ["bf16"]}, "unknown dtype 'bf16'"),
        ({"precision": "loose"}, "unknown precision 'loose'"),
        ({"fixed": {"casual": True}}, "fixed: unknown option 'casual'"),
    ],
)
def test_a_mistake_in_a_declaration_is_named(keywords, message):
    with pytest.raises((TypeError, ValueError), match=message):
        check(declare(op="softmax", **keywords)(softmax))


def test_a_reference_of_ones_own_reads_the_declaration_too():
    def double(x):
        return x.detach().mul_(2)

    example = (torch.randn(3, 5),)
    declared = declare(overwrites=["x"], gradients=False, dtypes=["bfloat16"])(double)
    report = check_against(lambda x: x * 2, declared, example, level="quick")
    assert report.ok, report
    assert {result.dtype for result in report.results} == {"bfloat16"}
    assert 'overwrites=["x"]' in str(report)
    assert not check_against(lambda x: x * 2, double, example, level="quick").ok


def only_float32(x):
    if x.dtype != np.float32:
        raise NotImplementedError("float32 only")
    return softmax(x)


def test_a_dtype_may_be_declined_unless_it_is_declared():
    both = ["float32", "float16"]
    report = check("softmax", only_float32, dtypes=both, level="quick")
    assert report.ok
    assert "only_float32 in float16: NotImplementedError: float32 only." in report.untested
    report = check(declare(op="softmax", dtypes=both)(only_float32), level="quick")
    assert not report.ok
    assert "declares float16, and none was judged" in str(report)


def test_declared_gradients_may_not_all_be_declined():
    class NoBackward(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x.softmax(-1)

    def kernel(x):
        return NoBackward.apply(x)

    assert check("softmax", kernel, framework="torch", **QUICK).ok
    report = check(declare(op="softmax", framework="torch", gradients=True)(kernel), **QUICK)
    assert not report.ok
    assert "declares gradients, and none was judged" in str(report)


def test_the_offered_dtype_spoils_no_case_that_passed():
    def llama(x, weight, eps=1e-6):
        wide = x.float()
        return weight * (wide * (wide.square().mean(-1, keepdim=True) + eps).rsqrt()).to(x.dtype)

    how = {"framework": "torch", "dtypes": ["bfloat16"], "level": "quick"}
    report = check("rms_norm", llama, **how)
    assert 'result_dtypes={"y": "weight"}' in str(report)
    assert check(pasted(report, llama), **how).ok


def test_a_write_to_a_leaf_is_cured_without_giving_up_gradients():
    def swiglu(gate, up):
        return torch.nn.functional.silu(gate, inplace=True).mul_(up)

    report = check("swiglu", swiglu, framework="torch", **QUICK)
    assert "gradients=False" not in str(report)
    cured = check(pasted(report, swiglu), **QUICK)
    assert cured.ok
    assert any(result.gradients for result in cured.results)


def test_a_subclass_and_an_explicit_argument_escape_a_declaration():
    @declare(gradients=False)
    class Detached(torch.nn.Module):
        def forward(self, x):
            return x.detach().exp()

    class Subclass(Detached):
        pass

    def passes(kernel, **how):
        return check_against(torch.exp, kernel, (torch.randn(4, 8),), level="quick", **how).ok

    assert passes(Detached())
    assert not passes(Detached(), gradients=True)
    assert not passes(Subclass())


def test_a_partial_keeps_its_functions_declaration():
    declared = declare(op="softmax", sizes={"width": np.int64(8)})(lambda x, unused: softmax(x))
    assert "width=8" in check(functools.partial(declared, unused=1), **QUICK).results[0].case
