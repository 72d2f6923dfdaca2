"""The four rules for an output: each element, the RMS error, the bias, and NaN and infinity."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from opspec_conformance._results import Element, Finding, Rule
from opspec_conformance._tolerances.formats import Format, Values

VERSION = 1
MARGIN = 4.0
SIMULATIONS = 8
# A bias is one draw, judged against a spread estimated from eight. Their ratio follows Student's
# t, which passes 4 once in 250 outputs, and 12 once in 500,000.
BIAS_MARGIN = 12.0
_NOISE_OVER_SIGNAL = 1e3


class Outcome(NamedTuple):
    """Of judging one output."""

    ratio: float
    """The worst element's error over its tolerance."""
    finding: Finding | None
    resolution: float | None = None
    """The smallest relative error that would have been seen, if that is known."""
    gaps: tuple[str, ...] = ()
    """Each rule that was switched off, and why. A phrase is the same in every case."""
    why_unjudged: str | None = None
    """Why some elements could not be judged, although they were not left open."""


@dataclass(frozen=True)
class Expected:
    """One output's right value, and a bound on each element's error."""

    name: str
    value: Values
    bound: Values
    format: Format
    simulate: Callable[[int], Values]
    """The output as the rounding simulation with this number computes it. It may be slow."""


@np.errstate(all="ignore")
def compare(
    got: Values, expected: Expected, left_open: Values | None = None
) -> tuple[float, Finding | None]:
    """The worst element's error over its tolerance, and the first rule that `got` breaks."""
    if got.size == 0:
        return 0.0, None
    got = got.astype(np.float64)
    judged = np.True_ if left_open is None else ~left_open
    ratios = np.where(judged, error_ratios(got, expected), 0.0)
    at = np.unravel_index(np.argmax(ratios), ratios.shape)
    worst = float(ratios[at])

    def failure(rule: Rule, ratio: float, message: str) -> tuple[float, Finding]:
        value, tolerance = float(expected.value[at]) + 0.0, MARGIN * float(expected.bound[at])
        element = Element(tuple(map(int, at)), float(got[at]), value, tolerance)
        return worst, Finding(rule, message, expected.name, ratio, element)

    if worst > 1:
        wrong = f"{np.count_nonzero(ratios > 1)} of {got.size} elements"
        if np.isfinite(got[at]) and np.isfinite(expected.value[at]):
            return failure(Rule.ELEMENT, worst, f"{wrong} exceed their tolerance")
        return failure(Rule.SPECIAL, worst, f"{wrong} are wrong, and NaN or infinity is misplaced")
    finite = judged & np.isfinite(got) & np.isfinite(expected.value)
    if finite.any() and expected.format.bits <= 24:  # Simulations are in float64 themselves.
        if (ratio := _rms_ratio(got, expected, finite)) > 1:
            return failure(Rule.RMS, ratio, f"the RMS error is {ratio:.3g} times its tolerance")
        if expected.format.bits < 24 and (ratio := _bias_ratio(got, expected, finite)) > 1:
            bias = _bias(got[finite], expected.value[finite])
            lean = f"it is {abs(bias):.2%} too {'large' if bias > 0 else 'small'} on average"
            return failure(Rule.BIAS, ratio, f"{lean}, {ratio:.3g} times its tolerance")
    return worst, None


def wrong_bits(got: Values, expected: Values) -> Values:
    """For discrete results. Any NaN matches any other."""
    a, b = got.astype(np.float64), expected.astype(np.float64)
    return ((got != expected) | (np.signbit(a) != np.signbit(b))) & ~(np.isnan(a) & np.isnan(b))


def compare_bits(
    got: Values, expected: Values, name: str, left_open: Values | None = None
) -> Finding | None:
    wrong = wrong_bits(got, expected)
    if left_open is not None:
        wrong = wrong & ~left_open
    if not wrong.any():
        return None
    at = np.unravel_index(np.argmax(wrong), got.shape)
    first = Element(tuple(map(int, at)), float(got[at]), float(expected[at]), 0.0)
    return Finding(Rule.BITS, f"{wrong.sum()} of {got.size} elements differ", name, None, first)


def error_ratios(got: Values, expected: Expected) -> Values:
    return over_tolerance(got, expected.value, MARGIN * expected.bound, expected.format)


@np.errstate(all="ignore")
def over_tolerance(got: Values, value: Values, tolerance: Values, format: Format) -> Values:
    """Each element's error over its tolerance. A misplaced NaN or infinity gives infinity."""
    ratios = np.asarray(np.abs(got - value) / tolerance)
    if np.isfinite(ratios.sum()):
        return ratios
    overflows = np.isinf(got) & (np.sign(got) * value + tolerance > format.largest)
    matches = (got == value) | (np.isnan(got) & np.isnan(value)) | overflows
    return np.where(matches, 0.0, np.where(np.isnan(ratios), np.inf, ratios))


def _rms_ratio(got: Values, expected: Expected, finite: Values) -> float:
    """The RMS error over its tolerance, which is `MARGIN` times that of the simulations."""
    value = expected.value[finite]
    floor = expected.format.roundoff * _rms(value) / 3 + expected.format.tiny

    def limit(errors: list[float]) -> float:
        # Where a few roundings decide the error, eight samples say little: allow for their spread.
        spread = 3 * float(np.std(errors)) if len(errors) == SIMULATIONS else 0.0
        return MARGIN * (_pooled_rms(errors) + spread + floor)

    errors = (_rms(expected.simulate(n)[finite] - value) for n in range(SIMULATIONS))
    return _over_limit(_rms(got[finite] - value), errors, limit)


def _bias_ratio(got: Values, expected: Expected, finite: Values) -> float:
    """The bias over its tolerance. A bias is an error that leans one way, as truncation's does."""
    value = expected.value[finite]
    # A gradient that cancels to zero is only float64's noise, which has no direction to lean in.
    if _rms(value) == 0 or _rms(got[finite] - value) > _NOISE_OVER_SIGNAL * _rms(value):
        return 0.0
    floor = expected.format.roundoff / 4 + expected.format.tiny / _rms(value)
    biases = (_bias(expected.simulate(n)[finite], value) for n in range(SIMULATIONS))
    return _over_limit(
        abs(_bias(got[finite], value)), biases, lambda seen: BIAS_MARGIN * _pooled_rms(seen) + floor
    )


def _over_limit(
    measured: float, samples: Iterator[float], limit: Callable[[list[float]], float]
) -> float:
    """`measured` over its limit. Each simulation can only raise that, so stop once it is met."""
    seen: list[float] = []
    while measured > limit(seen) and len(seen) < SIMULATIONS:
        seen.append(next(samples))
    # A simulation is not finite if a permitted store flushes a divisor: then anything goes.
    return measured / limit(seen) if all(map(math.isfinite, seen)) else 0.0


def _pooled_rms(seen: list[float]) -> float:
    """The RMS over all the simulations, with zero for those that have not run yet."""
    return math.hypot(*seen) / math.sqrt(SIMULATIONS)


def _rms(x: Values) -> float:
    return math.sqrt(np.vdot(x, x) / x.size)


def _bias(x: Values, value: Values) -> float:
    return float(np.vdot(x - value, value) / np.vdot(value, value))
