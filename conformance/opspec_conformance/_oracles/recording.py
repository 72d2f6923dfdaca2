"""The `Oracle` of a recorded reference.

Tolerances come in stages, each wider than the last. Most correct kernels meet the first, and so
never pay for the others.
"""

import math
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import cached_property

from opspec._adapters.recording import Recording, Roundings, Unrecordable
from opspec_conformance._oracles.inputs import is_gradient
from opspec_conformance._tolerances.ensemble import Ensemble
from opspec_conformance._tolerances.formats import FLOAT_FORMATS, Values
from opspec_conformance._tolerances.rules import Outcome

PRECISIONS = ("strict", "fused", "relaxed", "float16", "bfloat16")

_WIDE = ("float32", "float64")
_SEEDS = (range(1), range(1, 2), range(2, 4), range(4, 8))
_TIE_SEEDS = range(2)
_CONTROL = 2.0  # The reference's own error counts this many times.
_SATURATING = 16.0  # From this strain on, a gradient may vanish beside the others.
_VANISHING = 2.0**-10
_GROSS = 30.0  # Later stages seldom make up for this ratio.


def roundings(precision: str, storage: str) -> Roundings:
    """What a kernel of this class may round, when its inputs have the dtype `storage`."""
    is_narrow = storage not in _WIDE
    operands: str
    results: str | None
    match precision:
        case "float16" | "bfloat16":
            operands, results = precision, precision
        case "relaxed":
            operands, results = (storage, storage) if is_narrow else ("tf32", None)
        case _:
            operands, results = storage, "float32" if precision == "fused" else None
    # Near ties are so rare in float32 that a wide margin costs little.
    return Roundings(operands, results, 4.0 if operands in _WIDE else 2.5)


class Ensembles:
    """Every output's ensemble at each stage, simulated when it is first asked for."""

    def __init__(self, recording: Recording, roundings: Roundings, dtypes: Mapping[str, str]):
        self.recording, self._roundings, self._dtypes = recording, roundings, dtypes
        self.is_wide = roundings.operands in _WIDE and all(
            dtype in _WIDE for dtype in dtypes.values() if dtype in FLOAT_FORMATS
        )
        self._stages: list[dict[str, Ensemble]] = []

    def stage(self, number: int) -> dict[str, Ensemble]:
        while len(self._stages) <= number:
            ensembles = self._stages[-1] if self._stages else None
            for seed in _SEEDS[len(self._stages)]:
                exact, pairs = self.recording.simulate(self._roundings, seed)
                ensembles = _with_pairs(ensembles or self._around(exact), pairs)
            assert ensembles is not None
            self._stages.append(ensembles)
        return self._stages[number]

    def _around(self, exact: Mapping[str, Values]) -> dict[str, Ensemble]:
        return {name: Ensemble.around(value, self._dtypes[name]) for name, value in exact.items()}

    @cached_property
    def ties(self) -> dict[str, Ensemble]:
        """Comparisons may go either way, as relu's does, unless that would change a result."""
        first = self.stage(0)
        exact = self._around({name: ensemble.value for name, ensemble in first.items()})
        for in_comparisons in (True, False):
            with suppress(Unrecordable):
                ties = exact
                for seed in _TIE_SEEDS:
                    ties = _with_pairs(ties, self.recording.break_ties(seed, in_comparisons))
                moved = (
                    ties[n].peak.max(initial=0) > e.rms_tolerance
                    for n, e in first.items()
                    if not is_gradient(n)
                )
                if not (in_comparisons and any(moved)):
                    return ties
        return exact


def _with_pairs(
    ensembles: Mapping[str, Ensemble], pairs: list[tuple[dict[str, Values], dict[str, Values]]]
) -> dict[str, Ensemble]:
    return {
        name: ensemble.with_pairs((plus[name], minus[name]) for plus, minus in pairs)
        for name, ensemble in ensembles.items()
    }


class RecordedOracle:
    """`control` is what the reference itself returned. With `is_hasty`, a gross error is final.

    On extreme inputs, the errors of float32 arithmetic may be `strain` times the simulations'.
    """

    why_unjudged: str | None = None

    def __init__(
        self, ensembles: Ensembles, control: Mapping[str, Values], strain: float, is_hasty: bool
    ) -> None:
        self._strain = strain
        self.ensembles, self._control, self._is_hasty = ensembles, control, is_hasty

    def compare(self, name: str, got: Values) -> Outcome:
        return self._decisive(name, got)[1]

    def error_ratios(self, name: str, got: Values) -> Values:
        return self._decisive(name, got)[0].error_ratios(got)

    def control_ratio(self, name: str) -> float:
        """If the reference itself misses the tolerance of the simulations, by how many times."""
        finding = self._decisive(name, self._control[name], with_control=False)[1].finding
        return (finding.ratio or math.inf) if finding else 0.0

    def _decisive(
        self, name: str, got: Values, with_control: bool = True
    ) -> tuple[Ensemble, Outcome]:
        """The first stage that `got` meets, or else the last."""
        for number in range(len(_SEEDS)):
            ensemble = self.ensembles.stage(number)[name]
            outcome = ensemble.compare(name, got)
            if outcome.finding is None:
                return ensemble, outcome
            if self._is_hasty and (outcome.finding.ratio or 0) > _GROSS:
                break
        for wider in self._widened(name, ensemble, with_control):
            if (outcome := wider.compare(name, got)).finding is None:
                break
        return wider, outcome

    def _widened(self, name: str, ensemble: Ensemble, with_control: bool) -> Iterator[Ensemble]:
        ensemble = ensemble.with_ties(self.ensembles.ties[name])
        yield ensemble
        if self._strain > 1:
            ensemble = ensemble.pooled().times(self._strain if self.ensembles.is_wide else 1)
            yield ensemble
        if ensemble.cancels:  # It is all noise, so a wider margin hides nothing.
            ensemble = ensemble.times(2)
            yield ensemble
        if self._strain >= _SATURATING and is_gradient(name):
            gradients = (e for n, e in self.ensembles.stage(0).items() if is_gradient(n))
            floor = _VANISHING * max(gradient.size for gradient in gradients)
            if ensemble.size < floor:  # Another algorithm may reach it by cancelling large terms.
                ensemble = replace(ensemble, rms=max(ensemble.rms, floor))
                yield ensemble
        if with_control and name in self._control:
            yield ensemble.with_run(self._control[name], _CONTROL)
