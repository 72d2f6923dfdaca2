"""Where two runs first diverge."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import cache, partial
from numbers import Real
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from opspec_conformance._report import text
from opspec_conformance._results import Element, Finding, Rule
from opspec_conformance._runs.record import Run

Tolerance: TypeAlias = float | Mapping[str, float]


@dataclass(frozen=True, repr=False)
class Comparison:
    """True if two runs agree. Printing it explains the first divergence."""

    share: float
    """The largest error over its tolerance, up to the first divergence."""
    _finding: Finding | None = None

    @property
    def step(self) -> int | None:
        """The first step at which the runs diverge."""
        return self._finding.step if self._finding else None

    @property
    def tensor(self) -> str | None:
        """The first tensor to diverge at that step, in the order of recording."""
        return self._finding.output if self._finding else None

    def __bool__(self) -> bool:
        return self._finding is None

    def __repr__(self) -> str:
        if self._finding is None:
            return f"The runs agree. The largest error is {self.share:.2g} of its tolerance."
        return "\n".join(["The runs diverge.", *text.finding(self._finding)])


def compare_runs(
    got: Run, expected: Run, *, rtol: Tolerance = 1e-5, atol: Tolerance = 1e-8, rms: Tolerance = 0.0
) -> Comparison:
    """Find the first step and tensor at which two runs diverge.

    A tensor agrees if each element is within `atol + rtol * abs(expected)`, or else if the RMS of
    its error is within `rms` times its own. The second rule suits fp8, where one rounding that
    falls the other way moves a few elements far. A NaN or an infinity must match, and so must the
    steps, names and shapes.

    Each tolerance is a number, or a dict from patterns of names, such as `"*.bias"`, to numbers.
    The first pattern that matches counts.
    """
    for argument, run in {"got": got, "expected": expected}.items():
        if not isinstance(run, Run):
            raise TypeError(f"compare_runs: {argument} must be a Run, got a {type(run).__name__}.")
    if not any(expected.values()):
        raise ValueError("compare_runs: expected is empty. Call its `record` at each step.")
    limits = [_by_name(*given) for given in {"rtol": rtol, "atol": atol, "rms": rms}.items()]
    largest = 0.0
    for step in sorted({*got, *expected}):
        ours, theirs = got.get(step, {}), expected.get(step, {})
        for name in {**theirs, **ours}:
            diverged = partial(Finding, Rule.DIVERGENCE, output=name, step=step)
            if problem := _mismatch(ours.get(name), theirs.get(name)):
                return Comparison(math.inf, diverged(f"at step {step}, {problem}"))
            ratio, fault = _measure(ours[name], theirs[name], *(limit(name) for limit in limits))
            largest = max(largest, ratio)
            if fault is not None:
                problem, worst = fault
                finding = diverged(f"at step {step}, {problem}", ratio=ratio, worst=worst)
                return Comparison(largest, finding)
    return Comparison(largest)


def _by_name(argument: str, given: Tolerance) -> Callable[[str], float]:
    table = given if isinstance(given, Mapping) else {"*": given}
    if not all(isinstance(x, Real) and 0 <= float(x) < math.inf for x in table.values()):
        raise ValueError(
            f"compare_runs: {argument} must be 0 or more, or a dict of such, got {given!r}."
        )

    @cache
    def limit(name: str) -> float:
        for pattern, value in table.items():
            if name == pattern or fnmatchcase(name, pattern):
                return value
        raise ValueError(f'compare_runs: no pattern in {argument} matches {name!r}. Add "*".')

    return limit


def _mismatch(got: NDArray[Any] | None, expected: NDArray[Any] | None) -> str | None:
    if got is None or expected is None:
        return "it is missing" if got is None else "it is not expected"
    if got.shape != expected.shape:
        return f"its shape is {got.shape}, expected {expected.shape}"
    return None


@np.errstate(all="ignore")
def _measure(
    got: NDArray[Any], expected: NDArray[Any], rtol: float, atol: float, rms: float
) -> tuple[float, tuple[str, Element] | None]:
    """The error over its tolerance and, if that is above 1, what is wrong."""
    same = got == expected
    if same.all():
        return 0.0, None
    ours, theirs = got.astype(np.float64), expected.astype(np.float64)
    same |= np.isnan(ours) & np.isnan(theirs)
    size = np.where(np.isfinite(theirs), np.abs(theirs), 0.0)
    error, tolerances = np.where(same, 0.0, np.abs(ours - theirs)), atol + rtol * size
    ratios = np.where(same, 0.0, error / tolerances)
    ratios[np.isnan(ratios)] = math.inf
    ratio = float(ratios.max())
    spread = float(np.linalg.norm(error) / np.linalg.norm(size)) if rms else math.nan
    if spread / (rms or 1) < ratio:
        ratio = spread / rms
    if ratio <= 1:
        return ratio, None

    wrong = ratios > 1
    problem = f"{wrong.sum()} of {wrong.size} values {'is' if wrong.sum() == 1 else 'are'} off"
    if math.isfinite(spread):
        problem = f"its RMS error is {spread:.2g} of its RMS, and {rms:g} would pass"
    ranking = ratios if atol or rtol else np.where(wrong, np.nan_to_num(error, nan=math.inf), -1)
    index = tuple(map(int, np.unravel_index(ranking.argmax(), ratios.shape)))
    tolerance = math.nan if rms and not tolerances[index] else float(tolerances[index])
    return ratio, (problem, Element(index, float(ours[index]), float(theirs[index]), tolerance))
