"""Which backends are timed on which workloads, and the worker processes that do it."""

import asyncio
import math
import os
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from opspec._base.suggestions import nearest
from opspec._dispatch import registry
from opspec_conformance._bench import contest
from opspec_conformance._bench.contenders import is_stock
from opspec_conformance._bench.contest import Request, Timing
from opspec_conformance._bench.summary import Limits, Summary
from opspec_conformance._bench.workloads import WORKLOADS, Workload
from opspec_conformance._cases.case import check_dtype
from opspec_conformance._runner.processes import Lane, cores, lanes
from opspec_conformance._runner.runner import Progress
from opspec_conformance._runner.selection import check_backend

_TIMEOUT = 900.0
_LARGEST_SIZE = 2**24


@dataclass(frozen=True)
class Programme:
    """Raises `ValueError` for a name that matches nothing. It loads no kernel."""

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
        for op in self.ops:
            if op not in (timed := {workload.op for workload in WORKLOADS.values()}):
                raise ValueError(
                    f"--op {op} has no workload. Choose from: {', '.join(sorted(timed))}."
                )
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


def bench(programme: Programme, progress: Progress, deadline: float = math.inf) -> Summary:
    """No workload starts after `deadline`, a time of `time.monotonic`."""
    # NumPy asks for huge pages. Without them, PyTorch would lose on page faults alone.
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
    with lanes(1) as (lane,):
        return asyncio.run(_Bench(programme, lane, progress, deadline).summary())


class _Bench:
    def __init__(
        self, programme: Programme, lane: Lane, progress: Progress, deadline: float
    ) -> None:
        self.programme, self.lane, self.progress, self.deadline = (
            programme,
            lane,
            progress,
            deadline,
        )
        self.errors: list[str] = []
        self.limits: dict[tuple[str, str], Limits] = {}

    async def summary(self) -> Summary:
        self.progress("Loading backends", 0, None)
        programme, timings = self.programme, []
        operators = await self._survey()
        requests = [
            Request(
                backend,
                w.name,
                dict(w.sizes),
                dtype,
                programme.device,
                programme.rounds,
                programme.compiles,
            )
            for dtype in programme.dtypes or ["float32"]
            for backend, ops in operators.items()
            for w in programme.workloads()
            if w.op in ops
        ]
        for done, request in enumerate(requests):
            self.progress(f"{request.backend} {request.work}", done, len(requests))
            timings.append(await self._time(request))
        return Summary(timings, list(self.limits.values()), self.errors)

    async def _survey(self) -> Mapping[str, set[str]]:
        known, named, found = registry.backends(), self.programme.backends, {}
        for name in named or [n for n in known if not is_stock(known[n]) and n != "reference"]:
            survey = await self.lane.survey(name)
            found[name] = {s.op for s in survey.subjects if s.device == self.programme.device}
            if named and not found[name]:
                self.errors.append(
                    survey.problem or f"{name} has no kernel on {self.programme.device}."
                )
        return found

    async def _time(self, request: Request) -> Timing:
        if time.monotonic() > self.deadline:
            return Timing.untimed(request, "declined", "the time allowed for the run was over")
        if request.device == "cpu":  # Memory that an earlier workload freed would be reused unseen.
            self.lane.restart()
        try:
            timing = await self.lane.call(_TIMEOUT, contest.contest, request)
            return await self._with_share(timing) if timing.status == "timed" else timing
        except Exception as error:
            self.lane.restart()
            return Timing.untimed(request, "failed", f"{type(error).__name__}: {error}")

    async def _with_share(self, timing: Timing) -> Timing:
        assert timing.milliseconds is not None
        assert timing.bytes_moved is not None
        key = (timing.backend, timing.dtype)
        if key not in self.limits:
            where = (timing.backend, timing.device, timing.dtype)
            self.limits[key] = Limits(
                *where, *await self.lane.call(_TIMEOUT, contest.limits, *where, cores())
            )
        limits = self.limits[key]
        if timing.operations:
            least = timing.operations / limits.operations_a_second
        else:
            least = timing.bytes_moved / limits.bytes_a_second
        return replace(timing, share=1e3 * least / timing.milliseconds)
