"""`check` without isolation: one kernel, in the caller's process."""

import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from opspec._kernels.bound import BoundKernel
from opspec_conformance import _declared
from opspec_conformance._cases.case import Case
from opspec_conformance._cases.suite import suite_for
from opspec_conformance._diagnosis.causes import Cause, diagnose, find_causes
from opspec_conformance._diagnosis.remedies import Remedy, with_remedy
from opspec_conformance._judge.errors import late_error
from opspec_conformance._judge.execution import has_gradients
from opspec_conformance._judge.judge import judge
from opspec_conformance._report.report import Report
from opspec_conformance._results import Finding, Result, Rule
from opspec_conformance._runner.expectations import Expectations
from opspec_conformance._runner.runner import interrupted, result_of
from opspec_conformance._runner.selection import Subject
from opspec_conformance._search.cases import CaseTerrain
from opspec_conformance._search.driving import drive
from opspec_conformance._search.remarks import summary, with_remarks
from opspec_conformance._search.search import Search


@dataclass
class InProcessRun:
    kernel: BoundKernel
    device: str
    expected: Expectations | None
    untested: list[str]
    errors: list[str]
    details: dict[str, Any]
    terrain: CaseTerrain | None
    seconds: float
    """For a search of that terrain."""
    judged: dict[Case, Result] = field(default_factory=dict)
    search: Search[Case] | None = None

    def report_on(self, cases: Sequence[Case], is_replay: bool) -> Report:
        try:
            self._judge(cases, is_replay)
            if self.terrain and len(self.judged) == len(cases):
                self._search(self.terrain)
        except KeyboardInterrupt as interruption:
            self.errors.append(interrupted(len(self.judged), len(cases)))
            interruption.add_note(str(self._report(may_run=False)))
            raise
        if len(self.judged) < len(cases):
            self.untested.append(
                f"{len(cases) - len(self.judged)} cases: after {list(self.judged)[-1].id}, this "
                f"process cannot use {self.device}. isolate=True replaces the process, and goes on."
            )
        return self._report(may_run=late_error(self.kernel.framework, self.device) is None)

    def _judge(self, cases: Sequence[Case], is_replay: bool) -> None:
        """For as long as the device works."""
        kernel, device = self.kernel, self.device
        may_raise = suite_for(kernel.contract).cases.may_raise
        if may_raise and device != "cpu":
            # A kernel may answer these by asserting, so they go last.
            cases = sorted(cases, key=lambda case: may_raise(case.prepared().inputs.arguments))
        for case in cases:
            self.judged[case] = judge(kernel, case.prepared(), device, is_replay=is_replay).result
            if late_error(kernel.framework, device) is not None:
                return

    def _search(self, terrain: CaseTerrain) -> None:
        def run(case: Case) -> Result | None:
            if late_error(self.kernel.framework, self.device) is not None:
                return None
            try:
                return judge(self.kernel, case.prepared(), self.device).result
            except Exception as error:  # A kernel's own are findings.
                subject = Subject(*next(iter(self.judged.values())).subject)
                return result_of(case, subject, "failed", Finding(Rule.SUITE_ERROR, str(error)))

        results = list(self.judged.values())
        results = self.expected.excused(results) if self.expected else results
        self.search = terrain.search(zip(self.judged, results, strict=True))
        try:
            drive(self.search.steps(), run, self.seconds)
        finally:
            self.judged |= {shrunk.point: shrunk.result for shrunk in self.search.found}

    def _report(self, may_run: bool) -> Report:
        kernel, device, results = self.kernel, self.device, list(self.judged.values())
        results = self.expected.applied(results) if self.expected else results
        judged = dict(zip(self.judged, results, strict=True))

        @functools.cache
        def diagnosis() -> tuple[list[Cause], Remedy | None]:
            causes = diagnose(kernel, device, judged) if may_run else find_causes(judged)
            causes = with_remarks(causes, self.search) if self.search else causes
            return with_remedy(kernel, device, judged, causes) if may_run else (causes, None)

        searched = [summary([self.search], self.seconds)] if self.search else []
        blames_contract = any(Rule.CONTRACT in result.rules for result in results)
        if blames_contract:
            self.details["advice"] = ""
        return Report(
            results,
            causes=lambda: diagnosis()[0],
            remedies=lambda: [remedy] if (remedy := diagnosis()[1]) else [],
            errors=[] if blames_contract else self.errors,
            untested=[*self.untested, *_untested(kernel, results)],
            promises={
                result.subject: _declared.promise_of(kernel.kernel) for result in results[:1]
            },
            notes=[*_declared.notes(kernel), *searched],
            devices={} if device == "cpu" else {device: kernel.framework.device_name(device)},
            **self.details,
        )


def _untested(kernel: BoundKernel, results: Sequence[Result]) -> Iterator[str]:
    raised = sum(Rule.RAISED in result.rules for result in results)
    if kernel.framework.name == "numpy" and raised > len(results) / 2:
        yield 'any arrays but NumPy\'s. For others, say so, as in framework="torch".'
    had_gradients = has_gradients(kernel) and _declared.declared_by(kernel.kernel).gradients
    if (
        kernel.contract.gradient
        and had_gradients
        and results
        and not any(r.gradients for r in results)
    ):
        yield "gradients."
