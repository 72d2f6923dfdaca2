"""The four rules that an output must meet."""

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from opspec_conformance._findings import Element, Finding
from opspec_conformance._oracle import REPLAYS, Expected
from opspec_conformance._tracked import Values

VERSION = 1
MARGIN = 4.0
# A gain is one draw, judged against a spread estimated from eight. Their ratio follows Student's
# t, which passes 4 once in 250 outputs, and 12 once in 500,000.
GAIN_MARGIN = 12.0
_DROWNED = 1e3


class Comparison(NamedTuple):
    share: float
    """The worst element's error over its pass mark."""
    finding: Finding | None


@np.errstate(all="ignore")
def compare(got: Values, expected: Expected) -> Comparison:
    if got.size == 0:
        return Comparison(0.0, None)
    got = got.astype(np.float64)
    shares = element_shares(got, expected)
    at = np.unravel_index(np.argmax(shares), shares.shape)
    share = float(shares[at])

    def failure(rule: str, ratio: float, message: str) -> Comparison:
        mark = MARGIN * float(expected.bound[at])
        worst = Element(tuple(map(int, at)), float(got[at]), float(expected.value[at]) + 0.0, mark)
        return Comparison(share, Finding(rule, message, expected.name, ratio, worst))

    if share > 1:
        wrong = f"{np.count_nonzero(shares > 1)} of {got.size} elements"
        if np.isfinite(got[at]) and np.isfinite(expected.value[at]):
            return failure("element", share, f"{wrong} miss the pass mark")
        return failure("special", share, f"{wrong} are wrong, and NaN or infinity is misplaced")
    if expected.format.bits > 24:  # Replays are in float64 themselves.
        return Comparison(share, None)
    finite = np.isfinite(got) & np.isfinite(expected.value)
    if finite.any():
        if (ratio := _rms_share(got, expected, finite)) > 1:
            return failure("rms", ratio, f"the RMS error is {ratio:.3g} times its pass mark")
        if expected.format.bits < 24 and (ratio := _gain_share(got, expected, finite)) > 1:
            gain = _gain(got[finite], expected.value[finite])
            lean = f"{abs(gain):.2%} too {'large' if gain > 0 else 'small'}"
            return failure(
                "gain", ratio, f"it is {lean} on average, {ratio:.3g} times its pass mark"
            )
    return Comparison(share, None)


def wrong_bits(got: Values, expected: Values) -> Values:
    """For discrete results. Any NaN matches any other."""
    a, b = got.astype(np.float64), expected.astype(np.float64)
    return ((got != expected) | (np.signbit(a) != np.signbit(b))) & ~(np.isnan(a) & np.isnan(b))


def compare_bits(got: Values, expected: Values, name: str) -> Finding | None:
    wrong = wrong_bits(got, expected)
    if not wrong.any():
        return None
    at = np.unravel_index(np.argmax(wrong), got.shape)
    first = Element(tuple(map(int, at)), float(got[at]), float(expected[at]), 0.0)
    return Finding("bits", f"{wrong.sum()} of {got.size} elements differ", name, None, first)


@np.errstate(all="ignore")
def element_shares(got: Values, expected: Expected) -> Values:
    """Rules 1 and 4: each element's error over its pass mark."""
    value, mark = expected.value, MARGIN * expected.bound
    shares = np.abs(got - value) / mark
    overflows = np.isinf(got) & (np.sign(got) * value + mark > expected.format.largest)
    matches = (got == value) | (np.isnan(got) & np.isnan(value)) | overflows
    return np.where(matches, 0.0, np.where(np.isnan(shares), np.inf, shares))


def _rms_share(got: Values, expected: Expected, finite: Values) -> float:
    """Rule 2: the RMS error over 4 times that of the replays."""
    value = expected.value[finite]
    floor = expected.format.roundoff * _rms(value) / 3 + expected.format.tiny

    def limit(errors: list[float]) -> float:
        # Where a few roundings decide the error, eight samples say little: allow for their spread.
        spread = 3 * float(np.std(errors)) if len(errors) == REPLAYS else 0.0
        return MARGIN * (_rms_of_replays(errors) + spread + floor)

    errors = (_rms(replay[finite] - value) for replay in expected.replays())
    return _share(_rms(got[finite] - value), errors, limit)


def _gain_share(got: Values, expected: Expected, finite: Values) -> float:
    """Rule 3: an error that leans one way, as truncation does."""
    value = expected.value[finite]
    # A gradient that cancels to zero is only float64's noise, which has no direction to lean in.
    if _rms(value) == 0 or _rms(got[finite] - value) > _DROWNED * _rms(value):
        return 0.0
    floor = expected.format.roundoff / 4 + expected.format.tiny / _rms(value)
    gains = (_gain(replay[finite], value) for replay in expected.replays())
    return _share(
        abs(_gain(got[finite], value)),
        gains,
        lambda seen: GAIN_MARGIN * _rms_of_replays(seen) + floor,
    )


def _share(
    measured: float, samples: Iterator[float], limit: Callable[[list[float]], float]
) -> float:
    """`measured` over its limit. Each replay can only raise that, so stop once it is met."""
    seen: list[float] = []
    while measured > limit(seen) and len(seen) < REPLAYS:
        seen.append(next(samples))
    # A replay is not finite if a permitted store flushes a divisor to zero. Then anything goes.
    return measured / limit(seen) if all(map(math.isfinite, seen)) else 0.0


def _rms_of_replays(seen: list[float]) -> float:
    """Counts the replays that have not run as zero."""
    return math.hypot(*seen) / math.sqrt(REPLAYS)


def _rms(x: Values) -> float:
    return math.sqrt(np.vdot(x, x) / x.size)


def _gain(x: Values, value: Values) -> float:
    return float(np.vdot(x - value, value) / np.vdot(value, value))
