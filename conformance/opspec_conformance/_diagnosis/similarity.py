"""Running a kernel again, to see whether a faulty kernel gives the same wrong answer."""

import math
import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from enum import IntEnum
from functools import cache, lru_cache

import numpy as np

from opspec._adapters.numpy import NUMPY
from opspec._kernels.bound import BoundKernel
from opspec_conformance._cases.case import Case
from opspec_conformance._cases.generation import spread
from opspec_conformance._declaration import Declaration, declaration_of
from opspec_conformance._diagnosis.heat_map import HeatMap
from opspec_conformance._diagnosis.location import whereabouts
from opspec_conformance._diagnosis.symptoms import Grade, Symptom, kind
from opspec_conformance._judge.judge import Verdict, judge
from opspec_conformance._oracles.inputs import is_gradient
from opspec_conformance._oracles.oracle import BoundedOracle
from opspec_conformance._results import DROPOUT_RULES, VALUE_RULES, Element, Finding
from opspec_conformance._test_kernels.kernel import Fault
from opspec_conformance._tolerances.formats import FORMATS, Values
from opspec_conformance._tolerances.rules import MARGIN

_RELAXED_SAMPLE = 8
_NEAR = 1 / 8
_CLEARLY = 4
"""How many times its tolerance an error must be, for any kernel with that fault to fail."""


class Match(IntEnum):
    HIDDEN = 0
    """The fault does not show on this case, or too faintly to tell."""
    DIFFERENT = 1
    NEAR = 2
    """Enough for a fault that other cases have proved, but no proof itself."""
    WEAK = 3
    """The same, but in a way that many faults share: as NaN, as zeros, or only in the place."""
    SAME = 4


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
        return (
            verdict.outputs[name].astype(np.float64)
            if is_wrong and name in verdict.outputs
            else None
        )

    def heat_map(self, symptom: Symptom) -> HeatMap | None:
        got, name = self.output(symptom), symptom.lead.output
        if got is None or name is None or got.size == 0:
            return None
        return HeatMap.of(name, self.oracle(symptom.case).error_ratios(name, got))

    def whereabouts(self, symptom: Symptom, opening: str) -> str | None:
        name = symptom.lead.output
        if not symptom.is_gross or name is None or (got := self.output(symptom)) is None:
            return None
        oracle = self.oracle(symptom.case)
        said = whereabouts(
            name, got, right_values(oracle, name), oracle.error_ratios(name, got) > 1
        )
        return said and f"{opening}, {said}."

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

    def faulty_outputs(self, fault: Fault, case: Case, name: str) -> dict[str, Values]:
        """Unjudged, and so cheap. Empty if the fault cannot run this case."""
        try:
            return self._with_same_mask(fault, case).outputs(case.prepared().inputs, name)
        except Exception:  # A fitted option may have a value that the reference cannot take.
            return {}

    def faulty_verdict(self, fault: Fault, case: Case) -> Verdict:
        contract = self.kernel.contract
        faulty = BoundKernel(fault.kernel(contract), contract, NUMPY, "fault")
        own = declaration_of(self.kernel.kernel.function)
        alike = Declaration(overwrites=own.overwrites, leaves_open=own.leaves_open)
        return judge(faulty, case.prepared(), "cpu", self.precision, True, declaration=alike)

    def _with_same_mask(self, fault: Fault, case: Case) -> Fault:
        """Values can be compared only if both kernels drop the same elements."""
        contract = self.kernel.contract
        drops = contract.dropout_rate and contract.is_random(case.prepared().inputs.arguments)
        if (
            not drops
            or fault.changes_mask
            or case.is_huge
            or (kept := self.verdict(case).kept) is None
        ):
            return fault
        return replace(fault, xp={"kept": lambda xp, x, *_: kept.reshape(x.shape), **fault.xp})

    def would_fail(self, fault: Fault, case: Case, like: Sequence[Symptom]) -> bool:
        """Whether the fault clearly fails this case, in the way of those symptoms."""
        # The fault's gradients are always judged, but the kernel's may not have been.
        outputs = {symptom.lead.output for symptom in like}
        return any(
            name in outputs or not is_gradient(name)
            for name in _clearly_wrong(self.faulty_verdict(fault, case))
        )

    def glance(self, fault: Fault, symptom: Symptom) -> Match:
        """Compare the worst element alone, where the finding has one. That needs no tolerances."""
        if (
            symptom.grade is None
            or symptom.lead.worst is None
            or fault.similarity in ("cure", "loss")
        ):
            return self.compare(fault, symptom, closely=False)
        outputs = self.faulty_outputs(fault, symptom.case, symptom.lead.output or "")
        found = at_worst(fault, symptom.lead, outputs, symptom.case.dtype)
        if found < Match.NEAR and symptom.is_of_gradient and fault.leaves_gradient_behind:
            found = max(found, self._by_differences(fault, symptom))
        if found == Match.DIFFERENT and fault.workaround:
            return self._with_workaround(fault, symptom)
        return found

    def _by_differences(self, fault: Fault, symptom: Symptom) -> Match:
        """Under autograd, a mistake in the forward pass brings its own gradient."""
        at, name, case = symptom.lead.worst, symptom.lead.output or "", symptom.case
        if at is None or case.is_huge:
            return Match.HIDDEN
        inputs, masked = case.prepared().inputs, self._with_same_mask(fault, case)
        try:
            slope = masked.derivative(inputs, name[2:-1], at.index)
        except Exception:  # As in `faulty_outputs`.
            return Match.HIDDEN
        return _nearness(slope, at, case.dtype) or Match.HIDDEN

    def compare(self, fault: Fault, symptom: Symptom, closely: bool = True) -> Match:
        """Compare the whole output."""
        case, name = symptom.case, symptom.lead.output
        if fault.similarity in ("cure", "loss"):
            return self._with_workaround(fault, symptom)
        if symptom.lead.rule in DROPOUT_RULES:
            return self._by_mask(fault, symptom)
        if name is None or (ours := self.output(symptom)) is None:
            return Match.HIDDEN
        verdict = self.faulty_verdict(self._with_same_mask(fault, case), case)
        if name not in verdict.outputs:
            return Match.HIDDEN
        wrong = {found.output for found in self.verdict(case).findings}
        if any(not is_gradient(own) and own not in wrong for own in _clearly_wrong(verdict)):
            return Match.DIFFERENT
        theirs = verdict.outputs[name].astype(np.float64)
        share = _room(case.dtype) if closely else _NEAR
        found = _by_values(fault, self.oracle(case), name, ours, theirs, share)
        if found == Match.DIFFERENT and not any(f.output == name for f in verdict.findings):
            return Match.HIDDEN
        if found == Match.DIFFERENT and fault.workaround:
            return self._with_workaround(fault, symptom)
        return found

    def _with_workaround(self, fault: Fault, symptom: Symptom) -> Match:
        assert fault.workaround is not None
        case = symptom.case
        # Any change may cure a near miss, by luck.
        if case.is_huge or (symptom.grade == Grade.ROUNDING and fault.similarity != "values"):
            return Match.HIDDEN
        if (inputs := fault.workaround(case.prepared().inputs)) is None:
            return Match.HIDDEN
        if fault.similarity == "loss" and not self._loses_values(symptom):
            return Match.DIFFERENT

        def shows(verdict: Verdict) -> bool:
            return any(kind(found) == kind(symptom.lead) for found in verdict.findings)

        after = judge(
            self.kernel, replace(case.prepared(), inputs=inputs), self.device, only_once=True
        )
        is_cured = after.error_ratio is not None and not (after.unjudged or shows(after))
        return Match.SAME if is_cured and shows(self.verdict(case)) else Match.DIFFERENT

    def _loses_values(self, symptom: Symptom) -> bool:
        if (ours := self.output(symptom)) is None:
            return False
        right = right_values(self.oracle(symptom.case), symptom.lead.output or "")
        return bool(np.any(is_lost(ours) & ~is_lost(right)))

    def _by_mask(self, fault: Fault, symptom: Symptom) -> Match:
        """Two masks are wrong alike if they fail one test, and keep about as many elements."""

        def wording(finding: Finding) -> str:
            return re.sub(r"-?\d[\d.,e+-]*", "", finding.message)

        sets_rate = symptom.case.contract.dropout_rate in fault.fixed
        if symptom.case.is_huge or not (fault.changes_mask or sets_rate or "kept" in fault.xp):
            return Match.HIDDEN
        ours, theirs = self.verdict(symptom.case).kept, self.faulty_verdict(fault, symptom.case)
        alike = [found for found in theirs.findings if found.rule == symptom.lead.rule]
        if not alike or ours is None or theirs.kept is None:
            return Match.HIDDEN
        is_as_dense = abs(ours.mean() - theirs.kept.mean()) < 0.02 + 2 / math.sqrt(ours.size)
        is_same = is_as_dense and wording(symptom.lead) in map(wording, alike)
        return Match.SAME if is_same else Match.DIFFERENT


def _clearly_wrong(verdict: Verdict) -> list[str]:
    values = (found for found in verdict.findings if found.rule in VALUE_RULES)
    return [found.output or "" for found in values if (found.ratio or math.inf) > _CLEARLY]


def right_values(oracle: BoundedOracle, name: str) -> Values:
    exact = oracle.exact(name)
    return oracle.expected(name).value if exact is None else exact.astype(np.float64)


def is_lost(values: Values | float) -> Values:
    """Where a wrong value would hold no trace of how it came about."""
    return np.asarray((values == 0) | ~np.isfinite(values))


def at_worst(fault: Fault, finding: Finding, outputs: dict[str, Values], dtype: str) -> Match:
    """How a fault's outputs compare with the kernel's at the element that `finding` records."""
    at, values = finding.worst, outputs.get(finding.output or "")
    if at is None or values is None or values.size == 0 or values.ndim != len(at.index):
        return Match.HIDDEN
    # A huge case repeats the rows of these outputs.
    theirs = float(values[tuple(i % size for i, size in zip(at.index, values.shape, strict=True))])
    if found := _nearness(theirs, at, dtype):
        return found
    if abs(theirs - at.expected) <= at.pass_mark or repr(theirs) == repr(at.expected):
        return Match.HIDDEN
    if fault.similarity == "finite" and math.isnan(at.expected) and math.isfinite(at.got):
        return Match.SAME
    return Match.NEAR if fault.similarity == "places" else Match.DIFFERENT


def _nearness(theirs: float, at: Element, dtype: str) -> Match | None:
    if not (math.isfinite(theirs) and math.isfinite(at.got)):  # Infinity soon turns into NaN.
        is_special = not (math.isfinite(theirs) or math.isfinite(at.got))
        return Match.WEAK if is_special and repr(theirs) != repr(at.expected) else None
    if at.pass_mark == 0 and theirs == at.expected:  # Only a zero's sign can be wrong then.
        return Match.WEAK if repr(theirs) == repr(at.got) else None
    error = abs(at.got - at.expected) if math.isfinite(at.expected) else abs(at.got)
    gap, mark = abs(theirs - at.got), at.pass_mark if math.isfinite(at.pass_mark) else 0.0
    if gap > _NEAR * error + mark / 2:
        return None
    if gap > _room(dtype) * error + mark:
        return Match.NEAR
    return Match.WEAK if at.got == 0 else Match.SAME


def _room(dtype: str) -> float:
    """The share of its error by which a wrong output may differ from another's, beyond its
    tolerance. That was derived for the right computation, and so does not fit exactly."""
    return max(16 * FORMATS[dtype].roundoff, 5e-4)


@np.errstate(all="ignore")
def _by_values(
    fault: Fault, oracle: BoundedOracle, name: str, ours: Values, theirs: Values, share: float
) -> Match:
    we, they = (oracle.error_ratios(name, values) > 1 for values in (ours, theirs))
    right, wrong = right_values(oracle, name), we | they
    if fault.similarity == "places":
        if is_lost(theirs).mean() > 0.8:  # Wrong everywhere is no pattern.
            return Match.HIDDEN
        return Match.WEAK if (we & they).sum() > 0.9 * wrong.sum() else Match.DIFFERENT
    if fault.similarity == "finite" and (due := we & np.isnan(right) & np.isfinite(ours)).any():
        return Match.SAME if np.isfinite(theirs[due]).all() else Match.DIFFERENT
    is_telling = (we & ~is_lost(ours)).sum() > we.sum() / 2 or not we.any()
    same = Match.SAME if is_telling else Match.WEAK
    if oracle.exact(name) is not None:
        return same if np.array_equal(ours, theirs, equal_nan=True) else Match.DIFFERENT

    expected = oracle.expected(name)
    error, gap = np.abs(ours - np.nan_to_num(right, posinf=0, neginf=0)), np.abs(ours - theirs)
    alike = gap <= share * error + MARGIN * np.nan_to_num(expected.bound, posinf=0)
    alike = np.where(np.isfinite(gap), alike, ~np.isfinite(ours) & ~np.isfinite(theirs))
    if wrong.any() and alike[wrong].mean() < 0.9:
        return Match.DIFFERENT
    # Near misses are within a tolerance of anything, so they must also lean the same way.
    scale = np.broadcast_to(expected.bound, ours.shape) + expected.format.tiny
    finite = np.isfinite(gap / scale) & np.isfinite(right) & (wrong | ~wrong.any())
    if np.isfinite(ours[wrong]).all() and finite.any():
        apart, off = (np.linalg.norm((each / scale)[finite]) for each in (gap, error))
        if apart > off / (2 if share == _NEAR else 3):
            return Match.DIFFERENT
    return same
