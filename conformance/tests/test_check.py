"""`check` and `assert_conforms`, as a kernel's author uses them."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import opspec
from opspec_conformance import assert_conforms, check

reference = opspec.get("softmax", backend="reference")


@np.errstate(over="ignore")
def textbook_softmax(x):
    wide = x.astype(np.float32)
    powers = np.exp(wide - wide.max(-1, keepdims=True))
    return (powers / powers.sum(-1, keepdims=True)).astype(x.dtype)


def test_a_function_of_x_alone_is_a_kernel_and_the_report_says_what_went_untested():
    report = check("softmax", textbook_softmax)
    assert report.ok, report
    assert {result.dtype for result in report.results} == {"float32", "bfloat16", "float16"}
    assert "mask, bias, scale, axis: the function has no such parameter" in str(report)
    assert "Not tested: gradients" in str(report)


def test_a_failure_shows_the_worst_element_and_can_be_replayed():
    report = check("softmax", lambda x: x * 0, level="quick")
    assert not report.ok
    assert not report
    assert "rows sum to 0, expected 1" in str(report)
    assert "0, expected 1\n" in str(report)
    assert "times the tolerance" in str(report)
    (cause,) = report.causes
    assert f'cases=["{cause.smallest.case}"]' in str(report)
    assert check("softmax", lambda x: x * 0, cases=[cause.smallest.case]).results == (
        cause.smallest,
    )


def test_fixed_options_and_sizes_generate_cases():
    seen = set()

    def my_flash(q, k, v):
        seen.add((q.shape[3], v.shape[3], q.dtype))
        return opspec.get("attention")(q, k, v, causal=True)

    options = {"fixed": {"causal": True}, "sizes": {"depth": [24, 56]}, "level": "quick"}
    report = check("attention", my_flash, framework="torch", dtypes=["bfloat16"], **options)
    assert report.ok, report
    assert seen == {(24, 24, torch.bfloat16), (56, 56, torch.bfloat16)}
    assert any(result.gradients for result in report.results)


def test_a_required_array_is_always_given():
    report = check("softmax", lambda x, mask: reference(x, mask=mask[...]), level="quick")
    assert report.ok, report
    assert "calls without mask" in str(report)


def test_a_separate_backward_is_judged():
    def backward(dy, y, x, factor=1):
        dy, wide = dy.astype(np.float32), y.astype(np.float32)
        return {"x": (wide * (dy - factor * (wide * dy).sum(-1, keepdims=True))).astype(x.dtype)}

    assert check("softmax", textbook_softmax, backward=backward, level="quick").ok
    report = check("softmax", textbook_softmax, backward=lambda *a: backward(*a, 0), level="quick")
    assert {f.output for result in report.failures for f in result.findings} == {"d(x)"}


def test_a_forward_only_function_is_told_what_to_do():
    def forward_only(x):
        return torch.softmax(x.detach(), -1)

    options = {"framework": "torch", "level": "quick", "dtypes": ["float32"]}
    assert "gradients=False" in str(check("softmax", forward_only, **options))
    assert check("softmax", forward_only, gradients=False, **options).ok


def numpy_kernel(**options):
    return opspec.Kernel(
        "softmax",
        textbook_softmax,
        framework="numpy",
        devices=["cpu"],
        dtypes=["float32"],
        **options,
    )


def test_a_kernel_brings_its_dtypes_and_declines():
    kernel = numpy_kernel(declines=lambda call: "too wide" if call["x"].shape[-1] > 64 else None)
    report = check(kernel, level="quick")
    assert report.ok
    assert {(r.dtype, r.status, r.note) for r in report.results} == {
        ("float32", "passed", None),
        ("float32", "declined", "too wide"),
    }


def test_a_report_is_not_ok_when_nothing_ran():
    report = check(numpy_kernel(declines=lambda call: "never"), level="quick")
    assert not report.ok
    assert "Nothing ran" in str(report)
    assert "never" in str(report)


def test_three_methods_are_enough_for_a_framework():
    class Boxed:
        def __init__(self, values):
            self.values, self.shape = values, values.shape

    class Boxes(opspec.Framework):
        name = "boxes"

        def owns(self, value):
            return isinstance(value, Boxed)

        def to_numpy(self, array):
            return array.values

        def from_numpy(self, array):
            return Boxed(array)

    def kernel(x):
        return Boxed(textbook_softmax(x.values))

    assert check("softmax", kernel, framework=Boxes(), level="quick").ok


def test_dropout_from_the_frameworks_generator_is_judged():
    report = check("dropout", lambda x, rate: F.dropout(x, rate), framework="torch", level="quick")
    assert report.ok, report
    assert all(result.share is not None for result in report.results)


@pytest.mark.parametrize(
    ("op", "function", "options", "message"),
    [
        ("sofmax", textbook_softmax, {}, "Did you mean 'softmax'"),
        ("softmax", textbook_softmax, {"framework": "troch"}, "Did you mean 'torch'"),
        ("softmax", textbook_softmax, {"dtypes": ["bf16"]}, "unknown dtype 'bf16'"),
        ("softmax", textbook_softmax, {"level": "fast"}, "unknown level 'fast'"),
        ("softmax", textbook_softmax, {"device": "tpu"}, "no device 'tpu'"),
        ("softmax", textbook_softmax, {"fixed": {"axes": 0}}, "Did you mean 'axis'"),
        ("softmax", textbook_softmax, {"fixed": {"mask": np.ones(3)}}, "Use assert_conforms"),
        ("softmax", textbook_softmax, {"sizes": {"depth": [3]}}, "unknown size 'depth'"),
        ("softmax", textbook_softmax, {"sizes": {"width": [10**12]}}, "Use smaller sizes"),
        ("softmax", lambda x, dim: x, {}, "needs dim"),
        ("attention", lambda q, k: q, {}, "takes too few arrays"),
        ("attention", lambda q, k, v: q, {"fixed": {"dropout": 2}}, "dropout must be"),
        ("attention", lambda q, k, v: q, {"sizes": {"heads": 4, "kv_heads": 3}}, "No case"),
        ("mha", lambda x, weights: x, {}, "has no parameter heads"),
    ],
)
def test_misuse_is_explained(op, function, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        check(op, function, **options)


@pytest.mark.parametrize("dtype", ["float64", "float32", "float16"])
def test_assert_conforms_judges_the_callers_inputs(dtype):
    rng = np.random.default_rng(0)
    x, mask = rng.standard_normal((40, 70)).astype(dtype), rng.random(70) < 0.5
    assert_conforms("softmax", reference, x, mask=mask)
    with pytest.raises(AssertionError, match="times the tolerance"):
        assert_conforms(
            "softmax", lambda x, mask: reference(x, mask=mask, scale=1.01), x, mask=mask
        )
    with pytest.raises(AssertionError, match="has no parameter mask"):
        assert_conforms("softmax", textbook_softmax, x, mask=mask)


def test_assert_conforms_judges_the_gradients_that_are_needed_and_leaves_the_inputs():
    def wrong_gradient(x):
        y = torch.softmax(x, -1)
        return 2 * y - y.detach()

    x = torch.randn(4, 9, generator=torch.Generator().manual_seed(0))
    assert_conforms("softmax", wrong_gradient, x)
    with pytest.raises(AssertionError, match=r"d\(x\)"):
        assert_conforms("softmax", wrong_gradient, x.requires_grad_())
    assert x.grad is None


@pytest.mark.parametrize(
    "kernel",
    [
        lambda x, eps=1e-5, w=None, b=None: opspec.get("layer_norm")(x, w, b, eps=eps),
        lambda x, bias=None, weight=None: opspec.get("layer_norm")(x, weight, bias),
        lambda x, bias: opspec.get("layer_norm")(x, None, bias),
        lambda x, epsilon=1e-5: opspec.get("layer_norm")(x, eps=epsilon),
        lambda x, weight=1.0, bias=0.0: opspec.get("layer_norm")(x) * weight + bias,
        lambda *arrays, **options: opspec.get("layer_norm")(*arrays, **options),
    ],
)
def test_optional_arrays_reach_the_parameters_meant_for_them(kernel):
    report = check("layer_norm", kernel, dtypes=["float32"], level="quick")
    assert report.ok, report


def test_a_module_is_a_function():
    assert check("softmax", torch.nn.Softmax(-1), framework="torch", level="quick").ok


def test_fixed_takes_a_list_of_values():
    seen = set()

    def kernel(q, k, v, causal=False, window=None):
        seen.add((causal, window))
        return opspec.get("attention", backend="reference")(q, k, v, causal=causal, window=window)

    fixed = {"causal": [False, True], "window": [4, 0]}
    assert check("attention", kernel, fixed=fixed, dtypes=["float32"], level="quick").ok
    assert seen == {(False, (4, 0)), (True, (4, 0))}


def test_what_was_not_judged_is_said_and_is_no_pass_on_the_callers_inputs():
    options = {"framework": "torch", "devices": None, "dtypes": ["float16"]}
    nans = opspec.Kernel("rms_norm", lambda x: x * torch.nan, precision="relaxed", **options)
    with pytest.raises(AssertionError, match="could not be judged"):
        assert_conforms("rms_norm", nans, torch.tensor([[300.0, 1, 2]]).half())

    def declines(call):
        return "inference only" if call.needs_gradient else None

    report = check(opspec.Kernel("softmax", torch.nn.Softmax(-1), declines=declines, **options))
    assert report.ok
    assert any("gradients declined: inference only" in what for what in report.untested)


def test_the_callers_generator_is_left_as_it_was():
    before = torch.get_rng_state()
    check("dropout", lambda x, rate: F.dropout(x, rate), framework="torch", level="quick")
    assert torch.equal(torch.get_rng_state(), before)


def test_state_that_leaks_between_calls_is_found():
    workspace, converted = {}, {}

    def forward(x):
        workspace["y"] = textbook_softmax(x)
        return workspace["y"]

    def backward(dy, result, x):
        return {"x": workspace["y"] * (dy - (workspace["y"] * dy).sum(-1, keepdims=True))}

    def caching(x, weight):
        return x @ converted.setdefault(id(weight), (weight, weight.copy()))[1]

    def aligned(x):
        return textbook_softmax(x) * (x.ctypes.data % 16 == 0 or not x.flags.c_contiguous)

    for report, factor in (
        (check("softmax", forward, backward=backward, dtypes=["float32"]), "calls=interleaved"),
        (check("linear", caching, dtypes=["float32"]), "calls=refilled"),
        (check("softmax", aligned, dtypes=["float32"]), "layout=offset"),
    ):
        assert any(factor in result.case for result in report.failures), factor
