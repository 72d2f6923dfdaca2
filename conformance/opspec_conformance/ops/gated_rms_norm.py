from functools import partial
from typing import Any

import numpy as np

from opspec._base.trees import Arguments
from opspec.ops.gated_rms_norm import CONTRACT, gated_rms_norm, in_groups
from opspec_conformance._cases.data import Draw
from opspec_conformance._cases.factors import Choice, option
from opspec_conformance._test_kernels import faults
from opspec_conformance._test_kernels.correct import PLAIN_LOOPS, ROUNDS_EVERY_STORE
from opspec_conformance._test_kernels.kernel import Fault, TestKernel
from opspec_conformance._tolerances.formats import Values
from opspec_conformance.ops import _norms
from opspec_conformance.ops.glu import curve


def build(c: Choice, draw: Draw) -> Arguments:
    x = _norms.data(c, draw)
    gate = draw.normal(x.shape, 2, 0.3)
    if c["gate"] == "far":  # The exponential overflows either way, but no product with x does.
        highest = 10 if c["values"] in ("large", "outlier") else 100
        gate = np.where(draw.chance(x.shape, 0.3), np.where(gate > 0, highest, -100), gate)
    if c["values"] == "nan":
        gate = draw.inject(gate, np.nan)
    options = {name: c[name] for name in ("eps", "group_size", "gate_first", "activation")}
    weight = _norms.vector(c["weight"], c, draw)
    return {"x": x, "gate": draw.stored(gate), "weight": weight, **options}


def valid(c: Choice) -> bool:
    may_vanish = c["gate_first"] and c["gate"] == "far"
    return c["width"] % (c["group_size"] or 1) == 0 and (c["eps"] > 1e-7 or not may_vanish)


# A correct kernel, which scales each channel once, by a factor from its group's dot product.


def group_means(xp: Any, a: Values, b: Values, size: int | None) -> Values:
    runs = in_groups(xp, a, size)
    means = np.vecdot(runs, in_groups(xp, b, size))[..., None] / max(runs.shape[-1], 1)
    return np.broadcast_to(means, runs.shape).reshape(a.shape)


def one_factor(
    xp: Any, x: Values, gate: Values, weight: Any, eps: float, group_size: Any, **how: Any
) -> Values:
    gated = x * curve(gate, how["activation"], 1.0)[0]
    inner = gated if how["gate_first"] else x
    inverse = 1 / np.sqrt(group_means(xp, inner, inner, group_size) + eps)
    return gated * (inverse if weight is None else inverse * weight)


def one_factor_gradient(
    xp: Any,
    dy: Values,
    x: Values,
    gate: Values,
    weight: Any,
    eps: float,
    group_size: Any,
    projects: bool = True,
    **how: Any,
) -> Arguments:
    opened, slope = curve(gate, how["activation"], 1.0)
    inner = x * opened if how["gate_first"] else x
    inverse = 1 / np.sqrt(group_means(xp, inner, inner, group_size) + eps)
    scaled, dscaled = x * opened * inverse, dy if weight is None else dy * weight
    back = inner * inverse * group_means(xp, dscaled, scaled, group_size) * projects
    dgated = inverse * (dscaled - back if how["gate_first"] else dscaled)
    return {
        "x": dgated * opened - (0 if how["gate_first"] else inverse * back),
        "gate": dgated * x * slope,
        "weight": (dy * scaled).sum(tuple(range(x.ndim - 1))),
    }


# Faults


def strided_groups(xp: Any, x: Values, gate: Values, weight: Any, **options: Any) -> Values:
    width = x.shape[-1]
    order = np.arange(width).reshape(options["group_size"] or 1, -1).T.ravel()
    weight = None if weight is None else weight[order]
    y = gated_rms_norm(xp, x[..., order], gate[..., order], weight, **options)
    return y[..., np.argsort(order)]


def size_as_count(a: Arguments) -> Arguments:
    return a | {"group_size": a["group_size"] and max(a["x"].shape[-1] // a["group_size"], 1)}


def first_groups_weight(a: Arguments) -> Arguments:
    weight = a["weight"]
    return (
        a if weight is None else a | {"weight": np.resize(weight[: a["group_size"]], len(weight))}
    )


CORRECT = [
    ROUNDS_EVERY_STORE,
    PLAIN_LOOPS,
    TestKernel("one-factor", forward=one_factor, gradient=one_factor_gradient),
]
FAULTS = [
    *faults.general_faults(CONTRACT, ["weight", "eps", "group_size", "activation"]),
    *_norms.deviation_faults(CONTRACT),
    _norms.padding_counted(partial(_norms.with_padded_mean, CONTRACT)),
    _norms.projection_lost(partial(one_factor_gradient, projects=False)),
    *(faults.dropped_in_backward(CONTRACT, name) for name in ("group_size", "gate_first")),
    Fault(
        "gate-misplaced:last",
        "The gate always comes after the norm, as in Qwen3-Next.",
        arguments=lambda a: a | {"gate_first": False},
        fixed={"gate_first": False},
        is_convention=True,
    ),
    Fault(
        "gate-misplaced:first",
        "The gate always comes before the norm, as in Mamba-2.",
        arguments=lambda a: a | {"gate_first": True},
        fixed={"gate_first": True},
        is_convention=True,
    ),
    Fault(
        "gate-misplaced:inverted",
        "`gate_first` has the opposite sense, as flash-linear-attention's norm_before_gate does.",
        arguments=lambda a: a | {"gate_first": not a["gate_first"]},
        is_convention=True,
    ),
    Fault(
        "groups-wrong:strided",
        "A group takes every n-th channel. It is a run of neighbours.",
        forward=strided_groups,
    ),
    Fault(
        "groups-wrong:count",
        "`group_size` is taken for the number of groups. It is the number of channels in one.",
        arguments=size_as_count,
    ),
    Fault(
        "groups-wrong:weight",
        "Every group uses the first one's part of `weight`. Offset it by the group's start.",
        forward=lambda xp, **a: gated_rms_norm(xp, **first_groups_weight(a)),
    ),
]
GROUPED = {"group_size": 16, "weight": "normal"}
CASES = _norms.fused_cases(
    {
        "gate": option("normal", alone=["far"]),
        # The lengths that are crossed with options are seldom multiples of it.
        "group_size": option(None, 16, 3, alone=(1, 48), crossed=()),
        "gate_first": option(False, True),
        "activation": option("silu", "sigmoid"),
    },
    build,
    "gate",
    edges=[
        *(
            choice | {"gate_first": first}
            for choice in (GROUPED, GROUPED | {"values": "nan"}, {"gate": "far"})
            for first in (False, True)
        ),
        GROUPED | {"rows": 0},
        {"activation": "sigmoid"},
    ],
    large=[
        {"rows": 9, "width": 8192, "group_size": 1024, "gate_first": True},
        {"rows": 1, "width": 4104, "group_size": 513},
        {"rows": 259, "width": 18, "group_size": 3, "gate_first": True},
    ],
    faults=FAULTS,
    allows=valid,
)
