"""Running kernels on cases in several workers at once, and diagnosing their failures."""

import asyncio
import time
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import replace
from typing import Any

from opspec._dispatch import registry
from opspec_conformance._cases.case import Case
from opspec_conformance._diagnosis.causes import Cause, can_be_diagnosed, find_causes
from opspec_conformance._oracles.inputs import GRAPH_CALLS
from opspec_conformance._report.environment import imported_packages
from opspec_conformance._results import DEVICE_FAILURES, Finding, Result, Rule
from opspec_conformance._runner import case_worker
from opspec_conformance._runner.case_worker import Survey
from opspec_conformance._runner.expectations import Expectations
from opspec_conformance._runner.processes import WorkerError, WorkerProcess
from opspec_conformance._runner.runner import Plan, Progress, Runner, distribute, result_of
from opspec_conformance._runner.searching import drive_all
from opspec_conformance._runner.selection import Capabilities, Subject
from opspec_conformance._search.cases import CaseTerrain
from opspec_conformance._search.found import FoundFile
from opspec_conformance._search.remarks import summary, with_remarks
from opspec_conformance._search.search import Search

_DIAGNOSIS_TIMEOUT = 300.0
QUERY_TIMEOUT = 60.0
_ORDINARY_COST = 2**20
_MOST_IN_A_ROW = {"crashed": 10, "timeout": 4}


async def survey(worker: WorkerProcess, backend: str) -> Survey:
    """Load a backend in `worker`. A failure becomes the survey's problem."""
    try:
        return await worker.load(case_worker.load, backend)
    except WorkerError as error:
        cause = "\n".join([str(error), worker.printed()]).strip()
    except ValueError as error:
        cause = str(error)
    except Exception as error:  # From the adapter, or from the user's file.
        cause = f"{type(error).__name__}: {error}"
    return Survey({}, f"{backend} failed to load: {cause}", is_broken=True)


class KernelRunner(Runner[Case]):
    """Runs and diagnoses the subjects that a subclass loads. Each worker first runs `setup`."""

    def __init__(
        self,
        timeout: float,
        progress: Progress,
        expected: Expectations | None,
        setup: Callable[[], None],
        workers: int,
        is_replay: bool,
    ) -> None:
        super().__init__(timeout, progress, expected)
        self.workers = [
            self.cleanup.enter_context(closing(WorkerProcess(setup))) for _ in range(workers)
        ]
        self.is_replay = is_replay
        self.subjects: dict[Subject, Capabilities] = {}
        """Those that the workers hold now."""
        self.cases: dict[str, Case] = {}
        self.slowest: dict[Subject, float] = defaultdict(float)
        self.have_hung: set[Subject] = set()
        self.searches: dict[Subject, Search[Case]] = {}

    async def examine(
        self,
        plan: Plan[Case],
        subjects: dict[Subject, Capabilities],
        terrains: Mapping[Subject, CaseTerrain],
        seconds: float,
    ) -> None:
        """Carry out the plan, search each of the `terrains`, and diagnose the failures."""
        self.subjects = subjects
        self.cases |= {case.id: case for case, _ in plan}
        await self._note_packages(self.workers[:1])  # A crash would lose them.
        await self.carry_out(plan, subjects)
        await self._search(terrains, seconds)
        failing = [s for s in subjects if any(r.is_failure for r in self._unexcused(s))]
        for slots, group in self._by_slots().items():
            await distribute(self._diagnose, [(s,) for s in failing if s in group], slots)

    async def _search(self, terrains: Mapping[Subject, CaseTerrain], seconds: float) -> None:
        async def attempt(slot: int, case: Case, subject: Subject) -> Result:
            self.progress(f"Searching {subject.op}", self.done, self.total)
            return await self.attempt(slot, case, subject)

        searches = {
            subject: terrain.search((self.cases[r.case], r) for r in self._unexcused(subject))
            for subject, terrain in terrains.items()
        }
        self.searches |= searches
        try:
            for slots, group in self._by_slots().items():
                if own := {subject: searches[subject] for subject in searches if subject in group}:
                    await drive_all(own, attempt, slots, seconds * len(own) / len(searches))
        finally:  # An interrupted search keeps what it has found.
            for subject, search in searches.items():
                for shrunk in search.found:
                    self.cases[shrunk.point.id] = shrunk.point
                    self.results[subject][shrunk.point.id] = shrunk.result

    def finish_with_search(self, seconds: float, found: FoundFile | None) -> None:
        self.finish()
        for subject, search in self.searches.items():
            causes = self.diagnosed.get(subject) or self.grouped(self._unexcused(subject))
            self.diagnosed[subject] = with_remarks(causes, search)
        if found:
            found.add(self.searches.values())
        self.notes += [summary(list(self.searches.values()), seconds)] if self.searches else []

    async def _note_packages(self, workers: Sequence[WorkerProcess]) -> None:
        async def ask(worker: WorkerProcess) -> None:
            with suppress(WorkerError):
                self.packages |= await worker.call(QUERY_TIMEOUT, imported_packages)

        await asyncio.gather(*map(ask, workers))

    def _by_slots(self) -> dict[int, set[Subject]]:
        """The subjects, by how many workers can use their device at once."""
        groups, most = defaultdict(set), len(self.workers)
        for subject, capabilities in self.subjects.items():
            groups[min(capabilities.processes or most, most)].add(subject)
        return groups

    async def schedule(self, plan: Plan[Case]) -> None:
        """Huge cases come last, in a single worker, with those that ran out of memory before."""
        ordinary = [(case, subjects) for case, subjects in plan if not case.is_huge]
        graphs = [job for job in ordinary if job[0].choice["calls"] in GRAPH_CALLS and job[1]]
        eager = [job for job in ordinary if job[0].choice["calls"] not in GRAPH_CALLS]
        await self._in_all_workers(eager)
        if eager and graphs:  # A compiler keeps much memory, which must not add to the kernels'.
            self.restart_workers()
        await self._in_all_workers(graphs)
        alone = [(case, subjects) for case, subjects in plan if case.is_huge]
        for subject in self.subjects:
            results = self.results_of(subject)
            if any(Rule.OUT_OF_MEMORY in result.rules for result in results):
                self.crashes[subject].clear()
                self.have_hung.discard(subject)
                self.slowest[subject] = 0.0
                retried = {Rule.OUT_OF_MEMORY, Rule.NOT_RUN}
                again = [self.cases[r.case] for r in results if r.rules & retried]
                alone += [(case, [subject]) for case in again]
                self.total += len(again)
        if alone:
            self.restart_workers()
        await super().schedule(alone)

    async def _in_all_workers(self, plan: Plan[Case]) -> None:
        for slots, group in self._by_slots().items():
            own = [(case, [s for s in subjects if s in group]) for case, subjects in plan]
            await distribute(self.run_job, own, slots)
        if plan:
            await self._note_packages(self.workers)  # A kernel may import more when it is called.

    def restart_workers(self) -> None:
        for worker in self.workers:
            worker.restart()

    def not_run(self, job: Case, subject: Subject) -> Result | None:
        crashes = self.crashes[subject]
        if not crashes or len(crashes) < _MOST_IN_A_ROW[crashes[-1]]:
            return None
        message = f"not run: the kernel was lost on {len(crashes)} cases in a row"
        return result_of(job, subject, crashes[-1], Finding(Rule.NOT_RUN, message))

    async def judge(self, slot: int, job: Case, subject: Subject) -> Result:
        seconds = self.timeout
        if subject in self.have_hung:  # Only the first hang gets time enough for compiling.
            seconds = min(max(5.0, 3 * self.slowest[subject]), seconds)
        seconds *= 15 if job.is_huge else max(job.cost / _ORDINARY_COST, 1)
        await self.workers[slot].load(case_worker.load, subject.backend)
        started = time.monotonic()
        arguments = subject, job.id, self.is_replay
        result = await self.workers[slot].call(seconds, case_worker.run, *arguments)
        self.slowest[subject] = max(self.slowest[subject], time.monotonic() - started)
        return result

    async def attempt(self, slot: int, job: Case, subject: Subject) -> Result:
        worker, result = self.workers[slot], await super().attempt(slot, job, subject)
        if result.is_failure:
            result = replace(result, printed=worker.printed())
        if result.status == "timeout":
            self.have_hung.add(subject)
        elif result.rules & DEVICE_FAILURES:
            worker.restart()
        elif result.status in ("passed", "failed", "unjudged"):
            # A device-side assertion may be a pass.
            await _restart_if_device_failed(worker, subject)
        return result

    def grouped(self, results: Sequence[Result]) -> list[Cause]:
        if not any(result.is_failure for result in results):
            return []
        return find_causes({self.cases[result.case]: result for result in results})

    def _unexcused(self, subject: Subject) -> list[Result]:
        results = self.results_of(subject)
        return self.expectations.excused(results) if self.expectations else results

    async def _diagnose(self, slot: int, subject: Subject) -> None:
        self.progress(f"Diagnosing {subject.op}", self.done, self.total)
        worker, own = self.workers[slot], self._unexcused(subject)

        async def ask(function: Callable[..., Any], *args: Any) -> Any:
            try:
                await worker.load(case_worker.load, subject.backend)
                return await worker.call(_DIAGNOSIS_TIMEOUT, function, subject, own, *args)
            finally:
                await _restart_if_device_failed(worker, subject)

        causes = self.diagnosed[subject] = self.grouped(own)
        if any(map(can_be_diagnosed, own)):
            with suppress(Exception):  # The failures stand, with no likely mistake.
                causes = self.diagnosed[subject] = await ask(case_worker.causes)
        # Dispatch reads no declaration, so to suggest one for a plugin would only hide a fault.
        if subject.backend not in registry.backends():
            with suppress(Exception):
                self.diagnosed[subject], remedy = await ask(case_worker.remedy, causes)
                self.remedies += [remedy] if remedy else []


async def _restart_if_device_failed(worker: WorkerProcess, subject: Subject) -> None:
    if subject.device != "cpu":
        with suppress(Exception):
            if await worker.call(QUERY_TIMEOUT, case_worker.device_works, subject):
                return
        worker.restart()
