"""A worker process, which is replaced whenever it dies or hangs.

The run starts a `guardian`, which starts the `worker_loop`. That is a fresh Python, since
frameworks do not survive a fork, and it never runs the parent's `__main__`.
"""

import asyncio
import json
import logging
import os
import pickle
import signal
import subprocess
import sys
import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from queue import SimpleQueue
from typing import IO, Any, TypeAlias, TypeVar

import psutil

from opspec_conformance._results import Status
from opspec_conformance._runner import guardian, worker_loop
from opspec_conformance._runner.printed import Printed
from opspec_conformance._runner.shipping import shipped

_T = TypeVar("_T")
_Reply: TypeAlias = tuple[bytes, str | None, str]

LOAD_TIMEOUT = 300.0
_STOP_SECONDS = 10
_SIGKILL, _LAST_SIGNAL = 9, 31  # Windows has no names for them.


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


class WorkerError(Exception):
    """A worker "crashed", hit its "timeout", or raised ("failed"). If `is_fatal`, it is gone."""

    def __init__(self, status: Status, message: str, printed: str = "", is_fatal: bool = True):
        super().__init__(message)
        self.status, self.printed, self.is_fatal = status, printed, is_fatal


class WorkerTraceback(Exception):
    """The cause of an exception from a worker. Its message is the traceback there."""


class WorkerProcess:
    """The process starts at the first call. It, and each replacement, first runs `setup`."""

    def __init__(self, setup: Callable[[], None] | None = None) -> None:
        self._setup, self._printed = setup, Printed()
        self._process: _Process | None = None
        self._preparations: list[Future[_Reply]] = []
        self._loaded: dict[object, Any] = {}

    def close(self) -> None:
        with self._printed.file:
            self.restart()

    def restart(self) -> None:
        """End the process, which frees its device. The next call starts another."""
        process, self._process = self._process, None
        self._loaded.clear()
        if process:
            process.stop()

    def begin(self, function: Callable[..., None], *args: Any) -> None:
        """Give it work that nobody waits for. Calls come after it."""
        reply = self._started().send(shipped(_attempt, function, *args))
        self._preparations.append(reply)

    async def call(self, timeout: float, function: Callable[..., _T], *args: Any) -> _T:
        """Raises what `function` or `setup` raises, or `WorkerError` if the process dies or hangs.

        To cancel it ends the process.
        """
        request = shipped(function, *args)
        self._printed.clear()
        process = self._started()
        try:
            while self._preparations:  # They are not on this call's clock.
                _unpacked(await _within(LOAD_TIMEOUT, self._preparations.pop(0)))
            reply = await _within(timeout, process.send(request))
        except BaseException:
            if process is self._process:
                self.restart()
            raise
        return _unpacked(reply)

    async def load(self, function: Callable[[str], _T], backend: str) -> _T:
        """Call `function` once in each process, so that no job's time limit covers imports."""
        if (function, backend) not in self._loaded:
            self._loaded[function, backend] = await self.call(LOAD_TIMEOUT, function, backend)
        return self._loaded[function, backend]

    def printed(self) -> str:
        """The end of the last call's output, with the innermost frames if the call crashed."""
        return self._printed.end()

    def _started(self) -> "_Process":
        if self._process is None:
            request = shipped(_start, self._setup)
            self._process = _Process(self._printed.file)
            self._preparations = [self._process.send(request)]
        return self._process


class _Process:
    """One life of a worker. A thread does the talking, since a pipe may block either way."""

    def __init__(self, output: IO[bytes]) -> None:
        flags = subprocess._args_from_interpreter_flags()  # type: ignore[attr-defined]
        python = [sys.executable, *flags, "-P"]
        worker = [*python, worker_loop.__file__, guardian.PATH_VARIABLE]
        self._guardian = subprocess.Popen(
            [*python, guardian.__file__, str(os.getpid()), *worker],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=output,
            env=os.environ | {guardian.PATH_VARIABLE: json.dumps(list(map(str, sys.path)))},
            start_new_session=True,  # What kills the run's process group must spare it.
        )
        self._requests: SimpleQueue[tuple[bytes, Future[_Reply]] | None] = SimpleQueue()
        threading.Thread(target=self._talk, daemon=True).start()

    def send(self, request: bytes) -> Future[_Reply]:
        reply: Future[_Reply] = Future()
        reply.set_running_or_notify_cancel()
        self._requests.put((request, reply))
        return reply

    def stop(self) -> None:
        self._requests.put(None)
        if sys.platform == "win32":  # There the guardian gets no signal that it could handle.
            with suppress(psutil.Error):
                guardian.end_descendants(self._guardian.pid)
        for _ in range(_STOP_SECONDS):  # While it starts, it may still ignore the signal.
            self._guardian.terminate()
            with suppress(subprocess.TimeoutExpired):
                self._guardian.wait(1)
                return
        self._guardian.kill()

    def _talk(self) -> None:
        requests, replies = self._guardian.stdin, self._guardian.stdout
        assert requests is not None
        assert replies is not None
        with suppress(OSError), requests, replies:
            any(line.endswith(worker_loop.READY) for line in replies)
            for request, reply in iter(self._requests.get, None):
                try:
                    pickle.dump(request, requests)
                    requests.flush()
                    reply.set_result(pickle.load(replies))
                except (OSError, EOFError, pickle.UnpicklingError):
                    death = _death(self._guardian.wait())
                    reply.set_exception(WorkerError("crashed", f"it ended the process: {death}"))


async def _within(timeout: float, reply: Future[_Reply]) -> _Reply:
    try:
        return await asyncio.wait_for(asyncio.wrap_future(reply), timeout)
    except TimeoutError:
        raise WorkerError("timeout", f"it was stopped after {timeout:g} s") from None


def _unpacked(reply: _Reply) -> Any:
    pickled, summary, traceback = reply
    if summary is None:
        return pickle.loads(pickled)
    try:
        error = pickle.loads(pickled)
    except Exception:  # Its class is only in the worker, or cannot be rebuilt from its arguments.
        error = RuntimeError(f"it raised {summary}")
    raise error from WorkerTraceback(traceback)


def _start(setup: Callable[[], None] | None) -> None:
    logging.getLogger("opspec").disabled = True
    if setup:
        setup()


def _attempt(function: Callable[..., None], *args: Any) -> None:
    with suppress(Exception, SystemExit):
        function(*args)


def _death(code: int) -> str:
    number = -code if code < 0 else code - guardian.SIGNALLED
    if not 0 < number <= _LAST_SIGNAL or sys.platform == "win32":
        return f"exit status {code}"
    hint = ", as when memory runs out" if number == _SIGKILL else ""
    return f"{signal.strsignal(number)}{hint}"
