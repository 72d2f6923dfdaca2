"""Checking a contract's gradient against finite differences of its reference, in float64.

The contract is blamed only at a single element where the reference is plainly smooth. At a kink or
a jump the differences disagree among themselves, and nothing is concluded.
"""

from dataclasses import replace
from enum import Enum
from typing import NamedTuple

import numpy as np

from opspec._base.trees import arrays_of, map_arrays, with_arrays
from opspec_conformance._oracles.evaluation import evaluate
from opspec_conformance._oracles.inputs import Inputs, gradient_name
from opspec_conformance._results import Finding, Rule
from opspec_conformance._tolerances.bounds import Bounds
from opspec_conformance._tolerances.formats import FLOAT_FORMATS, STRICT, Values
from opspec_conformance._tolerances.rules import MARGIN
from opspec_conformance._tolerances.tracked import CannotFollow, Tracked

_LONG, _SHORT = 2.0**-16, 2.0**-24  # Steps, relative to an element's size.
_SMOOTH = 1e-3  # How far the slopes may differ, for their size, where there is no kink.
_RESOLUTION = 2.0**-23  # Less than this would not show in float32.
_MOST_PROBES = 48


class _Verdict(Enum):
    AGREES, DIFFERS, UNCLEAR = range(3)


class _Probe(NamedTuple):
    places: Values
    verdict: _Verdict
    slope: float


@np.errstate(all="ignore")
def gradient_mistake(
    inputs: Inputs, path: str, kept: Values | None = None, suspect: tuple[int, ...] | None = None
) -> Finding | None:
    """Evidence that the contract's gradient of `path` is not its reference's derivative.

    Args:
        kept: The elements that dropout keeps.
        suspect: Where a kernel disagrees with it. A clear answer there settles the matter.
    """
    try:
        differences = _Differences(inputs, path, kept)
        found = differences.search(suspect)
    except CannotFollow:
        return None
    if found is None:
        return None
    (place,) = found.places
    index = ", ".join(map(str, np.unravel_index(place, differences.x.shape)))
    message = (
        f"the contract is at fault. At [{index}], where {path} is "
        f"{differences.x.flat[place]:.8g}, its gradient gives "
        f"{differences.claimed.value.flat[place] + 0.0:.8g}, but finite differences of its "
        f"reference give {found.slope + 0.0:.8g}"
    )
    return Finding(Rule.CONTRACT, message, gradient_name(path))


class _Differences:
    def __init__(self, inputs: Inputs, path: str, kept: Values | None) -> None:
        self.inputs = replace(inputs, arguments=map_arrays(_widened, inputs.arguments), needs=())
        self.path, self.kept, self.rng = path, kept, np.random.default_rng(0)
        self.x = arrays_of(self.inputs.arguments)[path]
        self.weights = _flat([c.astype(np.float64) for c in inputs.cotangents.values()])
        outputs = self._evaluate(replace(self.inputs, needs=(path,)))
        self.claimed = outputs[gradient_name(path)]
        self.values, self.errors = self._results(outputs)
        sizes = np.abs(self.x[np.isfinite(self.x) & (self.x != 0)])
        self.scale = np.maximum(np.abs(self.x), np.median(sizes) if sizes.size else 1.0).ravel()

    def _evaluate(self, inputs: Inputs) -> dict[str, Tracked]:
        xp = Bounds("float64", STRICT, self.kept)
        return {name: xp.lift(x) for name, x in evaluate(xp, inputs).items()}

    def _results(self, outputs: dict[str, Tracked]) -> tuple[Values, Values]:
        """The values and the bounds of the results that have a cotangent, end to end."""
        used = [outputs[name] for name in self.inputs.cotangents]
        errors = [x.error + FLOAT_FORMATS["float64"].roundoff * np.abs(x.value) for x in used]
        return _flat([x.value for x in used]), _flat(errors)

    def search(self, suspect: tuple[int, ...] | None) -> _Probe | None:
        """Move all the elements at once, and halve any set of them that does not agree."""
        places = np.flatnonzero(np.isfinite(self.x))
        if not (places.size and np.isfinite(self.values).all()):
            return None
        if suspect is not None:
            probe = self._probe(np.arange(self.x.size).reshape(self.x.shape)[suspect].reshape(1))
            if probe.verdict is not _Verdict.UNCLEAR:
                return probe if probe.verdict is _Verdict.DIFFERS else None
        pending = [self._probe(places)]
        for _ in range(_MOST_PROBES // 2):
            pending = [probe for probe in pending if probe.verdict is not _Verdict.AGREES]
            pending.sort(key=lambda probe: (probe.verdict is _Verdict.DIFFERS, -probe.places.size))
            if not pending:
                break
            probe = pending.pop()
            if probe.places.size > 1:
                pending += map(self._probe, np.array_split(probe.places, 2))
            elif probe.verdict is _Verdict.DIFFERS:
                return probe
        return None

    def _probe(self, places: Values) -> _Probe:
        direction = np.zeros(self.x.size)
        direction[places] = self.scale[places] * self.rng.uniform(0.5, 1, places.size)
        (ahead, noise), (behind, _), (just_ahead, _), (just_behind, _) = (
            self._slope(direction, step) for step in (_LONG, -_LONG, _SHORT, -_SHORT)
        )
        slope = (ahead + behind) / 2
        spread = abs(just_ahead - just_behind) + abs((just_ahead + just_behind) / 2 - slope)
        claimed, error = (
            np.broadcast_to(part, self.x.shape).ravel()[places] @ direction[places]
            for part in (self.claimed.value, self.claimed.error)
        )
        tolerance = MARGIN * (spread + noise + error) + _RESOLUTION * abs(slope)
        if not spread <= _SMOOTH * abs(slope) + MARGIN * noise * _LONG / _SHORT < np.inf:
            verdict = _Verdict.UNCLEAR
        else:
            verdict = _Verdict.AGREES if abs(claimed - slope) <= tolerance else _Verdict.DIFFERS
        return _Probe(places, verdict, slope / direction[places[0]])

    def _slope(self, direction: Values, step: float) -> tuple[float, float]:
        """The one-sided slope of the results weighted by their cotangents, and its rounding."""
        moved = np.asarray(self.x + step * direction.reshape(self.x.shape))
        arguments = with_arrays(self.inputs.arguments, {self.path: moved})
        values, errors = self._results(self._evaluate(replace(self.inputs, arguments=arguments)))
        noise = np.abs(self.weights) * (errors + self.errors)
        # A result that has not moved may hide a change below its last digit.
        rounding = noise[values != self.values].sum() + np.linalg.norm(noise)
        return self.weights @ (values - self.values) / step, rounding / abs(step)


def _widened(_: str, x: Values) -> Values:
    return x.astype(np.float64, order="C") if x.dtype.name in FLOAT_FORMATS else x


def _flat(arrays: list[Values]) -> Values:
    return np.concatenate([np.zeros(0), *map(np.ravel, arrays)])
