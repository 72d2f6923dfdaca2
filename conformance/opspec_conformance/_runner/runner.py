"""The loop of `opspec conform`: plan the jobs, judge each, and report."""

import asyncio
import os
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Awaitable, Callable, Coroutine, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from typing import Any, Generic, TypeAlias, TypeVar

from opspec_conformance._cases.case import Case
from opspec_conformance._diagnosis.causes import Cause
from opspec_conformance._diagnosis.remedies import Remedy
from opspec_conformance._report.coverage import Promise
from opspec_conformance._report.report import Report
from opspec_conformance._results import Finding, Result, Rule, Status, by_subject
from opspec_conformance._runner.expectations import Expectations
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
    # Each case has new shapes, and oneDNN would keep half a gigabyte of code for the last 1,024.
    "ONEDNN_PRIMITIVE_CACHE_CAPACITY": "32",
    "LRU_CACHE_CAPACITY": "32",  # PyTorch's own cache of the same.
    # The first worker to start must not take all of a GPU's memory.
    "TF_FORCE_GPU_ALLOW_GROWTH": "true",
    "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
}


class Runner(ABC, Generic[Job]):
    """One run of one kind of job. Jobs that run at the same time have different `slot` numbers."""

    should_report = True

    def __init__(self, timeout: float, progress: Progress, expected: Expectations | None) -> None:
        self.timeout, self.progress, self.expectations = timeout, progress, expected
        self.cleanup = ExitStack()
        self.results: dict[Subject, dict[str, Result | None]] = {}
        """In the order of the report, with `None` for a job that has not run."""
        self.crashes: dict[Subject, list[Status]] = defaultdict(list)
        """Each subject's crashes and timeouts since it last gave an answer."""
        self.diagnosed: dict[Subject, list[Cause]] = {}
        self.remedies: list[Remedy] = []
        self.promises: dict[tuple[str, str, str, str], Promise] = {}
        self.errors: list[str] = []
        self.untested: list[str] = []
        self.notes: list[str] = []
        self.device_names: dict[str, str] = {}
        self.packages: dict[str, str] = {}
        self.done = self.total = 0
        self.interruption: BaseException | None = None

    @abstractmethod
    async def work(self) -> None:
        """Start the workers, load the backends, and `carry_out` a plan."""

    @abstractmethod
    async def judge(self, slot: int, job: Job, subject: Subject) -> Result:
        """Run one job in a worker. An exception becomes a failure of that job."""

    @abstractmethod
    def not_run(self, job: Job, subject: Subject) -> Result | None:
        """The job's failure, if the subject has crashed too often to be tried again."""

    @abstractmethod
    def grouped(self, results: Sequence[Result]) -> list[Cause]:
        """The failures among one subject's results, grouped without running anything."""

    def finish(self) -> None:
        """Do the work, or as much of it as comes before an interruption."""
        with self.cleanup:
            for name in _WORKER_ENVIRONMENT.keys() - os.environ.keys():
                os.environ[name] = _WORKER_ENVIRONMENT[name]
                self.cleanup.callback(os.environ.pop, name)  # A benchmark may follow.
            self.interruption = _interruptibly(self.work())
        if self.interruption:
            self.errors.append(interrupted(self.done, self.total))

    def results_of(self, subject: Subject) -> list[Result]:
        return list(filter(None, self.results[subject].values()))

    def report(self, **details: Any) -> Report:
        results = [result for subject in self.results for result in self.results_of(subject)]
        if self.expectations:
            results = self.expectations.applied(results)
        causes = []
        for subject, own in by_subject(results).items():
            diagnosed = self.diagnosed.get(Subject(*subject), [])
            explained = {case for cause in diagnosed for case in cause.cases}
            causes += diagnosed + self.grouped([r for r in own if r.case not in explained])
        return Report(
            results,
            causes=lambda: causes,
            remedies=lambda: self.remedies,
            packages=lambda: self.packages,
            promises=self.promises,
            untested=self.untested,
            notes=self.notes,
            errors=self.errors,
            devices=self.device_names,
            **details,
        )

    def report_on(self, selection: Selection) -> Report:
        return self.report(
            replay=selection.replay,
            settings=settings(selection.level, selection.seed, selection.search),
            scenarios={v.scenario.name: v.scenario.version for v in selection.variants or ()},
        )

    async def carry_out(self, plan: Plan[Job], subjects: Iterable[Subject]) -> None:
        self.results |= {subject: {} for subject in subjects}
        for job, on in plan:
            self.total += len(on)
            for subject in on:
                self.results[subject][job.id] = None
        await self.schedule(plan)

    async def schedule(self, plan: Plan[Job]) -> None:
        await distribute(self.run_job, plan, slots=1)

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


async def distribute(
    work: Callable[..., Awaitable[None]], tasks: Iterable[Any], slots: int
) -> None:
    """Await `work(slot, *task)` for each task, in whichever slot is free first."""
    queue = iter(tasks)

    async def drain(slot: int) -> None:
        for task in queue:
            await work(slot, *task)

    await asyncio.gather(*map(drain, range(slots)))


def result_of(job: Job, subject: Subject, status: Status, *found: Finding, **rest: Any) -> Result:
    names = subject._asdict()
    return Result(**names, case=job.id, dtype=job.dtype, status=status, findings=found, **rest)


def settings(level: str, seed: int, search: float) -> dict[str, Any]:
    return {"level": level, "seed": seed, **({"search": search} if search else {})}


def interrupted(done: int, total: int, things: str = "cases") -> str:
    count = f"{done} of {total}" if done < total or not total else f"all {total}"
    return f"The run was interrupted after {count} {things}."


def _interruptibly(work: Coroutine[Any, Any, None]) -> BaseException | None:
    """Run `work`, and cancel it on Ctrl-C or an exit from a signal's handler, which is returned.

    It has a thread of its own, so that it stops between two steps, and beside a notebook's loop.
    """
    loop = asyncio.new_event_loop()
    task = loop.create_task(work)

    def run() -> None:
        with asyncio.Runner(loop_factory=lambda: loop) as runner:  # It ends the tasks that remain.
            runner.get_loop().run_until_complete(task)

    with ThreadPoolExecutor(1) as thread:
        finished = thread.submit(run)
        try:
            finished.result()
        except (KeyboardInterrupt, SystemExit) as interruption:
            with suppress(RuntimeError):  # The work may have just ended, and closed its loop.
                loop.call_soon_threadsafe(task.cancel)
            return interruption
    return None
