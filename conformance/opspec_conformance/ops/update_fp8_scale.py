import math
from collections.abc import Callable
from typing import Any

import numpy as np

from opspec._base.formats import FP8_FORMATS
from opspec._base.trees import Arguments
from opspec.ops.update_fp8_scale import CONTRACT
from opspec_conformance._cases.cases import Cases
from opspec_conformance._cases.data import Draw
from opspec_conformance._cases.factors import Choice, around, option, size
from opspec_conformance._test_kernels import faults
from opspec_conformance._test_kernels.correct import ROUNDS_EVERY_STORE
from opspec_conformance._test_kernels.kernel import Fault, TestKernel
from opspec_conformance._tolerances.formats import FLOAT_FORMATS, Values
from opspec_conformance.ops import _scalars

OPTIONS = ("format", "margin", "algorithm", "power_of_two", "interval")
EDGE_VALUES = ("zeros", "idle", "inf", "nan", "tiny", "huge", "powers", "binades")

FACTORS = {
    "rank": size(1, 0, 2, longest=0),
    "tensors": size(6, 1, 3, 40, alone=(0, *around(32, 256))),
    "length": size(4, 1, 2, 3, 16, alone=(17, 129, 1024)),
    "values": option("normal", "spread", alone=EDGE_VALUES),
    "format": option("e4m3", "e5m2"),
    "margin": option(0, 1, 5, alone=(126,)),
    "algorithm": option("max", "most_recent"),
    "power_of_two": option(False, True),
    "interval": option(1, 3, alone=(2, 2**31 - 1)),
    "step": option(0, 4, 6, alone=(1, 2**40)),
    "step_as": option("number", "array"),
}
EDGES: list[Choice] = [
    *(
        {"values": values, "tensors": 40, **variant}
        for values in EDGE_VALUES
        for variant in ({}, {"power_of_two": True}, {"algorithm": "most_recent", "margin": 1})
    ),
    *({"interval": 3, "step": step} for step in (4, 6)),
    *({"length": length} for length in (1, 2)),
    *({"interval": 3, "step": 2**40 + 2, "step_as": kind} for kind in ("number", "array")),
    *({"values": "binades", "tensors": 254, "power_of_two": flag} for flag in (False, True)),
    {"values": "huge", "margin": 126},
    {"rank": 0},
    {"tensors": 0},
]


def build(c: Choice, draw: Draw) -> Arguments:
    shape = (2, c["tensors"])[2 - c["rank"] :]
    full = (c["length"], *shape)
    spread = {"spread": 40, "powers": 110}.get(c["values"], 4)
    history = 2 ** draw.rng.uniform(-spread, spread, full)
    some = draw.chance(full, 0.6 / c["length"])
    match c["values"]:
        case "zeros":
            history = history * draw.chance(shape, 0.3)
        case "idle":
            history[0] = 0
        case "inf" | "nan" as kind:
            history = np.where(some, float(kind), history)
        case "tiny" | "huge" as kind:
            history = history * (1e-36 if kind == "tiny" else 2e37)
        case "binades":  # One amax for each exponent of float32.
            history = np.resize(2.0 ** np.arange(-126, 128), shape) * draw.rng.uniform(1, 1.5, full)
        case "powers":  # The quotient is a power of two, or one float32 away from that.
            amax = FP8_FORMATS[c["format"]].largest * 2 ** np.round(np.log2(history[0]))
            history = np.broadcast_to(amax * (1 + 2.0**-23 * draw.rng.integers(-1, 2, shape)), full)
    return {
        "scale": draw.stored(2 ** draw.normal(shape, 3)),
        "history": draw.stored(history),
        "step": np.asarray(c["step"]) if c["step_as"] == "array" else c["step"],
        **{name: c[name] for name in OPTIONS},
    }


def one_by_one(xp: Any, scale: Values, history: Values, **o: Any) -> tuple[Values, Values]:
    if o["step"] % o["interval"]:
        return scale, history
    new = scale.copy()
    for at in np.ndindex(scale.shape):
        seen = history[(slice(None), *at)]
        amax = seen.max() if o["algorithm"] == "max" else seen[0]
        if amax > 0 and math.isfinite(amax):
            ratio = min(
                float(FP8_FORMATS[o["format"]].largest / amax), FLOAT_FORMATS["float32"].largest
            )
            fraction, exponent = math.frexp(ratio)
            ratio = math.ldexp(0.5 if o["power_of_two"] else fraction, exponent - o["margin"])
            new[at] = max(ratio, 2.0**-126)
    rolled = np.roll(history, -1, axis=0)
    rolled[0] = 0
    return new, rolled


def changing(name: str, change: Callable[[Values, Arguments], Values]) -> Any:
    def results(found: Arguments, a: Arguments) -> Arguments:
        return found if a["step"] % a["interval"] else found | {name: change(found[name], a)}

    return results


def amax_of(a: Arguments) -> Values:
    return a["history"].max(0) if a["algorithm"] == "max" else a["history"][0]


def unguarded(where: Callable[[Values], Values]) -> Any:
    def change(scale: Values, a: Arguments) -> Values:
        plain = FP8_FORMATS[a["format"]].largest / amax_of(a) / np.float32(2.0 ** a["margin"])
        return np.where(where(amax_of(a)), plain, scale)

    return changing("scale", change)


def after_rolling(xp: Any, scale: Values, history: Values, **o: Any) -> tuple[Values, Values]:
    _, rolled = CONTRACT.reference(xp, scale, history, **o)
    return CONTRACT.reference(xp, scale, rolled, **o)[0], rolled


CORRECT = [ROUNDS_EVERY_STORE, TestKernel("one-by-one", forward=one_by_one)]
CASES = Cases(
    FACTORS,
    build,
    cost=lambda c: c["length"] * max(c["tensors"], 1) * 2,
    valid=lambda c: c["rank"] <= 2 and c["length"] > 0,
    edges=EDGES,
    large=[{"length": 1024, "tensors": 70}],
    dtypes=["float32"],
    is_exact=True,
    faults=[
        *faults.without(faults.general_faults(CONTRACT, OPTIONS), "truncation"),
        *(
            Fault(
                f"fp8-scale-nonfinite:{variety}",
                f"The scale is divided by {what} amax without a guard. {remedy}",
                results=unguarded(where),
            )
            for variety, what, remedy, where in (
                (
                    "all",
                    "any",
                    "Keep it when amax is 0, infinite or NaN.",
                    lambda a: ~((a > 1e-35) & (a < np.inf)),
                ),
                ("zero", "a zero", "Keep the old scale.", lambda a: a == 0),
                ("inf", "an infinite or NaN", "Keep the old scale.", lambda a: ~np.isfinite(a)),
                (
                    "tiny",
                    "a tiny",
                    "Cap it at the largest float32.",
                    lambda a: (a > 0) & (a < 1e-35),
                ),
            )
        ),
        Fault(
            "amax-history-wrong:not-cleared",
            "history[0] is not cleared, so an old amax is never forgotten.",
            results=changing("history", lambda _, a: np.roll(a["history"], -1, axis=0)),
        ),
        Fault(
            "amax-history-wrong:not-advanced",
            "The history is not advanced.",
            results=changing("history", lambda _, a: a["history"]),
        ),
        Fault(
            "amax-history-wrong:direction",
            "The history rolls the wrong way. The newest amax goes to the end.",
            results=changing("history", lambda h, a: np.concatenate([h[:1], a["history"][:-1]])),
        ),
        Fault(
            "amax-history-wrong:late",
            "The amax is read after the history has rolled, and so misses an entry.",
            forward=after_rolling,
        ),
        Fault(
            "fp8-margin-sign",
            "The margin enlarges the scale. Divide by 2**margin.",
            arguments=lambda a: a | {"margin": -a["margin"]},
        ),
        Fault(
            "step-count-wrong",
            "The update comes one step early. It is due when `interval` divides `step` itself.",
            arguments=lambda a: a | {"step": a["step"] + 1},
        ),
        _scalars.narrowed_as_array("step", "int32"),
    ],
)
