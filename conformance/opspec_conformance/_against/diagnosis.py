"""Explaining a wrong output: by one mistaken step of the reference, or by a narrower dtype."""

import math
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace

import numpy as np

from opspec._adapters.recording import Change, Unrecordable
from opspec_conformance._against.draws import is_constant
from opspec_conformance._against.verdict import Verdict
from opspec_conformance._diagnosis.causes import Cause, Suggestion
from opspec_conformance._diagnosis.heat_map import HeatMap
from opspec_conformance._oracles.recording import Ensembles, roundings
from opspec_conformance._tolerances.ensemble import COARSEST, Ensemble
from opspec_conformance._tolerances.formats import FLOAT_FORMATS, Values

_SECONDS = 5.0
_EXPLAINED = 0.2  # The most of the kernel's error that a mistake may leave.
_MOST_FITS = 12
_NARROWER = {"relaxed": "as TF32", "float16": "in float16", "bfloat16": "in bfloat16"}


def diagnosed(cause: Cause, verdict: Verdict, precision: str) -> Cause:
    if not verdict.wrong:
        return cause
    name, got = next(iter(verdict.wrong.items()))
    cause = replace(cause, heat=HeatMap.of(name, verdict.oracle.error_ratios(name, got)))
    if got.size > 1 and is_constant(got):
        return replace(
            cause, remarks=(f"Every element of {name} is {float(got.flat[0]) + 0.0:g}.",)
        )
    with suppress(Unrecordable), np.errstate(all="ignore"):
        if mistake := _mistaken_step(verdict, name, got):
            return replace(cause, suggestion=Suggestion("one-step", mistake, is_convention=False))
        return replace(cause, remarks=tuple(_about_precision(verdict, precision)))
    return cause


def _mistaken_step(verdict: Verdict, name: str, got: Values) -> str | None:
    ensembles = verdict.case.ensembles
    fit, deadline = _Fit(name, got, ensembles.stage(0)[name]), time.monotonic() + _SECONDS
    for change in ensembles.recording.changes(name):
        if time.monotonic() > deadline:
            break
        number = None if change.original is None else fit.best_number(change, change.original)
        if fit.explains(fit.play(change, number)):
            return change.describe(number)
    return None


class _Fit:
    """How well the reference with one mistake matches the kernel's output."""

    def __init__(self, name: str, got: Values, ensemble: Ensemble) -> None:
        self._name, self._got, self._ensemble = name, got.astype(np.float64), ensemble
        self._right = ensemble.value.astype(np.float64)

    def play(self, change: Change, number: float | None) -> Values | None:
        outputs = change.play(number)
        return None if outputs is None else outputs[self._name].astype(np.float64)

    def explains(self, values: Values | None) -> bool:
        if values is None:
            return False
        growth = max(_rms(values) / (_rms(self._right) or math.inf), 1)
        distance = self._distance(values)
        is_close = distance <= 2 * growth * self._ensemble.rms_tolerance
        return is_close and distance < _EXPLAINED * self._distance(self._right)

    def best_number(self, change: Change, original: float) -> float:
        """By the secant method, on the least squares of what is left."""
        number, values = original, self._right
        trial = original * 1.01 if original else 1e-3
        for attempt in range(_MOST_FITS):
            if trial == number or (new := self.play(change, trial)) is None:
                break
            if attempt and not self._distance(new) < 0.9 * self._distance(values):
                return trial if self._distance(new) < self._distance(values) else number
            slope = np.nan_to_num((new - values) / (trial - number))
            step = np.vdot(slope, np.nan_to_num(self._got - new)) / np.vdot(slope, slope)
            number, values, trial = trial, new, trial + float(step)
            if not math.isfinite(trial):
                break
            trial = trial if trial * original >= 0 or abs(original) > 1e-3 else 0.0
        return number

    def _distance(self, values: Values) -> float:
        is_alike = (values == self._got) | (np.isnan(values) & np.isnan(self._got))
        difference = np.where(is_alike, 0.0, values - self._got)
        return _rms(difference) if np.isfinite(difference).all() else math.inf


def _rms(x: Values) -> float:
    finite = x[np.isfinite(x)]
    return math.sqrt(np.vdot(finite, finite) / max(x.size, 1))


def _about_precision(verdict: Verdict, precision: str) -> Iterator[str]:
    if FLOAT_FORMATS[verdict.case.variation.dtype].bits >= 24:
        tried = list(_NARROWER)
        tried = tried[tried.index(precision) + 1 :] if precision in tried else tried
        ways = {name: _NARROWER[name] for name in tried}
    else:
        ways = {"strict": "with the reference's roundings"} if precision == "fused" else {}
        ways |= {"relaxed": "with every step in 16 bits"} if precision != "relaxed" else {}
    for narrower, way in ways.items():
        if _would_pass(verdict, narrower):
            yield f'It would pass {way}. If that is meant, say precision="{narrower}".'
            return
    if ways:
        yield f"Precision is not the cause: it would not pass {', nor '.join(ways.values())}."


def _would_pass(verdict: Verdict, precision: str) -> bool:
    case = verdict.case
    dtypes = {name: y.dtype.name for name, y in case.expected.items()}
    arithmetic = roundings(precision, case.variation.dtype)
    ensembles = Ensembles(case.ensembles.recording, arithmetic, dtypes).stage(1)
    outcomes = (ensembles[name].compare(name, got) for name, got in verdict.wrong.items())
    return all(
        finding is None and ((resolution or 0) < COARSEST or ensembles[name].cancels)
        for name, (_, finding, resolution, *_) in zip(verdict.wrong, outcomes, strict=True)
    )
