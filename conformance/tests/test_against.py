"""`check_against`: what it rejects, what it accepts, and what it says."""

import json
from dataclasses import dataclass
from itertools import count, pairwise

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from opspec_conformance import check_against
from opspec_conformance._judge.errors import Unaffordable


def randn(*shape, dtype=torch.float32):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape))).to(dtype)


def said(report):
    return " ".join(repr(report).split())


def failed_cases(report):
    return [result.case.rpartition("/")[2] for result in report.failures]


def gated_norm(x, gate, weight, eps=1e-6):
    y = x.float() * F.silu(gate.float())
    y = y * torch.rsqrt(y.square().mean(-1, keepdim=True) + eps)
    return y.to(x.dtype) * weight


def gated_norm_inputs(dtype=torch.float32):
    return (
        randn(6, 128, dtype=dtype),
        randn(128, 6, dtype=dtype).T.contiguous(),
        torch.ones(128).to(dtype),
    )


def rewritten(x, gate, weight, eps=1e-6):
    y = x.float() * gate.float() * torch.sigmoid(gate.float())
    size = torch.linalg.vector_norm(y, dim=-1, keepdim=True)
    return (y / (size * size / x.shape[-1] + eps).sqrt() * weight.float()).to(x.dtype)


def with_backward(forward, backward):
    """A kernel of one argument, with a hand-written gradient."""

    class Kernel(torch.autograd.Function):
        @staticmethod
        def forward(context, x):
            context.save_for_backward(x)
            return forward(x)

        @staticmethod
        def backward(context, dy):
            return backward(*context.saved_tensors, dy)

    return Kernel.apply


# Correct kernels


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16, torch.float64])
def test_another_algorithm_passes_with_its_gradients(dtype):
    report = check_against(gated_norm, rewritten, gated_norm_inputs(dtype), level="quick")
    assert report.ok, report
    assert {result.dtype for result in report.results} == {str(dtype).removeprefix("torch.")}
    assert set(report.results[0].resolutions) == {"result", "d(x)", "d(gate)", "d(weight)"}


def test_the_standard_level_varies_values_strides_and_shapes():
    report = check_against(gated_norm, rewritten, gated_norm_inputs, dtypes=["float32"])
    assert report.ok, report
    cases = " ".join(result.case for result in report.results)
    for factor in ("values=tiny", "values=zeros", "layout=transposed", "weight=129", "x=1x128"):
        assert factor in cases
    assert report.results[0].resolutions["result"] < 1e-5
    assert "The smallest relative error that would fail" in said(report)


def test_fused_attention_passes_against_attention_written_out():
    def attention(q, k, v):
        scores = (q @ k.mT) * q.shape[-1] ** -0.5
        is_later = torch.ones(scores.shape[-2:], dtype=torch.bool).triu(1)
        return scores.masked_fill(is_later, -torch.inf).softmax(-1) @ v

    def fused(q, k, v):
        return F.scaled_dot_product_attention(q, k, v, is_causal=True)

    args = randn(3, 2, 3, 40, 16).unbind()
    report = check_against(attention, fused, args, dtypes=["float32", "bfloat16"], keep=["shapes"])
    assert report.ok, report


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_recurrence_may_be_computed_from_sums_of_logarithms(dtype):
    def recurrent(x, gate):
        state, states = 0, []
        for x_t, decay in zip(x.float(), F.logsigmoid(gate.float()).exp(), strict=True):
            state = decay * state + x_t
            states.append(state)
        return torch.stack(states).to(x.dtype)

    def parallel(x, gate):
        total = F.logsigmoid(gate.float()).cumsum(0).T
        is_later = torch.ones(len(x), len(x), dtype=torch.bool).triu(1)
        decays = (total[:, :, None] - total[:, None]).masked_fill(is_later, -torch.inf).exp()
        return torch.einsum("cts,sc->tc", decays, x.float()).to(x.dtype)

    args, options = randn(2, 12, 16).unbind(), {"dtypes": [dtype], "keep": ["shapes", "strides"]}
    report = check_against(recurrent, parallel, args, **options)
    assert report.ok, report


def test_an_input_that_must_stay_positive_may_be_one_that_is_written():
    def step(p, variance):
        p.div_(variance.mul_(0.9).sqrt())

    report = check_against(
        step, step, (randn(4, 8), randn(8).exp()), gradients=False, level="quick"
    )
    assert "against/float32/values=signed" in [result.case for result in report.results]


@pytest.mark.parametrize(
    ("reference", "kernel"),
    [
        (lambda x: F.relu(x * 0.1 - 0.03), lambda x: ((x - 0.3) / 10).clamp(min=0)),
        (lambda x: (x * 0.1).amax(-1), lambda x: (x / 10).flip(-1).max(-1).values),
        (
            lambda x: x.softmax(-1).topk(4),
            lambda x: x.float().log_softmax(-1).exp().to(x.dtype).topk(4),
        ),
        (lambda x: x.tanh().argmax(-1), lambda x: x.argmax(-1)),
    ],
    ids=["relu", "max", "top-k", "argmax"],
)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_near_ties_raise_no_false_alarm(reference, kernel, dtype):
    x = (randn(32, 64) * 10).round() / 10
    report = check_against(reference, kernel, (x.to(dtype),), keep=["shapes", "strides"])
    assert not report.failures, report


def test_flash_attention_may_take_its_row_sums_from_its_stored_output():
    def attention(q, k, v):
        return ((q.float() @ k.float().mT / 4).softmax(-1) @ v.float()).to(q.dtype)

    class Flash(torch.autograd.Function):
        @staticmethod
        def forward(context, q, k, v):
            weights = (q.float() @ k.float().mT / 4).softmax(-1)
            y = (weights.to(q.dtype).float() @ v.float()).to(q.dtype)
            context.save_for_backward(q, k, v, y, weights)
            return y

        @staticmethod
        def backward(context, dy):
            q, k, v, y, weights, wide = (x.float() for x in (*context.saved_tensors, dy))
            ds = (weights * (wide @ v.mT - (wide * y).sum(-1, keepdim=True))).to(dy.dtype).float()
            gradients = ds @ k / 4, ds.mT @ q / 4, weights.to(dy.dtype).float().mT @ wide
            return tuple(gradient.to(dy.dtype) for gradient in gradients)

    args, options = randn(3, 2, 24, 16).unbind(), {"keep": ["shapes", "strides"]}
    report = check_against(attention, Flash.apply, args, dtypes=["float16", "bfloat16"], **options)
    assert report.ok, report


def test_a_router_may_normalise_before_or_after_it_chooses():
    def before(x, weight):
        chosen, experts = (x @ weight).softmax(-1).topk(2)
        return chosen / chosen.sum(-1, keepdim=True), experts

    def after(x, weight):
        chosen, experts = (x @ weight).topk(2)
        return chosen.softmax(-1), experts

    args = randn(6, 12), randn(12, 5)
    assert check_against(before, after, args, level="quick").ok
    # On larger scores a softmax underflows, and the second choice is lost.
    assert check_against(after, before, args, ranges={"x": (-1, 1), "weight": (-1, 1)}).ok


def test_new_shapes_keep_indices_lengths_and_offsets_valid():
    def pooled(x, lengths):
        return (x * (torch.arange(x.shape[1]) < lengths[:, None])).sum(1) / lengths

    def looped(x, lengths):
        return torch.stack([row[:n].mean() for row, n in zip(x, lengths, strict=True)])

    def segments(x, offsets):
        return torch.stack([x[a:b].sum(0) for a, b in pairwise(offsets.tolist())])

    def covering(x, offsets):
        assert offsets[-1] == len(x)
        return segments(x, offsets)

    def write(cache, places, new):
        return cache.index_copy(0, places, new)

    def write_backwards(cache, places, new):
        return cache.index_copy(0, places.flip(0), new.flip(0))

    args = randn(9, 4), torch.tensor([5, 1, 7]), randn(3, 4)
    assert check_against(write, write_backwards, args, level="quick").ok
    assert check_against(pooled, looped, (randn(3, 7), torch.tensor([7, 2, 4]))).ok
    assert check_against(segments, covering, (randn(9, 5), torch.tensor([0, 3, 5, 9]))).ok


def test_a_mask_needs_no_gradient_and_is_listed_as_unvaried():
    def kernel(x, m):
        return x.masked_fill(m < 0, -torch.inf).softmax(-1)

    args = randn(3, 3), torch.full((3, 3), -torch.inf).triu(1)
    report = check_against(lambda x, m: (x + m).softmax(-1), kernel, args, level="quick")
    assert report.ok, report
    assert "other values of m." in report.untested
    assert "unequal sizes for the equal axes of x, m." in report.untested


def test_nested_arguments_keywords_and_integers():
    def loss(pair, labels, *, scale):
        return {"loss": F.cross_entropy(pair[0] @ pair[1] * scale, labels), "none": None}

    def kernel(pair, labels, *, scale):
        logits = (pair[0] * scale) @ pair[1]
        chosen = logits.gather(1, labels[:, None])[:, 0]
        return {"loss": (logits.logsumexp(1) - chosen).mean(), "none": None}

    args = [randn(9, 16), randn(16, 11)], torch.arange(9)
    assert check_against(loss, kernel, args, {"scale": 0.3}, level="quick").ok


# Faults that the example's own inputs hide


def test_a_wrong_epsilon_is_found_on_tiny_values_and_named_with_its_line():
    def kernel(x, gate, weight):
        return rewritten(x, gate, weight, eps=1.1e-6)

    report = check_against(gated_norm, kernel, gated_norm_inputs())
    assert "values=tiny" in failed_cases(report)
    assert "example" not in failed_cases(report)
    assert "has about 1.1e-06 in place of 1e-06" in said(report)
    assert "test_against.py:" in said(report)
    assert "y.square().mean(-1, keepdim=True) + eps" in said(report)


@pytest.mark.parametrize(
    ("reference", "kernel", "case"),
    [
        (F.leaky_relu, lambda x: x * 1, "values=signed"),
        (lambda x: x.softmax(-1), lambda x: x.exp() / x.exp().sum(-1, True), "values=huge"),
        (lambda x: x.var(-1, False), lambda x: (x * x).mean(-1) - x.mean(-1) ** 2, "values=offset"),
        (lambda x: x.sin(), lambda x: x * (x.sin() / x), "values=zeros"),
    ],
)
def test_other_values_find_what_positive_ones_hide(reference, kernel, case):
    report = check_against(reference, kernel, (randn(8, 64).abs() + 0.1,), gradients=False)
    assert case in failed_cases(report)
    assert "example" not in failed_cases(report)


@dataclass
class Batch:
    x: torch.Tensor


@pytest.mark.parametrize(
    ("reference", "kernel", "args"),
    [
        (torch.relu, torch.clone, (torch.ones(4, 9),)),
        (torch.mul, lambda a, b: a * a, (randn(4, 9),) * 2),
        (lambda masked: masked.relu(), torch.clone, (randn(4, 9).abs(),)),
        (
            lambda w, i: w[i],
            lambda w, i: w[[3, 0, 5, 1, 4]],
            (randn(7, 4), torch.tensor([3, 0, 5, 1, 4])),
        ),
        (lambda batch: batch.x.relu(), lambda batch: batch.x * 1, (Batch(randn(4, 9).abs()),)),
    ],
    ids=["constant", "passed twice", "named like a mask", "indices", "dataclass"],
)
def test_inputs_of_every_kind_are_varied(reference, kernel, args):
    report = check_against(reference, kernel, args, gradients=False, level="quick")
    assert failed_cases(report)[0] == "values=signed"


def test_parameters_in_a_closure_are_listed_as_untested():
    norm = nn.LayerNorm(8)
    report = check_against(lambda x: norm(x), lambda x: norm(x), (randn(4, 8),), level="quick")
    assert "pass both as modules" in said(report)


def test_a_range_pins_the_values():
    x = randn(8, 64).abs()
    assert check_against(F.leaky_relu, lambda x: x * 1, (x,), ranges={"input": (0.01, 9)}).ok


def test_a_reference_that_needs_positive_values_gets_them():
    x = randn(8, 64).abs() + 0.1
    report = check_against(lambda x: x.log(), lambda x: x.log2() * 0.6931471805599453, (x,))
    assert report.ok, report
    assert "against/float32/values=large" in [result.case for result in report.results]


def test_constant_parameters_are_varied():
    class Unweighted(nn.LayerNorm):
        def forward(self, x):
            return F.layer_norm(x, [32], None, self.bias)

    report = check_against(nn.LayerNorm(32), Unweighted(32), (randn(4, 32),), gradients=False)
    assert "example" not in failed_cases(report)
    assert "leaves out its weight" in said(report)


def test_a_failure_on_new_shapes_is_reported_apart_and_located():
    def tiled(x):
        whole = x.shape[-1] // 64 * 64
        return F.pad(x[:, :whole].tanh(), (0, x.shape[-1] - whole))

    report = check_against(torch.tanh, tiled, (randn(8, 128),), level="quick")
    assert failed_cases(report) == ["values=signed,arg0=8x129"]
    assert "on new shapes" in said(report)
    assert "the last column (axis 1)" in said(report)
    for keep in ("shapes", "arg0:1", "arg0:-1"):
        assert check_against(torch.tanh, tiled, (randn(8, 128),), level="quick", keep=[keep]).ok


def test_a_kernel_that_ignores_strides_fails_on_them_alone():
    def dense(x):
        return x.as_strided(x.shape, (x.shape[1], 1)).exp()

    def run(**options):
        return check_against(torch.exp, dense, (randn(8, 32),), gradients=False, **options)

    assert all("layout=" in case for case in failed_cases(run()))
    assert "on other strides" in said(run(level="quick"))
    assert run(keep=["strides"]).ok


def test_non_finite_input_is_judged_apart_at_the_full_level():
    def kernel(x):
        return torch.where(x > 0, x, 0)

    assert check_against(torch.relu, kernel, (randn(4, 16),)).ok
    report = check_against(torch.relu, kernel, (randn(4, 16),), level="full")
    assert failed_cases(report) == ["values=nan"]
    assert "on non-finite input" in said(report)


# Gradients


def test_a_wrong_gradient_fails_unless_gradients_are_off():
    kernel = with_backward(F.silu, lambda x, dy: dy * x.sigmoid())
    report = check_against(F.silu, kernel, (randn(8, 32),), level="quick")
    assert {f.output for result in report.failures for f in result.findings} == {"d(input)"}
    report = check_against(F.silu, kernel, (randn(8, 32),), level="quick", gradients=False)
    assert report.ok
    assert "Not tested: gradients" in said(report)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_scalar_result_can_fail(dtype):
    args = randn(2, 8, 32).unbind()
    report = check_against(F.mse_loss, F.l1_loss, args, dtypes=[dtype], level="quick")
    assert report.failures[0].findings[0].output == "result"


def test_a_gradient_that_ignores_its_cotangent_fails():
    kernel = with_backward(torch.sin, lambda x, dy: x.cos())
    assert not check_against(torch.sin, kernel, (randn(8, 32),), level="quick").ok


def test_a_missing_gradient_is_named():
    report = check_against(torch.sin, lambda x: x.detach().sin(), (randn(8, 32),), level="quick")
    assert "autograd finds none" in said(report)


def test_an_autograd_function_with_no_backward_pass_fails():
    class Forward(torch.autograd.Function):
        forward = staticmethod(lambda context, x: x.sin())

    report = check_against(torch.sin, Forward.apply, (randn(8, 32),), level="quick")
    assert report.failures[0].rules == {"no gradient"}


def test_a_backward_pass_may_not_read_what_a_later_call_overwrote():
    workspace = {}

    def forward(x):
        workspace["slope"] = x.cos()
        return x.sin()

    kernel = with_backward(forward, lambda x, dy: dy * workspace["slope"])
    report = check_against(torch.sin, kernel, (randn(8, 32),), level="quick")
    assert "if another call comes between its two passes" in said(report)


def test_gradients_that_cannot_be_taken_are_listed_as_untested():
    with torch.inference_mode():
        report = check_against(torch.sin, torch.sin, (randn(8, 32),), level="quick")
    assert not any(result.gradients for result in report.results)
    assert "inference_mode" in said(report)


def test_only_marked_inputs_need_gradients():
    args = randn(4, 8).requires_grad_(), randn(8)
    assert check_against(torch.mul, lambda x, y: x * y.detach(), args, level="quick").ok


# What a kernel may not do


@pytest.mark.parametrize(
    ("kernel", "words"),
    [
        (lambda x: x.exp().double(), "its dtype is float64, expected float32"),
        (lambda x: x.exp()[None], "its shape is (1, 4, 16), expected (4, 16)"),
        (lambda x: x.exp_(), "the kernel changed arg0"),
        (lambda x: x.exp() * (1 + 2**-23 * torch.randint(2, x.shape)), "a second call gives other"),
        (lambda x: (x.exp(), x), "result.0"),
        (lambda x: x.exp().tolist(), "result"),
        (lambda x: 1 / 0, "raised ZeroDivisionError"),
    ],
)
def test_more_than_values_is_checked(kernel, words):
    report = check_against(torch.exp, kernel, (randn(4, 16),), gradients=False, level="quick")
    assert not report.ok
    assert words in said(report)


@pytest.mark.parametrize(("noise", "is_ok"), [(2**-23, True), (1e-3, False)])
def test_an_unrepeatable_kernel_must_pass_each_time(noise, is_ok):
    calls = count()

    def kernel(x):
        return x.exp() * (1 + noise * (next(calls) % 3 == 1))  # On the refilled buffers.

    options = {"gradients": False, "level": "quick", "repeatable": False}
    assert check_against(torch.exp, kernel, (randn(4, 16),), **options).ok == is_ok


def test_a_result_that_is_cached_by_address_is_found():
    cache = {}

    def kernel(x):
        return cache.setdefault(x.data_ptr(), (x, x.exp()))[1].clone()

    report = check_against(torch.exp, kernel, (randn(4, 16),), gradients=False, level="quick")
    assert "as if cached" in said(report)


def test_an_input_that_the_reference_writes_is_an_output():
    def add_norm(x, residual):
        return F.rms_norm(residual.add_(x), [16], eps=1e-6)

    def forgetful(x, residual):
        return F.rms_norm(residual + x, [16], eps=1e-6)

    x, residual = randn(2, 4, 16)
    before = residual.clone()
    assert check_against(add_norm, add_norm, (x, residual), level="quick").ok
    report = check_against(add_norm, forgetful, (x, residual), level="quick")
    assert report.failures[0].findings[0].output == "residual"
    assert torch.equal(residual, before)


def test_a_kernel_may_be_allowed_to_overwrite_an_input():
    options = {"gradients": False, "level": "quick", "overwrites": ["arg0"]}
    assert check_against(torch.exp, torch.exp_, (randn(4, 16),), **options).ok


# Modules


def block(momentum=0.1):
    layers = nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4, momentum=momentum), nn.ReLU(), nn.MaxPool2d(2)
    return nn.Sequential(*layers)


def test_modules_share_their_state_and_are_left_as_they_were():
    reference, kernel = block(), nn.Sequential(nn.Identity(), *block())
    before = [{k: v.clone() for k, v in m.state_dict().items()} for m in (reference, kernel)]
    parameters = list(kernel.parameters())
    report = check_against(reference, kernel, (randn(2, 3, 10, 10),), level="quick")
    assert report.ok, report
    assert "d(self.0.weight)" in report.results[0].resolutions
    for module, state in zip((reference, kernel), before, strict=True):
        torch.testing.assert_close(module.state_dict(), state, rtol=0, atol=0)
    assert all(
        a is b and a.grad is None for a, b in zip(parameters, kernel.parameters(), strict=True)
    )


def test_buffers_are_judged():
    report = check_against(block(), block(momentum=0.11), (randn(2, 3, 10, 10),), level="quick")
    assert report.failures[0].findings[0].output == "self.1.running_mean"


def test_a_parameter_with_no_match_is_refused():
    with pytest.raises(ValueError, match=r"nothing to match the reference's parameter weight"):
        check_against(nn.Linear(4, 8), nn.Linear(4, 7), (randn(2, 4),))


# Precision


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


# Verdicts that are neither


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


# Diagnosis


@pytest.mark.parametrize(
    ("kernel", "words"),
    [
        (lambda x, b: F.gelu(x * 0.5).sum(0), "The `add` at test_against.py"),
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
