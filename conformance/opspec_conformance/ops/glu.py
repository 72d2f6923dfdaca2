from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from opspec._base.trees import Arguments
from opspec.ops.glu import ACTIVATIONS, CONTRACT, activated, glu
from opspec_conformance._cases.cases import Cases
from opspec_conformance._cases.data import Draw
from opspec_conformance._cases.factors import Choice, option
from opspec_conformance._test_kernels import faults
from opspec_conformance._test_kernels.correct import ROUNDS_EVERY_STORE
from opspec_conformance._test_kernels.kernel import Fault, TestKernel
from opspec_conformance._tolerances.formats import Values
from opspec_conformance.ops import _activations, _rows
from opspec_conformance.ops.gelu import SCALE, probability
from opspec_conformance.ops.swiglu import sigmoid

OPTIONS = ("activation", "alpha", "limit", "up_offset")
PATTERNS = ("far", "huge", "tiny", "sparse", "limits", "nan")
GPT_OSS = {"alpha": 1.702, "limit": 7.0, "up_offset": 1.0, "values": "wide"}


def build(c: Choice, draw: Draw) -> Arguments:
    gate = _activations.data(c, draw, 1e3 if draw.dtype == "float16" else 1e25)
    up = draw.normal(gate.shape, 6 if c["values"] == "wide" else 1.5, 0.3)
    match c["values"]:
        case "sparse":
            up = draw.sparse(up)
        case "nan":
            up = draw.inject(up, np.nan)
        case "limits":
            edge = c["limit"] or 1.0
            gate, up = (
                np.where(draw.chance(x.shape, 0.3), np.copysign(edge, x), x)
                for x in (gate.astype(np.float64), up)
            )
    return {"gate": draw.stored(gate), "up": draw.stored(up)} | {name: c[name] for name in OPTIONS}


# A correct kernel, which takes every activation but the sigmoid for x times a probability.


def curve(x: Values, activation: str, alpha: float) -> tuple[Values, Values]:
    """The activation and its slope."""
    near = np.clip(x, -20, 20)
    match activation:
        case "sigmoid":
            return sigmoid(x), sigmoid(x) * sigmoid(-x)
        case "relu":
            return np.maximum(x, 0), (x > 0).astype(x.dtype)
        case "silu":
            share = sigmoid(alpha * x)
            density = alpha * share * sigmoid(-alpha * x)
        case "gelu":
            share, density = probability(near, False), np.exp(-near * near / 2) * (SCALE / 2)
        case _:
            share = probability(near, True)
            density = 2 * SCALE * (1 + 0.134145 * near * near) * share * (1 - share)
    return x * share, share + x * density


def clamped(gate: Values, up: Values, limit: float | None) -> tuple[Values, Values]:
    return (gate, up) if limit is None else (np.minimum(gate, limit), np.clip(up, -limit, limit))


def by_probability(
    xp: Any, gate: Values, up: Values, limit: float | None, up_offset: float, **how: Any
) -> Values:
    gate, up = clamped(gate, up, limit)
    return curve(gate, **how)[0] * (up + up_offset)


def flat_at_the_limit(
    xp: Any,
    dy: Values,
    gate: Values,
    up: Values,
    limit: float | None,
    up_offset: float,
    masks: bool = True,
    **how: Any,
) -> Arguments:
    edge = limit if limit and masks else np.inf
    capped, clipped = clamped(gate, up, limit)
    opened, slope = curve(capped, **how)
    return {
        "gate": dy * slope * (clipped + up_offset) * (gate < edge),
        "up": dy * opened * (abs(up) < edge),
    }


# Faults


def instead_of(activation: str, other: str) -> Callable[[Arguments], Arguments]:
    return lambda a: a | {"activation": other} if a["activation"] == activation else a


def limited_by(formula: Callable[..., Values]) -> Any:
    """`formula(activate, gate, up, limit, offset)` serves the calls that have a limit."""

    def forward(xp: Any, gate: Values, up: Values, **options: Any) -> Values:
        if options["limit"] is None:
            return glu(xp, gate, up, **options)
        activate = partial(activated, xp, activation=options["activation"], alpha=options["alpha"])
        return formula(activate, gate, up, options["limit"], options["up_offset"])

    return forward


def halves_as_alternating(a: Arguments) -> Arguments:
    joined = np.concat([a["gate"], a["up"]], axis=-1)
    return a | {"gate": joined[..., ::2], "up": joined[..., 1::2]}


def alternating_as_halves(a: Arguments) -> Arguments:
    *leading, width = a["gate"].shape
    joined = np.stack([a["gate"], a["up"]], axis=-1).reshape(*leading, 2 * width)
    return a | {"gate": joined[..., :width], "up": joined[..., width:]}


def of_channels(rearrange: Callable[[Arguments], Arguments]) -> Callable[[Arguments], Arguments]:
    return lambda a: rearrange(a) if a["gate"].ndim else a


def overflowing(xp: Any, gate: Values, up: Values, **options: Any) -> Values:
    y = glu(xp, gate, up, **options)
    power = np.exp(options["alpha"] * clamped(gate, up, options["limit"])[0])
    return y + 0 * power if options["activation"] in ("silu", "sigmoid") else y


CORRECT = [
    ROUNDS_EVERY_STORE,
    TestKernel("by-probability", forward=by_probability, gradient=flat_at_the_limit),
]
FAULTS = [
    *faults.general_faults(CONTRACT, OPTIONS),
    *(faults.dropped_in_backward(CONTRACT, name) for name in ("alpha", "up_offset")),
    Fault(
        "variant-swapped:operands",
        "The operands are exchanged, as in PyTorch's glu, which gates with the second half.",
        arguments=lambda a: a | {"gate": a["up"], "up": a["gate"]},
        is_convention=True,
    ),
    Fault(
        "variant-swapped:alternating",
        "`gate` and `up` are joined as halves, and read as alternating channels, as in gpt-oss.",
        arguments=of_channels(halves_as_alternating),
        is_convention=True,
    ),
    Fault(
        "variant-swapped:halves",
        "`gate` and `up` are joined as alternating channels, and read as halves, as in FlashInfer.",
        arguments=of_channels(alternating_as_halves),
        is_convention=True,
    ),
    Fault(
        "variant-swapped:tanh",
        'This is the tanh approximation, where "gelu" asks for the exact erf form.',
        arguments=instead_of("gelu", "gelu_tanh"),
        is_convention=True,
    ),
    Fault(
        "variant-swapped:erf",
        'This is the exact erf form, where "gelu_tanh" asks for the approximation.',
        arguments=instead_of("gelu_tanh", "gelu"),
        is_convention=True,
    ),
    Fault(
        "limit-misplaced:gate-below",
        "`gate` is limited from below too. Only `up` is.",
        forward=limited_by(lambda f, g, u, n, o: f(g.clip(-n, n)) * (u.clip(-n, n) + o)),
    ),
    Fault(
        "limit-misplaced:up-above",
        "`up` is limited from above only. Clip it on both sides.",
        forward=limited_by(lambda f, g, u, n, o: f(g.clip(None, n)) * (u.clip(None, n) + o)),
    ),
    Fault(
        "limit-misplaced:after-activation",
        "`limit` is applied to the activation's result. It applies to `gate` before it.",
        forward=limited_by(lambda f, g, u, n, o: f(g).clip(None, n) * (u.clip(-n, n) + o)),
    ),
    Fault(
        "limit-misplaced:after-offset",
        "`up_offset` is added before `up` is clipped. Clip first.",
        forward=limited_by(lambda f, g, u, n, o: f(g.clip(None, n)) * (u + o).clip(-n, n)),
    ),
    Fault(
        "constant-factor:alpha",
        "This is silu(alpha * gate). `alpha` belongs inside the sigmoid only.",
        results=lambda r, a: {"y": r["y"] * a["alpha"]},
    ),
    Fault(
        "activation-overflow",
        "The sigmoid is exp(x) / (1 + exp(x)), which overflows to inf / inf. Use exp(-x).",
        forward=overflowing,
    ),
    Fault(
        "backward-term-wrong:limited",
        "A limited element has a gradient. It must be zero.",
        gradient=partial(flat_at_the_limit, masks=False),
    ),
]
CASES = Cases(
    {
        **_rows.FEWER,
        "values": option("normal", "wide", alone=PATTERNS),
        "activation": option(*ACTIVATIONS),
        "alpha": option(1.0, 1.702, alone=(0.5, 2)),
        "limit": option(None, 1.5, alone=(7.0, 0.3, 2)),
        "up_offset": option(0.0, 1.0, alone=(-0.3, 1)),
    },
    build,
    cost=_rows.cost,
    valid=lambda c: _rows.valid(c, 0) and (c["alpha"] == 1 or c["activation"] == "silu"),
    edges=[
        *_rows.EDGES,
        {"rank": 0, "limit": 1.5},
        GPT_OSS,
        GPT_OSS | {"values": "limits"},
        GPT_OSS | {"values": "nan"},
        *({"activation": name, "values": v} for name in ACTIVATIONS for v in ("normal", "far")),
        {"activation": "relu", "values": "sparse"},
        {"activation": "relu", "values": "nan"},
    ],
    large=[
        *({"activation": name, "values": v} for name in ACTIVATIONS for v in ("huge", "nan")),
        GPT_OSS | {"rows": 23, "width": 2880},
    ],
    full=_rows.FULL,
    shrinkable=("rows",),
    open_axes=dict.fromkeys(["gate", "up"], slice(None)),
    faults=FAULTS,
)
