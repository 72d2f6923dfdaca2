"""Naming the mistake: which faulty kernel fails as this one does?"""

from collections.abc import Iterator, Sequence
from functools import cache, lru_cache
from typing import NamedTuple

from opspec._bound import BoundKernel
from opspec_conformance._case import Case
from opspec_conformance._generation import spread
from opspec_conformance._judge import examine, trial_of
from opspec_conformance._likeness import Likeness, Match, Witness, run_fault
from opspec_conformance._specimens import Fault
from opspec_conformance._suite import suite_for

_SAMPLE = 12
_PASSING_SAMPLE = 120
_CHEAP = 40_000
_FRUITLESS_PROBES = 4


class _Tally(NamedTuple):
    """How a fault compares with the kernel on some of the kernel's failures."""

    fault: Fault
    found: list[Likeness]

    def count(self, least: Match) -> int:
        return sum(likeness.match >= least for likeness in self.found)

    @property
    def degree(self) -> float:
        return sum(likeness.degree for likeness in self.found)


class Detective:
    """Diagnoses one kernel, given the ids of the cases that it passed."""

    def __init__(self, kernel: BoundKernel, device: str, passed: Sequence[str]) -> None:
        self.kernel, self.device = kernel, device
        faults = suite_for(kernel.contract).faults
        self.faults = [each for fault in faults for each in (fault, *fault.siblings)]
        cheap = [case.id for case in map(Case.parse, passed) if case.cost <= _CHEAP]
        self.passed = spread(cheap, _PASSING_SAMPLE)
        self.weight = len(cheap) / max(len(self.passed), 1)
        self.witness = lru_cache(64)(lambda case: Witness(kernel, device, trial_of(case)))
        self.contradictions = cache(self._contradictions)

    def within_relaxed(self, failed: Sequence[str]) -> bool:
        """Whether the kernel passes all these cases in the `relaxed` class."""
        if (
            self.kernel.kernel.precision == "relaxed"
            or not self.witness(failed[0]).verdict.findings
        ):
            return False
        judged = False
        for case in failed:
            verdict = examine(self.kernel, trial_of(case), self.device, "relaxed")
            if verdict.findings:
                return False
            judged |= verdict.share is not None
        return judged

    def reproduced(self, failed: Sequence[str]) -> Iterator[tuple[Fault, list[str]]]:
        """Faults that give the kernel's own wrong values, each with the cases that it explains."""
        left = [case for case in failed if not Case.parse(case).is_huge]
        probed: set[str] = set()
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
                left = sorted(set(left) - set(explained))
            else:
                fruitless += 1

    def _reproducing(self, probe: str, failed: list[str]) -> Fault | None:
        sample = [probe, *(case for case in spread(_cheap(failed), _SAMPLE) if case != probe)]
        suspects = [f for f in self.faults if self.witness(probe).likeness(f).match == Match.EXACT]
        tallies = [self._tally(fault, sample) for fault in suspects]
        # Where it shows at all it should mostly agree, or the probe was a coincidence.
        tallies = [t for t in tallies if t.count(Match.EXACT) >= 0.6 * t.count(Match.DIFFERENT)]
        if not tallies:
            return None
        most = max(tally.count(Match.EXACT) for tally in tallies)
        ties = [tally for tally in tallies if tally.count(Match.EXACT) == most]
        if len(ties) == 1:
            return ties[0].fault
        return min(ties, key=lambda t: (self.contradictions(t.fault), -t.degree)).fault

    def _explained_by(self, fault: Fault, failed: list[str]) -> list[str]:
        sample = spread(_cheap(failed), 3 * _SAMPLE)
        if self._tally(fault, sample).count(Match.EXACT) >= 0.9 * len(sample) > _SAMPLE:
            return failed
        tally = self._tally(fault, failed)
        # Rounding blurs the likeness in some cases. If it is only some, they belong here too.
        mostly = tally.count(Match.EXACT) >= 0.8 * tally.count(Match.DIFFERENT)
        least = Match.DIFFERENT if mostly else Match.LOOSE
        return [
            case for case, found in zip(failed, tally.found, strict=True) if found.match >= least
        ]

    def resembling(self, failed: Sequence[str]) -> Fault | None:
        """A fault whose values vary from kernel to kernel, but which fails where this one does."""
        sample = spread(_cheap([case for case in failed if not Case.parse(case).is_huge]), _SAMPLE)
        if not sample or not self.passed:
            return None
        tallies = []
        for fault in self.faults:
            if self._tally(fault, sample[1::3] or sample).count(Match.LOOSE):
                tallies.append(self._tally(fault, sample))
        tallies = [tally for tally in tallies if tally.count(Match.LOOSE) >= 0.7 * len(sample)]
        tallies.sort(key=lambda tally: (-tally.count(Match.LOOSE), -tally.degree))
        # So loose a likeness is no evidence unless the fault also passes where the kernel does.
        plausible = (t.fault for t in tallies if self.contradictions(t.fault) <= len(failed) / 2)
        return next(plausible, None)

    def showing(self, fault: Fault, failed: Sequence[str]) -> list[str]:
        """Those of the cases that `fault` fails too, in whatever way."""
        ordinary = (case for case in failed if not Case.parse(case).is_huge)
        return [c for c in ordinary if self.witness(c).likeness(fault).match > Match.HIDDEN]

    def _tally(self, fault: Fault, cases: Sequence[str]) -> _Tally:
        return _Tally(fault, [self.witness(case).likeness(fault) for case in cases])

    def _contradictions(self, fault: Fault) -> float:
        """About how many cases the fault fails although the kernel passes them."""
        verdicts = (run_fault(fault, self.kernel, trial_of(case)) for case in self.passed)
        return self.weight * sum(bool(verdict.findings) for verdict in verdicts)


def _cheap(ids: Sequence[str]) -> list[str]:
    """The small ones, smallest first, or else the few smallest."""
    cases = sorted(map(Case.parse, ids), key=lambda case: (case.cost, case.id))
    return [case.id for case in [c for c in cases if c.cost <= _CHEAP] or cases[:3]]
