"""One kernel's search. It names cases and is sent their results, so that any runner can drive it.

Its course depends only on its seed and on those results. Time decides only how far it gets.
"""

import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from random import Random
from typing import Generic

from opspec_conformance._diagnosis.causes import Cause
from opspec_conformance._diagnosis.symptoms import kind
from opspec_conformance._results import UNJUDGED_RULES, Result, Rule
from opspec_conformance._search.shrinking import Shrinker, Shrunk
from opspec_conformance._search.terrain import OVERHEAD, Batch, Point, Steps, Terrain

_BATCH = 48
"""Half is drawn afresh, and half is near the cases that came closest to failing."""
_MOST_SHRUNK, _MOST_REMARKS = 6, 2
_ATTEMPTS = 20
_LEAST_GRACE = 20.0


class Clock:
    """Exploring ends on time. Shrinking may go on for a while, so that a late find is not lost."""

    def __init__(self, seconds: float) -> None:
        self._end = time.monotonic() + seconds
        self._grace = max(_LEAST_GRACE, seconds / 4)

    def allows(self, is_shrinking: bool) -> bool:
        return time.monotonic() < self._end + self._grace * is_shrinking


class Search(Generic[Point]):
    """`failures` are known already. They are shrunk first, and their like is not tried again."""

    def __init__(
        self, terrain: Terrain[Point], seed: str, failures: Iterable[tuple[Point, Result]]
    ) -> None:
        self._terrain, self._seed = terrain, seed
        self._failures = sorted(failures, key=self._urgency)
        self._shrunk: list[Shrunk[Point]] = []
        self.found: list[Shrunk[Point]] = []
        """The smallest case of each failure that is not expected."""
        self._closest: dict[tuple[str, int], tuple[Point, Result]] = {}
        """For each dtype and scale of cost, so that the large cases do not crowd out the rest."""
        self.judged = self.refused = 0

    def steps(self) -> Steps[Point, None]:
        yield from self._shrink(self._failures, _MOST_SHRUNK)
        fresh, steered = Random(self._seed), Random(f"{self._seed}/steered")
        while not self._has_enough:
            points = [*self._some(lambda: self._terrain.drawn(fresh))]
            points += self._some(lambda: self._near_the_closest(steered)) if self._closest else ()
            points = list({point.id: point for point in points}.values())
            if not points:
                return
            results = yield Batch(points)
            ran = [(p, result) for p, result in zip(points, results, strict=True) if result]
            yield from self._shrink(self._learn(ran), _BATCH)
            if len(ran) < len(points):
                return

    @property
    def _has_enough(self) -> bool:
        """While all that it finds is expected, it goes on."""
        return bool(self.found) and len(self._shrunk) >= 2 * _MOST_SHRUNK - len(self.found)

    def _some(self, draw: Callable[[], Point | None]) -> Iterator[Point]:
        for _ in range(_BATCH // 2):
            drawn = filter(None, (draw() for _ in range(_ATTEMPTS)))
            if point := next((each for each in drawn if not self._is_known(each)), None):
                yield point

    def _near_the_closest(self, rng: Random) -> Point | None:
        pairs = list(self._closest.values())
        weights = [(r.share or 0) ** 2 / (self._terrain.cost(p) + OVERHEAD) for p, r in pairs]
        return self._terrain.nudged(rng.choices(pairs, weights)[0][0], rng)

    def _learn(self, ran: Sequence[tuple[Point, Result]]) -> list[tuple[Point, Result]]:
        """Returns the failures, simplest first."""
        for point, result in ran:
            self.judged += result.status == "passed" or _is_the_kernels(result)
            self.refused += Rule.SUITE_ERROR in result.rules
            cell = result.dtype, (self._terrain.cost(point) // OVERHEAD).bit_length()
            best = self._closest[cell][1].share if cell in self._closest else 0.0
            if result.status == "passed" and (result.share or 0.0) > (best or 0.0):
                self._closest[cell] = point, result
        failures = (pair for pair in ran if _is_the_kernels(pair[1]))
        return sorted(failures, key=self._urgency)

    def _shrink(self, failures: Sequence[tuple[Point, Result]], most: int) -> Steps[Point, None]:
        most += len(self._shrunk)
        for point, result in failures:
            if self._has_enough or len(self._shrunk) == most:
                return
            if not _is_the_kernels(result) or self._is_known(point, result):
                continue
            shrunk = yield from Shrinker(self._terrain, point, result).steps()
            is_new = not self._is_known(shrunk.point, shrunk.result)
            self._shrunk.append(shrunk)
            if is_new and result.status != "expected":
                self.found.append(shrunk)
            if not shrunk.is_finished:
                return

    def _is_known(self, point: Point, result: Result | None = None) -> bool:
        """Whether it has all that a shrunk failure has, and so would show nothing new."""
        options, sizes = self._terrain.options(point), self._terrain.sizes(point)

        def has(shrunk: Shrunk[Point]) -> bool:
            own = self._terrain.sizes(shrunk.point)
            return (
                (result is None or kind(result.findings[0]) in map(kind, shrunk.result.findings))
                and self._terrain.options(shrunk.point).items() <= options.items()
                and all(max(sizes.get(name, 1), 1) >= size for name, size in own.items())
                and all(sizes.get(e.name) == e.size for e in shrunk.edges if e.passes_at)
                and all(sizes.get(name) == 0 for name, size in own.items() if size == 0)
            )

        return any(map(has, self._shrunk))

    def _urgency(self, failure: tuple[Point, Result]) -> tuple[bool, int, int, str]:
        point, result = failure
        options, cost = self._terrain.options(point), self._terrain.cost(point)
        return result.status == "expected", len(options), cost, point.id

    # For the report

    @property
    def has_left_out(self) -> bool:
        """Whether an expected failure has put some cases out of bounds."""
        return not self.found and bool(self._shrunk)

    @property
    def closest(self) -> Result | None:
        results = (result for _, result in self._closest.values())
        return max(results, key=lambda result: result.share or 0, default=None)

    def remarked(self, causes: Iterable[Cause]) -> list[Cause]:
        """With what the search has learnt of each."""

        def remarked(cause: Cause) -> Cause:
            own = [_remark(shrunk) for shrunk in self.found if shrunk.point.id in cause.cases]
            return replace(cause, remarks=(*own[:_MOST_REMARKS], *cause.remarks))

        return list(map(remarked, causes))


def summary(searches: Sequence[Search[Point]], seconds: float) -> str:
    judged, refused = (sum(getattr(s, name) for s in searches) for name in ("judged", "refused"))
    said = f"The search judged {judged:,} more cases, with {seconds:g} s to do so."
    said += f" It could not make or judge {refused:,} others." if refused else ""
    if any(search.has_left_out for search in searches):
        said += " It left out those that have all that a known failure needs."
    closest = filter(None, (search.closest for search in searches))
    if result := max(closest, key=lambda result: result.share or 0, default=None):
        said += f" The closest pass used {result.share:.0%} of its tolerance: {result.case}"
    return said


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


def _is_the_kernels(result: Result) -> bool:
    """Whether it is a failure, and not one of the suite's or of an `--expect` file's."""
    return bool(result.findings) and not result.rules & {*UNJUDGED_RULES, Rule.NOT_RUN}


def _remark(shrunk: Shrunk[Point]) -> str:
    if not shrunk.is_finished:
        return f"Time ran out while the search was shrinking this, at {shrunk.point.id}"
    edges = " and ".join(map(str, shrunk.edges))
    lead = f"It fails {edges}. The" if edges else "The"
    return f"{lead} search shrank it to {shrunk.point.id}"
