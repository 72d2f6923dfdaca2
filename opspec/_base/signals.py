"""Deferring Ctrl-C and similar signals, so that no in-place update is left half done."""

import signal
from collections.abc import Callable
from threading import current_thread, main_thread
from typing import Any, TypeVar

from opspec._base.tracer_marks import runs_eagerly, unconverted

_T = TypeVar("_T")

# The signals that stop a job, or that schedulers send to have it save a checkpoint.
_NAMES = ("SIGINT", "SIGTERM", "SIGALRM", "SIGHUP", "SIGUSR1", "SIGUSR2")
_SIGNALS = tuple(getattr(signal, name) for name in _NAMES if hasattr(signal, name))
_is_deferring = False


@unconverted
def uninterrupted(update: Callable[..., _T], *args: Any) -> _T:
    """Call `update`, and only then the Python handlers of the signals that arrived meanwhile."""
    global _is_deferring
    if not runs_eagerly() or _is_deferring or current_thread() is not main_thread():
        return update(*args)  # Handlers run only in the main thread, and never inside a graph.
    handlers = {s: handler for s in _SIGNALS if callable(handler := signal.getsignal(s))}
    arrived: list[int] = []
    try:
        for number in handlers:
            signal.signal(number, lambda number, _: arrived.append(number))
        _is_deferring = True
        return update(*args)
    finally:
        _is_deferring = False
        for number, handler in handlers.items():
            signal.signal(number, handler)
        for number in arrived:
            signal.raise_signal(number)
