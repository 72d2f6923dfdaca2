import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from opspec._base.trees import Arguments
from opspec.ops.gated_delta_rule import CONTRACT, EPS, gated_delta_rule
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
    "key_heads": _recurrences.GROUPS,
    "ratio": _recurrences.RATIO,
    "depth": size(8, 5, 16, 32, alone=(1, 2, 64, 96, 128), longest=0),
    "value_depth": size(6, SAME, 3, 16, alone=(1, 64, 129), follows="depth", longest=0),
    "log_decay": option("mild", "none", "weak", "strong", alone=("constant", "resets")),
    "decays": option("head", "row"),
    "keys": option("random", alone=("repeated", "few", "short")),
    "beta": option("uniform", "small", alone=("ones", "up_to_two", "sparse")),
    "gates": option("float32", "own"),
    "state": option(None, "normal"),
    "scale": option(None, 0.3, alone=(1.0, -2.0)),
    "normalize": option(False, True),
}
SMALL: Choice = {"batch": 1, "key_heads": 1}
EDGES: list[Choice] = [
    *({"length": length, "state": "normal"} for length in (0, 1)),
    {"batch": 0},
    {"value_depth": SAME, "state": "normal"},
    {"ratio": 2},
    {"keys": "short", "normalize": True},
    {"decays": "row", "state": "normal"},
    {"log_decay": "strong"},
    {"beta": "up_to_two"},
    SMALL | {"length": 130, "keys": "repeated", "log_decay": "none", "state": "normal"},
]
WEAK: Choice = SMALL | {"log_decay": "weak", "beta": "small"}
LARGE: list[Choice] = [
    WEAK | _recurrences.LONG,
    WEAK | {"length": 1025, "state": "normal"},
    SMALL | {"length": 1024, "log_decay": "none", "normalize": True, "gradients": "off"},
    SMALL | {"length": 130, "depth": 128, "value_depth": SAME, "ratio": 2, "normalize": True},
    {"length": 1, "depth": 128, "value_depth": SAME, "state": "normal", "gradients": "off"},
    {"batch": 3, "key_heads": 23, "length": 33, "depth": 32, "gradients": "off"},
    SMALL | {"length": 2, "depth": 2049, "state": "normal"},
    {"value_depth": SAME},
    {"ratio": 3, "length": 2},
    {"keys": "short", "normalize": True, "state": "normal", "length": 2},
]
FULL: list[Choice] = [
    SMALL | {"length": 16385, "log_decay": "none", "normalize": True},
    WEAK | {"length": 4096, "decays": "row", "state": "normal"},
    {"batch": 1, "length": 1031, "ratio": 2, "depth": 128, "value_depth": SAME, "normalize": True},
]


def directions(c: Choice, draw: Draw, kind: str) -> Values:
    """Of unit length, which keeps the recurrence stable, unless the operator will see to that."""
    x = draw.normal((c["batch"], c["length"], c["key_heads"], c["depth"]), mean=0.25)
    if kind in ("repeated", "few") and c["length"]:
        x = x[
            :, draw.rng.integers(min(1 if kind == "repeated" else 3, c["length"]), size=x.shape[1])
        ]
    if not c["normalize"] or kind == "short":
        x = x / np.linalg.norm(x, axis=-1, keepdims=True)
    return draw.stored(x * 3e-3 if kind == "short" else x)


def log_decays(kind: str, shape: tuple[int, ...], draw: Draw) -> Values:
    sizes = np.exp(draw.normal(shape, 0.3 if kind == "weak" else 1.0))
    if kind == "resets":  # Running sums then dwarf the decays between.
        return -np.where(draw.placed(draw.chance(shape, 0.1), axis=1), 300.0, 0.02 * sizes)
    if kind == "constant":
        return np.full(shape, -0.01)
    return sizes * {"mild": -0.05, "none": 0.0, "weak": -1e-4, "strong": -8.0}[kind]


def build(c: Choice, draw: Draw) -> Arguments:
    batch, heads = c["batch"], c["key_heads"] * c["ratio"]
    steps = batch, c["length"], heads
    q = directions(c, draw, "short" if c["keys"] == "short" else "random")
    k, v = directions(c, draw, c["keys"]), draw.normal((*steps, c["value_depth"]), mean=0.25)
    decays = log_decays(c["log_decay"], steps + (c["depth"],) * (c["decays"] == "row"), draw)
    beta = draw.rng.random(steps) * {"small": 2e-3, "up_to_two": 1.9}.get(c["beta"], 1.0)
    if c["beta"] in ("ones", "sparse"):
        beta = np.ones(steps) if c["beta"] == "ones" else draw.sparse(beta)
    dtype = "float32" if c["gates"] == "float32" else None
    return {
        "q": q,
        "k": k,
        "v": draw.stored(v),
        "log_decay": draw.stored(decays, dtype),
        "beta": draw.stored(beta, dtype),
        "state": _recurrences.first_state(c, draw, (batch, heads, c["depth"], c["value_depth"])),
        "scale": c["scale"],
        "normalize": c["normalize"],
    }


def reciprocal_norm(x: Values, eps: float = EPS) -> Values:
    return 1 / np.sqrt(np.sum(x * x, axis=-1, keepdims=True) + eps)


def scale_of(a: Arguments) -> float:
    return a["q"].shape[3] ** -0.5 if a["scale"] is None else a["scale"]


def steps_of(a: Arguments, rounded: Callable[[Values], Values] = np.asarray) -> Steps:
    """Without the scale."""
    q, k = (rounded(x * reciprocal_norm(x)) if a["normalize"] else x for x in (a["q"], a["k"]))
    log_decay = a["log_decay"] if a["log_decay"].ndim == 4 else a["log_decay"][..., None]
    return _recurrences.steps_of(q, k, a["v"], log_decay, a["beta"][..., None], a["state"])


def by(algorithm: Algorithm, rounds: bool = False) -> Callable[..., Any]:
    def forward(xp: Any, **a: Any) -> tuple[Values, Values]:
        y, last = algorithm(xp, steps_of(a, xp.narrow if rounds else np.asarray))
        return y * scale_of(a), last

    return forward


def gradient_by_steps(xp: Any, cotangent: tuple[Values, Any], **a: Any) -> Arguments:
    found = _recurrences.back_through_steps(steps_of(a), cotangent[0] * scale_of(a), cotangent[1])
    gradients = found._asdict()
    for name in ("q", "k"):
        x, dx = a[name], _recurrences.of_groups(gradients[name], a[name])
        if a["normalize"]:
            dx = (
                dx * reciprocal_norm(x)
                - x * np.sum(dx * x, -1)[..., None] * reciprocal_norm(x) ** 3
            )
        gradients[name] = dx
    return gradients | {n: gradients[n].reshape(a[n].shape) for n in ("log_decay", "beta")}


def with_factor(xp: Any, log_decay: Values, **a: Any) -> tuple[Values, Values]:
    steps = steps_of(a | {"log_decay": log_decay})
    state, outputs = steps.state.copy(), []
    for q, k, v, factor, beta in steps.cut(1):
        state = state * factor.mT
        state = state + k.mT * (beta * (v - k @ state))
        outputs.append(q @ state)
    return steps.joined(outputs, steps.v) * scale_of(a), state


def with_eps(eps: float) -> Fault:
    def forward(xp: Any, q: Values, k: Values, normalize: bool, **a: Any) -> tuple[Values, Values]:
        q, k = (x * reciprocal_norm(x, eps) if normalize else x for x in (q, k))
        return gated_delta_rule(xp, q, k, **a)

    mistake = f"`normalize` adds {eps:g} to the sum of squares. It must add 1e-06."
    return Fault("eps-wrong", mistake, forward=forward, is_convention=True)


def uncorrected(xp: Any, s: Steps) -> tuple[Values, Values]:
    return step_by_step(xp, s._replace(v=s.v * s.beta, beta=None))


CORRECT = [
    ROUNDS_EVERY_STORE,
    TestKernel("step-loop", forward=by(step_by_step), gradient=gradient_by_steps),
    TestKernel("chunks-of-64", forward=by(partial(in_chunks, count=64), rounds=True)),
    TestKernel("chunks-of-16", forward=by(partial(in_chunks, count=16), rounds=True)),
]
CASES = Cases(
    FACTORS,
    build,
    shrinkable=("batch", "key_heads"),
    cost=lambda c: (
        _recurrences.cost(c, c["key_heads"] * c["ratio"], c["depth"], c["value_depth"])
        * (3 if c["decays"] == "row" else 1)
        + (c["length"] > 64) * c["batch"] * c["key_heads"] * c["ratio"] * c["depth"] ** 2
    ),
    valid=lambda c: min(c["key_heads"], c["ratio"], c["depth"], c["value_depth"]) > 0,
    edges=EDGES,
    large=LARGE,
    full=FULL,
    open_axes=dict.fromkeys(["q", "k", "v", "log_decay", "beta"], slice(2)) | {"state": slice(1)},
    narrowing='sizes={"depth": [64, 128], "value_depth": [64, 128]}, fixed={"decays": "head"}',
    faults=[
        *_recurrences.shared_faults(CONTRACT, by, ["scale", "normalize"], ("q", "k"), ("K", "V")),
        Fault(
            "decay-form:factor",
            "`log_decay` is taken as the factor itself. It is the factor's logarithm.",
            forward=with_factor,
            is_convention=True,
        ),
        Fault(
            "decay-form:raw",
            "`log_decay` is taken as a raw parameter, and goes through -softplus. Use it as is.",
            forward=lambda xp, log_decay, **a: gated_delta_rule(
                xp, log_decay=-np.logaddexp(0, log_decay), **a
            ),
            is_convention=True,
        ),
        Fault(
            "decay-form:base-2",
            "The decay is exp2(log_decay). Multiply by log2(e) first.",
            forward=lambda xp, log_decay, **a: gated_delta_rule(
                xp, log_decay=log_decay * math.log(2), **a
            ),
        ),
        replace(with_eps(1e-5), siblings=(with_eps(1e-12),)),
        Fault(
            "step-order:decay-late",
            "The correction reads the state before its decay. The decay comes first.",
            forward=by(partial(step_by_step, mistake="late-decay")),
        ),
        Fault(
            "beta-limited",
            "`beta` is held at or below 1. It may reach 2, which gives negative eigenvalues.",
            arguments=lambda a: a | {"beta": a["beta"].clip(None, 1).astype(a["beta"].dtype)},
        ),
        Fault(
            "correction-missing",
            "This is plain linear attention: u = beta * v. Subtract k @ S from v first.",
            forward=by(uncorrected),
        ),
        Fault(
            "scale-wrong:value-depth",
            "The default scale is 1 / sqrt(V). It is 1 / sqrt(K).",
            arguments=lambda a: a | {"scale": a["v"].shape[3] ** -0.5} if a["scale"] is None else a,
        ),
    ],
)
