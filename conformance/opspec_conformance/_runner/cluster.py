"""The worker processes of one backend, which stay up from variant to variant."""

import asyncio
import hashlib
import pickle
import socket
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from opspec._dispatch.registry import Unavailable
from opspec._training.engine import Training
from opspec_conformance._results import Status
from opspec_conformance._runner import scenario_worker
from opspec_conformance._runner.processes import Lane, WorkerLost
from opspec_conformance._runs.record import Run
from opspec_conformance.scenarios._script import Fit, Script

_PROCESSES = 2
_START_TIMEOUT = 300.0
_GRACE = 1.0
_ORDINARY_STEPS = 200


class Mishap(Exception):
    """A worker died, hung or raised."""

    def __init__(self, status: Status, message: str, printed: str = "") -> None:
        super().__init__(message)
        self.status, self.printed = status, printed


class Team:
    """One worker, and a second if replicas will be processes and no launcher has made a cluster."""

    def __init__(self, backend: str, logs: Path, timeout: float, needs_cluster: bool) -> None:
        self.backend = backend
        self._logs, self._timeout, self._needs_cluster = logs, timeout, needs_cluster
        self._lanes: list[Lane] = []
        self._survey: scenario_worker.Survey | None = None
        self._has_joined = False
        self._played: dict[bytes, list[Run]] = {}

    def close(self) -> None:
        with ExitStack() as stack:
            while self._lanes:
                stack.callback(self._lanes.pop().close)

    @property
    def is_up(self) -> bool:
        return bool(self._lanes)

    def survey(self) -> scenario_worker.Survey:
        if self._survey is None:
            self._survey = self._add_worker()
        return self._survey

    def play(self, training: Training, script: Script) -> list[Run]:
        key = hashlib.sha256(pickle.dumps((training, script))).digest()
        if key in self._played:
            return self._played[key]
        is_spread = self.survey().strategies.get(training.strategy or "") == "processes"
        self._assemble(is_spread)
        steps = sum(len(a.batches) * a.epochs for a in script if isinstance(a, Fit))
        calls = [(scenario_worker.play, training, script)] * (len(self._lanes) if is_spread else 1)
        runs = self._call(self._timeout * max(steps / _ORDINARY_STEPS, 1), calls, ends=is_spread)
        if training.strategy is None:  # Several entries are compared with such a run.
            self._played[key] = runs
        return runs

    def _assemble(self, is_spread: bool) -> None:
        _, strategies, launched_rank = self.survey()
        if not self._lanes:
            if is_spread and launched_rank is not None:
                raise Mishap("crashed", "not run: the launcher's cluster has lost a worker")
            self._add_worker()
            self._has_joined = launched_rank is not None  # That cluster cannot be joined again.
        if self._has_joined or not self._needs_cluster or "processes" not in strategies.values():
            return
        self._has_joined = True
        if launched_rank is not None:
            self._call(_START_TIMEOUT, [(scenario_worker.join, launched_rank, ())], ends=True)
            return
        while len(self._lanes) < _PROCESSES:
            self._add_worker()
        ports = _free_ports(_PROCESSES)
        joins = [(scenario_worker.join, rank, ports) for rank in range(_PROCESSES)]
        self._call(max(self._timeout, 60), joins, ends=True)

    def _add_worker(self) -> scenario_worker.Survey:
        rank = len(self._lanes)
        self._lanes.append(Lane(self._logs / f"{id(self)}-{rank}"))
        return self._call(
            _START_TIMEOUT, [(scenario_worker.load, self.backend)], ends=True, first=rank
        )

    def _call(
        self, timeout: float, calls: Sequence[tuple[Any, ...]], ends: bool, first: int = 0
    ) -> Any:
        """Make each call on a worker of its own, and return the first one's result.

        The team ends if a worker is lost or, with `ends`, raises: the others may wait for it.
        """
        lanes = self._lanes[first : first + len(calls)]
        result, errors = asyncio.run(_together(lanes, timeout, calls))
        if not errors:
            return result
        if len(errors) == len(calls) and all(isinstance(e, Unavailable) for e in errors.values()):
            raise errors[0]
        # A death explains the errors of the others.
        index = min(errors, key=lambda index: not isinstance(errors[index], WorkerLost))
        error, printed = errors[index], lanes[index].printed()
        who = f"worker {first + index}" if len(self._lanes) > 1 else "the worker"
        if ends or isinstance(error, WorkerLost):
            self.close()
        if isinstance(error, WorkerLost):
            raise Mishap(error.status, f"{who} was lost: {error}", printed)
        raise Mishap("failed", f"{who} raised {error}", printed)


async def _together(
    lanes: Sequence[Lane], timeout: float, calls: Sequence[tuple[Callable[..., Any], ...]]
) -> tuple[Any, dict[int, BaseException]]:
    """The first lane's result, or the errors in order of arrival. No lane outwaits an error."""
    errors: dict[int, BaseException] = {}

    async def call(index: int) -> Any:
        try:
            return await lanes[index].call(timeout, scenario_worker.guarded, *calls[index])
        except Exception as error:
            errors[index] = error
            raise

    tasks = [asyncio.create_task(call(index)) for index in range(len(lanes))]
    _, pending = await asyncio.wait(tasks, return_when=asyncio.FIRST_EXCEPTION)
    if pending:
        await asyncio.wait(pending, timeout=_GRACE)
    for task in tasks:
        task.cancel()
    return (await asyncio.gather(*tasks, return_exceptions=True))[0], errors


def _free_ports(count: int) -> list[int]:
    with ExitStack() as stack:
        held = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [server.getsockname()[1] for server in held]
