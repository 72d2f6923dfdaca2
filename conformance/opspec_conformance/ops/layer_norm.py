from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from opspec._base.trees import Arguments
from opspec.ops.layer_norm import CONTRACT
from opspec_conformance._cases.data import Draw
from opspec_conformance._cases.factors import Choice
from opspec_conformance._oracles.inputs import Inputs
from opspec_conformance._test_kernels.correct import PLAIN_LOOPS, ROUNDS_EVERY_STORE
from opspec_conformance._test_kernels.kernel import Fault, TestKernel
from opspec_conformance._tolerances.formats import Values
from opspec_conformance.ops import _input_kinds, _norms

Moments = tuple[Values, Values]


def build(c: Choice, draw: Draw) -> Arguments:
    vectors = {name: _norms.vector(c[name], c, draw) for name in ("weight", "bias")}
    return {"x": _norms.data(c, draw), **vectors, "eps": c["eps"]}


def from_moments(moments: Callable[[Any, Values], Moments]) -> Callable[..., Values]:
    """A forward pass that finds each row's mean and variance in its own way."""

    def forward(xp: Any, x: Values, weight: Any, bias: Any, eps: float) -> Values:
        if x.size == 0:
            return x
        mean, variance = moments(xp, x)
        y = (x - mean) * (1 / np.sqrt(variance + np.float32(eps)))
        return y * (1 if weight is None else weight) + (0 if bias is None else bias)

    return forward


def two_pass(xp: Any, x: Values) -> Moments:
    return x.mean(-1, keepdims=True), x.var(-1, keepdims=True)


def merged_blocks(xp: Any, x: Values) -> Moments:
    """Chan's update, as kernels that read a row once do it."""
    mean = squares = np.zeros_like(x[..., :1])
    for seen in range(0, x.shape[-1], 200):
        block = x[..., seen : seen + 200]
        (block_mean, variance), size = two_pass(xp, block), block.shape[-1]
        gap, part = block_mean - mean, size / (seen + size)
        mean, squares = mean + gap * part, squares + variance * size + gap * gap * (seen * part)
    return mean, squares / x.shape[-1]


def mean_of_squares(xp: Any, x: Values) -> Moments:
    mean = x.mean(-1, keepdims=True)
    return mean, (x * x).mean(-1, keepdims=True) - mean * mean


def unbiased(xp: Any, x: Values) -> Moments:
    mean, variance = two_pass(xp, x)
    return mean, variance * x.shape[-1] / max(x.shape[-1] - 1, 1)


def with_narrow_mean(
    xp: Any, dy: Values, x: Values, weight: Any, bias: Any, eps: float
) -> Arguments:
    if x.size == 0:
        return {}
    mean, variance = two_pass(xp, x)
    rstd = xp.narrow(1 / np.sqrt(variance + np.float32(eps)))
    normal, g = (x - xp.narrow(mean)) * rstd, dy * (1 if weight is None else weight)
    dx = (g - g.mean(-1, keepdims=True) - normal * (g * normal).mean(-1, keepdims=True)) * rstd
    rows = tuple(range(x.ndim - 1))
    return {"x": dx, "weight": (dy * normal).sum(rows), "bias": dy.sum(rows)}


def uncentred_gradient(
    xp: Any, dy: Values, x: Values, weight: Any, bias: Any, eps: float
) -> Arguments:
    assert CONTRACT.gradient is not None
    found = CONTRACT.gradient(xp, dy, x, weight, bias, eps=eps)
    if x.size == 0:
        return found
    term = (dy * (1 if weight is None else weight)).mean(-1, keepdims=True)
    return found | {"x": found["x"] + term / np.sqrt(two_pass(xp, x)[1] + eps)}


def centred(inputs: Inputs) -> Inputs | None:
    """The same answer, from rows whose mean is near zero."""
    x = inputs.arguments["x"]
    if x.size == 0:
        return None
    wide = x.astype(np.float64)
    moved = (wide - wide.mean(-1, keepdims=True)).astype(x.dtype)
    return replace(inputs, arguments=inputs.arguments | {"x": moved})


CORRECT = [
    ROUNDS_EVERY_STORE,
    PLAIN_LOOPS,
    TestKernel("one-pass", forward=from_moments(merged_blocks)),
]
CASES = _norms.cases(
    CONTRACT,
    {"bias": _norms.VECTOR},
    build,
    faults=[
        *_norms.shared_faults(CONTRACT),
        Fault(
            "variance-cancellation",
            "The variance is mean(x * x) - mean(x)**2, which cancels when the mean is large. "
            "Subtract the mean first, or use Welford's update.",
            forward=from_moments(mean_of_squares),
            workaround=centred,
        ),
        Fault(
            "variant-swapped:unbiased",
            "The variance divides by width - 1. It must divide by the width.",
            forward=from_moments(unbiased),
        ),
        Fault(
            "variant-swapped:rms",
            "The mean is not subtracted: this is an RMS norm.",
            forward=from_moments(lambda xp, x: (x[..., :1] * 0, (x * x).mean(-1, keepdims=True))),
        ),
        Fault(
            "narrow-statistics",
            "The backward pass uses a mean and a deviation that were saved in 16 bits. Save them "
            "in float32.",
            gradient=with_narrow_mean,
        ),
        Fault(
            "backward-term-wrong:mean",
            "The gradient of `x` lacks the term mean(dy * weight), a constant in each row.",
            gradient=uncentred_gradient,
        ),
    ],
)

INPUT_KINDS = (_input_kinds.LARGE_MEAN,)
