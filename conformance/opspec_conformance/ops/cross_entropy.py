import math
from typing import Any

import numpy as np

from opspec._base.trees import Arguments
from opspec.ops.cross_entropy import CONTRACT
from opspec_conformance._cases.cases import Cases
from opspec_conformance._cases.data import Draw
from opspec_conformance._cases.factors import Choice, option, size
from opspec_conformance._test_kernels.correct import PLAIN_LOOPS, ROUNDS_EVERY_STORE
from opspec_conformance._test_kernels.kernel import TestKernel
from opspec_conformance._tolerances.formats import FLOAT_FORMATS, Values
from opspec_conformance.ops import _input_kinds, _losses, _rows

EDGE_VALUES = ("high", "low", "equal", "zeros", "sure", "mistaken", "rising", "-inf", "nan")

FACTORS = {
    "rank": size(2, 1, 3, 4, longest=0),
    "rows": _rows.FACTORS["rows"],
    "classes": _rows.FACTORS["width"],
    "values": option("normal", "wide", alone=(*EDGE_VALUES, "sunk")),
    **_losses.FACTORS,
}
EDGES: list[Choice] = [
    *_losses.EDGES,
    *({"values": values} for values in EDGE_VALUES),
    *({"values": "nan", "classes": classes, "reduction": "none"} for classes in (3, 300)),
    *({"values": values, "classes": 1100} for values in ("-inf", "rising")),
    {"values": "-inf", "labels": "ignored", "rows": 64},
    {"values": "mistaken", "reduction": "none"},
    {"values": "high", "label_smoothing": 0.2},
    {"values": "-inf", "softcap": 3.0},
    {"rows": 8192, "classes": 2, "values": "mistaken"},
    {"rows": 3, "classes": 4099},
]
LARGE: list[Choice] = [
    {"rows": 2, "classes": 65537, "labels": "ends", "label_smoothing": 0.2},
    {"rows": 4099, "classes": 5, "labels": "ignored"},
]


def build(c: Choice, draw: Draw) -> Arguments:
    options = _losses.options(c, draw)
    place = np.arange(c["classes"])
    is_label = place == options["labels"][..., None]
    x = draw.normal(is_label.shape, {"wide": 25, "zeros": 0}.get(c["values"], 2))
    match c["values"]:
        case "high" | "low" as kind:
            x = x + (5e3 if kind == "high" else -5e3)
        case "equal":
            x = np.full_like(x, min(1e8, FLOAT_FORMATS[draw.dtype].largest / 2))
        case "sunk":  # Below any finite number that stands in for -inf, where the dtype allows.
            x = np.full_like(x, -1e33)
        case "sure" | "mistaken" as kind:
            x = x + is_label * (20 if kind == "sure" else -100)
        case "rising":
            x = x + place * 200 / c["classes"]
        case "-inf":  # Whole leading blocks in some rows, and never the label or the last class.
            hidden = draw.chance(x.shape, 0.3) | draw.chance((*x.shape[:-1], 1), 0.4)
            hidden = draw.placed(hidden & (place < c["classes"] - 1), axis=-1)
            x = np.where(hidden & ~is_label, -math.inf, x)
        case "nan":
            x = draw.inject(x, math.nan)
    return {"logits": draw.stored(x), **options}


def from_logsumexp(
    xp: Any,
    logits: Values,
    labels: Values,
    ignore_index: int,
    label_smoothing: float,
    reduction: str,
    logit_scale: float,
    softcap: float | None,
    z_loss: float,
) -> Values:
    """As fused kernels do it, while the logits are small enough for that."""
    counted = labels != ignore_index
    if softcap is None:
        logits = logits * np.float32(logit_scale)
    else:
        logits = softcap * (1 - 2 / (np.exp(logits * np.float32(2 * logit_scale / softcap)) + 1))
    peak = logits.max(-1, keepdims=True)
    shift = np.where(abs(peak) < 1e4, 0, peak)
    logits = logits - shift
    peak = logits.max(-1)
    lse = peak + np.log(np.exp(logits - peak[..., None]).sum(-1))
    losses = lse - np.take_along_axis(logits, np.where(counted, labels, 0)[..., None], -1)[..., 0]
    if label_smoothing:
        spread = (lse[..., None] - logits).mean(-1)
        losses = losses * (1 - label_smoothing) + spread * label_smoothing
    if z_loss:
        losses = losses + z_loss * (lse + shift[..., 0]) ** 2
    losses = np.where(counted, np.where(labels < 0, np.nan, losses), 0)
    if reduction == "none":
        return losses
    return losses.sum() / np.float32(max(counted.sum(), 1) if reduction == "mean" else 1)


CORRECT = [ROUNDS_EVERY_STORE, PLAIN_LOOPS, TestKernel("logsumexp", forward=from_logsumexp)]
INPUT_KINDS = _input_kinds.OF_LOSSES
CASES = Cases(
    FACTORS,
    build,
    cost=lambda c: math.prod(_losses.leading_shape(c)) * c["classes"],
    valid=lambda c: _losses.valid(c) and (c["values"] != "-inf" or c["label_smoothing"] == 0),
    edges=EDGES,
    large=LARGE,
    full=[*_losses.FULL, {"rows": 127, "classes": 32000, "labels": "ignored"}],
    shrinkable=("rows",),
    open_axes=dict.fromkeys(["logits", "labels"], slice(None)),
    may_raise=_losses.has_stray_label,
    faults=list(_losses.shared_faults(CONTRACT)),
)
