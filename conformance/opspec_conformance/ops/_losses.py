"""What the cases and faults of the two cross entropies share."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from opspec import Contract
from opspec._base.trees import Arguments
from opspec.ops.cross_entropy import LATER_OPTIONS, Formula, adjusted, reduce
from opspec.ops.linear import linear
from opspec_conformance._cases.data import Draw
from opspec_conformance._cases.factors import Choice, option
from opspec_conformance._test_kernels import faults
from opspec_conformance._test_kernels.kernel import Fault
from opspec_conformance._tolerances.formats import Values
from opspec_conformance.ops import _scores

OPTIONS = ("ignore_index", "label_smoothing", "reduction", *LATER_OPTIONS)


FACTORS = {
    "labels": option(
        "random",
        "ignored",
        alone=("all_ignored", "one_left", "ends", "int32", "too_large"),
        blinding=["all_ignored", "one_left"],
    ),
    "stray": option(None, alone=(2**32,)),  # One label out of range. In 32 bits it is valid.
    "ignore_index": option(-100, 0, -1, alone=(1, 255, -(2**40))),
    "label_smoothing": option(0.0, 0.2, alone=(1e-3, 1.0)),
    "reduction": option("mean", "sum", "none"),
    "logit_scale": option(1.0, 0.3, alone=(4,)),
    "softcap": option(None, 3.0, alone=(30.0,), blinding=[3.0]),
    "z_loss": option(0.0, 0.05, alone=(1e-4,)),
}

EDGES: list[Choice] = [
    *({"labels": labels} for labels in ("ignored", "all_ignored", "ends")),
    *({"rows": 0, "reduction": reduction} for reduction in ("mean", "none")),
    {"labels": "ignored", "reduction": "none"},
    {"labels": "ignored", "ignore_index": 0},
    *({"labels": "ignored", "ignore_index": index} for index in (255, -(2**40))),
    {"labels": "ignored", "label_smoothing": 0.2},
    {"logit_scale": 0.3, "softcap": 3.0},
    {"labels": "ignored", "z_loss": 0.05},
    {"softcap": 3.0, "z_loss": 0.05},
    {"labels": "too_large", "reduction": "none"},
    {"classes": 1},
    {"rows": 8, "classes": 8},
    {"rank": 1},
    {"layout": "transposed"},
]
FULL: list[Choice] = [{"stray": -1, "gradients": "off"}]


def valid(c: Choice) -> bool:
    is_special = c["values"] == "nan" or c["labels"] == "too_large" or c["stray"] is not None
    return (
        1 <= c["rank"] <= 4
        and c["classes"] > 0
        and (c["gradients"] == "off" or not is_special)
        and (c["values"] != "nan" or (c["labels"] == "random" and c["ignore_index"] < 0))
        # Such logits have no digits left once they are scaled, and their squares may overflow.
        and (c["values"] not in ("equal", "sunk") or (c["logit_scale"], c["z_loss"]) == (1, 0))
    )


def leading_shape(c: Choice) -> tuple[int, ...]:
    return (2, 3, c["rows"])[4 - c["rank"] :]


def options(c: Choice, draw: Draw) -> Arguments:
    shape, classes, ignored = leading_shape(c), c["classes"], c["ignore_index"]
    labels = np.asarray(draw.rng.integers(0, classes, shape))
    match c["labels"]:
        case "ignored":
            labels = np.where(draw.placed(draw.chance(shape, 0.3)), ignored, labels)
            labels = draw.inject(labels, ignored)
        case "all_ignored":
            labels = np.full(shape, ignored)
        case "one_left":
            labels = draw.inject(np.full(shape, ignored), classes - 1)
        case "ends":
            labels = np.resize([classes - 1, 0], shape)
        case "too_large":
            labels = draw.inject(labels, classes)
    if c["stray"] is not None:
        labels = draw.inject(labels, c["stray"])
    labels = labels.astype(np.int32 if c["labels"] == "int32" else np.int64)
    return {"labels": labels, **{name: c[name] for name in OPTIONS}}


def classes_of(a: Arguments) -> int:
    return a["logits" if "logits" in a else "weight"].shape[-1]


def has_stray_label(a: Arguments) -> bool:
    labels = a["labels"][a["labels"] != a["ignore_index"]]
    return bool(np.any((labels < 0) | (labels >= classes_of(a))))


def _counted(a: Arguments) -> int:
    return int(np.sum(a["labels"] != a["ignore_index"]))


def _over_all_rows(found: Arguments, a: Arguments) -> Arguments:
    fraction = _counted(a) / max(a["labels"].size, 1) if a["reduction"] == "mean" else 1
    return {name: x * np.float32(fraction) for name, x in found.items()}


def _nan_without_labels(results: Arguments, a: Arguments) -> Arguments:
    is_undefined = a["reduction"] == "mean" and _counted(a) == 0
    return {"loss": np.float32("nan")} if is_undefined else results


def _clamped_labels(a: Arguments) -> Arguments:
    clamped = a["labels"].clip(0, classes_of(a) - 1)
    return a | {"labels": np.where(a["labels"] == a["ignore_index"], a["labels"], clamped)}


def _ignoring_only_negatives(a: Arguments) -> Arguments:
    return a | {"labels": np.where(a["labels"] < 0, -100, a["labels"]), "ignore_index": -100}


def _smoothing_over_others(a: Arguments) -> Arguments:
    classes = classes_of(a)
    return a | {"label_smoothing": a["label_smoothing"] * classes / max(classes - 1, 1)}


def _absorbing_log(xp: Any, total: Values) -> Values:
    return (xp.notes["peak"] + xp.log(total)) - xp.notes["peak"]


def _ignoring_by_product(contract: Contract) -> Any:
    def forward(xp: Any, labels: Values, ignore_index: int, reduction: str, **rest: Any) -> Values:
        counted = labels != ignore_index
        losses = contract.reference(xp, labels=labels * counted, reduction="none", **rest)
        return reduce(xp, losses * counted, labels, ignore_index, reduction)

    return forward


def _capping_first(a: Arguments) -> Arguments:
    return a if a["softcap"] is None else a | {"softcap": a["softcap"] * a["logit_scale"]}


def _with_own_z_loss(contract: Contract, mistake: str) -> Any:
    def forward(xp: Any, z_loss: float, **a: Any) -> Values:
        loss = contract.reference(xp, **a)
        if z_loss == 0:
            return loss
        logits = a["logits"] if "logits" in a else linear(xp, a["x"], a["weight"], a["bias"])
        softcap = None if mistake == "uncapped" else a["softcap"]
        logits, _ = adjusted(xp, logits, Formula(0, a["logit_scale"], softcap, 0))
        lse = np.logaddexp.reduce(logits - logits.max(-1, keepdims=True), -1)
        penalties = z_loss * (lse if mistake == "shifted" else lse + logits.max(-1)) ** 2
        counts = (a["labels"] != a["ignore_index"]) | (mistake == "all-rows")
        return loss + reduce(xp, penalties * counts, counts, 0, a["reduction"])

    return forward


def _faults_of_later_options(contract: Contract) -> Iterator[Fault]:
    yield from (faults.dropped_in_backward(contract, name) for name in LATER_OPTIONS)
    yield Fault(
        "softcap-misplaced",
        "The logits are capped and then scaled. Scale them first.",
        arguments=_capping_first,
    )
    yield Fault(
        "logit-scale-inverted",
        "The logits are divided by `logit_scale`, as by Granite's `logits_scaling`. Multiply them.",
        arguments=lambda a: a | {"logit_scale": 1 / a["logit_scale"]},
        is_convention=True,
    )
    yield Fault(
        "z-loss-over-all-rows",
        "The z-loss counts ignored rows too, as Bamba's does. Leave them out of its sum and mean.",
        forward=_with_own_z_loss(contract, "all-rows"),
        is_convention=True,
    )
    yield Fault(
        "z-loss-shifted",
        "The z-loss squares the log-sum-exp of shifted logits. Add the maximum back first.",
        forward=_with_own_z_loss(contract, "shifted"),
    )
    yield Fault(
        "z-loss-uncapped",
        "The z-loss is taken from the logits before the cap. Take it from the capped ones.",
        forward=_with_own_z_loss(contract, "uncapped"),
    )
    yield Fault(
        "backward-term-wrong:softcap",
        "The gradient passes straight through the cap. Multiply it by 1 - tanh(z / softcap)**2.",
        gradient=_without_slope(contract),
    )


def _without_slope(contract: Contract) -> Any:
    def gradient(xp: Any, *args: Any, **kwargs: Any) -> Arguments:
        assert contract.gradient is not None
        xp.square = np.zeros_like  # The cap's slope has the only square.
        return contract.gradient(xp, *args, **kwargs)

    return gradient


def _note_peak(xp: Any, x: Values, axis: int) -> Values:
    xp.notes["peak"] = xp.shift(x, axis)
    return xp.notes["peak"]


def shared_faults(contract: Contract) -> Iterator[Fault]:
    yield from faults.general_faults(contract, ["label_smoothing", *LATER_OPTIONS])
    yield from _faults_of_later_options(contract)
    yield from (*faults.REDUCTION_FAULTS, *_scores.SHIFT_FAULTS)
    yield from (fault for fault in _scores.FAULTS if fault.name == "masked-block-nan")
    yield faults.dropped_in_backward(contract, "label_smoothing")
    yield from FAULTS
    yield Fault(
        "masked-value-leak",
        "An ignored row's loss is multiplied by 0, which gives NaN where it is infinite. Select "
        "the zero.",
        forward=_ignoring_by_product(contract),
    )


FAULTS = (
    Fault(
        "logit-clamp",
        "Shifted logits are floored, so the loss stops growing at a constant.",
        xp={"take_along_axis": lambda xp, *a, **o: np.maximum(xp.take_along_axis(*a, **o), -64)},
    ),
    Fault(
        "logsumexp-absorbed",
        "The loss is logsumexp - logit, and a huge maximum absorbs the logarithm. Subtract the "
        "maximum from the logit first.",
        xp={"shift": _note_peak, "log": _absorbing_log},
    ),
    Fault(
        "narrow-overflow",
        "A sum is kept in float16, where it overflows. Keep sums in float32.",
        xp={
            "sum": lambda xp, x, **o: np.where(np.isinf(xp.narrow(s := xp.sum(x, **o))), np.inf, s)
        },
    ),
    Fault(
        "mean-over-all-rows",
        "The mean divides by all rows. Divide by those whose label is not `ignore_index`.",
        results=_over_all_rows,
        gradients=_over_all_rows,
    ),
    Fault(
        "backward-term-wrong:count",
        "The gradient of the mean divides by all rows, including the ignored ones.",
        gradients=_over_all_rows,
    ),
    Fault(
        "empty-mean-nan",
        "A mean over no labels divides 0 by 0. It must be zero.",
        results=_nan_without_labels,
        is_convention=True,
    ),
    Fault(
        "option-dropped:ignore_index",
        "`ignore_index` is ignored: only negative labels are left out.",
        arguments=_ignoring_only_negatives,
    ),
    Fault(
        "label-clamped",
        "A label out of range gives a finite loss. It must raise, or give NaN.",
        arguments=_clamped_labels,
        similarity="finite",
    ),
    Fault(
        "variant-swapped:smoothing",
        "Smoothing is spread over the other classes. It is spread over all, the label too.",
        arguments=_smoothing_over_others,
    ),
    Fault(
        "option-dropped:reduction",
        'reduction="sum" gives the mean.',
        arguments=lambda a: a | {"reduction": "mean"} if a["reduction"] == "sum" else a,
    ),
)
