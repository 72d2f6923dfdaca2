"""What `check_against` must accept."""

from itertools import pairwise

import pytest
import torch
from against_helpers import gated_norm, gated_norm_inputs, randn, rewritten, said
from torch.nn import functional as F

from opspec_conformance import check_against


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
