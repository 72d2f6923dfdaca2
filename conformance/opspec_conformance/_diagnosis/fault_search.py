"""Naming the mistake: which faulty kernel gives this one's wrong answers, and only those?"""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cache
from typing import NamedTuple

from opspec_conformance._cases.case import Case, check_value
from opspec_conformance._cases.generation import spread
from opspec_conformance._cases.suite import suite_for
from opspec_conformance._diagnosis.fitting import conforming_call, fitted_faults
from opspec_conformance._diagnosis.grouping import Grouper
from opspec_conformance._diagnosis.rerun import Rerun
from opspec_conformance._diagnosis.similarity import Comparer, Match, at_worst, is_lost
from opspec_conformance._diagnosis.symptoms import CHEAP, Grade, Symptom, cheapest, value_symptoms
from opspec_conformance._diagnosis.traits import is_ordinary
from opspec_conformance._oracles.inputs import is_gradient
from opspec_conformance._results import DROPOUT_RULES, Rule
from opspec_conformance._test_kernels.faults import STRIDE_IGNORED
from opspec_conformance._test_kernels.kernel import Fault

_SAMPLE = 24
_CLOSE_SAMPLE = 4
_PASSING_SAMPLE = 32
_FRUITLESS_PROBES = 4
_NO_FAULT = Fault("none", "")


class Explanation(NamedTuple):
    fault: Fault
    symptoms: list[Symptom]
    remarks: tuple[str, ...] = ()


class FaultSearch:
    def __init__(self, rerun: Rerun, grouper: Grouper) -> None:
        self.comparer, self.grouper = Comparer(rerun), grouper
        self.suite = suite_for(rerun.kernel.contract)
        # Dense arguments come with dense cotangents, so the narrower cure is tried first.
        faults = sorted(self.suite.faults, key=lambda fault: fault is STRIDE_IGNORED)
        self.faults = [each for fault in faults for each in (fault, *fault.siblings)]
        self.glance: Callable[[Fault, Symptom], Match] = cache(self.comparer.glance)

    def explain(self, symptoms: Sequence[Symptom]) -> tuple[list[Explanation], list[Symptom]]:
        """The mistakes that were found, and the symptoms that none of them explains."""
        named, left = self._by_values([s for s in symptoms if s.grade is not None])
        for group in self.grouper.split(s for s in symptoms if s.grade is None):
            fault = self._by_rule(group.symptoms)
            # One mistake of dropout's breaks several rules. Other rules stay apart.
            is_of_mask = group.symptoms[0].lead.rule in DROPOUT_RULES
            if fault is None:
                left += group.symptoms
            elif is_of_mask and (known := next((e for e in named if e.fault is fault), None)):
                known.symptoms.extend(group.symptoms)
            else:
                named.append(Explanation(fault, list(group.symptoms)))
        return named, left

    def _by_rule(self, symptoms: Sequence[Symptom]) -> Fault | None:
        """For a group of exceptions, stray writes and the like. All of it must fit."""
        rule, by_name = symptoms[0].lead.rule, {fault.name: fault for fault in self.faults}
        if rule == Rule.INPUT_CHANGED:
            is_upstream = all("cotangent" in symptom.lead.message for symptom in symptoms)
            return by_name.get("input-overwritten" + ":upstream" * is_upstream)
        if rule == Rule.RAISED and all(_has_empty_array(symptom.case) for symptom in symptoms):
            return by_name.get("empty-input-fails")
        sample = spread(cheapest(symptoms), _SAMPLE // 2)

        def fits(fault: Fault) -> bool:
            found = (self.glance(fault, symptom) == Match.SAME for symptom in sample)
            if rule in DROPOUT_RULES:  # Its tests are statistical.
                return sum(found) > 0.7 * len(sample)
            return fault.similarity == "cure" and rule in (Rule.RAISED, Rule.SHAPE) and all(found)

        return next(filter(fits, self.faults), None) if sample else None

    def _by_values(self, left: list[Symptom]) -> tuple[list[Explanation], list[Symptom]]:
        named: list[Explanation] = []
        probed: list[Symptom] = []
        while len(probed) < _FRUITLESS_PROBES and (probe := _next_probe(left, probed)):
            if (found := self._explanation(probe, left)) is None:
                probed.append(probe)
                continue
            left = [symptom for symptom in left if symptom not in found.symptoms]
            left += [rest for s in found.symptoms for rest in self._unexplained(found.fault, s)]
            for earlier in list(named):
                if self._replaces(found.fault, earlier):
                    named.remove(earlier)
                    found.symptoms.extend(earlier.symptoms)
                    continue
                # Where two known mistakes meet, neither alone gives the kernel's values.
                both = self._explained(earlier.fault.beside(found.fault), left)
                earlier.symptoms.extend(both)
                found.symptoms.extend(both)
                left = [symptom for symptom in left if symptom not in both]
            named.append(found)
        doubtful = [each for each in named if self._may_follow_from(left, each)]
        left += dict.fromkeys(symptom for each in doubtful for symptom in each.symptoms)
        return [each for each in named if each not in doubtful], left

    def _replaces(self, fault: Fault, earlier: Explanation) -> bool:
        """Whether it is the same mistake, or one that explains all of that one's cases as well."""
        found = (self.glance(fault, symptom) >= Match.NEAR for symptom in earlier.symptoms)
        is_by_values = fault.similarity == "values" and not fault.workaround
        return fault.mistake == earlier.fault.mistake or (is_by_values and all(found))

    def _may_follow_from(self, unexplained: list[Symptom], named: Explanation) -> bool:
        """A few NaNs or zeros say nothing, among far more failures of like cases."""
        wrong = [s for s in unexplained if s.grade == Grade.WRONG and not s.is_of_gradient]
        if len(wrong) < 4 * len(named.symptoms) or not self._is_weak(named.fault, named.symptoms):
            return False
        group = self.grouper.whole(wrong)
        cases = [symptom.case for symptom in named.symptoms]
        return len(group.passing) < len(wrong) and self.grouper.having(group.traits, cases) == cases

    def _is_weak(self, fault: Fault, explained: list[Symptom]) -> bool:
        return all(self.glance(fault, symptom) <= Match.WEAK for symptom in explained)

    def _explanation(self, probe: Symptom, left: list[Symptom]) -> Explanation | None:
        # If the reference errs alike in float32, so does every fault that has no effect here.
        if probe.grade == Grade.ROUNDING and self.glance(_NO_FAULT, probe) >= Match.NEAR:
            return None
        sample = [probe, *(s for s in spread(cheapest(left), _SAMPLE) if s is not probe)]
        counts = self._counts(self.faults, probe, sample)
        if max(counts.values(), default=(0, 0)) < (len(sample), len(sample)):
            fitted = sorted(fitted_faults(self.comparer, probe), key=lambda fault: not fault.fixed)
            counts |= self._counts(fitted, probe, sample)
        for count in sorted(set(counts.values()), reverse=True)[:3]:
            tied = [fault for fault in counts if counts[fault] == count]
            if found := self._best(tied, left):
                return found
        return None

    def _counts(
        self, faults: Iterable[Fault], probe: Symptom, sample: list[Symptom]
    ) -> dict[Fault, tuple[int, int]]:
        """For each fault that gives the probe's output, how many of the sample it gives closely,
        and how many nearly."""
        counts = {}
        for fault in faults:
            if self.glance(fault, probe) < Match.NEAR:
                continue
            if self.comparer.compare(fault, probe) == Match.DIFFERENT and not fault.workaround:
                continue
            found = [self.glance(fault, symptom) for symptom in sample]
            close, near = (sum(m >= least for m in found) for least in (Match.WEAK, Match.NEAR))
            # It must match on most cases that it fails, or the probe was a coincidence.
            if near > found.count(Match.DIFFERENT) or fault.similarity == "cure":
                counts[fault] = close, near
        return counts

    def _best(self, tied: list[Fault], left: list[Symptom]) -> Explanation | None:
        """The one that the other cases bear out best, both those that failed and the rest."""
        scored = []
        for fault in tied:
            explained = self._explained(fault, left)
            if not self._is_reproduced(fault, explained, left):
                continue
            is_weak = self._is_weak(fault, explained)
            spoiled = self._spoiled(fault, explained)
            # A mistake may lie on one path only, but NaN or zeros are too little to show that.
            on_path = self.grouper.whole(explained).passing if spoiled else ()
            against = spoiled if is_weak else [case for case in spoiled if case in on_path]
            if len(against) <= (0 if is_weak else min(len(explained), _PASSING_SAMPLE) // 8):
                remarks = () if spoiled else tuple(self._how_to_conform(fault))
                score = len(explained) - len(spoiled)
                scored.append((score, is_weak, Explanation(fault, explained, remarks)))
                if len(explained) == len(left) and not spoiled and not is_weak:
                    break
        if not scored:
            return None
        score, is_weak, best = max(scored, key=lambda each: each[0])
        kinds = {e.fault.name.partition(":")[0] for own, _, e in scored if own == score}
        return None if is_weak and len(kinds) > 1 else best

    def _explained(self, fault: Fault, symptoms: list[Symptom]) -> list[Symptom]:
        ways = self.glance, self.comparer.by_differences
        return [s for s in symptoms if any(way(fault, s) >= Match.NEAR for way in ways)]

    def _is_reproduced(self, fault: Fault, explained: list[Symptom], left: list[Symptom]) -> bool:
        """Whether whole outputs agree, and not only their worst elements."""
        cheap = cheapest(explained)
        cheap = [symptom for symptom in cheap if not symptom.is_of_gradient] or cheap
        clearest = [symptom for symptom in cheap if symptom.is_gross] or cheap
        found = [self.comparer.compare(fault, s) for s in spread(clearest, _CLOSE_SAMPLE)]
        if fault.similarity == "places" and max(found, default=0) < Match.WEAK:
            found = [self.comparer.compare(fault, s) for s in spread(clearest, _SAMPLE)]
        agreeing = sum(match >= Match.WEAK for match in found)
        if agreeing <= found.count(Match.DIFFERENT):
            return False
        # A fitted number can match one case by construction, if that has few elements.
        if fault not in self.faults and len(explained) < min(3, len(left)):
            return False
        if Match.SAME in found:
            return len(explained) >= min(2, len(left)) or fault.similarity != "values"
        # If the kernel loses values in many other cases too, that it does so in these is no sign.
        lost = [s for s in left if s.lead.worst and is_lost(s.lead.worst.got)]
        grades = {symptom.grade for symptom in explained}
        return 2 * len(explained) > sum(symptom.grade in grades for symptom in lost)

    def _spoiled(self, fault: Fault, explained: list[Symptom]) -> list[Case]:
        """Cases that the fault fails although the kernel passes them, among a sample."""
        if fault.similarity in ("cure", "loss", "finite"):  # The evidence is direct.
            return []
        dtypes = {symptom.case.dtype for symptom in explained}
        spared = self.grouper.spared(explained)
        cheap = [c for c in spared if c.cost <= CHEAP and c.dtype in dtypes and not c.is_huge]
        # The fault's gradients are always judged, but the kernel's may not have been.
        judged = {symptom.lead.output for symptom in explained}

        def is_spoiled(case: Case) -> bool:
            wrong = self.comparer.clearly_wrong(fault, case)
            return any(name in judged or not is_gradient(name) for name in wrong)

        return list(filter(is_spoiled, _varied(cheap, explained)))

    def _unexplained(self, fault: Fault, symptom: Symptom) -> list[Symptom]:
        """Gradients that are grossly wrong in another way than the fault would make them."""
        others = [f for f in symptom.findings[1:] if f.worst and is_gradient(f.output or "")]
        if not others or fault.workaround or not (fault.is_complete or symptom.is_of_gradient):
            return []
        dtype = symptom.case.dtype
        outputs = self.comparer.faulty_outputs(fault, symptom.case, others[0].output or "")
        rest = [found for found in others if at_worst(fault, found, outputs, dtype) < Match.NEAR]
        return [s for s in value_symptoms(symptom.case, rest) if s.grade == Grade.WRONG]

    def _how_to_conform(self, fault: Fault) -> Iterator[str]:
        try:
            for name, value in fault.fixed.items():
                check_value(name, self.suite.space.factors[name], value)
        except (KeyError, ValueError):
            return
        if fault.fixed:
            yield f"If that is meant, say {conforming_call(fault)}."


def _has_empty_array(case: Case) -> bool:
    return case.prepared().inputs.has_empty_array


def _next_probe(left: list[Symptom], probed: list[Symptom]) -> Symptom | None:
    """A clear failure, as unlike the fruitless ones as can be."""

    def sort(symptom: Symptom) -> tuple[object, ...]:
        return symptom.grade, symptom.is_of_gradient, is_ordinary(symptom.case)

    def promise(symptom: Symptom) -> tuple[object, ...]:
        ratio = symptom.lead.ratio or 1
        return (
            -sum(sort(symptom) == sort(other) for other in probed),
            not symptom.is_of_gradient,
            -(symptom.grade or 0),
            is_ordinary(symptom.case),
            symptom.case.cost >= 64,  # On the very smallest, many faults look alike.
            symptom.case.dtype == "float32",
            -symptom.case.option_count,
            ratio if ratio < math.inf else 0,
        )

    # Only the first sort gets a second try.
    spent = [sort(symptom) for symptom in probed[1:]]
    fresh = (s for s in cheapest(left) if s not in probed and sort(s) not in spent)
    return max(fresh, key=promise, default=None)


def _varied(cases: list[Case], near: list[Symptom]) -> list[Case]:
    """A sample that has each value of each option, the values that the failures have first."""
    failing = {item for symptom in near for item in symptom.case.non_defaults.items()}
    first: dict[object, Case] = {}
    for case in sorted(cases, key=lambda case: (len(case.non_defaults), case.cost < 64)):
        for name, value in case.non_defaults.items():
            if not case.space.factors[name].is_size:
                first.setdefault((name, value), case)
    options = [first[item] for item in sorted(first, key=lambda item: item not in failing)]
    chosen = [*spread(cases, _PASSING_SAMPLE // 4), *options]
    return list(dict.fromkeys(chosen))[: 2 * _PASSING_SAMPLE]
