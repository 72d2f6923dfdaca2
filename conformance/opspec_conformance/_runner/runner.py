"""Running backends' kernels on cases, in worker processes."""

import asyncio
import os
import shlex
import time
from collections import defaultdict
from collections.abc import Awaitable, Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from typing import Any, Protocol

from opspec_conformance._cases.case import Case
from opspec_conformance._diagnosis.causes import Cause, can_be_diagnosed, find_causes
from opspec_conformance._report.report import Report
from opspec_conformance._results import DEVICE_FAILURES, Finding, Result, Rule, Status
from opspec_conformance._runner import worker
from opspec_conformance._runner.processes import Lane, WorkerLost, lanes
from opspec_conformance._runner.selection import Selection
from opspec_conformance._runner.worker import Abilities, Subject

# Several workers share the cores. The kernels keep their threads, but must not spin.
_WORKER_ENVIRONMENT = {"OPENBLAS_NUM_THREADS": "1", "OMP_WAIT_POLICY": "passive"}
# Nor may the first to start take all of a GPU's memory.
_WORKER_ENVIRONMENT |= {
    "TF_FORCE_GPU_ALLOW_GROWTH": "true",
    "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
}
_DIAGNOSIS_TIMEOUT = 300.0
_DEVICE_TIMEOUT = 60.0
_ORDINARY_COST = 2**20


class Progress(Protocol):
    def __call__(self, doing: str, done: int, total: int | None) -> None: ...


@contextmanager
def sharing_the_cores() -> Iterator[None]:
    """For the workers that start meanwhile. A benchmark that follows gets the whole machine."""
    added = {name: value for name, value in _WORKER_ENVIRONMENT.items() if name not in os.environ}
    os.environ.update(added)
    try:
        yield
    finally:
        for name in added:
            del os.environ[name]


def conform(selection: Selection, jobs: int, timeout: float, progress: Progress) -> Report:
    with sharing_the_cores(), lanes(jobs, selection.hints) as workers:
        return asyncio.run(_Run(selection, workers, timeout, progress).report())


@dataclass
class _Health:
    """Keeps a kernel that dies or hangs again and again from holding up the run."""

    timeout: float
    slowest: float = 0.0
    has_hung: bool = False
    losses: int = 0
    """In a row."""
    last_loss: Status = "crashed"

    @property
    def is_hopeless(self) -> bool:
        return self.losses >= (4 if self.last_loss == "timeout" else 10)

    def limit(self, case: Case) -> float:
        """Only a first hang gets the full time, which allows for compiling."""
        seconds = min(max(5.0, 3 * self.slowest), self.timeout) if self.has_hung else self.timeout
        return seconds * (15 if case.is_huge else max(case.cost / _ORDINARY_COST, 1))


class _Run:
    def __init__(self, selection: Selection, lanes: list[Lane], timeout: float, progress: Progress):
        self.selection, self.lanes, self.progress = selection, lanes, progress
        self.health: dict[Subject, _Health] = defaultdict(lambda: _Health(timeout))
        self.subjects: dict[Subject, Abilities] = {}
        self.results: dict[Subject, dict[str, Result]] = defaultdict(dict)
        self.causes: dict[Subject, list[Cause]] = {}
        self.errors: list[str] = list(selection.errors)
        self.untested: list[str] = []
        self.devices: set[str] = set()
        self.done = self.total = 0

    async def report(self) -> Report:
        self.progress("Loading backends", 0, None)
        await asyncio.gather(*(self._survey(lane) for lane in self.lanes))
        self._check_device()
        names = await self._name_accelerators()
        plan = self.selection.plan(self.subjects, self.untested)
        self.total = sum(len(subjects) for _, subjects in plan)
        for width, sharing in self._by_width().items():
            tasks = [(c, [s for s in on if s in sharing]) for c, on in plan if not c.is_huge]
            await self._spread(self._run_case, tasks, width)
        await self._run_alone(plan)
        results = [self.results[s][case.id] for s in self.subjects for case, on in plan if s in on]
        if self.selection.expectations:
            results = self.selection.expectations.applied(results)
        by_subject = defaultdict(list)
        for result in results:
            by_subject[Subject(*result.subject)].append(result)
        failing = [
            (s, found) for s, found in by_subject.items() if any(r.is_failure for r in found)
        ]
        for width, sharing in self._by_width().items():
            await self._spread(self._diagnose, [f for f in failing if f[0] in sharing], width)
        causes = [cause for subject, _ in failing for cause in self.causes[subject]]
        return Report(
            results,
            causes=lambda: causes,
            replay=lambda result: replay_command(result, self.selection.hints.framework),
            settings={"level": self.selection.level, "seed": self.selection.seed},
            untested=self.untested,
            errors=self.errors,
            devices=names,
        )

    async def _survey(self, lane: Lane) -> None:
        for backend in self.selection.backends:
            survey = await lane.survey(backend)
            if lane is not self.lanes[0]:
                continue
            chosen = {s: d for s, d in survey.subjects.items() if self.selection.includes(s)}
            self.subjects |= chosen
            self.devices.update(survey.devices)
            self.untested += survey.untested
            if survey.problem and (survey.is_broken or self.selection.names_backends):
                self.errors.append(survey.problem)
            elif survey.problem or not chosen:
                self.untested.append(
                    survey.problem or f"{backend} has no kernel for this selection."
                )

    def _check_device(self) -> None:
        """Only workers load frameworks, so only they could say which devices there are."""
        device, kinds = self.selection.device, ", ".join(sorted(self.devices))
        if self.devices and device is not None and device not in self.devices:
            self.untested.clear()
            self.errors.append(
                f"--device {device}: the backends ({', '.join(self.selection.backends)}) find no "
                f"such kind of device on this machine. Choose from: {kinds}."
            )

    async def _name_accelerators(self) -> dict[str, str]:
        names = {}
        for device, subject in {s.device: s for s in self.subjects if s.device != "cpu"}.items():
            names[device] = device
            with suppress(Exception):  # If it cannot even start, its cases will say why.
                await self.lanes[0].load(subject.backend)
                names[device] = await self.lanes[0].call(
                    _DEVICE_TIMEOUT, worker.device_name, subject
                )
        return names

    def _by_width(self) -> dict[int, set[Subject]]:
        """The kernels by how many workers can run them at once."""
        widths = defaultdict(set)
        for subject, abilities in self.subjects.items():
            widths[min(abilities.processes or len(self.lanes), len(self.lanes))].add(subject)
        return widths

    async def _spread(
        self, work: Callable[..., Awaitable[None]], tasks: Iterable[Any], width: int
    ) -> None:
        queue = iter(tasks)

        async def drain(lane: Lane) -> None:
            for task in queue:
                await work(lane, *task)

        await asyncio.gather(*map(drain, self.lanes[:width]))

    async def _run_alone(self, plan: list[tuple[Case, list[Subject]]]) -> None:
        """Run huge cases, and once more those that lacked memory, with no other worker alive."""
        alone = [task for task in plan if task[0].is_huge]
        cases = {case.id: case for case, _ in plan}
        for subject, results in self.results.items():
            if any(Rule.OUT_OF_MEMORY in result.rules for result in results.values()):
                del self.health[subject]
                again = [
                    r for r in results.values() if r.rules & {Rule.OUT_OF_MEMORY, Rule.NOT_RUN}
                ]
                alone += [(cases[result.case], [subject]) for result in again]
                self.total += len(again)
        for lane in self.lanes if alone else ():
            lane.restart()
        await self._spread(self._run_case, alone, 1)

    async def _run_case(self, lane: Lane, case: Case, subjects: list[Subject]) -> None:
        for subject in subjects:
            self.results[subject][case.id] = await self._judge(lane, case, subject)
            self.done += 1
            self.progress(f"{case.contract.name} {case.dtype}", self.done, self.total)

    async def _judge(self, lane: Lane, case: Case, subject: Subject) -> Result:
        def unjudged(status: Status, rule: Rule, message: str) -> Result:
            findings = (Finding(rule, message),)
            return Result(
                **subject._asdict(),
                case=case.id,
                dtype=case.dtype,
                status=status,
                findings=findings,
            )

        health = self.health[subject]
        if health.is_hopeless:
            message = f"not run: the kernel was lost on {health.losses} cases in a row"
            return unjudged(health.last_loss, Rule.NOT_RUN, message)
        try:
            await lane.load(subject.backend)
            started = time.monotonic()
            result = await lane.call(health.limit(case), worker.run, subject, case.id)
        except WorkerLost as lost:
            health.losses, health.last_loss = health.losses + 1, lost.status
            health.has_hung |= lost.status == "timeout"
            result = unjudged(lost.status, Rule(lost.status), str(lost))
        except Exception as error:  # From the adapter or the suite: the kernel's own are findings.
            result = unjudged("failed", Rule.SUITE_ERROR, f"it could not be judged: {error!r}")
        else:
            health.slowest = max(health.slowest, time.monotonic() - started)
            if result.status == "crashed":
                health.losses, health.last_loss = health.losses + 1, result.status
            else:
                health.losses *= result.status == "declined"
        result = replace(result, printed=lane.printed()) if result.is_failure else result
        if result.rules & DEVICE_FAILURES:
            lane.restart()
        elif result.status in ("passed", "failed"):  # It may pass by asserting on a bad label.
            await self._replace_if_spoilt(lane, subject)
        return result

    async def _replace_if_spoilt(self, lane: Lane, subject: Subject) -> None:
        if subject.device != "cpu":
            with suppress(Exception):
                if await lane.call(_DEVICE_TIMEOUT, worker.device_works, subject):
                    return
            lane.restart()

    async def _diagnose(self, lane: Lane, subject: Subject, results: list[Result]) -> None:
        self.progress(f"Diagnosing {subject.op}", self.done, self.total)
        self.causes[subject] = find_causes({Case.parse(r.case): r for r in results})
        if any(map(can_be_diagnosed, results)):
            with suppress(Exception):  # The failures stand, without a name.
                found = await lane.call(_DIAGNOSIS_TIMEOUT, worker.investigate, subject, results)
                self.causes[subject] = found
            await self._replace_if_spoilt(lane, subject)


def replay_command(result: Result, framework: str | None = None) -> str:
    device = [] if result.device == "cpu" else ["--device", result.device]
    flags = device + (["--framework", framework] if framework else [])
    return shlex.join(["opspec", "conform", result.backend, *flags, "--case", result.case])
