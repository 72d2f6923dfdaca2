"""Carries the calling framework's thread count to a kernel that runs on NumPy arrays."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

_local = threading.local()


def thread_limit() -> int | None:
    """How many threads the framework behind this call allows, or `None` for a NumPy caller."""
    return getattr(_local, "limit", None)


@contextmanager
def limit_threads(count: int | None) -> Iterator[None]:
    previous, _local.limit = thread_limit(), count
    try:
        yield
    finally:
        _local.limit = previous
