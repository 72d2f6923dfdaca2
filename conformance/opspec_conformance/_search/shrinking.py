"""From a failing case to the smallest that fails alike, and the sizes at which that begins."""

from collections.abc import Iterable, Iterator
from typing import Generic, NamedTuple

from opspec_conformance._diagnosis.symptoms import kind
from opspec_conformance._results import Result
from opspec_conformance._search.terrain import Batch, Point, Steps, Terrain

_ROUNDS = 3
_TRIES, _TRIES_AT_AN_EDGE = 2, 8
"""With other data each time: just past an edge, a single element may be all that is wrong."""
_TRIVIAL = 2
"""Most faults need two elements, which is no edge."""


class Edge(NamedTuple):
    name: str
    size: int
    passes_at: int | None
    """A larger size that passes, if there is one among those tried."""

    def __str__(self) -> str:
        if self.passes_at is None:
            return f"from {self.name}={self.size}"
        return f"at {self.name}={self.size} (but not at {self.size - 1} or {self.passes_at})"


class Shrunk(NamedTuple, Generic[Point]):
    point: Point
    result: Result
    edges: tuple[Edge, ...]
    dtypes: frozenset[str]
    """Those in which it fails alike."""
    is_finished: bool


class _OutOfTime(Exception):
    pass


class Shrinker(Generic[Point]):
    def __init__(self, terrain: Terrain[Point], point: Point, result: Result) -> None:
        self._terrain, self._point, self._result = terrain, point, result
        self._kind = kind(result.findings[0])
        self._seen: dict[str, Result] = {point.id: result}

    def steps(self) -> Steps[Point, Shrunk[Point]]:
        edges: list[Edge] = []
        dtypes = {self._point.dtype}
        try:
            for _ in range(_ROUNDS):
                before = self._point.id
                yield from self._drop_options()
                sizes = self._terrain.sizes(self._point)
                # The longest first: the more that is left of the others, the clearer its edge.
                for name in sorted(sizes, key=sizes.__getitem__, reverse=True):
                    yield from self._shrink(name)
                if self._point.id == before:
                    break
            for name, size in self._terrain.sizes(self._point).items():
                is_free = size > _TRIVIAL and name in self._terrain.axes
                if is_free and any(self._terrain.resized(self._point, name, size - 1)):
                    edges.append(Edge(name, size, (yield from self._larger_pass(name, size))))
            for other in self._terrain.retyped(self._point):
                if (yield from self._failure([other], _TRIES_AT_AN_EDGE)):
                    dtypes.add(other.dtype)
        except _OutOfTime:
            return Shrunk(self._point, self._result, (), frozenset(dtypes), is_finished=False)
        return Shrunk(self._point, self._result, tuple(edges), frozenset(dtypes), is_finished=True)

    def _drop_options(self) -> Steps[Point, None]:
        while (yield from self._adopts(self._terrain.plainer(self._point), _TRIES)):
            pass

    def _shrink(self, name: str) -> Steps[Point, None]:
        """Up a ladder, since not every larger size need fail, and then between its rungs."""
        passing, failing = 0, self._terrain.sizes(self._point).get(name, 0)
        for size in _ladder(failing):
            if (yield from self._adopts_size(name, size, _TRIES)):
                failing = size
                break
            passing = size
        while failing - passing > 1:
            middle = (passing + failing) // 2
            if (yield from self._adopts_size(name, middle, _TRIES)):
                failing = middle
            else:
                passing = middle
        while failing > _TRIVIAL:
            past_a_tile = (1 << (failing - 2).bit_length() - 1) + 1
            for size in (past_a_tile, failing - 1):
                if size < failing and (yield from self._adopts_size(name, size, _TRIES_AT_AN_EDGE)):
                    failing = size
                    break
            else:
                return

    def _larger_pass(self, name: str, size: int) -> Steps[Point, int | None]:
        for larger in (size + 1, size + 2, size + 7, size + size // 2, 4 * size - 4, 16 * size + 1):
            points = list(self._terrain.resized(self._point, name, larger))
            if points and (yield from self._failure(points, _TRIES_AT_AN_EDGE)) is None:
                return larger
        return None

    def _adopts_size(self, name: str, size: int, tries: int) -> Steps[Point, bool]:
        return (yield from self._adopts(self._terrain.resized(self._point, name, size), tries))

    def _adopts(self, points: Iterable[Point], tries: int) -> Steps[Point, bool]:
        if found := (yield from self._failure(list(points), tries)):
            self._point, self._result = found
        return found is not None

    def _failure(
        self, points: list[Point], tries: int
    ) -> Steps[Point, tuple[Point, Result] | None]:
        for step in range(tries):
            for point in (self._terrain.reseeded(point, step) for point in points):
                if point.id not in self._seen:
                    (result,) = yield Batch([point], is_shrinking=True)
                    if result is None:
                        raise _OutOfTime
                    self._seen[point.id] = result
                if self._kind in map(kind, self._seen[point.id].findings):
                    return point, self._seen[point.id]
        return None


def _ladder(below: int) -> Iterator[int]:
    tiles = (2**power + past for power in range(3, below.bit_length()) for past in (0, 1))
    return (size for size in (*range(1, 8), *tiles) if size < below)
