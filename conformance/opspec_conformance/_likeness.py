"""How much a kernel's failure on one case is like a faulty kernel's."""

from dataclasses import replace
from enum import IntEnum
from typing import NamedTuple

import numpy as np

from opspec import _registry
from opspec._bound import BoundKernel
from opspec_conformance._findings import VALUE_RULES, Finding
from opspec_conformance._judge import Trial, Verdict, examine
from opspec_conformance._oracle import Oracle
from opspec_conformance._rules import element_shares
from opspec_conformance._specimens import Fault
from opspec_conformance._tracked import Values


class Match(IntEnum):
    HIDDEN = 0
    """The fault does not show on this case."""
    DIFFERENT = 1
    LOOSE = 2
    """As near as kernels with this fault can be expected to come."""
    EXACT = 3


class Likeness(NamedTuple):
    match: Match
    degree: float = 0.0
    """From 0 to 1. It ranks matches of one kind."""


class Witness:
    """A kernel's failure on one case."""

    def __init__(self, kernel: BoundKernel, device: str, trial: Trial) -> None:
        self.kernel, self.device, self.trial = kernel, device, trial
        self.precision = kernel.kernel.precision
        self.verdict = examine(kernel, trial, device)
        self._known: dict[Fault, Likeness] = {}

    def likeness(self, fault: Fault) -> Likeness:
        if fault not in self._known:
            self._known[fault] = self._cured(fault) if fault.cure else self._compared(fault)
        return self._known[fault]

    def _cured(self, fault: Fault) -> Likeness:
        assert fault.cure is not None
        cured = fault.cure(self.trial.inputs)
        if cured is None:
            return Likeness(Match.HIDDEN)
        fails = examine(self.kernel, Trial("", cured), self.device, only_once=True).findings
        return Likeness(Match.DIFFERENT if fails else Match.EXACT)

    def _compared(self, fault: Fault) -> Likeness:
        if not self.verdict.findings:  # It failed before and passes now.
            return Likeness(Match.HIDDEN)
        masked = self._with_same_mask(fault)
        theirs = run_fault(masked, self.kernel, self.trial)
        if masked is not fault:  # A borrowed mask repeats, which is none of the fault's doing.
            theirs.findings = [f for f in theirs.findings if f.rule != "dropout repeats"]
        # The kernel may have been spared gradients that the fault was not.
        shown = [f for f in theirs.findings if self._was_judged(f)]
        if not shown:
            return Likeness(Match.HIDDEN)
        ours, first = self.verdict.findings[0], shown[0]
        if ours.rule not in VALUE_RULES or first.rule not in VALUE_RULES:
            return _by_rule(ours, first)
        if ours.output != first.output:
            return Likeness(Match.DIFFERENT)
        oracle = self.trial.oracle(self.precision, self.verdict.kept)
        names = {f.output for f in (*self.verdict.findings, *shown) if f.output}
        same = {name for name in names if _same_error(oracle, name, self.verdict, theirs)}
        if ours.output in same:
            return Likeness(Match.EXACT, len(same) / len(names))
        if fault.likeness == "places" and ours.output:
            return _by_places(oracle, ours.output, self.verdict, theirs)
        return _by_size(fault, ours, first)

    def _was_judged(self, finding: Finding) -> bool:
        outputs = self.verdict.outputs
        return not outputs or finding.output is None or finding.output in outputs

    def _with_same_mask(self, fault: Fault) -> Fault:
        """Values can be compared only if both kernels drop the same elements."""
        kept = self.verdict.kept
        is_about_mask = any(f.rule.startswith("dropout") for f in self.verdict.findings)
        if kept is None or is_about_mask or fault.name.startswith("dropout-mask"):
            return fault
        return replace(fault, xp={"kept": lambda xp, x, *_: kept.reshape(x.shape), **fault.xp})


def run_fault(fault: Fault, like: BoundKernel, trial: Trial) -> Verdict:
    faulty = _registry.bind(fault.kernel(like.contract), "fault")
    return examine(faulty, trial, precision=like.kernel.precision, only_once=True)


def _by_rule(ours: Finding, theirs: Finding) -> Likeness:
    if ours.rule != theirs.rule:
        return Likeness(Match.DIFFERENT)
    if ours.rule == "raised":
        return Likeness(Match.LOOSE)
    if ours.rule == "input changed" and ("cotangent" in ours.message) != (
        "cotangent" in theirs.message
    ):
        return Likeness(Match.DIFFERENT)
    return Likeness(Match.EXACT, float(ours.message == theirs.message))


def _by_size(fault: Fault, ours: Finding, theirs: Finding) -> Likeness:
    if fault.likeness == "values" or (ours.rule == "special") != (theirs.rule == "special"):
        return Likeness(Match.DIFFERENT)
    ratios = [min(max(finding.ratio or 1, 1), 1e30) for finding in (ours, theirs)]
    closeness = min(ratios) / max(ratios)
    if fault.likeness == "size" and closeness < 1 / 10:
        return Likeness(Match.DIFFERENT)
    return Likeness(Match.LOOSE, (closeness + (ours.rule == theirs.rule)) / 2)


def _wrong_elements(oracle: Oracle, name: str, verdict: Verdict) -> Values:
    got, exact = verdict.outputs[name].astype(np.float64), oracle.exact(name)
    if exact is None:
        return element_shares(got, oracle[name]) > 1
    return ~np.isclose(got, exact.astype(np.float64), rtol=0, atol=0, equal_nan=True)


def _by_places(oracle: Oracle, name: str, ours: Verdict, theirs: Verdict) -> Likeness:
    a, b = (_wrong_elements(oracle, name, verdict) for verdict in (ours, theirs))
    if b.mean() > 0.8:  # Wrong everywhere is no pattern.
        return Likeness(Match.HIDDEN)
    return Likeness(Match.EXACT if (a & b).sum() > 0.9 * (a | b).sum() else Match.DIFFERENT)


@np.errstate(all="ignore")
def _same_error(oracle: Oracle, name: str, ours: Verdict, theirs: Verdict) -> bool:
    """Whether two wrong outputs are much nearer to each other than to the right one."""
    if name not in ours.outputs or name not in theirs.outputs:
        return False
    a, b = (verdict.outputs[name].astype(np.float64) for verdict in (ours, theirs))
    if oracle.exact(name) is not None:
        return np.array_equal(a, b, equal_nan=True)
    expected = oracle[name]
    wrong = _wrong_elements(oracle, name, ours) | _wrong_elements(oracle, name, theirs)
    error, gap = np.abs(a - expected.value), np.abs(a - b)
    if not wrong.any():
        finite = np.isfinite(error) & np.isfinite(gap)
        return bool(np.linalg.norm(gap[finite]) <= np.linalg.norm(error[finite]) / 2)
    alike = gap <= np.where(np.isfinite(error), error, np.abs(a)) / 8 + expected.bound
    both_special = ~np.isfinite(a) & ~np.isfinite(b)
    return bool(np.where(np.isfinite(gap), alike, both_special)[wrong].mean() >= 0.9)
