import math
from typing import Any

import numpy as np

from opspec._base.trees import Arguments
from opspec.ops.gelu import CONTRACT
from opspec_conformance._cases.data import Draw
from opspec_conformance._cases.factors import Choice, option
from opspec_conformance._test_kernels import faults
from opspec_conformance._test_kernels.correct import ROUNDS_EVERY_STORE
from opspec_conformance._test_kernels.kernel import Fault, TestKernel
from opspec_conformance._tolerances.formats import Values
from opspec_conformance.ops import _activations

SCALE = math.sqrt(2 / math.pi)


def build(c: Choice, draw: Draw) -> Arguments:
    return {"x": _activations.data(c, draw, 1e37), "approximate": c["approximate"]}


def inner(x: Values) -> Values:
    return SCALE * (x + 0.044715 * x * x * x)


def probability(x: Values, approximate: bool) -> Values:
    """As vector libraries have it: a sigmoid, or Abramowitz and Stegun's formula 7.1.26."""
    if approximate:
        return 1 / (1 + np.exp(-2 * inner(x)))
    z = abs(x) * math.sqrt(0.5)
    t = 1 / (1 + 0.3275911 * z)
    series = (
        ((1.061405429 * t - 1.453152027) * t + 1.421413741) * t - 0.284496736
    ) * t + 0.254829592
    tail = series * t * np.exp(-z * z) / 2
    return np.where(x < 0, tail, 1 - tail)


def tanh_from_exp(xp: Any, x: Values, approximate: bool) -> Values:
    power = np.exp(2 * inner(x))
    return x * (1 + (power - 1) / (power + 1)) / 2 if approximate else CONTRACT.reference(xp, x)


def unguarded_gradient(narrow: bool) -> Any:
    def gradient(xp: Any, dy: Values, x: Values, approximate: bool) -> Arguments:
        assert CONTRACT.gradient is not None
        square = xp.narrow(x * x) if narrow else x * x
        found = CONTRACT.gradient(xp, dy, x, approximate=approximate)
        return {"x": found["x"] + 0 * square} if approximate else found

    return gradient


CORRECT = [
    ROUNDS_EVERY_STORE,
    TestKernel(
        "vector-library", forward=lambda xp, x, approximate: x * probability(x, approximate)
    ),
]
CASES = _activations.cases(
    CONTRACT,
    {"approximate": option(False, True)},
    build,
    faults=[
        *faults.general_faults(CONTRACT),
        Fault(
            "variant-swapped:tanh",
            "This is the tanh approximation, where the exact erf form is asked for.",
            arguments=lambda a: a | {"approximate": True},
            is_convention=True,
        ),
        Fault(
            "variant-swapped:erf",
            "This is the exact erf form, where the tanh approximation is asked for.",
            arguments=lambda a: a | {"approximate": False},
        ),
        Fault(
            "variant-swapped:quick",
            "This is QuickGELU, x * sigmoid(1.702 * x), which is neither form.",
            forward=lambda xp, x, approximate: x / (1 + np.exp(-1.702 * x)),
        ),
        Fault(
            "variant-swapped:backward",
            "The backward pass differentiates the other form: erf for tanh, or tanh for erf.",
            backward_arguments=lambda a: a | {"approximate": not a["approximate"]},
        ),
        Fault(
            "activation-overflow",
            "tanh is built from an exponential that overflows, giving NaN. Clamp its argument.",
            forward=tanh_from_exp,
        ),
        *(
            Fault(
                f"activation-overflow:backward-{variety}",
                "The derivative multiplies 0 by a power of x that overflows. Clamp x.",
                gradient=unguarded_gradient(narrow=variety == "float16"),
            )
            for variety in ("float32", "float16")
        ),
        Fault(
            "backward-term-wrong:density",
            "The derivative lacks its second term, x times the density.",
            gradient=lambda xp, dy, x, approximate: {"x": dy * probability(x, approximate)},
        ),
    ],
)
