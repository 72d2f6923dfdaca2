from typing import Any

import numpy as np

from opspec._base.trees import Arguments
from opspec.ops.causal_conv1d import CONTRACT, causal_conv1d
from opspec_conformance._cases.cases import Cases
from opspec_conformance._cases.data import Draw
from opspec_conformance._cases.factors import Choice, around, option, size
from opspec_conformance._test_kernels import faults
from opspec_conformance._test_kernels.correct import ROUNDS_EVERY_STORE
from opspec_conformance._test_kernels.kernel import Fault, TestKernel
from opspec_conformance._tolerances.formats import Values

EDGE_VALUES = ("sparse", "large", "nan")
FACTORS = {
    "batch": size(2, 1, 3, alone=(0, 70), longest=0),
    "length": size(11, 1, 2, 3, 40, 130, alone=(0, *around(16, 64, 128)), longest=2**10),
    "channels": size(10, 1, 4, 33, 64, alone=(0, 2, *around(128)), longest=2**8),
    "taps": size(4, 2, 3, 1, alone=(5, 8, 17), longest=0),
    "values": option("normal", "positive", alone=EDGE_VALUES),
    "weight": option("plain", "transposed", "float32"),
    "bias": option(None, "normal"),
    "state": option(None, "normal"),
    "activation": option(None, "silu"),
}
WHOLE: Choice = {"bias": "normal", "state": "normal", "activation": "silu"}
EDGES: list[Choice] = [
    *({"values": values, "activation": "silu"} for values in EDGE_VALUES),
    *(WHOLE | {"length": length} for length in (0, 1, 2, 11)),
    *(WHOLE | sizes for sizes in ({"batch": 0}, {"channels": 0}, {"taps": 1})),
    {"length": 4, "channels": 4, "state": "normal"},
    {"length": 1, "state": "normal"},
]
LARGE: list[Choice] = [
    {"length": 10, "taps": 3},
    WHOLE | {"length": 4099, "channels": 4},
    {"length": 33, "channels": 33, "bias": "normal"},
    {"channels": 4, "bias": "normal"},
    {"channels": 3, "taps": 3, "state": "normal"},
    {"length": 2, "state": "normal", "taps": 8},
    {"batch": 1, "length": 300, "channels": 260, "taps": 2, "gradients": "off"},
    WHOLE | {"batch": 2, "length": 1, "channels": 8200, "gradients": "off"},
]


def build(c: Choice, draw: Draw) -> Arguments:
    batch, channels, taps = c["batch"], c["channels"], c["taps"]
    x = draw.normal((batch, c["length"], channels), mean=0.25)
    weight = draw.normal((taps, channels), 0.5)
    match c["values"]:
        case "positive":
            x, weight = abs(x), abs(weight)
        case "sparse":
            x = draw.sparse(x)
        case "large":  # Past where exp overflows.
            x = x * 150
        case "nan":
            x = draw.inject(x, np.nan)
    dtype = "float32" if c["weight"] == "float32" else None
    is_transposed = c["weight"] == "transposed"
    return {
        "x": draw.stored(x),
        "weight": draw.stored(weight.T).T if is_transposed else draw.stored(weight, dtype),
        "bias": c["bias"] and draw.stored(draw.normal((channels,)), dtype),
        "state": c["state"] and draw.stored(draw.normal((batch, taps - 1, channels))),
        "activation": c["activation"],
    }


def with_history(x: Values, weight: Values, state: Values | None) -> Values:
    blank = np.zeros((len(x), len(weight) - 1, x.shape[2]), x.dtype)
    return np.concatenate([blank if state is None else state, x], axis=1)


def scattered(
    xp: Any, x: Values, weight: Values, bias: Any, state: Any, activation: Any, stride: int = 1
) -> tuple[Values, Values]:
    """Each input is added to the outputs that it reaches, newest tap first, onto the bias."""
    padded, length, history = with_history(x, weight, state), x.shape[1], len(weight) - 1
    y = np.zeros_like(padded) + (0 if bias is None else bias)
    for age, tap in enumerate(weight[::-1]):
        reached = y[:, age * stride :]
        reached += tap * padded[:, : reached.shape[1]]
    y = y[:, history:]
    return y / (1 + np.exp(-y)) if activation else y, padded[:, length:]


def channels_first(xp: Any, x: Values, **rest: Any) -> tuple[Values, Values]:
    if x.shape[1] != x.shape[2]:
        return causal_conv1d(xp, x, **rest)
    y, last = causal_conv1d(xp, x.mT, **rest)
    return y.mT, last


def looking_ahead(xp: Any, x: Values, weight: Values, **rest: Any) -> tuple[Values, Values]:
    ahead = len(weight) // 2
    y, _ = causal_conv1d(xp, np.pad(x, [(0, 0), (0, ahead), (0, 0)]), weight, **rest)
    return y[:, ahead:], causal_conv1d(xp, x, weight, **rest)[1]


def overflowing(xp: Any, activation: Any, **rest: Any) -> tuple[Values, Values]:
    y, last = causal_conv1d(xp, **rest)
    return y * (np.exp(y) / (1 + np.exp(y))) if activation else y, last


def state_shifted(a: Arguments) -> Arguments:
    if a["state"] is None or a["state"].size == 0:
        return a
    return a | {"state": np.concatenate([a["state"][:, 1:], a["state"][:, :1] * 0], axis=1)}


def new_state(make: Any) -> Any:
    """`results` whose state is the end of `make(y, arguments)`, which has as many rows as x."""

    def results(found: Arguments, a: Arguments) -> Arguments:
        rows, old = make(found["y"], a)
        return found | {"state": with_history(rows, a["weight"], old)[:, rows.shape[1] :]}

    return results


CORRECT = [ROUNDS_EVERY_STORE, TestKernel("scattered", forward=scattered)]
CASES = Cases(
    FACTORS,
    build,
    shrinkable=("batch",),
    cost=lambda c: c["batch"] * (c["length"] + c["taps"]) * c["channels"] * max(c["taps"] // 2, 1),
    valid=lambda c: c["taps"] > 0 and (c["values"] != "nan" or c["gradients"] == "off"),
    edges=EDGES,
    large=LARGE,
    full=[WHOLE | {"batch": 1, "length": 2051, "channels": 1536}],
    open_axes={"x": slice(2), "state": slice(1)},
    faults=[
        *faults.general_faults(CONTRACT, ["bias", "state", "activation"]),
        *faults.REDUCTION_FAULTS,
        faults.dropped_in_backward(CONTRACT, "activation"),
        Fault(
            "layout-swapped:channels-first",
            "`x` is taken as (batch, channels, length). It is (batch, length, channels).",
            forward=channels_first,
            is_convention=True,
        ),
        Fault(
            "weight-transposed",
            "The weight is taken as (channels, taps). It is (taps, channels).",
            arguments=lambda a: (
                a | {"weight": a["weight"].T} if len(set(a["weight"].shape)) == 1 else a
            ),
            is_convention=True,
        ),
        Fault(
            "taps-reversed",
            "The first tap meets the current step, as in a true convolution. The last one does.",
            arguments=lambda a: a | {"weight": a["weight"][::-1]},
        ),
        Fault(
            "taps-dilated",
            "The taps are two steps apart. They meet consecutive steps.",
            forward=lambda xp, **a: scattered(xp, **a, stride=2),
            is_convention=True,
        ),
        Fault(
            "future-seen",
            "The filter is centred on the current step. Pad on the left only.",
            forward=looking_ahead,
        ),
        Fault(
            "state-shifted",
            "The oldest row of `state` is skipped, as if it held `taps` rows. It holds taps - 1.",
            arguments=state_shifted,
            is_convention=True,
        ),
        Fault(
            "state-wrong:outputs",
            "The new state holds the last outputs. It holds the last inputs.",
            results=new_state(lambda y, a: (y, a["state"])),
        ),
        Fault(
            "state-wrong:old-rows-lost",
            "Where `x` is shorter than the state, zeros fill the rest. Keep the old state's rows.",
            results=new_state(lambda y, a: (a["x"], None)),
        ),
        Fault(
            "activation-overflow",
            "The sigmoid is exp(x) / (1 + exp(x)), which overflows to inf / inf. Use exp(-x).",
            forward=overflowing,
        ),
        Fault(
            "backward-term-wrong:last-state",
            "The gradient that arrives through the new state is dropped.",
            cotangents=lambda c: c | {"state": None},
        ),
    ],
)
