"""Mistakes are named in PyTorch kernels that share no code with the suite's faulty ones."""

import math

import pytest
import torch
import torch.nn.functional as F

from opspec_conformance import check
from opspec_conformance._cases.case import Case


def in_float32(function):
    """Compute in float32 and round once, keeping the function's signature."""

    def wrapped(*arrays, **options):
        def widen(x):
            return x.float() if torch.is_tensor(x) and x.is_floating_point() else x

        wide = function(*map(widen, arrays), **{name: widen(x) for name, x in options.items()})
        return wide.to(arrays[0].dtype)

    wrapped.__wrapped__ = function
    return wrapped


def hide(scores, mask, fill=-math.inf):
    if mask is None:
        return scores
    return scores.masked_fill(~mask, fill) if mask.dtype == torch.bool else scores + mask


def attend(q, k, v, mask=None, expand=torch.repeat_interleave):
    k, v = (expand(x, q.shape[1] // x.shape[1], 1) for x in (k, v))
    return torch._safe_softmax(hide(q @ k.mT * q.shape[3] ** -0.5, mask), -1) @ v


def skips_the_tail(x):
    powers, width = (x - x.amax(-1, keepdim=True)).exp(), x.shape[-1]
    return powers / powers[..., : width - width % 16 or width].sum(-1, keepdim=True)


def always_top_left(q, k, v, causal=False):
    return attend(q, k, v, torch.ones(q.shape[2], k.shape[2]).tril().bool() if causal else None)


def one_pass_variance(x):
    mean = x.mean(-1, keepdim=True)
    return (x - mean) * torch.rsqrt((x * x).mean(-1, keepdim=True) - mean * mean + 1e-5)


def flat_view(x):
    fits = x.numel() and all(x.stride())
    return torch.softmax(x.as_strided(x.shape, x.contiguous().stride()) if fits else x, -1)


def mean_of_all_rows(logits, labels):
    return F.cross_entropy(
        logits.flatten(0, -2) if logits.ndim > 1 else logits[None],
        labels.flatten().long(),
        reduction="sum",
    ) / max(labels.numel(), 1)


def keras_adamw(params, grads, exp_avgs, exp_avg_sqs, step, lr, eps):
    step += 1
    rate = lr * math.sqrt(1 - 0.999 ** int(step)) / (1 - 0.9 ** int(step))
    for p, g, m, v in zip(params, grads, exp_avgs, exp_avg_sqs, strict=True):
        m.lerp_(g.float(), 0.1)
        v.lerp_(g.float() ** 2, 0.001)
        p.copy_(p.float() * (1 - lr * 0.01) - rate * m / (v.sqrt() + eps))


def tile(x, times, axis):
    return x.repeat(1, times, 1, 1)


KERNELS = [
    ("softmax", "masked-row-nan", in_float32(lambda x, mask=None: hide(x, mask).softmax(-1))),
    (
        "softmax",
        "masked-row-uniform",
        in_float32(lambda x, mask=None: torch._safe_softmax(hide(x, mask, -3e38), -1)),
    ),
    (
        "softmax",
        "softmax-shift-wrong",
        in_float32(lambda x: x.exp() / x.exp().sum(-1, keepdim=True)),
    ),
    ("softmax", "block-tail-wrong", in_float32(skips_the_tail)),
    ("softmax", "stride-ignored", flat_view),
    ("softmax", "option-dropped", lambda x, scale=1.0: x.softmax(-1)),
    ("attention", "causal-misaligned", in_float32(always_top_left)),
    ("attention", "head-mapping-tiled", in_float32(lambda q, k, v: attend(q, k, v, expand=tile))),
    ("layer_norm", "variance-cancellation", in_float32(one_pass_variance)),
    (
        "rms_norm",
        "epsilon-misplaced",
        in_float32(lambda x, eps: x / (x.norm(dim=-1, keepdim=True) * x.shape[-1] ** -0.5 + eps)),
    ),
    (
        "rms_norm",
        "narrow-overflow",
        lambda x: (x.float() * torch.rsqrt((x * x).float().mean(-1, keepdim=True) + 1e-6)).to(
            x.dtype
        ),
    ),
    ("gelu", "variant-swapped", in_float32(lambda x: F.gelu(x, approximate="tanh"))),
    ("swiglu", "variant-swapped", in_float32(lambda gate, up: F.silu(up) * gate)),
    ("cross_entropy", "mean-over-all-rows", in_float32(mean_of_all_rows)),
    ("adamw", "epsilon-misplaced", keras_adamw),
]


@pytest.mark.parametrize(
    ("op", "fault", "kernel"), KERNELS, ids=[f"{k[0]}-{k[1]}" for k in KERNELS]
)
def test_the_first_suggestion_is_the_mistake(op, fault, kernel):
    report = check(op, kernel, framework="torch", level="quick")
    assert [cause.suggestion.fault for cause in report.causes if cause.suggestion][:1] == [fault], (
        report
    )


def test_an_unknown_fault_gets_no_guess_but_what_its_cases_share():
    def odd_rows(x):
        y = x.softmax(-1)
        return y if x.shape[-1] % 8 == 0 else y + 0.07 * y * y

    report = check("softmax", odd_rows, framework="torch", dtypes=["float32"])
    (cause,) = report.causes
    assert cause.suggestion is None
    assert cause.shared.startswith("only width that 8 does not divide")
    assert Case.parse(cause.smallest.case).cost < Case.parse("softmax/float32/plain").cost / 5


def test_two_mistakes_are_told_apart_and_a_convention_from_an_error():
    def kernel(x, mask=None, scale=1.0):
        return hide(x.float(), mask).softmax(-1).to(x.dtype)

    text = str(check("softmax", kernel, framework="torch", dtypes=["float32"]))
    assert "Differing convention (masked-row-nan)" in text
    assert "Likely mistake (option-dropped): `scale` is ignored." in text


def test_a_kernel_that_rounds_every_intermediate_is_told_that_it_is_relaxed():
    options = {"framework": "torch", "dtypes": ["bfloat16"], "level": "quick"}
    report = check("attention", lambda q, k, v: attend(q, k, v), **options)
    assert report.causes
    assert all(cause.within_relaxed for cause in report.causes)
    assert check("attention", lambda q, k, v: attend(q, k, v), precision="relaxed", **options).ok


def test_two_errors_from_one_line_are_two_groups_and_other_numbers_are_not():
    def binding(x):
        problem = f"width {x.shape[-1]} is odd" if x.shape[-1] % 2 else f"{len(x)} rows are too few"
        raise RuntimeError(problem)

    report = check("softmax", binding, cases=[f"softmax/float32/width={n}" for n in range(3, 9)])
    assert [len(cause.cases) for cause in report.causes] == [3, 3]
