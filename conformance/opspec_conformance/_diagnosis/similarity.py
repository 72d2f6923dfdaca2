"""How much a kernel's failure on one case is like a faulty kernel's."""

from dataclasses import replace
from enum import IntEnum
from typing import NamedTuple

import numpy as np

from opspec._adapters.numpy import NUMPY
from opspec._kernels.bound import BoundKernel
from opspec_conformance._judge.judge import Verdict, judge
from opspec_conformance._judge.prepared_case import PreparedCase
from opspec_conformance._oracles.oracle import BoundedOracle
from opspec_conformance._results import DROPOUT_RULES, VALUE_RULES, Finding, Rule
from opspec_conformance._test_kernels.kernel import Fault
from opspec_conformance._tolerances.formats import Values
from opspec_conformance._tolerances.rules import error_ratios


class Match(IntEnum):
    HIDDEN = 0
    """The fault does not show on this case."""
    DIFFERENT = 1
    LOOSE = 2
    """Not the same values, but as alike as two kernels with this mistake usually are."""
    EXACT = 3


class Similarity(NamedTuple):
    match: Match
    degree: float = 0.0
    """From 0 to 1. It ranks matches of one kind."""


class Failure:
    """A kernel's failure on one case."""

    def __init__(self, kernel: BoundKernel, device: str, case: PreparedCase) -> None:
        self.kernel, self.device, self.case = kernel, device, case
        self.precision = kernel.kernel.precision
        self.verdict = judge(kernel, case, device)
        self._known: dict[Fault, Similarity] = {}

    def similarity(self, fault: Fault) -> Similarity:
        if fault not in self._known:
            compare = self._with_workaround if fault.workaround else self._compared
            self._known[fault] = compare(fault)
        return self._known[fault]

    def _with_workaround(self, fault: Fault) -> Similarity:
        assert fault.workaround is not None
        inputs = fault.workaround(self.case.inputs)
        if inputs is None:
            return Similarity(Match.HIDDEN)
        verdict = judge(self.kernel, replace(self.case, inputs=inputs), self.device, only_once=True)
        return Similarity(Match.DIFFERENT if verdict.findings else Match.EXACT)

    def _compared(self, fault: Fault) -> Similarity:
        if not self.verdict.findings:  # It failed before and passes now.
            return Similarity(Match.HIDDEN)
        masked = self._with_same_mask(fault)
        theirs = run_fault(masked, self.kernel, self.case)
        if masked is not fault:  # The kernel's mask, lent to the fault, is the same on each call.
            theirs.findings = [f for f in theirs.findings if f.rule != Rule.DROPOUT_REPEATS]
        # The fault's gradients are always judged, but the kernel's may not have been.
        shown = [f for f in theirs.findings if self._was_judged(f)]
        if not shown:
            return Similarity(Match.HIDDEN)
        ours, first = self.verdict.findings[0], shown[0]
        if ours.rule not in VALUE_RULES or first.rule not in VALUE_RULES:
            return _by_rule(ours, first, self.verdict.changed_argument == theirs.changed_argument)
        if ours.output != first.output:
            return Similarity(Match.DIFFERENT)
        oracle = self.case.oracle(self.precision, self.verdict.kept)
        names = {f.output for f in (*self.verdict.findings, *shown) if f.output}
        same = {name for name in names if _same_error(oracle, name, self.verdict, theirs)}
        if ours.output in same:
            return Similarity(Match.EXACT, len(same) / len(names))
        if fault.similarity == "places" and ours.output:
            return _by_places(oracle, ours.output, self.verdict, theirs)
        return _by_size(fault, ours, first)

    def _was_judged(self, finding: Finding) -> bool:
        outputs = self.verdict.outputs
        return not outputs or finding.output is None or finding.output in outputs

    def _with_same_mask(self, fault: Fault) -> Fault:
        """Values can be compared only if both kernels drop the same elements."""
        kept = self.verdict.kept
        is_about_mask = any(f.rule in DROPOUT_RULES for f in self.verdict.findings)
        if kept is None or is_about_mask or fault.changes_mask:
            return fault
        return replace(fault, xp={"kept": lambda xp, x, *_: kept.reshape(x.shape), **fault.xp})


def run_fault(fault: Fault, like: BoundKernel, case: PreparedCase) -> Verdict:
    faulty = BoundKernel(fault.kernel(like.contract), like.contract, NUMPY, "fault")
    return judge(faulty, case, precision=like.kernel.precision, only_once=True)


def _by_rule(ours: Finding, theirs: Finding, changed_alike: bool) -> Similarity:
    """`changed_alike` is false if one kernel changed an argument and the other only a cotangent."""
    if ours.rule != theirs.rule or (ours.rule == Rule.INPUT_CHANGED and not changed_alike):
        return Similarity(Match.DIFFERENT)
    if ours.rule == Rule.RAISED:
        return Similarity(Match.LOOSE)
    return Similarity(Match.EXACT, float(ours.message == theirs.message))


def _by_size(fault: Fault, ours: Finding, theirs: Finding) -> Similarity:
    if fault.similarity == "values" or (ours.rule == Rule.SPECIAL) != (theirs.rule == Rule.SPECIAL):
        return Similarity(Match.DIFFERENT)
    ratios = [min(max(finding.ratio or 1, 1), 1e30) for finding in (ours, theirs)]
    closeness = min(ratios) / max(ratios)
    if fault.similarity == "size" and closeness < 1 / 10:
        return Similarity(Match.DIFFERENT)
    return Similarity(Match.LOOSE, (closeness + (ours.rule == theirs.rule)) / 2)


def _wrong_elements(oracle: BoundedOracle, name: str, verdict: Verdict) -> Values:
    got, exact = verdict.outputs[name].astype(np.float64), oracle.exact(name)
    if exact is None:
        return error_ratios(got, oracle.expected(name)) > 1
    return ~np.isclose(got, exact.astype(np.float64), rtol=0, atol=0, equal_nan=True)


def _by_places(oracle: BoundedOracle, name: str, ours: Verdict, theirs: Verdict) -> Similarity:
    a, b = (_wrong_elements(oracle, name, verdict) for verdict in (ours, theirs))
    if b.mean() > 0.8:  # Wrong everywhere is no pattern.
        return Similarity(Match.HIDDEN)
    return Similarity(Match.EXACT if (a & b).sum() > 0.9 * (a | b).sum() else Match.DIFFERENT)


@np.errstate(all="ignore")
def _same_error(oracle: BoundedOracle, name: str, ours: Verdict, theirs: Verdict) -> bool:
    """Whether two wrong outputs are much nearer to each other than to the right one."""
    if name not in ours.outputs or name not in theirs.outputs:
        return False
    a, b = (verdict.outputs[name].astype(np.float64) for verdict in (ours, theirs))
    if oracle.exact(name) is not None:
        return np.array_equal(a, b, equal_nan=True)
    expected = oracle.expected(name)
    wrong = _wrong_elements(oracle, name, ours) | _wrong_elements(oracle, name, theirs)
    error, gap = np.abs(a - expected.value), np.abs(a - b)
    if not wrong.any():
        finite = np.isfinite(error) & np.isfinite(gap)
        return bool(np.linalg.norm(gap[finite]) <= np.linalg.norm(error[finite]) / 2)
    alike = gap <= np.where(np.isfinite(error), error, np.abs(a)) / 8 + expected.bound
    both_special = ~np.isfinite(a) & ~np.isfinite(b)
    return bool(np.where(np.isfinite(gap), alike, both_special)[wrong].mean() >= 0.9)
