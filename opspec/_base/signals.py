"""Keeping Ctrl-C from cutting an update in two."""

import signal
import threading
from collections.abc import Callable
from typing import Any, TypeVar

from opspec._base.tracer_marks import runs_eagerly, unconverted

_T = TypeVar("_T")

# Those that stop a job, or that schedulers send to have it save a checkpoint.
_NAMES = ("SIGINT", "SIGTERM", "SIGALRM", "SIGHUP", "SIGUSR1", "SIGUSR2")
_SIGNALS = tuple(getattr(signal, name) for name in _NAMES if hasattr(signal, name))


@unconverted
def uninterrupted(update: Callable[..., _T], *args: Any) -> _T:
    """Call `update`, and only then the Python handlers of the signals that arrived meanwhile."""
    if not runs_eagerly() or threading.current_thread() is not threading.main_thread():
        return update(*args)  # Handlers run only in the main thread, and never inside a graph.
    handlers = {s: handler for s in _SIGNALS if callable(handler := signal.getsignal(s))}
    arrived: list[int] = []
    try:
        for number in handlers:
            signal.signal(number, lambda number, _: arrived.append(number))
        return update(*args)
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
        for number in arrived:
            signal.raise_signal(number)
