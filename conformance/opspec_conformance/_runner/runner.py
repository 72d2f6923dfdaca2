"""The loop of `opspec conform`: plan the jobs, judge each, and report."""

import asyncio
import os
import shlex
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Awaitable, Callable, Collection, Iterable, Sequence
from contextlib import ExitStack
from typing import Any, Generic, TypeAlias, TypeVar

from opspec_conformance._cases.case import Case
from opspec_conformance._diagnosis.causes import Cause
from opspec_conformance._report.report import Report
from opspec_conformance._results import Finding, Result, Rule, Status
from opspec_conformance._runner.processes import WorkerError
from opspec_conformance._runner.selection import Selection, Subject
from opspec_conformance.scenarios._scenario import Variant

Job = TypeVar("Job", bound=Case | Variant)
Plan: TypeAlias = list[tuple[Job, list[Subject]]]
"""Each job, with the subjects that run it one after another in the same worker."""
Progress: TypeAlias = Callable[[str, int, int | None], None]
"""Is told what is being done, how many jobs are finished, and of how many."""

_WORKER_ENVIRONMENT = {
    # Several workers run on the same cores. The kernels keep their threads, but must not spin.
    "OPENBLAS_NUM_THREADS": "1",
    "OMP_WAIT_POLICY": "passive",
    # The first worker to start must not take all of a GPU's memory.
    "TF_FORCE_GPU_ALLOW_GROWTH": "true",
    "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
}


class Runner(ABC, Generic[Job]):
    """One run of one kind of job. Jobs that run at the same time have different `slot` numbers."""

    subjects: Collection[Subject]
    """In the order of the report."""
    should_report = True

    def __init__(self, selection: Selection, timeout: float, progress: Progress) -> None:
        self.selection, self.timeout, self.progress = selection, timeout, progress
        self.cleanup = ExitStack()
        self.results: dict[Subject, dict[str, Result]] = defaultdict(dict)
        self.crashes: dict[Subject, list[Status]] = defaultdict(list)
        """Each subject's crashes and timeouts since it last gave an answer."""
        self.errors = list(selection.errors)
        self.untested: list[str] = []
        self.device_names: dict[str, str] = {}
        self.done = self.total = 0

    @abstractmethod
    async def plan(self) -> Plan[Job]:
        """Start the workers, load the backends and fill in `subjects`."""

    @abstractmethod
    async def judge(self, slot: int, job: Job, subject: Subject) -> Result:
        """Run one job in a worker. An exception becomes a failure of that job."""

    @abstractmethod
    def not_run(self, job: Job, subject: Subject) -> Result | None:
        """The job's failure, if the subject has crashed too often to be tried again."""

    @abstractmethod
    async def causes(self, results: Sequence[Result]) -> list[Cause]:
        """The failures among `results`, grouped."""

    def run(self) -> Report:
        with self.cleanup:
            for name in _WORKER_ENVIRONMENT.keys() - os.environ.keys():
                os.environ[name] = _WORKER_ENVIRONMENT[name]
                self.cleanup.callback(os.environ.pop, name)  # A benchmark may follow.
            return asyncio.run(self._report())

    async def _report(self) -> Report:
        selection = self.selection
        self.progress("Loading backends", 0, None)
        plan = await self.plan()
        self.total = sum(len(subjects) for _, subjects in plan)
        await self.schedule(plan)
        results = [self.results[s][job.id] for s in self.subjects for job, on in plan if s in on]
        if selection.expectations:
            results = selection.expectations.applied(results)
        causes = await self.causes(results)
        return Report(
            results,
            causes=lambda: causes,
            replay=lambda result: replay_command(result, selection.file_options.framework),
            settings={"level": selection.level, "seed": selection.seed},
            untested=self.untested,
            errors=self.errors,
            devices=self.device_names,
            scenarios={v.scenario.name: v.scenario.version for v in selection.variants or ()},
        )

    async def schedule(self, plan: Plan[Job]) -> None:
        await spread(self.run_job, plan, slots=1)

    async def run_job(self, slot: int, job: Job, subjects: list[Subject]) -> None:
        for subject in subjects:
            self.progress(f"{subject.op} {job.dtype}", self.done, self.total)
            result = self.not_run(job, subject) or await self.attempt(slot, job, subject)
            self.results[subject][job.id] = result
            self.done += 1

    async def attempt(self, slot: int, job: Job, subject: Subject) -> Result:
        crashes = self.crashes[subject]
        try:
            result = await self.judge(slot, job, subject)
        except WorkerError as error:
            if error.is_fatal:
                crashes.append(error.status)
            rule = Rule.SUITE_ERROR if error.status == "failed" else Rule(error.status)
            finding = Finding(rule, str(error))
            return result_of(job, subject, error.status, finding, printed=error.printed)
        except Exception as error:  # From an adapter or the suite: a kernel's own are findings.
            finding = Finding(Rule.SUITE_ERROR, f"it could not be judged: {error!r}")
            return result_of(job, subject, "failed", finding)
        if result.status == "crashed":
            crashes.append(result.status)
        elif result.status != "declined":
            crashes.clear()
        return result


async def spread(work: Callable[..., Awaitable[None]], tasks: Iterable[Any], slots: int) -> None:
    """Await `work(slot, *task)` for each task, in whichever slot is free first."""
    queue = iter(tasks)

    async def drain(slot: int) -> None:
        for task in queue:
            await work(slot, *task)

    await asyncio.gather(*map(drain, range(slots)))


def result_of(job: Job, subject: Subject, status: Status, *found: Finding, **rest: Any) -> Result:
    names = subject._asdict()
    return Result(**names, case=job.id, dtype=job.dtype, status=status, findings=found, **rest)


def replay_command(result: Result, framework: str | None = None) -> str:
    device = [] if result.device == "cpu" else ["--device", result.device]
    flags = device + (["--framework", framework] if framework else [])
    return shlex.join(["opspec", "conform", result.backend, *flags, "--case", result.case])
