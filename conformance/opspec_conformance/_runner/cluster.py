"""The worker processes of one backend, which stay up from variant to variant."""

import asyncio
import hashlib
import pickle
import socket
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from typing import Any

from opspec._dispatch.registry import Unavailable
from opspec._training.engine import Training
from opspec_conformance._runner import scenario_worker
from opspec_conformance._runner.processes import LOAD_TIMEOUT, WorkerError, WorkerProcess
from opspec_conformance._runner.scenario_worker import EngineInfo
from opspec_conformance._runs.record import Run
from opspec_conformance.scenarios._script import Fit, Script

_WORLD_SIZE = 2
_GRACE = 1.0  # Seconds that the other ranks get to fail too, after the first has.
_ORDINARY_STEPS = 200


class Cluster:
    """One worker, and a second if replicas are processes and no launcher has started the rest."""

    def __init__(self, backend: str, timeout: float, has_replicas: bool) -> None:
        self.backend, self._timeout, self._has_replicas = backend, timeout, has_replicas
        self._workers: list[WorkerProcess] = []
        self._engine: EngineInfo | None = None
        self._has_joined = False
        self._cached_runs: dict[bytes, list[Run]] = {}

    def close(self) -> None:
        with ExitStack() as stack:
            while self._workers:
                stack.callback(self._workers.pop().close)

    async def engine(self) -> EngineInfo:
        self._engine = self._engine or await self._add_worker()
        return self._engine

    async def run(self, training: Training, script: Script) -> list[Run]:
        """A run for each replica."""
        key = hashlib.sha256(pickle.dumps((training, script))).digest()
        if key in self._cached_runs:
            return self._cached_runs[key]
        engine = await self.engine()
        is_collective = engine.strategies.get(training.strategy or "") == "processes"
        await self._start(engine, is_collective)
        steps = sum(len(a.batches) * a.epochs for a in script if isinstance(a, Fit))
        timeout = self._timeout * max(steps / _ORDINARY_STEPS, 1)
        calls = dict.fromkeys(range(len(self._workers) if is_collective else 1), (training, script))
        runs = await self._call(timeout, scenario_worker.run, calls, is_collective)
        if training.strategy is None:  # Every strategy and peer is compared with such a run.
            self._cached_runs[key] = runs
        return runs

    async def _start(self, engine: EngineInfo, is_collective: bool) -> None:
        """Replace the workers if they were lost, and join them in a process group if need be."""
        _, strategies, launched_rank = engine
        if not self._workers:
            if is_collective and launched_rank is not None:
                raise WorkerError("crashed", "not run: the launcher's cluster has lost a worker")
            await self._add_worker()
            self._has_joined = launched_rank is not None  # A launcher's cannot be joined again.
        if self._has_joined or not self._has_replicas or "processes" not in strategies.values():
            return
        self._has_joined = True
        if launched_rank is not None:
            await self._call(LOAD_TIMEOUT, scenario_worker.join, {0: (launched_rank, ())})
            return
        while len(self._workers) < _WORLD_SIZE:
            await self._add_worker()
        ports = _free_ports(_WORLD_SIZE)
        calls = {rank: (rank, ports) for rank in range(_WORLD_SIZE)}
        await self._call(max(self._timeout, 60), scenario_worker.join, calls)

    async def _add_worker(self) -> EngineInfo:
        rank = len(self._workers)
        self._workers.append(WorkerProcess())
        return await self._call(LOAD_TIMEOUT, scenario_worker.load, {rank: (self.backend,)})

    async def _call(
        self,
        timeout: float,
        function: Callable[..., Any],
        arguments: Mapping[int, Sequence[Any]],
        is_collective: bool = True,
    ) -> Any:
        """Call `function` on each rank in `arguments`, and return the first rank's result.

        All the workers end if one is lost, or raises in a call where others may wait for it.
        """
        errors: dict[int, Exception] = {}  # In order of arrival.

        async def call(rank: int) -> Any:
            try:
                guarded = scenario_worker.with_plain_errors
                return await self._workers[rank].call(timeout, guarded, function, *arguments[rank])
            except Exception as error:
                errors[rank] = error
                raise

        tasks = [asyncio.create_task(call(rank)) for rank in arguments]
        await asyncio.wait(tasks, return_when=asyncio.FIRST_EXCEPTION)
        await asyncio.wait(tasks, timeout=_GRACE)
        for task in tasks:
            task.cancel()
        first, *_ = await asyncio.gather(*tasks, return_exceptions=True)
        if not errors:
            return first
        if all(isinstance(errors.get(rank), Unavailable) for rank in arguments):
            raise first

        # One worker's death explains the errors of the others.
        rank = min(errors, key=lambda rank: not isinstance(errors[rank], WorkerError))
        error, printed = errors[rank], self._workers[rank].printed()
        who = f"worker {rank}" if len(self._workers) > 1 else "the worker"
        if is_collective or isinstance(error, WorkerError):
            self.close()
        if isinstance(error, WorkerError):
            raise WorkerError(error.status, f"{who} was lost: {error}", printed)
        raise WorkerError("failed", f"{who} raised {error}", printed, is_fatal=is_collective)


def _free_ports(count: int) -> list[int]:
    with ExitStack() as stack:
        held = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [server.getsockname()[1] for server in held]
