"""Which backends are timed on which workloads, and the loop that has a worker time them."""

import asyncio
import math
import os
import time
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace

from opspec._base.suggestions import nearest
from opspec._dispatch import registry
from opspec_conformance._bench import machine
from opspec_conformance._bench.implementations import is_stock
from opspec_conformance._bench.summary import Summary
from opspec_conformance._bench.timing import Request, Timing, time_kernel
from opspec_conformance._bench.workloads import WORKLOADS, Workload
from opspec_conformance._cases.case import check_dtype
from opspec_conformance._runner.kernel_runner import survey
from opspec_conformance._runner.processes import WorkerProcess, cores
from opspec_conformance._runner.runner import Progress
from opspec_conformance._runner.selection import check_backend

_TIMEOUT = 900.0
_LARGEST_SIZE = 2**24


@dataclass(frozen=True)
class BenchConfig:
    """The flags, checked without loading a kernel. An unknown name raises `ValueError`."""

    backends: Sequence[str] = ()
    works: Sequence[str] = ()
    ops: Sequence[str] = ()
    sizes: Sequence[str] = ()
    dtypes: Sequence[str] = ()
    device: str = "cpu"
    rounds: int | None = None
    compiles: bool = True

    def __post_init__(self) -> None:
        for name in self.backends:
            check_backend(name)
        for work in self.works:
            if work not in WORKLOADS:
                raise ValueError(nearest("workload", work, WORKLOADS))
        timed = sorted({workload.op for workload in WORKLOADS.values()})
        for op in self.ops:
            if op not in timed:
                raise ValueError(f"--op {op} has no workload. Choose from: {', '.join(timed)}.")
        for dtype in self.dtypes:
            check_dtype(dtype)
        self.workloads()

    def workloads(self) -> list[Workload]:
        chosen = [
            workload
            for name, workload in WORKLOADS.items()
            if name in self.works or workload.op in self.ops or not (self.works or self.ops)
        ]
        known = {name for workload in chosen for name in workload.sizes}
        sizes = {}
        for text in self.sizes:
            name, _, value = text.partition("=")
            if name not in known:
                raise ValueError(f"--size {text}: {nearest('size', name, known)}")
            if not (value.isdecimal() and 0 < int(value) <= _LARGEST_SIZE):
                raise ValueError(
                    f"--size {text}: give a number from 1 to {_LARGEST_SIZE}, as in {name}=512."
                )
            sizes[name] = int(value)
        return [workload.resized(sizes) for workload in chosen]


def bench(config: BenchConfig, progress: Progress, deadline: float = math.inf) -> Summary:
    """No workload starts after `deadline`, a time of `time.monotonic`."""
    # NumPy asks for huge pages. Without them, PyTorch would lose on page faults alone.
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
    with closing(WorkerProcess()) as worker:
        return asyncio.run(_Driver(config, worker, deadline).run(progress))


@dataclass
class _Driver:
    config: BenchConfig
    worker: WorkerProcess
    deadline: float
    limits: dict[tuple[str, str, str], machine.Limits] = field(default_factory=dict)

    async def run(self, progress: Progress) -> Summary:
        progress("Loading backends", 0, None)
        known, named, device = registry.backends(), self.config.backends, self.config.device
        operators, errors, timings = {}, [], []
        for name in named or [n for n in known if not is_stock(known[n]) and n != "reference"]:
            found = await survey(self.worker, name)
            operators[name] = {s.op for s in found.subjects if s.device == device}
            if named and not operators[name]:
                errors.append(found.problem or f"{name} has no kernel on {device}.")
        requests = [
            Request(workload.name, workload.op, backend, dict(workload.sizes), dtype, device)
            for dtype in self.config.dtypes or ["float32"]
            for backend, ops in operators.items()
            for workload in self.config.workloads()
            if workload.op in ops
        ]
        for done, request in enumerate(requests):
            progress(f"{request.backend} {request.work}", done, len(requests))
            timings.append(await self._time(request))
        return Summary(timings, list(self.limits.values()), errors)

    async def _time(self, request: Request) -> Timing:
        if time.monotonic() > self.deadline:
            return request.outcome("declined", "the time allowed for the run was over")
        if request.device == "cpu":  # Memory that an earlier workload freed would be reused unseen.
            self.worker.restart()
        try:
            options = self.config.rounds, self.config.compiles
            timing = await self.worker.call(_TIMEOUT, time_kernel, request, *options)
            return await self._with_utilization(timing)
        except Exception as error:
            self.worker.restart()
            return request.outcome("failed", f"{type(error).__name__}: {error}")

    async def _with_utilization(self, timing: Timing) -> Timing:
        if timing.milliseconds is None or timing.bytes_moved is None:
            return timing
        key = timing.backend, timing.device, timing.dtype
        if key not in self.limits:
            self.limits[key] = await self.worker.call(_TIMEOUT, machine.limits, *key, cores())
        if timing.operations:
            least = timing.operations / self.limits[key].operations_a_second
        else:
            least = timing.bytes_moved / self.limits[key].bytes_a_second
        return replace(timing, utilization=1e3 * least / timing.milliseconds)
