import math
from typing import Any

import numpy as np

from opspec._base.trees import Arguments
from opspec.ops import cross_entropy, linear
from opspec.ops.linear_cross_entropy import CONTRACT
from opspec_conformance._cases.cases import Cases
from opspec_conformance._cases.data import Draw
from opspec_conformance._cases.factors import Choice, around, option, size
from opspec_conformance._test_kernels import faults
from opspec_conformance._test_kernels.correct import PLAIN_LOOPS, ROUNDS_EVERY_STORE
from opspec_conformance._test_kernels.kernel import Fault, TestKernel
from opspec_conformance._tolerances.formats import Values
from opspec_conformance.ops import _input_kinds, _losses
from opspec_conformance.ops.cross_entropy import from_logsumexp
from opspec_conformance.ops.linear import weight_as

EDGE_VALUES = ("zeros", "sparse", "high", "low", "equal", "nan")


def cost(c: Choice) -> int:
    rows = math.prod(_losses.leading_shape(c))
    return rows * (c["classes"] + c["width"]) + c["width"] * c["classes"]


FACTORS = {
    "rank": size(2, 1, 3, 4, longest=0),
    "rows": size(9, 1, 2, 16, 33, 70, alone=(0, *around(64, 128), 257)),
    "width": size(24, 1, 3, 8, 17, 64, alone=(0, 65, 129, 513)),
    "classes": size(37, 1, 2, 8, 64, 130, alone=(3, *around(32, 128, 256), 1025)),
    "values": option("normal", "wide", alone=EDGE_VALUES),
    "weight": option("plain", "transposed", "float32"),
    "bias": option(None, "normal", "float32", alone=("zeros", "-inf")),
    **_losses.FACTORS,
}
EDGES: list[Choice] = [
    *_losses.EDGES,
    *({"values": values} for values in EDGE_VALUES),
    {"values": "wide", "reduction": "none"},
    {"bias": "normal", "weight": "transposed"},
    {"bias": "-inf", "labels": "ignored", "classes": 300},
    {"rows": 8192, "classes": 2, "width": 2, "values": "wide"},
]
LARGE: list[Choice] = [
    {"rows": 1, "classes": 70001, "width": 2, "values": "zeros"},
    {"rows": 3, "classes": 5, "width": 4099},
    {
        "classes": 4099,
        "width": 3,
        "bias": "normal",
        "labels": "ignored",
        "label_smoothing": 0.2,
    },
    {"rows": 1100, "classes": 70, "labels": "ignored", "bias": "normal"},
    {"rows": 130, "classes": 1025, "logit_scale": 0.3, "softcap": 3.0, "z_loss": 0.05},
]
FULL: list[Choice] = [
    *_losses.FULL,
    {"rows": 300, "classes": 16001, "width": 64, "labels": "ignored", "weight": "transposed"},
]


def build(c: Choice, draw: Draw) -> Arguments:
    x = draw.normal(
        (*_losses.leading_shape(c), c["width"]), {"wide": 30, "zeros": 0}.get(c["values"], 1.5)
    )
    weight = draw.normal((c["width"], c["classes"]), max(c["width"], 1) ** -0.5)
    match c["values"]:
        case "sparse":
            x, weight = draw.sparse(x), draw.sparse(weight)
        case "high" | "low" as kind:  # Channel 0 moves every logit by 128.
            x[..., :1], weight[:1] = 16, 8 if kind == "high" else -8
        case "equal":
            x, weight = x * 0, weight * 0
            x[..., :1] = weight[:1] = 128 if draw.dtype == "float16" else 8192
        case "nan":
            x = draw.inject(x, math.nan)
    bias = draw.normal((c["classes"],), float(c["bias"] != "zeros"))
    options = _losses.options(c, draw)
    if c["bias"] == "-inf":  # It bans the first half of the classes, and no label is among them.
        banned, labels = c["classes"] // 2, options["labels"]
        bias[:banned] = -math.inf
        options["labels"] = np.where(
            labels == c["ignore_index"], labels, np.maximum(labels, banned)
        ).astype(labels.dtype)
    return {
        "x": draw.stored(x),
        "weight": weight_as(c["weight"], weight, draw),
        "bias": c["bias"] and weight_as(c["bias"], bias, draw),
        **options,
    }


def unfused(xp: Any, x: Values, weight: Values, bias: Any, **rest: Any) -> Values:
    return from_logsumexp(xp, xp.narrow(linear.linear(xp, x, weight, bias)), **rest)


def unfused_gradient(
    xp: Any, dloss: Values, x: Values, weight: Values, bias: Any, **rest: Any
) -> Arguments:
    logits = xp.narrow(linear.linear(xp, x, weight, bias))
    dlogits = xp.narrow(cross_entropy.gradient(xp, dloss, logits, **rest)["logits"])
    return linear.gradient(xp, dlogits, x, weight, bias)


def mean_of_chunk_means(xp: Any, labels: Values, reduction: str, **rest: Any) -> Values:
    if reduction != "mean" or labels.size < 2:
        return CONTRACT.reference(xp, labels=labels, reduction=reduction, **rest)
    losses = CONTRACT.reference(xp, labels=labels, reduction="none", **rest).ravel()
    halves = (np.array_split(x, 2) for x in (losses, labels.ravel() != rest["ignore_index"]))
    return np.mean(
        [loss.sum() / max(counted.sum(), 1) for loss, counted in zip(*halves, strict=True)]
    )


CORRECT = [
    ROUNDS_EVERY_STORE,
    PLAIN_LOOPS,
    TestKernel("unfused", forward=unfused, gradient=unfused_gradient),
]
INPUT_KINDS = _input_kinds.OF_LOSSES
CASES = Cases(
    FACTORS,
    build,
    cost=cost,
    valid=lambda c: _losses.valid(c) and (c["bias"] != "-inf" or c["label_smoothing"] == 0),
    edges=EDGES,
    large=LARGE,
    full=FULL,
    shrinkable=("rows",),
    open_axes={"x": slice(-1), "labels": slice(None)},
    may_raise=_losses.has_stray_label,
    faults=[
        # The logits may be rounded, which at 1e8 hides what an absorbed logarithm loses.
        *faults.without(_losses.shared_faults(CONTRACT), "logsumexp-absorbed"),
        faults.option_dropped(CONTRACT, "bias"),
        Fault(
            "shard-weighting-wrong",
            "The loss is a mean of the chunks' means. Add up the losses, and divide once.",
            forward=mean_of_chunk_means,
        ),
    ],
)
