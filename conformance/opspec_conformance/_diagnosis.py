"""Naming the mistake: which faulty kernel fails as this one does, and nowhere else?"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import NamedTuple

import numpy as np

from opspec import _registry
from opspec._bound import BoundKernel
from opspec_conformance._case import Case
from opspec_conformance._grouping import VALUE_RULES
from opspec_conformance._judge import Trial, Verdict, examine
from opspec_conformance._rules import MARGIN, element_shares
from opspec_conformance._specimens import Fault
from opspec_conformance._suite import suite_for

_FAILING_SAMPLE = 10
_PASSING_SAMPLE = 120
_LARGEST_PASSING = 40_000
_MOST_CANDIDATES = 6


@dataclass(frozen=True)
class Suggestion:
    fault: str
    """The kind of fault, such as "masked-row-nan"."""
    mistake: str


class _Candidate(NamedTuple):
    fault: Fault
    exact: float
    """The share of the sampled failures whose values it reproduces."""
    likeness: float


class Detective:
    """Diagnoses one kernel, given the ids of all the cases that it failed and passed."""

    def __init__(
        self, kernel: BoundKernel, device: str, failed: Sequence[str], passed: Sequence[str]
    ) -> None:
        self.kernel, self.device, self.failed = kernel, device, failed
        cheap = [case for case in map(Case.parse, passed) if case.cost <= _LARGEST_PASSING]
        self.passed = _spread(cheap, _PASSING_SAMPLE)
        self.weight = len(cheap) / max(len(self.passed), 1)
        self.trial = cache(self._trial)
        self.contradictions = cache(self._contradictions)

    def _trial(self, case_id: str) -> Trial:
        return Trial(case_id, Case.parse(case_id).build())

    def meets_relaxed(self) -> bool:
        """Whether every case that the kernel failed passes in the `relaxed` class."""
        if self.kernel.kernel.precision == "relaxed":
            return False
        judged = False
        for case_id in self.failed:
            verdict = examine(self.kernel, self._trial(case_id), self.device, "relaxed")
            if verdict.findings:
                return False
            judged |= verdict.share is not None
        return judged

    def suggest(self, case_ids: Sequence[str]) -> Suggestion | None:
        """The mistake behind these failing cases, if one explains them."""
        cases = sorted((c for c in map(Case.parse, case_ids) if not c.is_huge), key=_size)
        sample = [self.trial(case.id) for case in _spread(_affordable(cases), _FAILING_SAMPLE)]
        evidence = [(trial, examine(self.kernel, trial, self.device)) for trial in sample]
        evidence = [(trial, verdict) for trial, verdict in evidence if verdict.findings]
        if not evidence:
            return None
        faults = suite_for(self.kernel.contract).faults
        found = filter(None, (self._candidate(fault, evidence) for fault in faults))
        candidates = sorted(found, key=lambda c: (-c.exact, -c.likeness))[:_MOST_CANDIDATES]
        # A loose likeness is no evidence unless the fault also passes where the kernel does.
        plausible = [
            candidate
            for candidate in candidates
            if candidate.exact > 0.5
            or candidate.fault.cure
            or (self.passed and self.contradictions(candidate.fault) <= len(self.failed) / 2)
        ]
        if not plausible:
            return None
        ties = [c for c in plausible if c.exact >= plausible[0].exact]
        best = min(ties, key=lambda c: self.contradictions(c.fault)) if ties[1:] else ties[0]
        return Suggestion(best.fault.name.partition(":")[0], best.fault.mistake)

    def _contradictions(self, fault: Fault) -> float:
        """About how many cases the fault fails although the kernel passes them."""
        verdicts = (self._examine(fault, self.trial(case.id)) for case in self.passed)
        return self.weight * sum(bool(verdict.findings) for verdict in verdicts)

    def _examine(self, fault: Fault, trial: Trial, like: Verdict | None = None) -> Verdict:
        if like is not None and like.kept is not None and not _is_about_dropout(like):
            kept = like.kept
            fault = replace(fault, xp={"kept": lambda xp, x, *_: kept.reshape(x.shape), **fault.xp})
        faulty = _registry.bind(fault.kernel(self.kernel.contract), "fault")
        return examine(faulty, trial, precision=self.kernel.kernel.precision, only_once=True)

    def _candidate(self, fault: Fault, evidence: list[tuple[Trial, Verdict]]) -> _Candidate | None:
        scores: list[float] = []
        for trial, verdict in evidence:
            scores.append(self._likeness(fault, trial, verdict))
            if scores.count(0) > len(evidence) * 0.3:
                return None
        return _Candidate(fault, float(np.mean(np.array(scores) >= 1)), float(np.mean(scores)))

    def _likeness(self, fault: Fault, trial: Trial, verdict: Verdict) -> float:
        """0 for none, below 1 for a loose one, and from 1 up for the same values."""
        if fault.cure is not None:
            cured = fault.cure(trial.inputs)
            passes = cured and not examine(self.kernel, Trial("", cured), self.device).findings
            return float(bool(passes))
        theirs = self._examine(fault, trial, verdict if fault.likeness == "values" else None)
        if not theirs.findings:
            return 0.0
        ours, first = verdict.findings[0], theirs.findings[0]
        if ours.rule not in VALUE_RULES or first.rule not in VALUE_RULES:
            if ours.rule != first.rule:
                return 0.0
            return 0.5 if ours.rule == "raised" else 1.0 + (ours.message == first.message)
        if ours.output != first.output or ours.output is None:
            return 0.0
        precision = self.kernel.kernel.precision
        names = {f.output for f in verdict.findings if f.output in theirs.outputs}
        same = {n for n in names if n and _same_error(trial, precision, n, verdict, theirs)}
        if ours.output in same:
            return 1 + len(same) / len(names)
        if fault.likeness == "values" or (ours.rule == "special") != (first.rule == "special"):
            return 0.0
        ratios = [min(max(f.ratio or 1, 1), 1e30) for f in (ours, first)]
        closeness = min(ratios) / max(ratios)
        if fault.likeness == "size" and closeness < 1 / 10:
            return 0.0
        return 0.4 + 0.25 * closeness + 0.25 * (ours.rule == first.rule)


def _is_about_dropout(verdict: Verdict) -> bool:
    return any(finding.rule.startswith("dropout") for finding in verdict.findings)


@np.errstate(all="ignore")
def _same_error(trial: Trial, precision: str, name: str, ours: Verdict, theirs: Verdict) -> bool:
    """Whether two wrong outputs are much nearer to each other than to the right one."""
    expected = trial.oracle(precision, ours.kept)[name]
    a, b = (verdict.outputs[name].astype(np.float64) for verdict in (ours, theirs))
    wrong = (element_shares(a, expected) > 1) | (element_shares(b, expected) > 1)
    error, gap = np.abs(a - expected.value), np.abs(a - b)
    if not wrong.any():
        finite = np.isfinite(error) & np.isfinite(gap)
        return bool(np.linalg.norm(gap[finite]) <= np.linalg.norm(error[finite]) / 2)
    error = np.where(np.isfinite(error), error, np.abs(a))
    alike = gap <= error / 4 + MARGIN * expected.bound / 4
    both_special = ~np.isfinite(a) & ~np.isfinite(b)
    return bool(np.where(np.isfinite(gap), alike, both_special)[wrong].mean() >= 0.9)


def _size(case: Case) -> tuple[int, int]:
    return case.cost, len(case.departures)


def _affordable(cases: list[Case]) -> list[Case]:
    return [case for case in cases if case.cost <= _LARGEST_PASSING] or cases[:3]


def _spread(cases: list[Case], count: int) -> list[Case]:
    count = min(count, len(cases))
    return [cases[index * len(cases) // count] for index in range(count)]
