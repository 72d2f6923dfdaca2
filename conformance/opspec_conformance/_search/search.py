"""One kernel's search. It names cases and is sent their results, so that any runner can drive it.

Its course depends only on its seed and on those results. Time decides only how far it gets.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from random import Random
from typing import Generic

from opspec_conformance._cases.case import OVERHEAD
from opspec_conformance._diagnosis.symptoms import kind
from opspec_conformance._results import UNJUDGED_RULES, Result, Rule
from opspec_conformance._search.shrinking import Shrinker, Shrunk
from opspec_conformance._search.terrain import Batch, Point, Steps, Terrain

_BATCH = 48
"""Half is drawn afresh, and half is near the cases that came closest to failing."""
_MOST_SHRUNK = 6
_ATTEMPTS = 20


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
                point.dtype in shrunk.dtypes
                and (
                    result is None or kind(result.findings[0]) in map(kind, shrunk.result.findings)
                )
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


def _is_the_kernels(result: Result) -> bool:
    """Whether it is a failure, and not one of the suite's or of an `--expect` file's."""
    return bool(result.findings) and not result.rules & {*UNJUDGED_RULES, Rule.NOT_RUN}
