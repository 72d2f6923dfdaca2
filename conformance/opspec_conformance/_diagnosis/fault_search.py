"""Naming the mistake: which faulty kernel fails as this one does?"""

from collections.abc import Iterator, Sequence
from functools import cache, lru_cache
from typing import NamedTuple

from opspec._kernels.bound import BoundKernel
from opspec_conformance._cases.case import Case
from opspec_conformance._cases.generation import spread
from opspec_conformance._cases.suite import suite_for
from opspec_conformance._diagnosis.similarity import Failure, Match, Similarity, run_fault
from opspec_conformance._judge.judge import judge
from opspec_conformance._test_kernels.kernel import Fault

_SAMPLE = 12
_PASSING_SAMPLE = 120
_CHEAP = 40_000
_FRUITLESS_PROBES = 4


class _Tally(NamedTuple):
    """How a fault compares with the kernel on some of the kernel's failures."""

    fault: Fault
    found: list[Similarity]

    def count(self, least: Match) -> int:
        return sum(similarity.match >= least for similarity in self.found)

    @property
    def degree(self) -> float:
        return sum(similarity.degree for similarity in self.found)


class FaultSearch:
    """Finds the faults that fail as one kernel does, given the cases that it passed."""

    def __init__(self, kernel: BoundKernel, device: str, passed: Sequence[Case]) -> None:
        self.kernel, self.device = kernel, device
        faults = suite_for(kernel.contract).faults
        self.faults = [each for fault in faults for each in (fault, *fault.siblings)]
        cheap = [case for case in passed if case.cost <= _CHEAP]
        self.passed = spread(cheap, _PASSING_SAMPLE)
        self.weight = len(cheap) / max(len(self.passed), 1)
        self.failure = lru_cache(64)(lambda case: Failure(kernel, device, case.prepared()))
        self.contradictions = cache(self._contradictions)

    def within_relaxed(self, failed: Sequence[Case]) -> bool:
        """Whether the kernel passes all these cases in the `relaxed` class."""
        if (
            self.kernel.kernel.precision == "relaxed"
            or not self.failure(failed[0]).verdict.findings
        ):
            return False
        judged = False
        for case in failed:
            verdict = judge(self.kernel, case.prepared(), self.device, "relaxed")
            if verdict.findings:
                return False
            judged |= verdict.error_ratio is not None
        return judged

    def reproduced(self, failed: Sequence[Case]) -> Iterator[tuple[Fault, list[Case]]]:
        """Faults that give the kernel's own wrong values, each with the cases that it explains."""
        left = [case for case in failed if not case.is_huge]
        probed: set[Case] = set()
        fruitless = 0
        while fruitless < _FRUITLESS_PROBES:
            unprobed = [case for case in _cheap(left) if case not in probed]
            if not unprobed:
                return
            # Not the smallest, on which many faults look alike.
            probe = unprobed[len(unprobed) * (2 * fruitless + 3) // (2 * _FRUITLESS_PROBES + 2)]
            probed.add(probe)
            fault = self._reproducing(probe, left)
            explained = self._explained_by(fault, left) if fault else []
            if fault and len(explained) >= min(2, len(failed)):
                yield fault, explained
                left = sorted(set(left) - set(explained), key=lambda case: case.id)
            else:
                fruitless += 1

    def _reproducing(self, probe: Case, failed: list[Case]) -> Fault | None:
        sample = [probe, *(case for case in spread(_cheap(failed), _SAMPLE) if case != probe)]
        candidates = [
            f for f in self.faults if self.failure(probe).similarity(f).match == Match.EXACT
        ]
        tallies = [self._tally(fault, sample) for fault in candidates]
        # A fault must match on most cases that it fails, or the probe was a coincidence.
        tallies = [t for t in tallies if t.count(Match.EXACT) >= 0.6 * t.count(Match.DIFFERENT)]
        if not tallies:
            return None
        most = max(tally.count(Match.EXACT) for tally in tallies)
        ties = [tally for tally in tallies if tally.count(Match.EXACT) == most]
        if len(ties) == 1:
            return ties[0].fault
        return min(ties, key=lambda t: (self.contradictions(t.fault), -t.degree)).fault

    def _explained_by(self, fault: Fault, failed: list[Case]) -> list[Case]:
        sample = spread(_cheap(failed), 3 * _SAMPLE)
        if self._tally(fault, sample).count(Match.EXACT) >= 0.9 * len(sample) > _SAMPLE:
            return failed
        tally = self._tally(fault, failed)
        # Rounding spoils the match on a few cases. If they are few, the fault explains them too.
        mostly = tally.count(Match.EXACT) >= 0.8 * tally.count(Match.DIFFERENT)
        least = Match.DIFFERENT if mostly else Match.LOOSE
        return [
            case for case, found in zip(failed, tally.found, strict=True) if found.match >= least
        ]

    def resembling(self, failed: Sequence[Case]) -> Fault | None:
        """A fault whose values vary from kernel to kernel, but which fails where this one does."""
        sample = spread(_cheap([case for case in failed if not case.is_huge]), _SAMPLE)
        if not sample or not self.passed:
            return None
        tallies = []
        for fault in self.faults:
            if self._tally(fault, sample[1::3] or sample).count(Match.LOOSE):
                tallies.append(self._tally(fault, sample))
        tallies = [tally for tally in tallies if tally.count(Match.LOOSE) >= 0.7 * len(sample)]
        tallies.sort(key=lambda tally: (-tally.count(Match.LOOSE), -tally.degree))
        # A loose match is no evidence unless the fault also passes where the kernel does.
        plausible = (t.fault for t in tallies if self.contradictions(t.fault) <= len(failed) / 2)
        return next(plausible, None)

    def showing(self, fault: Fault, failed: Sequence[Case]) -> list[Case]:
        """The cases that `fault` also fails, whether or not by the same rule."""
        ordinary = (case for case in failed if not case.is_huge)
        return [c for c in ordinary if self.failure(c).similarity(fault).match > Match.HIDDEN]

    def _tally(self, fault: Fault, cases: Sequence[Case]) -> _Tally:
        return _Tally(fault, [self.failure(case).similarity(fault) for case in cases])

    def _contradictions(self, fault: Fault) -> float:
        """About how many cases the fault fails although the kernel passes them."""
        verdicts = (run_fault(fault, self.kernel, case.prepared()) for case in self.passed)
        return self.weight * sum(bool(verdict.findings) for verdict in verdicts)


def _cheap(cases: Sequence[Case]) -> list[Case]:
    """The cheap cases, smallest first, or the three smallest if none is cheap."""
    cases = sorted(cases, key=lambda case: (case.cost, case.id))
    return [case for case in cases if case.cost <= _CHEAP] or cases[:3]
