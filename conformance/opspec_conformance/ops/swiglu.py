from typing import Any

import numpy as np

from opspec._base.trees import Arguments
from opspec.ops.gelu import gelu
from opspec.ops.swiglu import CONTRACT
from opspec_conformance._cases.data import Draw
from opspec_conformance._cases.factors import Choice
from opspec_conformance._test_kernels import faults
from opspec_conformance._test_kernels.correct import ROUNDS_EVERY_STORE
from opspec_conformance._test_kernels.kernel import Fault, TestKernel
from opspec_conformance._tolerances.formats import Values
from opspec_conformance.ops import _activations


def build(c: Choice, draw: Draw) -> Arguments:
    gate = _activations.data(
        c, draw, 100 if c["values"] == "largest" else 4e3 if draw.dtype == "float16" else 1e25
    )
    up = draw.normal(gate.shape, mean=0.3)
    if c["values"] in ("sparse", "nan"):
        up = draw.sparse(up) if c["values"] == "sparse" else draw.inject(up, np.nan)
    return {"gate": gate, "up": draw.stored(up)}


def sigmoid(x: Values) -> Values:
    return 1 / (1 + np.exp(-x))


def by_division_gradient(xp: Any, dy: Values, gate: Values, up: Values) -> Arguments:
    silu = gate / (1 + np.exp(-gate))
    return {"gate": dy * up * (sigmoid(gate) + silu * (1 - sigmoid(gate))), "up": dy * silu}


def overflowing_gradient(xp: Any, dy: Values, gate: Values, up: Values) -> Arguments:
    power = np.exp(-gate)
    slope = (1 + power + gate * power) / (1 + power) ** 2
    return by_division_gradient(xp, dy, gate, up) | {"gate": dy * up * slope}


def gradient_without_slope(xp: Any, dy: Values, gate: Values, up: Values) -> Arguments:
    return by_division_gradient(xp, dy, gate, up) | {"gate": dy * up * sigmoid(gate)}


CORRECT = [
    ROUNDS_EVERY_STORE,
    TestKernel(
        "by-division",
        forward=lambda xp, gate, up: gate / (1 + np.exp(-gate)) * up,
        gradient=by_division_gradient,
    ),
]
CASES = _activations.cases(
    CONTRACT,
    {},
    build,
    open_axes=dict.fromkeys(["gate", "up"], slice(None)),
    faults=[
        *faults.general_faults(CONTRACT),
        Fault(
            "variant-swapped:operands",
            "The operands are exchanged. SiLU applies to `gate`, the first.",
            forward=lambda xp, gate, up: up * sigmoid(up) * gate,
        ),
        Fault(
            "variant-swapped:glu",
            "This is GLU, sigmoid(gate) * up. Multiply by `gate` too.",
            forward=lambda xp, gate, up: sigmoid(gate) * up,
        ),
        Fault(
            "variant-swapped:geglu",
            "This is GEGLU: the gate goes through GELU, not SiLU.",
            forward=lambda xp, gate, up: gelu(xp, gate) * up,
        ),
        Fault(
            "activation-overflow",
            "The sigmoid is exp(x) / (1 + exp(x)), which overflows to inf / inf. Use exp(-x).",
            forward=lambda xp, gate, up: gate * (np.exp(gate) / (1 + np.exp(gate))) * up,
        ),
        Fault(
            "activation-overflow:backward",
            "The derivative is built from exp(-gate), which overflows. Build it from the sigmoid.",
            gradient=overflowing_gradient,
        ),
        Fault(
            "backward-term-wrong:slope",
            "The gradient of `gate` lacks the term gate * sigmoid * (1 - sigmoid).",
            gradient=gradient_without_slope,
        ),
        Fault(
            "backward-term-wrong:exchanged",
            "The gradients of `gate` and `up` are exchanged.",
            gradients=lambda g, _: {"gate": g["up"], "up": g["gate"]},
        ),
    ],
)
