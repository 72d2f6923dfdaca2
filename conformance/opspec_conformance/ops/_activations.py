"""What the cases of `gelu`, `swiglu` and `glu` share."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from opspec import Contract
from opspec._base.trees import Arguments
from opspec_conformance._cases.cases import Cases
from opspec_conformance._cases.data import Draw
from opspec_conformance._cases.factors import Choice, Factor, option
from opspec_conformance._tolerances.formats import Values
from opspec_conformance.ops import _rows

EDGE_VALUES = ("ramp", "far", "huge", "tiny", "zeros", "sparse", "nan")
_FAR = (5, 8, 9.9, 10, 10.1, 11, 12, 17, 20, 41, 45, 60, 87, 88.5, 89, 104, 200, 300, 1e4)


def cases(
    contract: Contract,
    options: dict[str, Factor],
    build: Callable[[Choice, Draw], Arguments],
    **rest: Any,
) -> Cases:
    variants = [{}, *({name: factor.mixed[1]} for name, factor in options.items())]
    return Cases(
        {
            **_rows.ELEMENTWISE,
            "values": option("normal", "wide", alone=EDGE_VALUES, full_only=["largest"]),
            **options,
        },
        build,
        cost=_rows.cost,
        valid=lambda c: _rows.valid(c, lowest_rank=0),
        edges=[
            *_rows.EDGES,
            *(variant | {"values": values} for variant in variants for values in EDGE_VALUES),
            *(variant | {"values": "ramp", "width": 600} for variant in variants),
            {"values": "nan", "rank": 1, "width": 3},
            {"rank": 0},
        ],
        full=_rows.FULL,
        shrinkable=("rows",),
        **rest,
    )


def data(c: Choice, draw: Draw, largest: float) -> Values:
    shape = _rows.shape(c)
    x = draw.normal(shape, {"wide": 8, "tiny": 1e-6, "zeros": 0}.get(c["values"], 2))
    match c["values"]:
        case "ramp":
            x = np.linspace(-12, 12, x.size).reshape(shape)
        case "far":
            x = np.sign(x) * np.resize(_FAR, shape)
        case "huge":
            x = np.sign(x) * np.resize(np.geomspace(1e3, largest, 23), shape)
        case "largest":
            x = np.sign(x) * largest * 30
        case "sparse":
            x = draw.sparse(x)
        case "nan":
            x = draw.inject(x, math.nan)
    return draw.stored(x)
