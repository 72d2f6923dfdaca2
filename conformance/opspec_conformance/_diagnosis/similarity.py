"""Whether a faulty kernel gives a kernel's own wrong answer."""

import math
import re
from collections.abc import Callable, Mapping
from dataclasses import replace
from enum import IntEnum
from functools import lru_cache
from typing import Any

import numpy as np

from opspec._adapters.numpy import NUMPY
from opspec._kernels.bound import BoundKernel
from opspec_conformance._cases.case import Case
from opspec_conformance._declaration import Declaration, declaration_of
from opspec_conformance._diagnosis.rerun import Rerun
from opspec_conformance._diagnosis.symptoms import Grade, Symptom, kind
from opspec_conformance._judge.judge import Verdict, judge
from opspec_conformance._judge.open_inputs import OpenInputs
from opspec_conformance._oracles.inputs import is_gradient
from opspec_conformance._results import DROPOUT_RULES, VALUE_RULES, Element, Finding
from opspec_conformance._test_kernels.kernel import Fault
from opspec_conformance._tolerances.formats import FLOAT_FORMATS, Values
from opspec_conformance._tolerances.rules import MARGIN, Expected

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


class Comparer:
    def __init__(self, rerun: Rerun) -> None:
        self.rerun, self.contract = rerun, rerun.kernel.contract
        own = declaration_of(rerun.kernel.kernel.function)
        self._declaration = Declaration(overwrites=own.overwrites, leaves_open=own.leaves_open)
        self._open: Callable[[Case], dict[str, Values]] = lru_cache(32)(
            lambda case: OpenInputs(case.prepared(), own.leaves_open).elements
        )
        self._choices: Callable[[Case], Mapping[str, Values]] = lru_cache(256)(
            lambda case: rerun.verdict(case).case.inputs.choices
        )

    def faulty_outputs(self, fault: Fault, case: Case, name: str) -> dict[str, Values]:
        """Unjudged, and so cheap. Empty if the fault cannot run this case."""
        try:
            fault = self._with_same_choices(self._with_same_mask(fault, case), case)
            return fault.outputs(case.prepared().inputs, name)
        except Exception:  # A fitted option may have a value that the reference cannot take.
            return {}

    def faulty_verdict(self, fault: Fault, case: Case) -> Verdict:
        faulty = BoundKernel(fault.kernel(self.contract), self.contract, NUMPY, "fault")
        precision, declared = self.rerun.precision, self._declaration
        return judge(faulty, case.prepared(), "cpu", precision, True, declaration=declared)

    def _with_same_mask(self, fault: Fault, case: Case) -> Fault:
        """Values can be compared only if both kernels drop the same elements."""
        arguments = case.prepared().inputs.arguments
        drops = self.contract.dropout_rate and self.contract.is_random(arguments)
        kept = self.rerun.verdict(case).kept if drops and not case.is_huge else None
        if kept is None or fault.changes_mask:
            return fault
        return replace(fault, xp={"kept": lambda xp, x, *_: kept.reshape(x.shape), **fault.xp})

    def _with_same_choices(self, fault: Fault, case: Case) -> Fault:
        """The fault takes the kernel's answer wherever it allows that, as an order of experts."""
        if case.prepared().checks.choices is None or case.is_huge:
            return fault
        own = self._choices(case)

        def chosen(xp: Any, name: str, right: Values, allows: Any = None) -> Values:
            if allows is None or name not in own:
                return right
            return np.where(allows(own[name]), own[name], right)

        return replace(fault, xp={"chosen": chosen, **fault.xp})

    def clearly_wrong(self, fault: Fault, case: Case) -> set[str]:
        """The outputs that any kernel with this fault would fail."""
        findings = self.faulty_verdict(self._with_same_mask(fault, case), case).findings
        values = (found for found in findings if found.rule in VALUE_RULES)
        return {found.output or "" for found in values if (found.ratio or math.inf) > _CLEARLY}

    def glance(self, fault: Fault, symptom: Symptom) -> Match:
        """Compare the worst element alone, where the finding has one. That needs no tolerances."""
        if symptom.lead.worst is None or fault.similarity in ("cure", "loss"):
            return self.compare(fault, symptom, closely=False)
        outputs = self.faulty_outputs(fault, symptom.case, symptom.lead.output or "")
        found = at_worst(fault, symptom.lead, outputs, symptom.case.dtype)
        if found == Match.DIFFERENT and fault.workaround:
            return self._with_workaround(fault, symptom)
        return found

    def by_differences(self, fault: Fault, symptom: Symptom) -> Match:
        """Under autograd, a mistake in the forward pass brings its own gradient."""
        at, name, case = symptom.lead.worst, symptom.lead.output or "", symptom.case
        if not (at and symptom.is_of_gradient and fault.leaves_gradient_behind) or case.is_huge:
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
        if name is None or (ours := self.rerun.output(symptom)) is None:
            return Match.HIDDEN
        theirs = self.faulty_outputs(fault, case, name).get(name)
        if theirs is None or theirs.shape != ours.shape:
            return Match.HIDDEN
        theirs = np.where(self._open(case).get(name, False), ours, theirs.astype(np.float64))
        found = self._by_values(
            fault, symptom, ours, theirs, _room(case.dtype) if closely else _NEAR
        )
        if found == Match.DIFFERENT and fault.workaround:
            return self._with_workaround(fault, symptom)
        if found >= Match.WEAK and closely and symptom.is_of_gradient:
            # The same gradient is not enough, if the fault would spoil a result that is right.
            wrong = {each.output for each in self.rerun.verdict(case).findings}
            if not all(map(is_gradient, self.clearly_wrong(fault, case) - wrong)):
                return Match.DIFFERENT
        return found

    @np.errstate(all="ignore")
    def _by_values(
        self, fault: Fault, symptom: Symptom, ours: Values, theirs: Values, share: float
    ) -> Match:
        oracle, name = self.rerun.oracle(symptom.case), symptom.lead.output or ""
        we, they = (oracle.error_ratios(name, values) > 1 for values in (ours, theirs))
        right = self.rerun.right_values(symptom)
        if fault.similarity == "places":
            if is_lost(theirs).mean() > 0.8 or not they.any():  # Neither is a pattern.
                return Match.HIDDEN
            return Match.WEAK if (we & they).sum() > 0.9 * (we | they).sum() else Match.DIFFERENT
        if fault.similarity == "finite" and (np.isnan(right) & np.isfinite(ours)).any():
            return (
                Match.SAME if np.array_equal(np.isnan(ours), np.isnan(theirs)) else Match.DIFFERENT
            )
        if oracle.exact(name) is not None:
            is_same = np.array_equal(ours, theirs, equal_nan=True) or (
                np.array_equal(ours[we], theirs[we], equal_nan=True)
                and self._is_free_beyond(we, fault, symptom, theirs)
            )
        else:
            is_same = _are_alike(ours, theirs, oracle.expected(name), we | they, share)
        if not is_same:
            return Match.DIFFERENT if they.any() else Match.HIDDEN
        if not we.any():  # Only its RMS error failed.
            error = np.nan_to_num(abs(ours - right), posinf=0)
            we = error >= error.max() / 2
        return Match.WEAK if is_lost(ours[we]).mean() >= 0.5 else Match.SAME

    def _is_free_beyond(
        self, wrong: Values, fault: Fault, symptom: Symptom, theirs: Values
    ) -> bool:
        """Whether the fault's other elements are right, on its own answers to `xp.chosen`."""
        if symptom.case.prepared().checks.choices is None or not wrong.any():
            return False
        verdict = self.faulty_verdict(fault, symptom.case)
        oracle = verdict.case.oracle(self.rerun.precision, verdict.kept)
        return not np.any(oracle.error_ratios(symptom.lead.output or "", theirs)[~wrong] > 1)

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

        changed = replace(case.prepared(), inputs=inputs)
        after = judge(self.rerun.kernel, changed, self.rerun.device, only_once=True)
        is_cured = after.error_ratio is not None and not (after.unjudged or shows(after))
        return Match.SAME if is_cured and shows(self.rerun.verdict(case)) else Match.DIFFERENT

    def _loses_values(self, symptom: Symptom) -> bool:
        if (ours := self.rerun.output(symptom)) is None:
            return False
        right = self.rerun.right_values(symptom)
        return bool(np.any(is_lost(ours) & ~is_lost(right)))

    def _by_mask(self, fault: Fault, symptom: Symptom) -> Match:
        """Two masks are wrong alike if they fail one test, and keep about as many elements."""

        def wording(finding: Finding) -> str:
            return re.sub(r"-?\d[\d.,e+-]*", "", finding.message)

        sets_rate = symptom.case.contract.dropout_rate in fault.fixed
        if symptom.case.is_huge or not (fault.changes_mask or sets_rate or "kept" in fault.xp):
            return Match.HIDDEN
        ours, theirs = (
            self.rerun.verdict(symptom.case).kept,
            self.faulty_verdict(fault, symptom.case),
        )
        alike = [found for found in theirs.findings if found.rule == symptom.lead.rule]
        if not alike or ours is None or theirs.kept is None:
            return Match.HIDDEN
        is_as_dense = abs(ours.mean() - theirs.kept.mean()) < 0.02 + 2 / math.sqrt(ours.size)
        is_same = is_as_dense and wording(symptom.lead) in map(wording, alike)
        return Match.SAME if is_same else Match.DIFFERENT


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
        return Match.NEAR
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
    return max(16 * FLOAT_FORMATS[dtype].roundoff, 5e-4)


def _are_alike(
    ours: Values, theirs: Values, expected: Expected, wrong: Values, share: float
) -> bool:
    """Whether two outputs differ by at most `share` of their error, and by rounding."""
    error = np.abs(ours - np.nan_to_num(expected.value, posinf=0, neginf=0))
    gap, scale = np.abs(ours - theirs), np.ones(())
    if wrong.any():
        alike = gap <= share * error + MARGIN * np.nan_to_num(expected.bound, posinf=0)
        alike = np.where(np.isfinite(gap), alike, ~np.isfinite(ours) & ~np.isfinite(theirs))
        if alike[wrong].mean() < 0.9 or not np.isfinite(error + expected.value)[wrong].all():
            return bool(alike[wrong].mean() >= 0.9)
        scale = expected.bound + expected.format.tiny
    # Near misses are within a tolerance of anything, so they must also lean the same way.
    counted = wrong if wrong.any() else np.isfinite(error + expected.value)
    apart, off = (np.linalg.norm((each / scale)[counted]) for each in (gap, error))
    return bool(apart < off / (2 if share == _NEAR else 3))
