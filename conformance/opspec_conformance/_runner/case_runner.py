"""Loading the backends and files that `opspec conform` names, and running their cases."""

import asyncio
from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import suppress
from functools import partial

from opspec_conformance._interpreter import NOT_INTERPRETED
from opspec_conformance._report.report import Report
from opspec_conformance._runner import case_worker
from opspec_conformance._runner.case_worker import Survey
from opspec_conformance._runner.kernel_runner import QUERY_TIMEOUT, KernelRunner, survey
from opspec_conformance._runner.processes import WorkerProcess
from opspec_conformance._runner.runner import Progress
from opspec_conformance._runner.selection import Capabilities, Selection, Subject
from opspec_conformance._runner.user_file import names_a_file


class CaseRunner(KernelRunner):
    def __init__(self, selection: Selection, timeout: float, progress: Progress, workers: int):
        setup = partial(case_worker.configure, selection.file_options, selection.interpret)
        expected, is_replay = selection.expectations, selection.is_replay
        super().__init__(timeout, progress, expected, setup, workers, is_replay)
        self.selection = selection
        self._devices: set[str] = set()
        self._lacking: dict[str, list[str]] = defaultdict(list)
        """The kernels of which each thing goes untested."""

    def run(self) -> Report:
        self.errors += self.selection.errors
        self.finish_with_search(self.selection.search, self.selection.found)
        return self.report_on(self.selection)

    async def work(self) -> None:
        for index, backends in enumerate(self.selection.by_process()):
            if index:
                self.restart_workers()
            self.progress("Loading backends", self.done, self.total or None)
            subjects = await self._load(backends)
            await self._name_accelerators(subjects)
            try:
                plan = self.selection.plan(subjects, self.untested)
            except ValueError as error:  # Declared sizes may be too large.
                self.errors.append(f"{', '.join(backends)}: {error}")
            else:
                seconds = self.selection.search / len(self.selection.by_process())
                await self.examine(plan, subjects, self.selection.terrains(subjects), seconds)
        for what, kernels in self._lacking.items():
            names = ", ".join(dict.fromkeys(kernels))
            self.untested.append(what if len(self.results) == 1 else f"in {names}, {what}")
        self.untested += [NOT_INTERPRETED] if self.selection.interpret else []
        self._check_device()

    async def _load(self, backends: Sequence[str]) -> dict[Subject, Capabilities]:
        async def load_all(worker: WorkerProcess) -> dict[str, Survey]:
            return {backend: await survey(worker, backend) for backend in backends}

        surveys, *_ = await asyncio.gather(*map(load_all, self.workers))
        subjects: dict[Subject, Capabilities] = {}
        for backend, found in surveys.items():
            subjects |= (chosen := self.selection.among(found.subjects))
            self._devices |= set(found.devices)
            for subject in (s for s in chosen if s in found.remarks):
                notes, untested, self.promises[subject] = found.remarks[subject]
                self.notes += notes
                for what in untested:
                    self._lacking[what].append(subject.kernel)
            if found.problem and (found.is_broken or self.selection.names_backends):
                self.errors.append(found.problem)
            elif names_a_file(backend) and not found.subjects:
                self.errors.append(f"{backend} has no kernel for this machine's devices.")
            elif not chosen:
                no_kernel = f"{backend} has no kernel for this selection."
                self.untested.append(found.problem or no_kernel)
        return subjects

    def _check_device(self) -> None:
        """`Selection` cannot check --device, because only workers load frameworks."""
        devices = self._devices
        if devices and (device := self.selection.device) not in (None, *devices):
            self.untested.clear()
            self.errors.append(
                f"--device {device}: the backends ({', '.join(self.selection.backends)}) find no "
                f"such kind of device on this machine. Choose from: {', '.join(sorted(devices))}."
            )

    async def _name_accelerators(self, subjects: Iterable[Subject]) -> None:
        worker, names = self.workers[0], self.device_names
        for device, subject in {s.device: s for s in subjects if s.device != "cpu"}.items():
            names[device] = device
            with suppress(Exception):  # If the device cannot start, its cases will say why.
                await worker.load(case_worker.load, subject.backend)
                names[device] = await worker.call(QUERY_TIMEOUT, case_worker.device_name, subject)
