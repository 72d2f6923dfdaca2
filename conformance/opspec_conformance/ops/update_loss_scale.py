from functools import partial
from typing import Any

import numpy as np

from opspec._base.trees import Arguments
from opspec.ops.update_loss_scale import CONTRACT
from opspec_conformance._cases.cases import Cases
from opspec_conformance._cases.data import Draw
from opspec_conformance._cases.factors import Choice, option
from opspec_conformance._test_kernels import faults
from opspec_conformance._test_kernels.correct import ROUNDS_EVERY_STORE
from opspec_conformance._test_kernels.kernel import Fault, TestKernel
from opspec_conformance._tolerances.formats import Values

COUNTS = ("zero", "due", "nearly", "one", "past")

FACTORS = {
    "scale": option(65536.0, 1.1, alone=(3e38, 1e38, 1e-20, 1.0)),
    "good_steps": option(*COUNTS),
    "bad_steps": option(*COUNTS),
    "found_inf": option(False, True),
    "counters": option("int32", "int64"),
    "growth_factor": option(2.0, 1.3, alone=(1, 1e10)),
    "backoff_factor": option(0.5, 0.8, alone=(1, 1e-10)),
    "growth_interval": option(2000, 1, 3, alone=(2**31 - 2,)),
    "backoff_interval": option(1, 2, 5),
    "min_scale": option(0.0, 1.0, alone=(1e5,)),
}
EDGES: list[Choice] = [
    *({"good_steps": count, "found_inf": found} for count in COUNTS for found in (False, True)),
    *(
        {"bad_steps": count, "found_inf": found, "backoff_interval": 5}
        for count in COUNTS
        for found in (False, True)
    ),
    *({"scale": scale, "good_steps": "due"} for scale in (3e38, 1e38)),
    {"scale": 1.1, "good_steps": "due", "growth_factor": 1.3},
    {"good_steps": "due", "growth_interval": 3},
    {"scale": 1.1, "found_inf": True, "min_scale": 1.0},
    {"scale": 1.1, "found_inf": True, "backoff_factor": 0.8},
    {"scale": 1.1, "min_scale": 1e5},
]


def build(c: Choice, draw: Draw) -> Arguments:
    def counter(kind: str, interval: int) -> Values:
        counts = (0, interval - 1, max(interval - 2, 0), 1, interval)
        return np.asarray(counts[COUNTS.index(kind)], c["counters"])

    return {
        "scale": np.asarray(c["scale"], np.float32),
        "good_steps": counter(c["good_steps"], c["growth_interval"]),
        "bad_steps": counter(c["bad_steps"], c["backoff_interval"]),
        "found_inf": np.asarray(c["found_inf"]),
        **{name: c[name] for name in CONTRACT.defaults},
    }


def with_branches(xp: Any, mistake: str = "", **a: Any) -> tuple[Values, ...]:
    scale, good, bad = a["scale"], int(a["good_steps"]), int(a["bad_steps"])
    if a["found_inf"]:
        good, bad = good if mistake == "good kept" else 0, bad + 1
        if bad >= a["backoff_interval"]:
            scale, bad = max(scale * np.float32(a["backoff_factor"]), np.float32(a["min_scale"])), 0
    else:
        good, bad = good + 1, bad if mistake == "bad kept" else 0
        if good >= a["growth_interval"] + (mistake == "late"):
            grown = scale * np.float32(a["growth_factor"])
            scale = grown if np.isfinite(grown) or mistake == "unguarded" else scale
            good = good if mistake == "no reset" else 0
    return tuple(map(np.asarray, (scale, good, bad)))


MISTAKES = (
    ("step-count-wrong:overflow", "good kept", "`good_steps` is not reset by an overflow."),
    ("step-count-wrong:finite", "bad kept", "`bad_steps` is not reset by a finite step."),
    (
        "step-count-wrong:late",
        "late",
        "The scale grows one step late. Test good_steps >= interval.",
    ),
    ("step-count-wrong:growth", "no reset", "`good_steps` is not reset when the scale grows."),
    (
        "scale-nonfinite",
        "unguarded",
        "The scale grows to infinity. Keep it if the product overflows.",
    ),
)

CORRECT = [ROUNDS_EVERY_STORE, TestKernel("with-branches", forward=with_branches)]
CASES = Cases(
    FACTORS,
    build,
    cost=lambda c: 1,
    valid=lambda c: c["layout"] == "dense",
    edges=EDGES,
    dtypes=["float32"],
    is_exact=True,
    faults=[
        faults.INPUT_OVERWRITTEN,
        *(faults.option_dropped(CONTRACT, name) for name in CONTRACT.defaults),
        *(
            Fault(name, text, forward=partial(with_branches, mistake=how))
            for name, how, text in MISTAKES
        ),
        Fault(
            "overflow-step-applied",
            "`found_inf` is ignored, so an overflow counts as a good step.",
            arguments=lambda a: a | {"found_inf": np.asarray(False)},
        ),
    ],
)
