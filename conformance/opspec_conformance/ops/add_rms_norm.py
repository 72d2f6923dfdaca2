from functools import partial
from typing import Any

import numpy as np

from opspec._base.trees import Arguments
from opspec.ops.add_rms_norm import CONTRACT, gradient
from opspec.ops.rms_norm import rms_norm
from opspec_conformance._cases.data import Draw
from opspec_conformance._cases.factors import Choice, option
from opspec_conformance._test_kernels import faults
from opspec_conformance._test_kernels.correct import PLAIN_LOOPS, ROUNDS_EVERY_STORE
from opspec_conformance._test_kernels.kernel import Fault, TestKernel
from opspec_conformance._tolerances.formats import Values
from opspec_conformance.ops import _norms
from opspec_conformance.ops.rms_norm import by_length


def build(c: Choice, draw: Draw) -> Arguments:
    x, residual = _norms.data(c, draw), _norms.data(c, draw).astype(np.float64)
    match c["residual"]:
        case "float32":  # With digits that the dtype of x lacks.
            residual = residual * draw.normal(x.shape, 0.01, 1)
        case "dominant":  # As deep in a model, where most digits of x are lost in the sum.
            residual = residual * (1 if c["values"] in ("large", "outlier") else 200)
        case "cancelling":
            residual = residual / 16 - x.astype(np.float64)
    return {
        "x": x,
        "residual": draw.stored(residual, "float32" if c["residual"] == "float32" else None),
        "weight": _norms.vector(c["weight"], c, draw),
        "eps": c["eps"],
        "offset": c["offset"],
    }


def unrounded_sum(xp: Any, x: Values, residual: Values, **rest: Any) -> tuple[Values, Values]:
    return by_length(xp, x + residual, **rest), x + residual


def by_reciprocal(
    xp: Any,
    cotangents: tuple[Values, Values | None],
    x: Values,
    residual: Values,
    weight: Values | None,
    eps: float,
    offset: float,
    projects: bool = True,
) -> Arguments:
    """From the saved sum, which is rounded, and the reciprocal deviation of the unrounded one."""
    (dy, dtotal), width, total = cotangents, max(x.shape[-1], 1), x + residual
    inverse = 1 / np.sqrt(np.vecdot(total, total)[..., None] / width + eps)
    normal = xp.narrow(total) * inverse
    dnormal = dy if weight is None else dy * (weight + offset)
    along = np.vecdot(dnormal, normal)[..., None] / width * projects
    dsum = inverse * (dnormal - along * normal) + (0 if dtotal is None else dtotal)
    return {"x": dsum, "residual": dsum, "weight": (dy * normal).sum(tuple(range(x.ndim - 1)))}


def without_dtotal(*names: str) -> Any:
    def faulty(xp: Any, cotangents: Any, **arguments: Any) -> Arguments:
        partly = gradient(xp, (cotangents[0], None), **arguments)
        return gradient(xp, cotangents, **arguments) | {name: partly[name] for name in names}

    return faulty


CORRECT = [
    ROUNDS_EVERY_STORE,
    PLAIN_LOOPS,
    TestKernel("unrounded-sum", forward=unrounded_sum, gradient=by_reciprocal),
]
FAULTS = [
    *faults.general_faults(CONTRACT, list(CONTRACT.defaults)),
    *_norms.deviation_faults(CONTRACT),
    _norms.padding_counted(partial(_norms.with_padded_mean, CONTRACT)),
    _norms.projection_lost(partial(by_reciprocal, projects=False)),
    faults.dropped_in_backward(CONTRACT, "offset"),
    Fault(
        "variant-swapped:results",
        "The results are exchanged. `y` comes first, and then `total`.",
        results=lambda r, _: {"y": r["total"], "total": r["y"]},
    ),
    Fault(
        "residual-misplaced:not-normalised",
        "Only `x` is normalised. Normalise its sum with `residual`.",
        forward=lambda xp, x, residual, **rest: (rms_norm(xp, x, **rest), x + residual),
    ),
    Fault(
        "residual-misplaced:after-norm",
        "`residual` is added after the norm. Add it before.",
        forward=lambda xp, x, residual, **rest: (rms_norm(xp, x, **rest) + residual, x + residual),
    ),
    Fault(
        "residual-misplaced:stale",
        "`total` is `residual` as it came. Write the sum to it.",
        results=lambda r, a: r | {"total": a["residual"]},
    ),
    Fault(
        "narrow-residual",
        "A float32 `total` is rounded to the dtype of `x`. Only the norm's input may be.",
        forward=lambda xp, x, residual, **rest: (
            rms_norm(xp, x + residual, **rest),
            xp.narrow(x + residual),
        ),
    ),
    Fault(
        "backward-term-wrong:total",
        "The upstream gradient of `total` is ignored. Add it to those of `x` and `residual`.",
        gradient=without_dtotal("x", "residual"),
    ),
    Fault(
        "backward-term-wrong:total-to-x",
        "The upstream gradient of `total` reaches only `residual`. It reaches `x` too.",
        gradient=without_dtotal("x"),
    ),
]
CASES = _norms.fused_cases(
    {
        "residual": option("normal", "float32", alone=("dominant", "cancelling")),
        "offset": option(0.0, 1.0, alone=(-0.5, 1)),
    },
    build,
    "residual",
    edges=[
        *({"residual": kind} for kind in ("float32", "dominant", "cancelling")),
        {"weight": "normal", "offset": 1.0},
        {"upstream": "first"},
    ],
    large=[{"rows": 17, "width": 4096}],
    faults=FAULTS,
)
