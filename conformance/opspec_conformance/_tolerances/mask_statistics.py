"""Judging a dropout mask whose bits the contract leaves to the kernel."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from opspec_conformance._results import Finding, Rule
from opspec_conformance._tolerances.formats import Values

_THRESHOLD = 25.0  # By Chernoff's bound, a fair mask fails a test with probability < 2 * e**-25.


class Mask(NamedTuple):
    """Which elements a kernel's dropout keeps."""

    kept: Values
    seen: Values
    """Where `kept` is known. A masked attention weight is zero whether it is dropped or not."""
    axes: tuple[str, ...]
    """The name of each axis, for reports."""


def judge_mask(mask: Mask, other: Mask, rate: float, other_is: str) -> Iterator[Finding]:
    """Check the rate, and independence along each axis and from the mask of an `other` call."""
    dropped = ~mask.kept[mask.seen]
    if _improbable(dropped, rate):
        yield Finding(
            Rule.DROPOUT_RATE, f"it drops {dropped.mean():.3g} of the elements, not {rate}"
        )
        return
    agreement = rate**2 + (1 - rate) ** 2
    agree = (mask.kept == other.kept)[mask.seen]
    if _improbable(agree, agreement):
        message = f"{other_is} agrees with {agree.mean():.0%} of the mask, not {agreement:.0%}"
        yield Finding(Rule.DROPOUT_REPEATS, message)
    for axis, name in enumerate(mask.axes):
        for lag in _lags(mask.kept.shape[axis]):
            agree = _agreement(mask, axis, lag)
            if _improbable(agree, agreement):
                yield Finding(
                    Rule.DROPOUT_CORRELATED,
                    f"the masks {lag} apart along {name} agree in {agree.mean():.0%} of places, "
                    f"not {agreement:.0%}",
                )
                return


def _lags(size: int) -> list[int]:
    """Neighbours, and the distances at which tiles would repeat."""
    return [lag for lag in sorted({3, size // 2, *(2**n for n in range(17))}) if 0 < lag < size]


def _agreement(mask: Mask, axis: int, lag: int) -> Values:
    """Compare elements `lag` apart. No element is in two pairs, so the pairs are independent."""
    first = np.arange(mask.kept.shape[axis] - lag)
    first = first[first // lag % 2 == 0]
    kept, seen = (
        [np.take(x, at, axis) for at in (first, first + lag)] for x in (mask.kept, mask.seen)
    )
    return (kept[0] == kept[1])[seen[0] & seen[1]]


def _improbable(events: Values, probability: float) -> bool:
    if events.size == 0:
        return False
    rate = float(events.mean())
    pairs = [(p, q) for p, q in ((rate, probability), (1 - rate, 1 - probability)) if p > 0]
    divergence = sum(p * math.log(p / q) if q > 0 else math.inf for p, q in pairs)
    return events.size * divergence > _THRESHOLD
