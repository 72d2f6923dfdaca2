import math
from typing import Any

import numpy as np

from opspec._base.trees import Arguments
from opspec.ops import linear
from opspec.ops.fp8_linear import CONTRACT
from opspec_conformance._cases.cases import Cases
from opspec_conformance._cases.data import Draw
from opspec_conformance._cases.factors import Choice, option
from opspec_conformance._cases.shared import shared_factors
from opspec_conformance._test_kernels import faults
from opspec_conformance._test_kernels.correct import PLAIN_LOOPS, ROUNDS_EVERY_STORE
from opspec_conformance._test_kernels.kernel import Fault, TestKernel
from opspec_conformance._tolerances.formats import Values
from opspec_conformance.ops import _scalars
from opspec_conformance.ops import linear as plain
from opspec_conformance.ops.quantize_fp8 import CAST_FAULTS, by_search, casting

SCALES = ("x_scale", "weight_scale", "gradient_scale")
EDGE_VALUES = ("ones", "zeros", "sparse", "nan", "inf")
TILED = {"rows": 32, "inner": 64, "columns": 48}

FACTORS = {
    **plain.FACTORS,
    **shared_factors("x", "weight", "bias"),  # Released ids have them before the rest.
    "values": option("normal", "positive", alone=EDGE_VALUES),
    "x_scale": option(1.0, 37.3, alone=(0.01, 500.0)),
    "weight_scale": option(1.0, 256.0, alone=(0.05, 5e3)),
    "gradient_scale": option(1.0, 3e3, alone=(1e-4, 1e5)),
    "scale_as": option("array", "number"),
    "format": option("hybrid", "e4m3"),
}
EDGES: list[Choice] = [
    *({"values": values} for values in EDGE_VALUES),
    *(edge for edge in plain.CASES.edges if edge.get("values", "positive") == "positive"),
    *(TILED | {"format": format, "bias": "normal"} for format in ("hybrid", "e4m3")),
    TILED | {"x_scale": 37.3, "weight_scale": 256.0, "gradient_scale": 3e3},
    TILED | {"x_scale": 500.0, "gradient_scale": 1e5},
    TILED | {"x_scale": 0.01, "weight": "float32"},
]


def build(c: Choice, draw: Draw) -> Arguments:
    scales = {n: np.asarray(c[n], np.float32) if c["scale_as"] == "array" else c[n] for n in SCALES}
    return {**plain.build(c, draw), **scales, "format": c["format"]}


def dequantised(xp: Any, x: Values, scale: Any, format: str = "e4m3") -> Values:
    return xp.fp8(x, scale, format) * (1 / np.float32(scale))


def emulated(xp: Any, x: Values, weight: Values, bias: Any, **options: Any) -> Values:
    """Dequantise first, and multiply in float32."""
    x, weight = (
        dequantised(xp, x, options["x_scale"]),
        dequantised(xp, weight, options["weight_scale"]),
    )
    return linear.linear(xp, x, weight, bias)


def gradient_with(*, quantised: tuple[str, ...]) -> Any:
    def gradient(xp: Any, dy: Values, x: Values, weight: Values, bias: Any, **o: Any) -> Arguments:
        dy8 = dequantised(
            xp, dy, o["gradient_scale"], "e5m2" if o["format"] == "hybrid" else "e4m3"
        )
        if "operands" in quantised:
            x, weight = dequantised(xp, x, o["x_scale"]), dequantised(xp, weight, o["weight_scale"])
        found = linear.gradient(xp, dy8 if "dy" in quantised else dy, x, weight, bias)
        rows = (dy8 if "bias" in quantised else dy).reshape(math.prod(dy.shape[:-1]), dy.shape[-1])
        return found | {"bias": rows.sum(0)}

    return gradient


CORRECT = [
    ROUNDS_EVERY_STORE,
    PLAIN_LOOPS,
    TestKernel(
        "emulated",
        forward=emulated,
        gradient=gradient_with(quantised=("operands", "dy")),
        xp=casting(by_search),
    ),
]
CASES = Cases(
    FACTORS,
    build,
    cost=plain.CASES.cost,
    shrinkable=plain.CASES.shrinkable,
    valid=lambda c: plain.valid(c) and min(c[name] for name in SCALES) > 0,
    edges=EDGES,
    large=plain.CASES.large,
    full=plain.CASES.full,
    surrogate_gradient=True,
    faults=[
        *faults.general_faults(CONTRACT, ["bias", "format", *SCALES]),
        *faults.REDUCTION_FAULTS,
        *CAST_FAULTS,
        Fault(
            "fp8-not-applied",
            "The operands are not quantised.",
            xp=casting(lambda xp, z, format: z),
        ),
        Fault(
            "variant-swapped:gradient-format",
            'With "hybrid" the cotangent is quantised to e4m3. It must be e5m2.',
            arguments=lambda a: a | {"format": "e4m3"},
        ),
        Fault(
            "backward-term-wrong:cotangent",
            "The backward products use the cotangent unquantised.",
            gradient=gradient_with(quantised=("operands",)),
        ),
        Fault(
            "backward-term-wrong:operands",
            "The backward products use x and weight unquantised. Reuse the forward's fp8 values.",
            gradient=gradient_with(quantised=("dy",)),
        ),
        Fault(
            "backward-term-wrong:bias",
            "The gradient of `bias` sums the quantised cotangent. Sum the original.",
            gradient=gradient_with(quantised=("operands", "dy", "bias")),
        ),
        Fault(
            "narrow-overflow",
            "The product of the fp8 operands is stored in float16, where it overflows. Divide by "
            "the scales first.",
            xp={"matmul": lambda xp, a, b: np.where(np.isinf(xp.narrow(a @ b)), np.inf, a @ b)},
        ),
        _scalars.narrowed_as_array("x_scale"),
    ],
)
