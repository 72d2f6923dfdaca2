"""A worker process, which is replaced whenever it dies or hangs."""

import asyncio
import faulthandler
import logging
import multiprocessing
import os
import signal
import tempfile
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from pebble import ProcessExpired, ProcessPool

from opspec_conformance._results import Status

_T = TypeVar("_T")

LOAD_TIMEOUT = 300.0
_MOST_LINES = 8
_SIGKILL = 9  # Windows has no name for it.


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


class WorkerError(Exception):
    """A worker "crashed", hit its "timeout", or raised ("failed"). If `is_fatal`, it is gone."""

    def __init__(self, status: Status, message: str, printed: str = "", is_fatal: bool = True):
        super().__init__(message)
        self.status, self.printed, self.is_fatal = status, printed, is_fatal


class WorkerProcess:
    """The process starts at the first call. It, and each replacement, first runs `setup`."""

    def __init__(self, setup: Callable[[], None] | None = None) -> None:
        self._folder = tempfile.TemporaryDirectory(prefix="opspec-")
        self._log, self._setup = Path(self._folder.name, "output"), setup
        self._log.touch()
        self._loaded: dict[object, Any] = {}
        self._pool = self._new_pool()

    def close(self) -> None:
        with self._folder:
            self._stop()

    def restart(self) -> None:
        """End the process, which frees its device. The next call starts another."""
        self._stop()
        self._pool = self._new_pool()

    def begin(self, function: Callable[..., None], *args: Any) -> None:
        """Give it work that nobody waits for. Calls come after it."""
        self._pool.schedule(_guarded, (function, *args), timeout=LOAD_TIMEOUT)

    async def call(self, timeout: float, function: Callable[..., _T], *args: Any) -> _T:
        """Raises what `function` raises, or `WorkerError` if the process dies or hangs."""
        os.truncate(self._log, 0)
        future = self._pool.schedule(_guarded, (function, *args), timeout=timeout)
        try:
            return await asyncio.wrap_future(future)
        except TimeoutError:
            error = WorkerError("timeout", f"it was stopped after {timeout:g} s")
        except ProcessExpired as death:
            error = WorkerError("crashed", f"it ended the process: {_death(death.exitcode)}")
        self._loaded.clear()
        raise error

    async def load(self, function: Callable[[str], _T], backend: str) -> _T:
        """Call `function` once in each process, so that no job's time limit covers imports."""
        if (function, backend) not in self._loaded:
            self._loaded[function, backend] = await self.call(LOAD_TIMEOUT, function, backend)
        return self._loaded[function, backend]

    def printed(self) -> str:
        """The end of the last call's output, with the innermost frames if the call crashed."""
        text = self._log.read_text(errors="replace")
        before, fatal, stack = text.rpartition("Fatal Python error")
        if not fatal:
            return "\n".join(text.splitlines()[-_MOST_LINES:])
        frames = [line.strip() for line in stack.splitlines() if line.startswith("  File")]
        return "\n".join([*before.splitlines()[-_MOST_LINES:], *frames[:2]])

    def _new_pool(self) -> ProcessPool:
        spawn: Any = multiprocessing.get_context("spawn")  # Frameworks do not survive a fork.
        return ProcessPool(1, initializer=_start, initargs=[self._log, self._setup], context=spawn)

    def _stop(self) -> None:
        self._pool.stop()  # type: ignore[no-untyped-call]
        self._pool.join()
        self._loaded.clear()


def _start(log: Path, setup: Callable[[], None] | None) -> None:
    """In the worker: send all output to `log`, and die with the parent, however that ends."""
    descriptor = os.open(log, os.O_WRONLY | os.O_APPEND)
    os.dup2(descriptor, 1)
    os.dup2(descriptor, 2)
    faulthandler.enable(all_threads=False)
    # Under "spawn", a lock that a library makes has a name, and is reported as leaked at the end.
    multiprocessing.set_start_method(None, force=True)
    logging.getLogger("opspec").disabled = True
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    if setup:
        setup()


def _guarded(function: Callable[..., _T], *args: Any) -> _T:
    try:
        return function(*args)
    except (SystemExit, TimeoutError) as error:  # The parent would take these for its own.
        raise RuntimeError(f"it raised {error!r}") from None


def _exit_with_parent() -> None:
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os._exit(1)


def _death(code: int) -> str:
    if code >= 0:
        return f"exit status {code}"
    hint = ", as when memory runs out" if -code == _SIGKILL else ""
    return f"{signal.strsignal(-code)}{hint}"
