"""The kinds of input that only some operators have, which their kernels may leave open."""

from collections.abc import Callable
from typing import Any

import numpy as np

from opspec._base.trees import Arguments
from opspec_conformance._cases.input_kinds import HUGE, reached_by
from opspec_conformance._judge.prepared_case import InputKind
from opspec_conformance._oracles.inputs import Inputs
from opspec_conformance._tolerances.formats import Values
from opspec_conformance.ops._losses import has_stray_label

_LARGE_MEAN = 4  # Up to this, mean(x * x) - mean(x)**2 loses at most four bits.


def _of_rows(name: str, meaning: str, test: Callable[[Values], Values]) -> InputKind:
    """The rows of a softmax whose largest score passes `test` decide what a NaN there reaches."""

    def shift(xp: Any, x: Values, axis: int) -> Values:
        peak = np.max(x, axis, keepdims=True, initial=-np.inf)
        return np.where(test(peak), np.nan, xp.shift(x, axis))

    return InputKind(name, meaning, decides=reached_by(xp={"shift": shift}))


def _is_mean_of_nothing(inputs: Inputs) -> bool:
    a = inputs.arguments
    return a["reduction"] == "mean" and bool(np.all(a["labels"] == a["ignore_index"]))


def _has_large_mean(x: Values) -> Values:
    if not x.size:
        return np.asarray(False)
    wide = x.astype(np.float64)
    with np.errstate(all="ignore"):
        return np.abs(wide.mean(-1, keepdims=True)) > _LARGE_MEAN * wide.std(-1, keepdims=True)


def _without_large_means(arguments: Arguments) -> Arguments:
    x = arguments["x"]
    return {**arguments, "x": np.where(_has_large_mean(x), x.dtype.type(np.nan), x)}


HUGE_SCORES = _of_rows(
    "huge-scores",
    "A row whose largest visible score is 1e4 or more in magnitude, and what it reaches.",
    lambda peak: np.isfinite(peak) & (np.abs(peak) >= HUGE),
)
OF_SCORES = (
    _of_rows(
        "hidden-rows",
        "A row with no visible score: its results, and the gradients that it adds to.",
        np.isneginf,
    ),
    HUGE_SCORES,
)
OF_LOSSES = (
    InputKind("all-ignored", "A mean over no labels.", occurs=_is_mean_of_nothing),
    InputKind(
        "bad-labels",
        "A label that is out of range.",
        occurs=lambda inputs: has_stray_label(inputs.arguments),
    ),
    HUGE_SCORES,
)
LARGE_MEAN = InputKind(
    "large-mean",
    f"A row whose mean is over {_LARGE_MEAN} standard deviations from 0, and what it reaches.",
    occurs=lambda inputs: bool(_has_large_mean(inputs.arguments["x"]).any()),
    decides=reached_by(arguments=_without_large_means),
)
