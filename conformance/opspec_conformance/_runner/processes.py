"""One worker process, replaced whenever it dies or hangs."""

import asyncio
import multiprocessing
import os
import signal
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import Any, TypeVar

from pebble import ProcessExpired, ProcessPool

from opspec_conformance._results import Status
from opspec_conformance._runner import worker
from opspec_conformance._runner.user_file import Hints

_T = TypeVar("_T")

_LOAD_TIMEOUT = 300.0
_MOST_LINES = 8
_SIGKILL = 9  # Windows has no name for it.


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


class WorkerLost(Exception):
    def __init__(self, status: Status, message: str) -> None:
        super().__init__(message)
        self.status = status


class Lane:
    def __init__(self, log: Path, hints: Hints | None = None) -> None:
        log.touch()
        self._log, self._hints = log, hints or Hints()
        self._surveys: dict[str, worker.Survey] = {}
        self._pool = _pool(log, self._hints)

    def close(self) -> None:
        self._pool.stop()  # type: ignore[no-untyped-call]
        self._pool.join()

    def restart(self) -> None:
        """End the worker, which frees its device. The next call starts another."""
        self.close()
        self._surveys.clear()
        self._pool = _pool(self._log, self._hints)

    async def load(self, backend: str) -> worker.Survey:
        """Import a backend ahead of its cases, so that their time limit need not allow for it."""
        if backend not in self._surveys:
            self._surveys[backend] = await self.call(_LOAD_TIMEOUT, worker.survey, backend)
        return self._surveys[backend]

    async def survey(self, backend: str) -> worker.Survey:
        """`load`, with any failure as the survey's problem."""
        try:
            return await self.load(backend)
        except Exception as error:  # The worker was lost, or the adapter or the user's file raised.
            cause = (
                str(error)
                if isinstance(error, WorkerLost | ValueError)
                else f"{type(error).__name__}: {error}"
            )
            return worker.Survey({}, f"{backend} failed to load: {cause}", is_broken=True)

    async def call(self, timeout: float, function: Callable[..., _T], *args: Any) -> _T:
        with self._log.open("r+b") as log:
            log.truncate()
        try:
            return await asyncio.wrap_future(
                self._pool.schedule(function, list(args), timeout=timeout)
            )
        except TimeoutError:
            lost = WorkerLost("timeout", f"it was stopped after {timeout:g} s")
        except ProcessExpired as death:
            lost = WorkerLost("crashed", f"it ended the process: {_death(death.exitcode)}")
        self._surveys.clear()
        raise lost

    def printed(self) -> str:
        """The end of the last call's output. After a crash, that holds the innermost frames."""
        text = self._log.read_text(errors="replace")
        before, fatal, stack = text.rpartition("Fatal Python error")
        if not fatal:
            return "\n".join(text.splitlines()[-_MOST_LINES:])
        frames = [line.strip() for line in stack.splitlines() if line.startswith("  File")]
        return "\n".join([*before.splitlines()[-_MOST_LINES:], *frames[:2]])


@contextmanager
def lanes(count: int, hints: Hints | None = None) -> Iterator[list[Lane]]:
    with tempfile.TemporaryDirectory(prefix="opspec-") as logs, ExitStack() as stack:
        yield [stack.enter_context(closing(Lane(Path(logs, str(n)), hints))) for n in range(count)]


def _pool(log: Path, hints: Hints) -> ProcessPool:
    context: Any = multiprocessing.get_context("spawn")  # Frameworks do not survive a fork.
    return ProcessPool(1, initializer=worker.start, initargs=[str(log), hints], context=context)


def _death(code: int) -> str:
    if code >= 0:
        return f"exit status {code}"
    hint = ", as when memory runs out" if -code == _SIGKILL else ""
    return f"{signal.strsignal(-code)}{hint}"
