"""Running backends' kernels on cases, in several workers at once."""

import asyncio
import time
from collections import defaultdict
from collections.abc import Sequence
from contextlib import closing, suppress
from dataclasses import replace
from functools import partial

from opspec_conformance._cases.case import Case
from opspec_conformance._diagnosis.causes import Cause, can_be_diagnosed, find_causes
from opspec_conformance._results import DEVICE_FAILURES, Finding, Result, Rule, by_subject
from opspec_conformance._runner import case_worker
from opspec_conformance._runner.case_worker import Survey
from opspec_conformance._runner.processes import WorkerError, WorkerProcess
from opspec_conformance._runner.runner import Plan, Progress, Runner, result_of, spread
from opspec_conformance._runner.selection import Capabilities, Selection, Subject

_DIAGNOSIS_TIMEOUT = 300.0
_DEVICE_TIMEOUT = 60.0
_ORDINARY_COST = 2**20
_MOST_IN_A_ROW = {"crashed": 10, "timeout": 4}


async def survey(worker: WorkerProcess, backend: str) -> Survey:
    """Load a backend in `worker`. A failure becomes the survey's problem."""
    try:
        return await worker.load(case_worker.survey, backend)
    except (WorkerError, ValueError) as error:
        cause = str(error)
    except Exception as error:  # From the adapter, or from the user's file.
        cause = f"{type(error).__name__}: {error}"
    return Survey({}, f"{backend} failed to load: {cause}", is_broken=True)


class CaseRunner(Runner[Case]):
    def __init__(self, selection: Selection, timeout: float, progress: Progress, workers: int):
        super().__init__(selection, timeout, progress)
        setup = partial(case_worker.configure, selection.file_options)
        self.workers = [
            self.cleanup.enter_context(closing(WorkerProcess(setup))) for _ in range(workers)
        ]
        self.subjects: dict[Subject, Capabilities] = {}
        self.slowest: dict[Subject, float] = defaultdict(float)
        self.have_hung: set[Subject] = set()

    async def plan(self) -> Plan[Case]:
        async def load_all(worker: WorkerProcess) -> dict[str, Survey]:
            return {backend: await survey(worker, backend) for backend in self.selection.backends}

        surveys, *_ = await asyncio.gather(*map(load_all, self.workers))
        for backend, found in surveys.items():
            chosen = self.selection.among(found.subjects)
            self.subjects |= chosen
            self.untested += found.untested
            if found.problem and (found.is_broken or self.selection.names_backends):
                self.errors.append(found.problem)
            elif not chosen:
                no_kernel = f"{backend} has no kernel for this selection."
                self.untested.append(found.problem or no_kernel)
        self._check_device({device for found in surveys.values() for device in found.devices})
        await self._name_accelerators()
        return self.selection.plan(self.subjects, self.untested)

    def _check_device(self, devices: set[str]) -> None:
        """`Selection` cannot check --device, because only workers load frameworks."""
        if devices and (device := self.selection.device) not in (None, *devices):
            self.untested.clear()
            self.errors.append(
                f"--device {device}: the backends ({', '.join(self.selection.backends)}) find no "
                f"such kind of device on this machine. Choose from: {', '.join(sorted(devices))}."
            )

    async def _name_accelerators(self) -> None:
        worker, names = self.workers[0], self.device_names
        for device, subject in {s.device: s for s in self.subjects if s.device != "cpu"}.items():
            names[device] = device
            with suppress(Exception):  # If the device cannot start, its cases will say why.
                await worker.load(case_worker.survey, subject.backend)
                names[device] = await worker.call(_DEVICE_TIMEOUT, case_worker.device_name, subject)

    def _by_slots(self) -> dict[int, set[Subject]]:
        """The subjects, by how many workers can use their device at once."""
        groups, most = defaultdict(set), len(self.workers)
        for subject, capabilities in self.subjects.items():
            groups[min(capabilities.processes or most, most)].add(subject)
        return groups

    async def schedule(self, plan: Plan[Case]) -> None:
        """Huge cases come last, in a single worker, with those that ran out of memory before."""
        for slots, group in self._by_slots().items():
            ordinary = [(c, [s for s in on if s in group]) for c, on in plan if not c.is_huge]
            await spread(self.run_job, ordinary, slots)
        alone = [(case, subjects) for case, subjects in plan if case.is_huge]
        for subject, results in self.results.items():
            if any(Rule.OUT_OF_MEMORY in result.rules for result in results.values()):
                self.crashes[subject].clear()
                self.have_hung.discard(subject)
                self.slowest[subject] = 0.0
                retried = {Rule.OUT_OF_MEMORY, Rule.NOT_RUN}
                again = [Case.parse(r.case) for r in results.values() if r.rules & retried]
                alone += [(case, [subject]) for case in again]
                self.total += len(again)
        for worker in self.workers if alone else ():
            worker.restart()
        await super().schedule(alone)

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
        await self.workers[slot].load(case_worker.survey, subject.backend)
        started = time.monotonic()
        result = await self.workers[slot].call(seconds, case_worker.run, subject, job.id)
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
        elif result.status in ("passed", "failed"):  # A device-side assertion may be a pass.
            await _restart_if_device_failed(worker, subject)
        return result

    async def causes(self, results: Sequence[Result]) -> list[Cause]:
        groups = {Subject(*subject): own for subject, own in by_subject(results).items()}
        failing = [subject for subject, own in groups.items() if any(r.is_failure for r in own)]
        causes = {}

        async def diagnose(slot: int, subject: Subject) -> None:
            self.progress(f"Diagnosing {subject.op}", self.done, self.total)
            worker, own = self.workers[slot], groups[subject]
            causes[subject] = find_causes({Case.parse(r.case): r for r in own})
            if any(map(can_be_diagnosed, own)):
                with suppress(Exception):  # The failures stand, with no likely mistake.
                    call = worker.call(_DIAGNOSIS_TIMEOUT, case_worker.causes, subject, own)
                    causes[subject] = await call
                await _restart_if_device_failed(worker, subject)

        for slots, group in self._by_slots().items():
            await spread(diagnose, [(subject,) for subject in failing if subject in group], slots)
        return [cause for subject in failing for cause in causes[subject]]


async def _restart_if_device_failed(worker: WorkerProcess, subject: Subject) -> None:
    if subject.device != "cpu":
        with suppress(Exception):
            if await worker.call(_DEVICE_TIMEOUT, case_worker.device_works, subject):
                return
        worker.restart()
