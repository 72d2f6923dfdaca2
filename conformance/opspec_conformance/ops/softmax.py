import math
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np

from opspec._base.trees import Arguments
from opspec.ops.softmax import CONTRACT, bias_and_mask, scaled
from opspec_conformance._cases.cases import Cases
from opspec_conformance._cases.data import PERIOD, Draw
from opspec_conformance._cases.factors import Choice, option, size
from opspec_conformance._cases.shared import REPEATS
from opspec_conformance._judge.prepared_case import Outputs, Violation
from opspec_conformance._test_kernels import faults
from opspec_conformance._test_kernels.correct import PLAIN_LOOPS, ROUNDS_EVERY_STORE
from opspec_conformance._test_kernels.kernel import Fault, TestKernel
from opspec_conformance._tolerances.formats import FLOAT_FORMATS, Values
from opspec_conformance._tolerances.rules import MARGIN
from opspec_conformance.ops import _input_kinds, _rows, _scores

EDGE_VALUES = (
    *("high", "low", "equal", "zeros", "sparse", "tiny", "spike", "rising", "falling"),
    *("extreme", "-inf", "nan", "hidden_high", "sunk"),
)
FUSED = {"rank": 5, "rows": 512, "width": 512, "repeats": 512, "values": "standard"}
FUSED |= {"mask": "float", "mask_shape": "outer", "hides": "nothing"}


def valid(c: Choice) -> bool:
    plain = c["mask"] is None and c["bias"] is None
    hides_nothing = (c["mask"] is None or c["hides"] == "nothing") and c["bias"] in (None, "normal")
    needs = {
        "extreme": plain and c["scale"] == 1,
        "bottom": c["scale"] == 1 and c["mask"] in (None, "bool", "inf") and c["bias"] is None,
        "-inf": c["scale"] > 0 and (c["width"] > 1 or c["position"] == "random"),
        "nan": hides_nothing and c["gradients"] == "off",
        "hidden_high": c["mask"] in ("bool", "inf"),
    }
    has_axes = (1 if c["batch"] == 2 else 3) <= c["rank"] <= 6
    return needs.get(c["values"], True) and has_axes and -c["rank"] <= c["axis"] < c["rank"]


def shape_of(c: Choice) -> tuple[int, ...]:
    inner = {4: (3,), 5: (3, 2), 6: (1, 3, 2)}.get(c["rank"], ())
    others = (c["batch"], *inner) if c["rank"] > 2 else ()
    if c["repeats"]:
        others = (1, PERIOD, 4)
    shape = [*others, c["rows"]][: c["rank"] - 1]
    shape.insert(c["axis"] % c["rank"], c["width"])
    return tuple(shape)


FACTORS = {
    "rank": size(3, 1, 2, 4, 5, alone=(6,), longest=0),
    "rows": _rows.FACTORS["rows"],
    "width": _rows.FACTORS["width"],
    "batch": size(2, alone=(5,)),
    "repeats": REPEATS,
    "values": option("normal", "wide", "standard", alone=(*EDGE_VALUES, "bottom")),
    **_scores.FACTORS,
    "scale": option(1.0, 0.37, -1.5, alone=(0.0, 2, 0.125, 50.0, 1e-20)),
    "axis": option(-1, 0, 1, -2, alone=(2, -3)),
}
EDGES: list[Choice] = [
    *_scores.EDGES,
    *({"values": values} for values in EDGE_VALUES),
    *({"values": v, "width": w} for v in ("nan", "low", "-inf") for w in (3, 8, 300)),
    *({"mask": "bool", "hides": "row", "width": width} for width in (1, 4, 300)),
    *({"mask": mask, "hides": "start", "width": 700} for mask in ("bool", "inf")),
    {"values": "nan", "gradients": "off", "mask": "bool", "hides": "nothing"},
    {"values": "nan", "gradients": "off", "bias": "normal"},
    {"values": "-inf", "width": 700},
    {"values": "-inf", "mask": "bool"},
    {"values": "hidden_high", "mask": "inf"},
    {"values": "sunk", "mask": "bool"},
    {"values": "rising", "width": 1100},
    {"rows": 16, "width": 16, "mask": "bool", "mask_shape": "matrix", "axis": -2},
    {"rank": 2, "rows": 16, "width": 16, "bias": "normal", "bias_shape": "vector", "axis": 0},
    {"rows": 0},
    {"rows": 0, "bias": "normal", "bias_shape": "vector"},
    {"width": 1},
    {"layout": "transposed"},
    {"rank": 2, "rows": 3, "width": 4099},
]
LARGE: list[Choice] = [
    {"rank": 2, "rows": 35, "width": 600, "axis": 0, "mask": "bool"},
    {"rank": 2, "rows": 3, "width": 4099, "mask": "bool", "bias": "normal", "scale": 0.37},
    {"rank": 2, "rows": 5000, "width": 8, "bias": "normal", "bias_shape": "vector"},
    {"rank": 5, "rows": 48, "width": 96, "mask": "float", "mask_shape": "outer"}
    | {"hides": "nothing", "bias": "normal", "bias_shape": "inner"},
]
FULL: list[Choice] = [
    {"width": 0},
    {"rank": 1, "width": 1_000_003},
    FUSED,
    FUSED | {"bias": "normal", "bias_shape": "inner"},
]


def build(c: Choice, draw: Draw) -> Arguments:
    shape, axis = shape_of(c), c["axis"] % c["rank"] - c["rank"]
    arguments = _scores.mask_and_bias(c, draw, shape, axis)
    x = draw.normal(shape, 2, 0.5)
    place = np.arange(c["width"]).reshape(-1, *(1,) * (-axis - 1))
    largest = FLOAT_FORMATS[draw.dtype].largest
    match c["values"]:
        case "standard" | "wide" | "tiny" | "zeros" as kind:
            x = draw.normal(shape, {"standard": 1, "wide": 25, "tiny": 1e-39, "zeros": 0}[kind])
        case "high" | "low" as kind:
            x = x + (1e4 if kind == "high" else -1e4)
        case "equal":
            x = np.full(shape, min(1e8, largest / 2))
        case "sunk":  # Below the finite numbers that kernels put in a hidden score's place.
            x = np.full(shape, max(-2e9, -largest * 0.6))
        case "bottom":
            x = np.full(shape, -largest * 0.6)
        case "sparse":
            x = draw.sparse(x)
        case "spike":
            x = x + 100 * (place == c["width"] - 1)
        case "rising" | "falling" as kind:
            x = x + place * (200 if kind == "rising" else -200) / max(c["width"], 1)
        case "extreme":
            x = np.where(draw.chance(shape, 0.3), np.sign(x) * largest, x)
        case "-inf":  # Every row keeps its last element, and some nothing else.
            hidden = draw.chance(shape, 0.4) | (
                draw.rng.random(x.sum(axis, keepdims=True).shape) < 0.4
            )
            x = np.where(draw.placed(hidden & (place < c["width"] - 1), axis), -math.inf, x)
        case "nan":
            x = draw.inject(x, math.nan)
        case "hidden_high":
            x = np.where(_scores.hidden_by(arguments["mask"]), 1e30, x)
    return {"x": draw.stored(x), **arguments, "scale": c["scale"], "axis": c["axis"]}


def rows_sum_to_one(a: Arguments, got: Outputs, expected: Outputs) -> Iterator[Violation]:
    axis, format = a["axis"], FLOAT_FORMATS[a["x"].dtype.name]
    width = expected["y"].shape[axis]
    sums = got["y"].sum(axis)[np.isclose(expected["y"].sum(axis), 1)]
    rounding = 3 * format.roundoff + width * format.tiny + (width / 8 + 8) * 2.0**-24
    if sums.size and (worst := np.nanmax(abs(sums - 1), initial=0)) > MARGIN * rounding:
        total = sums[abs(sums - 1) == worst][0]
        yield Violation("y", f"rows sum to {total:.6g}, expected 1", worst / (MARGIN * rounding))


def online(xp: Any, x: Values, mask: Any, bias: Any, scale: float, axis: int) -> Values:
    """One pass for a running maximum and sum, then a multiplication by the reciprocal."""
    scores = np.moveaxis(bias_and_mask(xp, scaled(x, scale), bias, mask), axis, -1)
    peak = np.full((*scores.shape[:-1], 1), -np.inf, np.float32)
    total = shift = np.zeros_like(peak)
    for start in range(0, scores.shape[-1], 100):
        block = scores[..., start : start + 100]
        previous, peak = peak, np.maximum(peak, block.max(-1, keepdims=True))
        shift = np.where(np.isneginf(peak), 0, peak)
        total = total * np.exp(previous - shift) + np.exp(block - shift).sum(-1, keepdims=True)
    return np.moveaxis(np.exp(scores - shift) * (1 / np.where(total == 0, 1, total)), -1, axis)


def through_logsumexp(xp: Any, x: Values, mask: Any, bias: Any, scale: float, axis: int) -> Values:
    scores = bias_and_mask(xp, scaled(x, scale), bias, mask)
    shift = xp.shift(scores, axis)
    total = np.exp(scores - shift).sum(axis, keepdims=True)
    return np.exp(scores - (shift + np.log(np.where(total == 0, 1, total))))


def with_padding_lanes(
    block: int, xp: Any, x: Values, mask: Any, bias: Any, scale: float, axis: int
) -> Values:
    scores = np.moveaxis(bias_and_mask(xp, scaled(x, scale), bias, mask), axis, -1)
    width = scores.shape[-1]
    padded = np.pad(scores, [(0, 0)] * (x.ndim - 1) + [(0, -width % block)])
    return np.moveaxis(CONTRACT.reference(xp, padded)[..., :width], -1, axis)


def scaled_bias(a: Arguments) -> Arguments:
    return (
        a
        if a["bias"] is None
        else a | {"bias": np.asarray(a["bias"].astype(np.float32) * a["scale"])}
    )


CORRECT = [ROUNDS_EVERY_STORE, PLAIN_LOOPS, TestKernel("online", forward=online)]
INPUT_KINDS = _input_kinds.OF_SCORES
CASES = Cases(
    FACTORS,
    build,
    cost=lambda c: math.prod(shape_of(c)),
    valid=valid,
    edges=EDGES,
    large=LARGE,
    full=FULL,
    shrinkable=("batch", "rows"),
    open_axes=dict.fromkeys(["x", "mask", "bias"], slice(None)),
    invariants=rows_sum_to_one,
    faults=[
        *faults.general_faults(CONTRACT, ["mask", "bias", "scale", "axis"]),
        *faults.REDUCTION_FAULTS,
        *_scores.FAULTS,
        faults.option_dropped(CONTRACT, "bias", beside="mask"),
        faults.dropped_in_backward(CONTRACT, "axis"),
        Fault(
            "logsumexp-absorbed",
            "Weights are computed as exp(s - logsumexp), and a large maximum absorbs the "
            "logarithm. Keep the maximum and the sum apart.",
            forward=through_logsumexp,
        ),
        faults.for_each_block(
            lambda block: Fault(
                "block-tail-wrong:padding",
                "The padding lanes of the last block count as scores of 0. Load them as -inf.",
                forward=partial(with_padding_lanes, block),
            )
        ),
        Fault(
            "narrow-overflow",
            "The row's sum is kept in float16, where it overflows. Keep it in float32.",
            xp={"sum": lambda xp, x, **options: xp.narrow(xp.sum(x, **options))},
        ),
        Fault(
            "backward-term-wrong:scale",
            "The gradient of `x` is not multiplied by `scale`.",
            gradients=lambda g, a: g | {"x": g["x"] / np.float32(a["scale"] or 1)},
        ),
        Fault(
            "order-wrong:bias-scaled",
            "The bias is added before scaling. Scale first: x * scale + bias.",
            arguments=scaled_bias,
        ),
    ],
)
