"""Tolerances from an ensemble of simulated runs, for a reference that has no contract.

The runs' errors are amplified, so the margins here are small. A kernel must meet four rules:

- Element: each error is within the element's worst in any run, or what is usual in the output.
- Crowd: most errors are within the element's own worst.
- RMS, and bias: these are within the worst run's.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np

from opspec._base.formats import Format
from opspec_conformance._results import Element, Finding, Rule
from opspec_conformance._tolerances.formats import FLOAT_FORMATS, Values
from opspec_conformance._tolerances.rules import Outcome, over_tolerance

COARSEST = 0.25
"""A check that could not see a relative error of this size has judged nothing."""

_PEAK, _POOLED, _RMS, _BIAS = 1.5, 2.5, 1.1, 1.5
_CROWD, _FEW, _SPARE = 0.2, 3, 16
_STRAYS = 0.001  # The share of elements that may err, or tip a near tie, as no run did.
_NEGLIGIBLE = 2.0**-64  # Beside the output's size. A fast exp may stop short of zero.
_SAMPLED = 4096


@dataclass(frozen=True)
class Ensemble:
    """One output's exact value, and a summary of how far the runs strayed from it."""

    value: Values
    format: Format | None
    """`None` for a discrete output, which is free wherever a run changed it."""
    peak: Values
    """Each element's largest error. It is infinite if a run disagreed about being finite."""
    rms: float = 0.0
    bias: float = 0.0
    jump: float = 0.0
    """The largest error that a near tie made."""
    ties: int = 0
    """How many elements an exact tie decides."""

    @classmethod
    def around(cls, value: Values, dtype: str) -> Self:
        return cls(value, FLOAT_FORMATS.get(dtype), np.zeros(value.shape))

    @np.errstate(all="ignore")
    def with_pairs(self, pairs: Iterable[tuple[Values, Values]]) -> Self:
        """With more runs, in pairs that made opposite errors."""
        errors, jump = [], self.jump
        for pair in pairs:
            plus, minus = map(self._error, pair)
            errors += [plus, minus]
            jump = max(jump, float(np.abs(_finite(plus + minus)).max(initial=0)))
        return replace(self._with_errors(errors), jump=jump)

    @np.errstate(all="ignore")
    def with_run(self, run: Values, amplification: float) -> Self:
        return self._with_errors([amplification * self._error(run)])

    def with_ties(self, ties: "Ensemble") -> Self:
        """With the errors of runs that only broke ties. A kernel may break all of them one way."""
        moved = ties.peak > 1e-9 * ties.size
        return replace(
            self,
            peak=self.peak + ties.peak,
            rms=self.rms + _rms(_finite(ties.peak)),
            bias=self.bias + 2 * ties.bias,
            jump=max(self.jump, ties.jump),
            ties=int(np.count_nonzero(moved)),
        )

    def pooled(self) -> Self:
        """With no element held to less than the usual error, however small it is."""
        return replace(self, peak=np.maximum(self.peak, self.rms * _POOLED / _PEAK))

    def times(self, factor: float) -> Self:
        return replace(
            self, peak=self.peak * factor, rms=self.rms * factor, bias=self.bias * factor
        )

    def _with_errors(self, errors: Sequence[Values]) -> Self:
        peak, rms, bias = np.array(self.peak), self.rms, self.bias
        for error in errors:
            np.maximum(peak, np.abs(error), out=peak)
            finite = _finite(error)
            rms, bias = max(rms, _rms(finite)), max(bias, abs(self._bias(finite)))
        return replace(self, peak=peak, rms=rms, bias=bias)

    def _error(self, run: Values) -> Values:
        """A misplaced NaN or infinity is an infinite error."""
        if self.format is None:
            return np.asarray(
                (run != self.value) & ((run == run) | (self.value == self.value)), "f8"
            )
        error = np.asarray(run.astype(np.float64, copy=False) - self.value)
        if not np.isfinite(error.sum()):
            matches = (run == self.value) | (np.isnan(run) & np.isnan(self.value))
            error = np.where(matches, 0.0, np.where(np.isnan(error), np.inf, error))
        return error

    @cached_property
    def _finite_value(self) -> Values:
        return _finite(self.value.astype(np.float64, copy=False))

    @cached_property
    def size(self) -> float:
        """The RMS of its finite values."""
        return _rms(self._finite_value)

    def _bias(self, error: Values) -> float:
        energy = self.size**2 * error.size
        return _dot(error, self._finite_value) / energy if energy else 0.0

    @property
    def rms_tolerance(self) -> float:
        if self.format is None:
            return 0.0
        return _RMS * self.rms + self.format.roundoff * self.size / 2 + self.format.tiny

    @property
    def cancels(self) -> bool:
        """Whether the output is zero but for rounding, as a bias's gradient is before a norm."""
        return self.format is not None and self.size <= self.rms / 10 + self.format.tiny

    def _own_tolerance(self, peak: Values, value: Values) -> Values:
        assert self.format is not None
        floor = self.format.tiny + _NEGLIGIBLE * self.size
        return _PEAK * peak + 2 * self.format.roundoff * np.abs(value) + floor

    def _crowd_tolerance(self, peak: Values, value: Values) -> Values:
        """Wide formats can spare a margin, for terms that cancel only in the kernel."""
        assert self.format is not None
        return self._own_tolerance(peak * (_SPARE if self.format.bits >= 24 else 1), value)

    def _tolerance(self, with_strays: bool) -> Values:
        """Another algorithm is not accurate in the same places, so errors are pooled."""
        size = np.abs(self._finite_value)
        relative = min(self.rms / self.size, 1) if self.size else 0.0
        pooled = _POOLED * np.maximum(self.rms, relative * size)
        own = self._own_tolerance(np.maximum(self.peak, pooled / _PEAK), size)
        return _PEAK * (own + self.jump) if with_strays else own

    @property
    @np.errstate(all="ignore")
    def resolution(self) -> float:
        """The smallest relative error, throughout the output, that the rules would see."""
        if self.value.size == 0:
            return 0.0
        if self.format is None:
            return float(np.mean(self.peak > 0))
        if self.size == 0 or np.mean(np.isinf(self.peak)) > COARSEST:
            return math.inf
        active = np.flatnonzero(self._finite_value)
        by_crowd = math.inf
        if len(active) > 10 * _FEW:
            some = active[:: len(active) // _SAMPLED + 1]
            size = np.abs(self._finite_value.flat[some])
            relative = np.sort(self._crowd_tolerance(self.peak.flat[some], size) / size)
            by_crowd = float(relative[len(some) // 2])
        return min(self.rms_tolerance / self.size, by_crowd)

    @np.errstate(all="ignore")
    def error_ratios(self, got: Values) -> Values:
        return self._ratios(got)[0]

    def _ratios(self, got: Values) -> tuple[Values, Values]:
        """Each element's error over its tolerance, and that tolerance."""
        if self.format is None:
            wrong, is_free = (self._error(got) > 0) & (self.peak == 0), self.peak > 0
            strays = np.count_nonzero(is_free) / 10 + bool(is_free.any())
            wrong &= np.count_nonzero(wrong) > strays
            return np.where(wrong, np.inf, 0.0), np.zeros(got.shape)
        for with_strays in (False, True):
            tolerance = self._tolerance(with_strays)
            ratios = over_tolerance(got, self.value, tolerance, self.format)
            ratios[np.isinf(self.peak)] = 0
            if not 0 < np.count_nonzero(ratios > 1) <= _STRAYS * got.size + self.ties + 1:
                break
        return ratios, tolerance

    @np.errstate(all="ignore")
    def compare(self, name: str, got: Values) -> Outcome:
        if got.size == 0:
            return Outcome(0.0, None, 0.0)
        got = got if self.format is None else got.astype(np.float64)
        ratios, tolerance = self._ratios(got)
        at = np.unravel_index(np.argmax(ratios), ratios.shape)
        worst = float(ratios[at])
        broken = self._element_rule(got, ratios, at) if worst > 1 else self._other_rules(got)
        if broken is None:
            return Outcome(worst, None, self.resolution)
        rule, ratio, message = broken
        numbers = float(got[at]), float(self.value[at]) + 0.0, float(tolerance[at])
        element = Element(tuple(map(int, at)), *numbers) if worst > 1 else None
        return Outcome(worst, Finding(rule, message, name, ratio, element), self.resolution)

    def _element_rule(
        self, got: Values, ratios: Values, at: tuple[np.intp, ...]
    ) -> tuple[Rule, float, str]:
        wrong, worst = f"{np.count_nonzero(ratios > 1)} of {got.size} elements", float(ratios[at])
        if self.format is None:
            return Rule.BITS, worst, f"{wrong} differ"
        if np.isfinite(got[at]) and np.isfinite(self.value[at]):
            return Rule.ELEMENT, worst, f"{wrong} exceed their tolerance"
        return Rule.SPECIAL, worst, f"{wrong} are wrong, and NaN or infinity is misplaced"

    def _other_rules(self, got: Values) -> tuple[Rule, float, str] | None:
        if self.format is None:
            return None
        error = np.where(np.isinf(self.peak), 0.0, _finite(got - self.value))
        if (ratio := _rms(error) / self.rms_tolerance) > 1:
            return Rule.RMS, ratio, f"the RMS error is {ratio:.3g} times its tolerance"
        # A zero that follows from the reference's structure may be noise in another algorithm.
        active = self._finite_value != 0
        is_off = np.abs(error) > self._crowd_tolerance(self.peak, self._finite_value)
        misses, is_noise = np.count_nonzero(is_off & active), self.rms_tolerance > 10 * self.size
        if not is_noise and (ratio := misses / (_CROWD * np.count_nonzero(active) + _FEW)) > 1:
            return (
                Rule.ELEMENT,
                ratio,
                f"{misses} of {got.size} elements err too much for their size",
            )
        bias = self._bias(error)
        floor = max(self.format.roundoff / 2, 2.0**-20) + self.format.tiny / max(self.size, 1e-300)
        if not is_noise and (ratio := abs(bias) / (_BIAS * self.bias + floor)) > 1:
            lean = f"it is {abs(bias):.2g} too {'large' if bias > 0 else 'small'}, relatively"
            return Rule.BIAS, ratio, f"{lean}, on average: {ratio:.3g} times its tolerance"
        return None


def _finite(x: Values) -> Values:
    return x if np.isfinite(x.sum()) else np.where(np.isfinite(x), x, 0.0)


def _rms(x: Values) -> float:
    return math.sqrt(_dot(x, x) / x.size) if x.size else 0.0


def _dot(x: Values, y: Values) -> float:
    """Without BLAS, whose threads would contend with the framework's."""
    axes = list(range(x.ndim))
    return float(np.einsum(x, axes, y, axes, []))
