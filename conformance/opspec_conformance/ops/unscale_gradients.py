from collections.abc import Callable
from typing import Any

import numpy as np

from opspec._base.trees import Arguments
from opspec.ops.unscale_gradients import CONTRACT
from opspec_conformance._cases.cases import Cases
from opspec_conformance._cases.data import Draw
from opspec_conformance._cases.factors import Choice, option
from opspec_conformance._test_kernels import faults
from opspec_conformance._test_kernels.correct import ROUNDS_EVERY_STORE
from opspec_conformance._test_kernels.kernel import Fault, TestKernel
from opspec_conformance._tolerances.formats import FLOAT_FORMATS, Values
from opspec_conformance.ops import _lists, _scalars

SPECIALS = ("inf", "-inf", "nan")
PLACES = ("first", "last", "random")

FACTORS = {
    **_lists.FACTORS,
    "values": option("normal", "small", alone=("zeros", "largest")),
    "overflow": option(None, *SPECIALS),
    "place": option(*PLACES, needs="overflow"),
    "grads": option("plain", "mixed"),
    "scale": option(65536.0, 1000.0, 1.0, alone=(0.25, 3, 1e30)),
    "scale_as": option("array", "number"),
}
EDGES: list[Choice] = [
    *_lists.EDGES,
    *({"overflow": special, "place": place} for special in SPECIALS for place in PLACES),
    *({"overflow": "nan", "place": "last", "tensors": 1, "elements": n} for n in (3, 1025)),
    *({"values": values, "scale": 1.0} for values in ("largest", "zeros")),
    {"values": "small"},
]
LARGE: list[Choice] = [
    large | more for large in _lists.LARGE for more in ({}, {"overflow": "inf", "place": "last"})
]


def build(c: Choice, draw: Draw) -> Arguments:
    spread = {"small": 1e-3, "zeros": 0, "largest": FLOAT_FORMATS[draw.dtype].largest}.get(
        c["values"], 100
    )
    grads = [draw.normal(shape, min(spread, 3e38)) for shape in _lists.shapes(c, draw)]
    if c["overflow"] and (filled := [g for g in grads if g.size]):
        at = {"first": 0, "last": -1, "random": int(draw.rng.integers(2**30))}[c["place"]]
        spoilt = filled[at % len(filled)]
        spoilt.flat[at % spoilt.size] = float(c["overflow"])
    is_mixed = c["grads"] == "mixed" and draw.dtype != "float64"
    dtypes = [None, "float32", "bfloat16"] if is_mixed else [None]
    return {
        "grads": [draw.stored(g, dtypes[index % len(dtypes)]) for index, g in enumerate(grads)],
        "scale": np.asarray(c["scale"], np.float32) if c["scale_as"] == "array" else c["scale"],
    }


def by_reciprocal(xp: Any, grads: tuple[Values, ...], scale: Any) -> tuple[Any, Values]:
    """Finds overflow by multiplying by zero, which gives NaN for what is not finite."""
    probe = sum((g * 0).sum() for g in grads)
    return tuple(g * (1 / np.float32(scale)) for g in grads), np.isnan(probe)


def finding(found: Callable[[tuple[Values, ...]], Any]) -> Any:
    return lambda results, a: results | {"found_inf": np.asarray(found(a["grads"]))}


CORRECT = [ROUNDS_EVERY_STORE, TestKernel("by-reciprocal", forward=by_reciprocal)]
CASES = Cases(
    FACTORS,
    build,
    cost=_lists.cost,
    valid=lambda c: c["tensors"] > 0 and c["scale"] >= (1 if c["values"] == "largest" else 1e-3),
    edges=EDGES,
    large=LARGE,
    full=_lists.FULL,
    faults=[
        *faults.without(faults.general_faults(CONTRACT), "truncation"),
        Fault(
            "nan-swallowed:found_inf",
            "`found_inf` misses NaN: it tests only for infinity.",
            results=finding(lambda grads: any(np.isinf(g).any() for g in grads)),
        ),
        Fault(
            "overflow-step-applied:infinity",
            "`found_inf` misses infinity: it tests only for NaN.",
            results=finding(lambda grads: any(np.isnan(g).any() for g in grads)),
        ),
        Fault(
            "overflow-step-applied:last-tensor",
            "`found_inf` is overwritten by each tensor. Combine them with `or`.",
            results=finding(lambda grads: not np.isfinite(grads[-1]).all()),
        ),
        Fault(
            "overflow-by-sum",
            "`found_inf` tests a sum or a norm, which overflows although every element is finite.",
            results=finding(lambda grads: not all(np.isfinite(g.sum()) for g in grads)),
        ),
        Fault(
            "narrow-overflow",
            "The quotient is rounded to 16 bits, where it underflows. Divide in float32.",
            forward=lambda xp, grads, scale: (
                tuple(xp.narrow(g / scale) for g in grads),
                CONTRACT.reference(xp, grads, scale)[1],
            ),
        ),
        Fault(
            "scale-inverted",
            "The gradients are multiplied by the scale. Divide them.",
            arguments=lambda a: a | {"scale": 1 / float(a["scale"])},
        ),
        _scalars.narrowed_as_array("scale"),
    ],
)
