"""Running a kernel again, for the arrays that no result keeps and for another precision class."""

import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cache, lru_cache

import numpy as np

from opspec._kernels.bound import BoundKernel
from opspec_conformance._cases.case import Case
from opspec_conformance._cases.generation import spread
from opspec_conformance._diagnosis.heat_map import HeatMap
from opspec_conformance._diagnosis.location import patterns
from opspec_conformance._diagnosis.symptoms import Grade, Symptom
from opspec_conformance._judge.judge import Verdict, judge
from opspec_conformance._oracles.oracle import BoundedOracle
from opspec_conformance._results import VALUE_RULES
from opspec_conformance._tolerances.formats import Values

_RELAXED_SAMPLE = 8


class Rerun:
    """One kernel, and what it does when it is run again."""

    def __init__(self, kernel: BoundKernel, device: str) -> None:
        self.kernel, self.device, self.precision = kernel, device, kernel.kernel.precision
        self.verdict: Callable[[Case], Verdict] = lru_cache(32)(
            lambda case: judge(kernel, case.prepared(), device, only_once=True)
        )
        self._is_relaxed: Callable[[Case], bool] = cache(self._passes_as_relaxed)

    def oracle(self, case: Case) -> BoundedOracle:
        verdict = self.verdict(case)
        return verdict.case.oracle(self.precision, verdict.kept)

    def output(self, symptom: Symptom) -> Values | None:
        """The wrong output, if it is wrong again. A huge case's is not worth its cost."""
        if symptom.grade is None or symptom.case.is_huge:
            return None
        verdict, name = self.verdict(symptom.case), symptom.lead.output
        is_wrong = any(found.output == name for found in verdict.findings)
        got = verdict.outputs.get(name or "")
        return got.astype(np.float64) if is_wrong and got is not None else None

    def heat_map(self, symptom: Symptom) -> HeatMap | None:
        got, name = self.output(symptom), symptom.lead.output
        if got is None or name is None or got.size == 0:
            return None
        return HeatMap.of(name, self.oracle(symptom.case).error_ratios(name, got))

    def right_values(self, symptom: Symptom) -> Values:
        oracle, name = self.oracle(symptom.case), symptom.lead.output or ""
        exact = oracle.exact(name)
        return oracle.expected(name).value if exact is None else exact.astype(np.float64)

    def whereabouts(self, symptoms: Sequence[Symptom]) -> Iterator[str]:
        """What the wrong elements are and where they lie, in the first case that shows a pattern.

        Few elements fit many patterns, so most of the cases must show one of that sort.
        """
        found = {}
        for symptom in symptoms:
            if (got := self.output(symptom)) is not None and got.size > 1:
                ratios = self.oracle(symptom.case).error_ratios(symptom.lead.output or "", got)
                found[symptom] = patterns(got, self.right_values(symptom), ratios > 1)
        sorts = Counter(re.sub(r"[\d.]+", "", each) for own in found.values() for each in own)
        for symptom, own in found.items():
            if usual := [p for p in own if 2 * sorts[re.sub(r"[\d.]+", "", p)] > len(found)]:
                case = "the smallest case" if symptom is symptoms[0] else symptom.case.id
                said = " and ".join(usual)
                yield f"In {case}, the wrong elements of {symptom.lead.output} {said}."
                return

    def meets_relaxed(self, symptom: Symptom) -> bool:
        may = symptom.grade in (Grade.WRONG, Grade.ROUNDING) and self.precision != "relaxed"
        return may and self._is_relaxed(symptom.case)

    def _passes_as_relaxed(self, case: Case) -> bool:
        verdict = judge(self.kernel, case.prepared(), self.device, "relaxed", only_once=True)
        is_judged = not verdict.unjudged and verdict.error_ratio is not None
        return is_judged and not any(found.rule in VALUE_RULES for found in verdict.findings)

    def regraded(self, symptoms: Sequence[Symptom]) -> list[Symptom]:
        """With those that meet `relaxed` marked. A sample says whether to ask of them all."""
        relaxed: set[Symptom] = set()
        for grade in (Grade.WRONG, Grade.ROUNDING):
            alike = [symptom for symptom in symptoms if symptom.grade == grade]
            sample = spread(alike, _RELAXED_SAMPLE)
            # A kernel that fails only now and then may simply pass this time.
            met = [s for s in sample if self.meets_relaxed(s)]
            if 4 * len(met) > len(sample) and self.output(met[0]) is not None:
                relaxed.update(filter(self.meets_relaxed, alike))
        return [replace(s, grade=Grade.RELAXED) if s in relaxed else s for s in symptoms]
