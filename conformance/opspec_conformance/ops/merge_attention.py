import math
from dataclasses import replace
from typing import Any

import numpy as np

from opspec._base.trees import Arguments
from opspec.ops.merge_attention import CONTRACT, merge_attention
from opspec_conformance._cases.cases import Cases
from opspec_conformance._cases.data import Draw
from opspec_conformance._cases.factors import Choice, option, size
from opspec_conformance._test_kernels import faults
from opspec_conformance._test_kernels.correct import PLAIN_LOOPS, ROUNDS_EVERY_STORE
from opspec_conformance._test_kernels.kernel import Fault, TestKernel
from opspec_conformance._tolerances.formats import Values
from opspec_conformance.ops import _attending, _input_kinds, _scores

EDGE_VALUES = ("high", "low", "apart", "equal", "nan", "nan_lse")
FACTORS = {
    "parts": size(2, 1, 3, 8, alone=(0, 5, 16, 33, 64), longest=2**8),
    "rank": size(4, 3, alone=(2, 5), longest=0),
    "tokens": size(5, 1, 2, 19, alone=(0, 64, 65), longest=2**12),
    "heads": size(3, 1, 8, alone=(32,), longest=0),
    "depth": size(32, 1, 7, 64, alone=(0, 2, 72, 128, 129, 512), longest=2**8),
    "values": option("normal", alone=EDGE_VALUES, crossed=["high", "low"]),
    # Which parts have no keys, and what their outputs hold.
    "empty": option(None, "some", "rows", alone=("first", "all"), crossed=["some", "rows"]),
    "unused": option("zeros", "nan", alone=("stale", "inf"), needs="empty", crossed=["nan"]),
    "lses": option("float32", alone=["same"], crossed=()),
}
EDGES: list[Choice] = [
    *({"values": values} for values in EDGE_VALUES),
    *({"empty": empty} for empty in ("some", "rows", "first", "all")),
    {"empty": "some", "unused": "nan"},
    {"empty": "rows", "unused": "nan", "parts": 3},
    *({"parts": parts} for parts in (0, 1, 33)),
    {"tokens": 0},
    {"rank": 2},
    {"lses": "same"},
    {"upstream": "first"},
]


def rows_of(c: Choice) -> tuple[int, ...]:
    return (c["parts"], *(c["tokens"], c["heads"], 2)[: c["rank"] - 2])


def valid(c: Choice) -> bool:
    # A broadcast would hand an empty part's outputs to one that counts.
    keeps_places = c["layout"] != "broadcast" or c["empty"] is None or c["unused"] != "inf"
    is_forward = c["gradients"] == "off" or not c["values"].startswith("nan")
    has_tokens = c["rank"] > 2 or c["tokens"] == FACTORS["tokens"].baseline
    return 2 <= c["rank"] <= 5 and keeps_places and is_forward and has_tokens


def _empty(kind: str | None, draw: Draw, rows: tuple[int, ...]) -> Values:
    if kind in (None, "all"):
        return np.full(rows, kind == "all")
    if kind == "first":  # A running merge starts from nothing but these.
        return (np.indices(rows)[0] <= (rows[0] - 1) // 2) & (rows[0] > 1)
    empty = draw.inject(draw.chance(rows, 0.3), True)
    if kind == "rows":
        return empty | draw.inject(draw.chance(rows[1:], 0.2), True)
    return empty & (np.indices(rows)[0] != draw.rng.integers(max(rows[0], 1), size=rows[1:]))


def build(c: Choice, draw: Draw) -> Arguments:
    rows = rows_of(c)
    outputs, lses = draw.normal((*rows, c["depth"]), mean=0.5), draw.normal(rows, mean=3)
    match c["values"]:
        case "high" | "low" as kind:
            lses = lses + (250 if kind == "high" else -250)
        case "apart":
            lses = lses * 60
        case "equal":
            lses = np.full_like(lses, 5.5)
        case "nan":
            outputs = draw.inject(outputs, math.nan)
        case "nan_lse":
            lses = draw.inject(lses, math.nan)
    empty = _empty(c["empty"], draw, rows)
    unused = {"zeros": 0.0, "nan": math.nan, "inf": math.inf}.get(c["unused"], outputs)
    return {
        "outputs": draw.stored(np.where(empty[..., None], unused, outputs)),
        "lses": draw.stored(
            np.where(empty, -math.inf, lses), None if c["lses"] == "same" else "float32"
        ),
    }


def _share(part: Values, whole: Values) -> Values:
    return np.where(np.isneginf(part), 0, np.exp(part - whole))[..., None]


def one_at_a_time(xp: Any, outputs: Values, lses: Values) -> tuple[Values, Values]:
    """As ring attention merges, with a running `lse` and no maximum."""
    output = np.zeros(outputs.shape[1:], outputs.dtype)
    lse = np.full(lses.shape[1:], -np.inf, lses.dtype)
    for part, own in zip(outputs, lses, strict=True):
        previous, lse = lse, np.logaddexp(lse, own)
        added = np.where(np.isneginf(own)[..., None], 0, part * _share(own, lse))
        output = output * _share(previous, lse) + added
    return output, lse


def gradient_from_results(xp: Any, cotangent: Any, outputs: Values, lses: Values) -> Arguments:
    (do, dlse), (output, lse) = cotangent, one_at_a_time(xp, outputs, lses)
    weights = _share(lses, lse)
    excess = (do * (outputs - xp.narrow(output))).sum(-1) + (0 if dlse is None else dlse)
    dlses = np.where(np.isneginf(lses), 0, weights[..., 0] * excess)
    return {"outputs": weights * do, "lses": dlses}


def in_base_two(xp: Any, outputs: Values, lses: Values) -> tuple[Values, Values]:
    output, lse = merge_attention(xp, outputs, lses * np.float32(math.log(2)))
    return output, lse / np.float32(math.log(2))


def weighing_empty_parts(xp: Any, condition: Values, x: Any, otherwise: Any) -> Values:
    """Only the outputs are replaced by 0."""
    return otherwise if isinstance(x, float) and x == 0 else xp.where(condition, x, otherwise)


def without_rescaling(xp: Any, outputs: Values, lses: Values) -> tuple[Values, Values]:
    mean, _ = merge_attention(xp, outputs, np.where(np.isneginf(lses), lses, 0))
    return mean, merge_attention(xp, outputs, lses)[1]


BASE_TWO, EMPTY_POSITIVE = _attending.LSE_FAULTS
CORRECT = [
    ROUNDS_EVERY_STORE,
    PLAIN_LOOPS,
    TestKernel("one-at-a-time", forward=one_at_a_time, gradient=gradient_from_results),
]
INPUT_KINDS = _input_kinds.OF_SCORES
CASES = Cases(
    FACTORS,
    build,
    cost=lambda c: math.prod(rows_of(c)) * (c["depth"] + 1),
    valid=valid,
    edges=EDGES,
    large=[
        {"tokens": 140, "heads": 8, "depth": 64},
        {"parts": 1, "rank": 3, "tokens": 2**16 + 1, "depth": 1},
    ],
    shrinkable=("tokens", "heads"),
    open_axes={"outputs": slice(-1), "lses": slice(None)},
    faults=[
        *faults.general_faults(CONTRACT),
        *faults.REDUCTION_FAULTS,
        *_scores.SHIFT_FAULTS,
        *(fault for fault in _attending.FAULTS if fault.name == "backward-term-wrong:lse"),
        replace(
            BASE_TWO,
            mistake="`lses` and `lse` are taken as logarithms to base 2. They are natural ones.",
            forward=in_base_two,
            results=lambda results, _: results,
        ),
        replace(BASE_TWO, name="lse-base-two:result"),
        EMPTY_POSITIVE,
        Fault(
            "masked-row-nan",
            "A row whose parts are all empty divides 0 by 0. It must give zeros and -inf.",
            xp={"shift": lambda xp, x, axis: np.max(x, axis, keepdims=True, initial=-np.inf)},
        ),
        Fault(
            "empty-part-leaks",
            "An empty part's output is multiplied by a weight of 0, which keeps a NaN. Skip it.",
            xp={"where": weighing_empty_parts},
        ),
        Fault(
            "parts-averaged",
            "The parts have equal weights. Each must have exp(its lse - the joint lse).",
            forward=without_rescaling,
        ),
    ],
)
