"""Running a search's cases for as long as there is time."""

import time
from collections.abc import Callable, Sequence

from opspec_conformance._results import Result
from opspec_conformance._search.terrain import Batch, Point, Steps

_LEAST_GRACE = 20.0


class Clock:
    """Exploring ends on time. Shrinking may go on for a while, so that a late find is not lost."""

    def __init__(self, seconds: float) -> None:
        self._end = time.monotonic() + seconds
        self._grace = max(_LEAST_GRACE, seconds / 4)

    def allows(self, is_shrinking: bool) -> bool:
        return time.monotonic() < self._end + self._grace * is_shrinking


def check_seconds(name: str, seconds: object) -> None:
    if isinstance(seconds, bool) or not (isinstance(seconds, int | float) and 0 <= seconds < 1e9):
        raise ValueError(f"{name} must be a number of seconds from 0 up, got {seconds!r}.")


def drive(steps: Steps[Point, None], run: Callable[[Point], Result | None], seconds: float) -> None:
    """Run a search's cases one after another."""
    clock = Clock(seconds)
    batch = next(steps, None)
    while batch is not None:
        results = [run(p) if clock.allows(batch.is_shrinking) else None for p in batch.points]
        batch = advanced(steps, results)


def advanced(steps: Steps[Point, None], results: Sequence[Result | None]) -> Batch[Point] | None:
    try:
        return steps.send(results)
    except StopIteration:
        return None
