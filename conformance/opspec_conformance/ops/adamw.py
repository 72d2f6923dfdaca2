import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np

from opspec._base.trees import Arguments
from opspec.ops.adamw import CONTRACT
from opspec_conformance._cases.cases import Cases
from opspec_conformance._cases.data import Draw
from opspec_conformance._cases.factors import Choice, option
from opspec_conformance._judge.prepared_case import Outputs, Violation
from opspec_conformance._test_kernels import faults
from opspec_conformance._test_kernels.correct import ROUNDS_EVERY_STORE
from opspec_conformance._test_kernels.kernel import Fault, TestKernel
from opspec_conformance._tolerances.formats import Values
from opspec_conformance.ops import _lists, _scalars

EDGE_VALUES = ("near_eps", "small", "large", "zero_grads", "sparse", "nan")


def valid(c: Choice) -> bool:
    has_gradient = c["values"] in ("normal", "zero_params")
    return c["tensors"] > 0 and c["layout"] != "broadcast" and (c["eps"] > 0 or has_gradient)


FACTORS = {
    **_lists.FACTORS,
    "values": option("normal", "zero_params", alone=EDGE_VALUES),
    "grads": option("plain", "float32"),
    "step": option(3, 0, 999, alone=(1, 70_000, 2**31 + 5)),
    "lr": option(1e-3, 0.1, alone=(0.0, 1, 1e-8)),
    "lr_as": option("number", "array"),
    "betas": option((0.9, 0.999), (0.5, 0.8), alone=((0.0, 0.0), (0.99, 0.99999), (0.0, 0.95))),
    "eps": option(1e-8, 1e-2, alone=(0.0, 1e-15, 1)),
    "weight_decay": option(0.01, 0.0, 0.3, "each"),
    "master_params": option(None, "given"),
    "skip": option(None, "no", "yes", alone=("overflow",), blinding=["yes", "overflow"]),
}
EDGES: list[Choice] = [
    *_lists.EDGES,
    *({"values": values, "step": 0, "lr": 0.1} for values in EDGE_VALUES),
    *({"layout": layout, "lr": 0.1} for layout in ("transposed", "stepped")),
    *({"skip": skip, "master_params": "given"} for skip in ("no", "overflow")),
    {"values": "zero_params", "step": 0},
    {"values": "zero_params", "elements": 1025},
    {"values": "zero_grads", "lr": 0.1, "weight_decay": 0.3},
    {"weight_decay": "each", "lr": 0.1},
    {"skip": "yes"},
]
LARGE: list[Choice] = [
    *_lists.LARGE,
    {"tensors": 70, "weight_decay": "each", "lr": 0.1, "master_params": "given"},
    {"betas": (0.1, 0.3)},
]


def build(c: Choice, draw: Draw) -> Arguments:
    shapes, kind, is_half = (
        _lists.shapes(c, draw),
        c["values"],
        draw.dtype in ("bfloat16", "float16"),
    )
    wide = "float32" if is_half else None
    spread = {"near_eps": max(c["eps"], 1e-12), "small": 1e-4, "large": 1e4}.get(kind, 1.0)
    history = spread * (c["step"] > 0)

    def each(values: Callable[[tuple[int, ...]], Values], dtype: str | None = None) -> list[Values]:
        sparse = draw.sparse if kind == "sparse" else np.asarray
        return [draw.stored(sparse(values(shape)), dtype) for shape in shapes]

    masters = each(lambda shape: draw.normal(shape, float(kind != "zero_params")), wide)
    grads = each(
        lambda shape: draw.normal(shape, spread * (kind != "zero_grads")),
        "float32" if c["grads"] == "float32" else None,
    )
    if kind == "nan" or c["skip"] == "overflow":
        grads[0] = draw.inject(grads[0], math.nan if kind == "nan" else math.inf)
    decays = [0.4 * (index % 3) for index in range(len(shapes))]
    return {
        "params": [master.astype(draw.dtype) for master in masters],
        "grads": grads,
        "exp_avgs": each(lambda shape: draw.normal(shape, history / 3), wide),
        "exp_avg_sqs": [
            draw.stored(history**2 * (draw.normal(shape) ** 2 + 0.1) / 10, wide) for shape in shapes
        ],
        "step": np.asarray(c["step"]),
        "lr": np.asarray(c["lr"], np.float32) if c["lr_as"] == "array" else c["lr"],
        "betas": c["betas"],
        "eps": c["eps"],
        "weight_decay": decays if c["weight_decay"] == "each" else c["weight_decay"],
        "master_params": masters if c["master_params"] and is_half else None,
        "skip": c["skip"] and np.asarray(c["skip"] != "no"),
    }


def params_follow_masters(a: Arguments, got: Outputs, expected: Outputs) -> Iterator[Violation]:
    if a["master_params"] is None or a["skip"]:
        return
    for index, param in enumerate(a["params"]):
        rounded = got[f"master_params.{index}"].astype(np.float32).astype(param.dtype)
        if not np.array_equal(got[f"params.{index}"], rounded.astype(np.float64), equal_nan=True):
            yield Violation(f"params.{index}", "it is not its master copy, rounded")
            return


def fused(xp: Any, mistake: str = "", **a: Any) -> tuple[Any, ...]:
    """With float32 hyperparameters and a folded step size, as fused kernels have them."""
    has_masters = a["master_params"] is not None
    if a["skip"]:
        kept = (a["params"], a["exp_avgs"], a["exp_avg_sqs"], a["step"])
        return (*kept, a["master_params"]) if has_masters else kept
    lr, eps, beta1, beta2 = map(np.float32, (a["lr"], a["eps"], *a["betas"]))
    t = np.float32(a["step"] + 1 + (mistake == "next step"))
    first, root = (1, 1) if mistake == "uncorrected" else (1 - beta1**t, np.sqrt(1 - beta2**t))
    decays = np.broadcast_to(np.float32(a["weight_decay"]), len(a["params"]))
    old = a["master_params"] if has_masters and mistake != "stale master" else a["params"]
    updated = []
    for p, g, m, v, decay in zip(
        old, a["grads"], a["exp_avgs"], a["exp_avg_sqs"], decays, strict=True
    ):
        if mistake == "coupled":
            g, decay = g + decay * p, 0
        m, v = beta1 * m + (1 - beta1) * g, beta2 * v + (1 - beta2) * g * g
        v = xp.narrow(v) if mistake == "narrow" else v
        denominator = {
            "eps early": (np.sqrt(v) + eps) / root,
            "eps inside": np.sqrt(v / root**2 + eps),
        }.get(mistake, np.sqrt(v) / root + eps)
        change = lr / first * (m / denominator)
        shrink = decay if mistake == "unscaled decay" else lr * decay
        p = (p - change) * (1 - shrink) if mistake == "late decay" else p - shrink * p - change
        updated.append((p, m, v))
    ps, ms, vs = zip(*updated, strict=True)
    return (ps, ms, vs, a["step"] + 1, ps)[: 4 + has_masters]


def fault(name: str, mistake: str, description: str, **options: Any) -> Fault:
    return Fault(name, description, forward=partial(fused, mistake=mistake), **options)


def first_decay_for_all(a: Arguments) -> Arguments:
    return a | {"weight_decay": float(np.ravel(a["weight_decay"])[0])}


CORRECT = [ROUNDS_EVERY_STORE, TestKernel("fused", forward=fused)]
CASES = Cases(
    FACTORS,
    build,
    cost=_lists.cost,
    valid=valid,
    edges=EDGES,
    large=LARGE,
    full=_lists.FULL,
    open_axes={"grads": slice(None)},
    invariants=params_follow_masters,
    faults=[
        *faults.general_faults(CONTRACT, ["lr", "betas", "eps"], scratch="grads.0"),
        fault(
            "epsilon-misplaced:before-correction",
            "eps early",
            "`eps` is added before the bias correction, as in Keras. Add it to sqrt(v / c2), or "
            "pass eps * sqrt(c2).",
            is_convention=True,
        ),
        fault(
            "epsilon-misplaced:inside",
            "eps inside",
            "`eps` is inside the square root. It goes outside.",
        ),
        fault(
            "step-count-wrong:ahead",
            "next step",
            "The bias correction uses step + 2, not step + 1.",
        ),
        fault("bias-correction-missing", "uncorrected", "The moments are not bias-corrected."),
        fault(
            "weight-decay-form:coupled",
            "coupled",
            "The decay is added to the gradient, as in Adam with L2. AdamW shrinks the parameter.",
        ),
        fault(
            "weight-decay-form:unscaled", "unscaled decay", "The decay is not multiplied by `lr`."
        ),
        fault(
            "weight-decay-form:late",
            "late decay",
            "The decay is applied after the update. It comes first.",
        ),
        fault(
            "master-ignored",
            "stale master",
            "The step starts from the 16-bit parameter, not its master copy.",
        ),
        fault(
            "narrow-overflow",
            "narrow",
            "The second moment passes through 16 bits, where it underflows or overflows.",
        ),
        Fault(
            "option-dropped:weight_decay",
            "No weight decay is applied.",
            arguments=lambda a: a | {"weight_decay": 0.0},
        ),
        Fault(
            "weight-decay-form:shared",
            "The first tensor's decay is used for all.",
            arguments=first_decay_for_all,
        ),
        Fault(
            "overflow-step-applied",
            "The step is applied although `skip` is true.",
            arguments=lambda a: a | {"skip": None},
        ),
        Fault(
            "step-count-wrong:skipped",
            "`step` advances on a skipped step. It counts only the updates made.",
            results=lambda results, a: results | {"step": a["step"] + 1},
        ),
        _scalars.narrowed_as_array("lr"),
    ],
)
