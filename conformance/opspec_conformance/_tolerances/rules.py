"""The four rules for an output: each element, the RMS error, the bias, and NaN and infinity."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from opspec._base.formats import Format
from opspec_conformance._results import Element, Finding, Rule
from opspec_conformance._tolerances.formats import Values

VERSION = 2
MARGIN = 4.0
SIMULATIONS = 8
# A bias is one draw, judged against a spread estimated from eight. Their ratio follows Student's
# t, which passes 4 once in 250 outputs, and 12 once in 500,000.
BIAS_MARGIN = 12.0
_NOISE_OVER_SIGNAL = 1e3
_NO_WIDER_FORMAT = "the RMS error of float64 outputs, since the simulations are in float64 too"
_NO_SIMULATION = "the RMS error and the bias where an allowed rounding gives NaN or infinity"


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


class _NotFinite(Exception):
    """A simulation has a NaN or an infinity where the right value has none."""


@np.errstate(all="ignore")
def compare(got: Values, expected: Expected, left_open: Values | None = None) -> Outcome:
    """The worst element's error over its tolerance, and the first rule that `got` breaks."""
    if got.size == 0:
        return Outcome(0.0, None)
    got = got.astype(np.float64)
    ratios, judged = error_ratios(got, expected), np.isfinite(expected.value)
    if left_open is not None:
        ratios, judged = np.where(left_open, 0.0, ratios), judged & ~left_open
    worst = float(ratios.max())
    if worst > 1:
        return Outcome(worst, _wrong_elements(got, expected, ratios))
    if expected.format.bits > 24:
        return Outcome(worst, None, gaps=(_NO_WIDER_FORMAT,))
    got = _without_infinities(got, expected)
    try:
        return Outcome(worst, _wrong_on_average(got, expected, judged))
    except _NotFinite:  # As when an allowed store flushes a divisor to zero.
        for number in range(SIMULATIONS):
            judged = judged & np.isfinite(expected.simulate(number))
        return Outcome(worst, _wrong_on_average(got, expected, judged), gaps=(_NO_SIMULATION,))


def _wrong_elements(got: Values, expected: Expected, ratios: Values) -> Finding:
    at = np.unravel_index(np.argmax(ratios), ratios.shape)
    value, tolerance = float(expected.value[at]) + 0.0, MARGIN * float(expected.bound[at])
    worst = Element(tuple(map(int, at)), float(got[at]), value, tolerance)
    rule, problem = Rule.ELEMENT, "exceed their tolerance"
    if not (math.isfinite(worst.got) and math.isfinite(value)):
        rule, problem = Rule.SPECIAL, "are wrong, and NaN or infinity is misplaced"
    message = f"{np.count_nonzero(ratios > 1)} of {got.size} elements {problem}"
    return Finding(rule, message, expected.name, float(ratios[at]), worst)


def _wrong_on_average(got: Values, expected: Expected, judged: Values) -> Finding | None:
    """Such a finding names no element, since each one is within its tolerance."""
    if not judged.any():
        return None
    picked: Any = ... if judged.all() else judged  # A mask would copy each array.
    got, value, format = got[picked], expected.value[picked], expected.format

    def simulations() -> Iterator[Values]:
        for number in range(SIMULATIONS):
            if not np.isfinite(simulated := expected.simulate(number)[picked]).all():
                raise _NotFinite
            yield simulated

    error, size = _rms(got - value), _rms(value)
    if error > (limit := _rms_limit(error, value, format, simulations())):
        # Terms that cancel round alike or a whole step apart, which eight simulations may miss.
        if limit > _NOISE_OVER_SIGNAL * size + 2 * MARGIN * format.tiny:
            return None
        # Lanes that keep their signs apart, which no simulation does, also show only there.
        if limit > size and error <= (limit := MARGIN * limit):
            return None
        message = (
            f"the RMS error is {error:.3g}, and {limit:.3g} is allowed "
            f"(the right values' RMS is {size:.3g})"
        )
        return Finding(Rule.RMS, message, expected.name, error / limit)
    # A gradient that cancels to zero is only float64's noise, which has no direction to lean in.
    if format.bits == 24 or size == 0 or error > _NOISE_OVER_SIGNAL * size:
        return None
    bias = _bias(got, value)
    if abs(bias) > (limit := _bias_limit(abs(bias), value, format, simulations())):
        lean = f"it is {abs(bias):.2%} too {'large' if bias > 0 else 'small'} on average"
        message = f"{lean}, and {limit:.2%} is allowed"
        return Finding(Rule.BIAS, message, expected.name, abs(bias) / limit)
    return None


def _without_infinities(got: Values, expected: Expected) -> Values:
    """Each infinity as the number nearest to the right one that would have overflowed."""
    if not (infinite := np.isinf(got)).any():
        return got
    sign = np.sign(got)
    return np.where(infinite, sign * np.fmax(sign * expected.value, expected.format.largest), got)


@np.errstate(all="ignore")
def is_lost(got: Values, expected: Expected, left_open: Values) -> bool:
    """Whether `got` is hardly nearer to the right answer than zeros, which are not that answer."""
    judged = np.isfinite(expected.value) & ~left_open
    if not judged.any():
        return False
    got, value = _without_infinities(got.astype(np.float64), expected), expected.value[judged]
    size = _rms(value)
    if _rms(got[judged] - value) < 0.9 * size or size <= expected.format.tiny:
        return False
    noise = np.abs(expected.simulate(0)[judged] - value)
    return bool(np.any(_NOISE_OVER_SIGNAL * np.abs(value) > _rms(noise[np.isfinite(noise)])))


@np.errstate(all="ignore")
def chaotic(expected: Expected) -> Values:
    """The elements that some simulation moves by half their size."""
    errors = (np.abs(expected.simulate(number) - expected.value) for number in range(SIMULATIONS))
    return np.any([error > np.abs(expected.value) / 2 for error in errors], axis=0)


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


def _rms_limit(error: float, value: Values, format: Format, runs: Iterator[Values]) -> float:
    """The tolerance of the RMS error, which is `MARGIN` times that of the simulations."""
    floor = format.roundoff * _rms(value) / 3 + format.tiny

    def limit(errors: list[float]) -> float:
        # Where a few roundings decide the error, eight samples say little: allow for their spread.
        spread = 3 * float(np.std(errors)) if len(errors) == SIMULATIONS else 0.0
        return MARGIN * (_pooled_rms(errors) + spread + floor)

    return _enough(error, (_rms(run - value) for run in runs), limit)


def _bias_limit(bias: float, value: Values, format: Format, runs: Iterator[Values]) -> float:
    """The tolerance of a bias: an error that leans one way, as truncation's does."""
    floor = format.roundoff / 4 + format.tiny / _rms(value)
    biases = (_bias(run, value) for run in runs)
    return _enough(bias, biases, lambda seen: BIAS_MARGIN * _pooled_rms(seen) + floor)


def _enough(
    measured: float, samples: Iterator[float], limit: Callable[[list[float]], float]
) -> float:
    """The limit on `measured`. Each simulation can only raise that, so stop once it is met."""
    seen: list[float] = []
    while measured > limit(seen) and len(seen) < SIMULATIONS:
        seen.append(next(samples))
    return limit(seen)


def _pooled_rms(seen: list[float]) -> float:
    """The RMS over all the simulations, with zero for those that have not run yet."""
    return math.hypot(*seen) / math.sqrt(SIMULATIONS)


def _rms(x: Values) -> float:
    return math.sqrt(np.vdot(x, x) / max(x.size, 1))


def _bias(x: Values, value: Values) -> float:
    return float(np.vdot(x - value, value) / np.vdot(value, value))
