"""Every candidate for one problem, judged by opspec and by its peers."""

import math
import random
import tempfile
import time
import traceback
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from opspec._adapters.recording import Unrecordable
from opspec_conformance._against.call import is_float
from opspec_conformance._against.callee import Response
from opspec_conformance._against.options import Options
from opspec_conformance._against.problem import Problem, RecordedCase
from opspec_conformance._against.reference import ReferenceFailed
from opspec_conformance._against.run import Run
from opspec_conformance._against.variations import Scope
from opspec_conformance._against.verdict import Verdict
from opspec_conformance._judge.memory import same_bits
from opspec_conformance._tolerances.formats import Values

from .candidates import Candidate, converted, faults, rewrites
from .scaling import scaled

Outputs = dict[str, Values]

_SHARED_DRAWS = (None, "signed", "large")


def _close(tolerance: float) -> Callable[[Values, Values, Values], bool]:
    return lambda got, eager, _: np.allclose(got, eager, tolerance, tolerance, equal_nan=True)


def _within_twice_eager(got: Values, eager: Values, exact: Values) -> bool:
    return bool(np.abs(got - exact).max(initial=0) <= 2 * np.abs(eager - exact).max(initial=0))


PEERS = {
    "allclose 1e-2": _close(1e-2),
    "allclose 1e-4": _close(1e-4),
    "twice eager's error": _within_twice_eager,
}
USUAL = "allclose 1e-2, results on the example alone"


@dataclass
class Trial:
    """One candidate's record. `effect` is how far it moves an output in float64, at least."""

    candidate: Candidate
    is_fault: bool
    rejected_by: set[str] = field(default_factory=set)
    why: str = ""
    effect: float = 0.0
    has_eagers_bits: bool = True

    @property
    def counts(self) -> bool:
        """A fault must change something, and a correct rewrite must be right in float64."""
        is_as_meant = self.effect > 1e-12 if self.is_fault else self.effect < 1e-3
        return is_as_meant and not self.has_eagers_bits

    def row(self) -> dict[str, Any]:
        return {
            "name": self.candidate.name,
            "site": self.candidate.site,
            "is_fault": self.is_fault,
            "rejected_by": sorted(self.rejected_by),
            "why": self.why,
            "effect": self.effect,
        }


@np.errstate(all="ignore")
def study(path: Path, dtype: str, seed: int, scopes: list[Scope]) -> dict[str, Any]:
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    row = {"level": path.parent.name, "problem": path.stem, "dtype": dtype, "trials": []}
    options, start = Options(seed=seed, max_elements=2**23), time.process_time()
    try:
        with tempfile.TemporaryDirectory() as folder:
            example = scaled(path, Path(folder), options)
            problem = Run(example, example.reference.callee, options, "", "").problem(dtype)
            row |= _Study(problem, random.Random(f"{path.stem} {seed}")).run(scopes)
    except ValueError as error:
        row["why_unjudged"] = str(error)
    except Exception:  # One problem must not cost the run.
        row["why_unjudged"] = traceback.format_exc(limit=-2)
    return row | {"seconds": time.process_time() - start}


class _Study:
    """The candidates share each case, since its tolerances cost more than they do."""

    def __init__(self, problem: Problem, rng: random.Random) -> None:
        self._problem, self._reference, self._rng = problem, problem.reference, rng
        self._trials = [Trial(each, is_fault=False) for each in rewrites(problem.dtype)]
        self._notes: list[str | None] = []
        """For each case, why the first and most accurate rewrite did not pass."""

    def run(self, scopes: list[Scope]) -> dict[str, Any]:
        for case in self._cases(scopes):
            if not case.variation.factors:
                mutants = faults(self._reference, case.call, self._problem.dtype, self._rng)
                self._trials += [Trial(each, is_fault=True) for each in mutants]
            try:
                self._judge(case)
            except Unrecordable as error:
                self._notes.append(str(error))
        found = {"trials": [trial.row() for trial in self._trials if trial.counts]}
        return found if None in self._notes else found | {"why_unjudged": self._notes[0]}

    def _cases(self, scopes: list[Scope]) -> Iterator[RecordedCase]:
        for variation in (v for scope in scopes for v in self._problem.variations(scope)):
            try:
                yield self._problem.case(variation)
            except (ReferenceFailed, Unrecordable):
                if not variation.factors:
                    raise

    def _judge(self, case: RecordedCase) -> None:
        variation = case.variation
        is_own = variation.scope is Scope.OWN
        is_shared = is_own and variation.values in _SHARED_DRAWS and not variation.cotangent
        exact = self._in_float64(Candidate("exact"), case) if is_shared else {}
        for trial in self._trials:
            is_open = "opspec" not in trial.rejected_by and (is_own or not trial.is_fault)
            if not (is_open or is_shared):
                continue
            response = trial.candidate.respond(self._reference, case.call)
            if response.error or response.declined:  # As when it has no kernel for the dtype.
                continue
            got = _outputs(response)
            trial.has_eagers_bits &= all(same_bits(got[n], y) for n, y in case.expected.items())
            if is_open:
                verdict = Verdict(case, response, Options(), is_hasty=False)
                self._notes += [verdict.note] if trial is self._trials[0] else []
                for finding in verdict.findings[:1]:
                    trial.rejected_by.add("opspec")
                    trial.why = f"{variation.id} {finding.output} {finding.ratio} {finding.message}"
            if is_shared:
                self._ask_peers(trial, case, got, exact)

    def _ask_peers(self, trial: Trial, case: RecordedCase, got: Outputs, exact: Outputs) -> None:
        for name, expected in case.expected.items():
            y, eager = got[name].astype(np.float64), expected.astype(np.float64)
            failing = {peer for peer, rule in PEERS.items() if not rule(y, eager, exact[name])}
            trial.rejected_by |= failing
            if "allclose 1e-2" in failing and name in case.call.results:
                trial.rejected_by |= set() if case.variation.factors else {USUAL}
        if trial.effect < 0.02 and (trial.is_fault or (trial.why and not trial.candidate.dtype)):
            moved = got if trial.candidate.dtype else self._in_float64(trial.candidate, case)
            trial.effect = max([trial.effect, *_relative_errors(moved, exact, case.expected)])

    def _in_float64(self, candidate: Candidate, case: RecordedCase) -> Outputs:
        call = converted(replace(case.call, cast=None), "float64")
        return _outputs(candidate.respond(self._reference, call))


def _outputs(response: Response) -> Outputs:
    return response.differentiated | response.fresh


def _relative_errors(got: Outputs, exact: Outputs, eager: Outputs) -> Iterator[float]:
    for name, y in got.items():
        size = np.linalg.norm(exact[name])
        if not is_float(y):
            yield float(np.mean(y != exact[name]))
        elif size > 1e-4 * np.linalg.norm(eager[name].astype(np.float64)):  # Or it cancels.
            error = float(np.linalg.norm(y.astype(np.float64) - exact[name]) / size)
            yield math.inf if math.isnan(error) else error
