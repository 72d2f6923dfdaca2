import math
from typing import Any

import numpy as np

from opspec._base.trees import Arguments
from opspec.ops.dropout import CONTRACT
from opspec_conformance._cases.cases import Cases
from opspec_conformance._cases.data import Draw
from opspec_conformance._cases.factors import Choice, option
from opspec_conformance._judge.memory import GuardedCopy
from opspec_conformance._judge.prepared_case import Probe
from opspec_conformance._test_kernels import faults
from opspec_conformance._test_kernels.correct import ROUNDS_EVERY_STORE
from opspec_conformance._test_kernels.kernel import Fault, TestKernel
from opspec_conformance._tolerances.formats import Values
from opspec_conformance.ops import _flash, _rows

EDGE_VALUES = ("zeros", "sparse", "nan")

FACTORS = {
    **_rows.ELEMENTWISE,
    "values": option("normal", alone=EDGE_VALUES),
    "rate": option(0.3, 0.1, 0.5, 0.0, alone=(1e-9, 0.01, 0.9, 0.999, 1.0)),
    "seed": option(None, 7, 0, alone=(2**32 + 1, 2**40 + 1, 2**62 + 1), crossed=[7]),
}
EDGES: list[Choice] = [
    *_rows.EDGES,
    *({"values": values, "seed": 7} for values in ("zeros", "sparse")),
    {"values": "nan", "rate": 0.0, "gradients": "off"},
    {"rate": 1.0, "seed": 7},
    {"rate": 0.2, "seed": 7, "width": 1025},  # 1 / (1 - rate) is exact, so truncation shows.
    {"rate": 0.5, "seed": 0, "rank": 4, "width": 100},
    {"rank": 0, "seed": 7},
    {"rows": 2, "width": 4099, "seed": 7},
]
LARGE: list[Choice] = [
    {"rows": 257, "width": 1024, "rate": 0.1},
    {"rank": 1, "width": 140_000, "rate": 0.01, "seed": 7},
]


def build(c: Choice, draw: Draw) -> Arguments:
    x = draw.normal(_rows.shape(c), mean=0.5) * (c["values"] != "zeros")
    if c["values"] in ("sparse", "nan"):
        x = draw.sparse(x) if c["values"] == "sparse" else draw.inject(x, math.nan)
    return {"x": draw.stored(x), "rate": c["rate"], "seed": c["seed"]}


def dropout_mask(run: Probe, a: Arguments) -> Values:
    ones = GuardedCopy(a["x"]).array  # The mask may depend on the strides.
    ones[...] = 1
    return run(a | {"x": ones}) > 0


def by_division(xp: Any, x: Values, rate: float, seed: Any) -> Values:
    kept = xp.kept(x, rate, seed) if rate else True
    return x * kept / np.float32(1 - rate) if rate < 1 else x * 0


def repeated_blocks(xp: Any, x: Values, rate: float, seed: Any) -> Values:
    return np.resize(xp.kept(np.empty(1024), rate, seed), x.shape)


CORRECT = [
    ROUNDS_EVERY_STORE,
    TestKernel("by-division", forward=by_division, xp={"kept": _flash.own_dropout}),
]
CASES = Cases(
    FACTORS,
    build,
    cost=_rows.cost,
    valid=lambda c: _rows.valid(c, 0) and (c["values"] != "nan" or c["rate"] < 1e-8),
    edges=EDGES,
    large=LARGE,
    full=_rows.FULL,
    shrinkable=("rows",),
    dropout_mask=dropout_mask,
    faults=[
        *faults.general_faults(CONTRACT),
        *faults.DROPOUT_FAULTS,
        Fault(
            "dropout-mask-repeats:blocks",
            "Blocks or rows share their random numbers. Give each element its own offset.",
            xp={"kept": repeated_blocks},
            changes_mask=True,
        ),
        Fault(
            "dropout-unscaled",
            "The kept elements are not divided by 1 - rate.",
            results=lambda r, a: {"y": r["y"] * (1 - a["rate"])},
        ),
        Fault(
            "backward-term-wrong:unscaled",
            "The gradient is not divided by 1 - rate.",
            gradients=lambda g, a: {"x": g["x"] * (1 - a["rate"])},
        ),
        Fault(
            "backward-term-wrong:mask-from-output",
            "The backward pass takes the mask from y != 0, so a kept zero gets no gradient.",
            gradients=lambda g, a: {"x": g["x"] * (a["x"] != 0)},
        ),
    ],
)
