from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from opspec._base.trees import Arguments
from opspec.ops.selective_scan import CONTRACT, selective_scan
from opspec_conformance._cases.cases import Cases
from opspec_conformance._cases.data import Draw
from opspec_conformance._cases.factors import SAME, Choice, option, size
from opspec_conformance._test_kernels.correct import ROUNDS_EVERY_STORE
from opspec_conformance._test_kernels.kernel import Fault, TestKernel
from opspec_conformance._tolerances.formats import Values
from opspec_conformance.ops import _recurrences
from opspec_conformance.ops._recurrences import Algorithm, Steps, in_chunks, step_by_step

FACTORS = {
    "batch": _recurrences.BATCH,
    "length": _recurrences.LENGTH,
    "groups": _recurrences.GROUPS,
    "ratio": _recurrences.RATIO,
    "width": size(6, 1, 3, 16, alone=(2, 64, 129), longest=0),
    "columns": size(8, SAME, 5, 16, alone=(1, 64, 128), follows="width", longest=0),
    "dt": option("spread", "weak", "strong", alone=("constant", "resets", "sparse")),
    "a": option("head", "column", alone=("zeros",)),
    "parameters": option("float32", "own"),
    "d": option(None, "normal"),
    "dt_bias": option(None, "normal"),
    "softplus": option(False, True),
    "gate": option(None, "normal", alone=("large",)),
    "state": option(None, "normal"),
}
SMALL: Choice = {"batch": 1, "groups": 1}
MAMBA: Choice = {"a": "column", "width": 1}
WHOLE: Choice = dict.fromkeys(["d", "dt_bias", "gate", "state"], "normal") | {"softplus": True}
EDGES: list[Choice] = [
    *(WHOLE | {"length": length} for length in (0, 1)),
    {"batch": 0},
    {"columns": SAME, "state": "normal"},
    {"ratio": 2},
    {"dt": "resets", "softplus": True, "gate": "large"},
    MAMBA | WHOLE | {"groups": 1, "ratio": 5},
    SMALL | {"length": 130, "dt": "strong", "state": "normal"},
]
LARGE: list[Choice] = [
    SMALL | _recurrences.LONG | {"dt": "weak"},
    SMALL | _recurrences.LONG | MAMBA | {"dt": "weak", "ratio": 3},
    SMALL | {"length": 1025, "dt": "weak", "state": "normal"},
    MAMBA | WHOLE | {"length": 0},
    MAMBA | WHOLE | {"groups": 1, "ratio": 70, "length": 33, "columns": 16},
    SMALL | WHOLE | {"length": 260, "width": 64, "columns": 128, "ratio": 2, "gradients": "off"},
    WHOLE | {"length": 1, "width": 64, "columns": 128, "gradients": "off"},
    {"batch": 3, "groups": 23, "length": 33, "width": 32, "gradients": "off"},
    SMALL | {"length": 2, "columns": 2049, "state": "normal"},
    {"columns": SAME},
    {"ratio": 3, "length": 2},
    {"ratio": 2, "length": 4},
    SMALL | {"length": 0},
    MAMBA | {"upstream": "first"},
]
FULL: list[Choice] = [
    SMALL | {"length": 16385, "dt": "weak", "state": "normal"},
    MAMBA | WHOLE | SMALL | {"length": 2051, "ratio": 40, "columns": 16},
    WHOLE | {"batch": 1, "length": 1031, "ratio": 4, "width": 64, "columns": 128},
]


def step_sizes(kind: str, shape: tuple[int, ...], draw: Draw) -> Values:
    sizes = np.exp(draw.normal(shape, {"weak": 0.3, "strong": 1.0}.get(kind, 2.0)))
    if kind == "resets":  # Running sums then dwarf the steps between, and exp(step) overflows.
        return np.where(draw.placed(draw.chance(shape, 0.1), axis=1), 120.0, 0.02)
    if kind == "constant":
        return np.full(shape, 0.01)
    sizes = np.minimum(sizes * {"weak": 1e-4, "strong": 2.0}.get(kind, 0.02), 20)
    return draw.sparse(sizes) if kind == "sparse" else sizes


def build(c: Choice, draw: Draw) -> Arguments:
    batch, heads, width, columns = c["batch"], c["groups"] * c["ratio"], c["width"], c["columns"]
    steps = batch, c["length"], heads
    x = draw.normal((*steps, width), mean=0.25)
    b, read = (draw.normal((*steps[:2], c["groups"], columns), 0.5, 0.1) for _ in range(2))
    a = -np.exp(draw.normal((heads, columns) if c["a"] == "column" else (heads,), 0.5))
    dt = step_sizes(c["dt"], steps, draw)
    if c["softplus"]:
        dt, bias = np.log(np.expm1(np.maximum(dt, 1e-20))), draw.normal((heads,), 0.5)
    else:  # No step may be negative.
        bias = abs(draw.normal((heads,), 3e-5 if c["dt"] == "weak" else 0.03))
    gate = draw.normal(x.shape, 60.0 if c["gate"] == "large" else 1.0)
    parameter = partial(draw.stored, dtype="float32" if c["parameters"] == "float32" else None)
    return {
        "x": draw.stored(x),
        "dt": parameter(dt),
        "a": parameter(a * (c["a"] != "zeros")),
        "b": draw.stored(b),
        "c": draw.stored(read),
        # Positive, since a case may pass it as `dt_bias` too.
        "d": c["d"] and parameter(abs(draw.normal((heads,), 0.3))),
        "dt_bias": c["dt_bias"] and parameter(bias),
        "softplus": c["softplus"],
        "gate": c["gate"] and draw.stored(gate),
        "state": _recurrences.first_state(c, draw, (batch, heads, width, columns)),
    }


def valid(c: Choice) -> bool:
    has_sizes = min(c["groups"], c["ratio"], c["width"], c["columns"]) > 0
    return has_sizes and (c["a"] != "column" or c["width"] == 1)


def cost(c: Choice) -> int:
    heads = c["groups"] * c["ratio"]
    if c["a"] == "column":
        return c["batch"] * (c["length"] + 1) * heads * c["columns"] * 2
    return _recurrences.cost(c, heads, c["columns"], c["width"])


def sigmoid(x: Values) -> Values:
    return 1 / (1 + np.exp(-x))


def raw_step(a: Arguments) -> Values:
    return a["dt"] if a["dt_bias"] is None else a["dt"] + a["dt_bias"]


def step_of(a: Arguments) -> Values:
    raw = raw_step(a)
    return np.where(raw > 20, raw, np.log(1 + np.exp(raw))) if a["softplus"] else raw


def rates(a: Arguments) -> Values:
    return a["a"] if a["a"].ndim == 2 else a["a"][:, None]


def steps_of(a: Arguments) -> Steps:
    step, state = step_of(a)[..., None], None if a["state"] is None else a["state"].mT
    return _recurrences.steps_of(a["c"], a["b"], step * a["x"], step * rates(a), None, state)


def ungated(xp: Any, algorithm: Algorithm, a: Arguments) -> tuple[Values, Values]:
    y, last = algorithm(xp, steps_of(a))
    return y if a["d"] is None else y + a["d"][:, None] * a["x"], last.mT


def by(algorithm: Algorithm) -> Callable[..., Any]:
    def forward(xp: Any, **a: Any) -> tuple[Values, Values]:
        y, last = ungated(xp, algorithm, a)
        return y if a["gate"] is None else y * a["gate"] * sigmoid(a["gate"]), last

    return forward


def gradient_by_steps(xp: Any, cotangent: tuple[Values, Any], **a: Any) -> Arguments:
    (dy, dlast), x, gate, gradients = cotangent, a["x"], a["gate"], {}
    if gate is not None:
        slope = sigmoid(gate) * (1 + gate * sigmoid(-gate))
        gradients["gate"] = dy * ungated(xp, step_by_step, a)[0] * slope
        dy = dy * gate * sigmoid(gate)
    found = _recurrences.back_through_steps(steps_of(a), dy, None if dlast is None else dlast.mT)
    step = step_of(a)[..., None]
    ddt = np.sum(found.v * x, -1) + np.sum(found.log_decay * rates(a), -1)
    ddt = ddt * sigmoid(raw_step(a)) if a["softplus"] else ddt
    return gradients | {
        "x": found.v * step + (0 if a["d"] is None else dy * a["d"][:, None]),
        "dt": ddt,
        "a": np.sum(found.log_decay * step, (0, 1)).reshape(a["a"].shape),
        "b": _recurrences.of_groups(found.k, a["b"]),
        "c": _recurrences.of_groups(found.q, a["c"]),
        "d": np.sum(dy * x, (0, 1, 3)),
        "dt_bias": np.sum(ddt, (0, 1)),
        "state": found.state.mT,
    }


def with_step(step: Callable[[Arguments], Values]) -> Callable[..., Any]:
    def forward(xp: Any, **a: Any) -> tuple[Values, Values]:
        a |= {"dt": step(a), "dt_bias": None, "softplus": False}
        return selective_scan(xp, **a)

    return forward


def limited(low: float, high: float) -> Fault:
    return Fault(
        "step-limited",
        f"The step is held between {low:g} and {high:g}. It has no limits: clamp `dt` beforehand.",
        forward=with_step(lambda a: np.clip(step_of(a), low, high)),
        is_convention=True,
    )


def bias_last(a: Arguments) -> Values:
    return step_of(a | {"dt_bias": None}) + (0 if a["dt_bias"] is None else a["dt_bias"])


def skip_ungated(xp: Any, d: Values | None, **a: Any) -> tuple[Values, Values]:
    y, last = selective_scan(xp, **a)
    return y if d is None else y + d[:, None] * a["x"], last


LIMITS = ((1e-3, 0.1), (1e-3, 100.0), (1e-4, np.inf), (0.0, 0.1), (0.0, 100.0))
CORRECT = [
    ROUNDS_EVERY_STORE,
    TestKernel("step-loop", forward=by(step_by_step), gradient=gradient_by_steps),
    TestKernel("chunks-of-256", forward=by(partial(in_chunks, count=256))),
    TestKernel("chunks-of-16", forward=by(partial(in_chunks, count=16))),
]
CASES = Cases(
    FACTORS,
    build,
    shrinkable=("batch", "groups"),
    cost=cost,
    valid=valid,
    edges=EDGES,
    large=LARGE,
    full=FULL,
    open_axes=dict.fromkeys(["x", "dt", "b", "c", "gate"], slice(2)) | {"state": slice(1)},
    narrowing='sizes={"width": [64], "columns": [64, 128]}, fixed={"a": "head"}',
    faults=[
        *_recurrences.shared_faults(
            CONTRACT, by, ["d", "dt_bias", "softplus", "gate"], ("b", "c"), ("P", "N")
        ),
        Fault(
            "decay-form:logarithm",
            "`a` is taken as log(-a), and goes through -exp. It is used as it is.",
            forward=lambda xp, a, **rest: selective_scan(xp, a=-np.exp(a), **rest),
            is_convention=True,
        ),
        replace(limited(1e-3, np.inf), siblings=tuple(limited(*each) for each in LIMITS)),
        Fault(
            "softplus-always",
            "The step goes through softplus although `softplus` is False.",
            arguments=lambda a: a | {"softplus": True},
            fixed={"softplus": True},
            is_convention=True,
        ),
        Fault(
            "activation-overflow",
            "The softplus is log(1 + exp(step)), which overflows. Pass a large step through.",
            forward=with_step(
                lambda a: np.log1p(np.exp(raw_step(a))) if a["softplus"] else raw_step(a)
            ),
        ),
        Fault(
            "step-order:bias-late",
            "`dt_bias` is added after the softplus. It is added before.",
            forward=with_step(bias_last),
        ),
        Fault(
            "step-order:skip-ungated",
            "d * x is added after the gate. The gate multiplies it too.",
            forward=skip_ungated,
        ),
    ],
)
