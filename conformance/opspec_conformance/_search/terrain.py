"""What a search needs to know of the cases that it moves among."""

import math
from collections.abc import Callable, Collection, Generator, Iterator, Mapping, Sequence
from random import Random
from typing import Any, Generic, NamedTuple, Protocol, TypeAlias, TypeVar

from opspec_conformance._cases.case import OVERHEAD
from opspec_conformance._results import Result


class Identified(Protocol):
    @property
    def id(self) -> str: ...

    @property
    def dtype(self) -> str: ...


Point = TypeVar("Point", bound=Identified)
_T = TypeVar("_T")

_LARGEST_BUDGET = 2**21


class Terrain(Protocol[Point]):
    """A method gives `None`, or nothing, where there is no such case."""

    @property
    def axes(self) -> Collection[str]:
        """The sizes that may take any value. Others, such as a rank, have a few."""

    def drawn(self, rng: Random) -> Point | None: ...

    def nudged(self, point: Point, rng: Random) -> Point | None:
        """With one thing changed at random."""

    def cost(self, point: Point) -> int: ...

    def options(self, point: Point) -> Mapping[str, Any]:
        """Those that are off their defaults."""

    def plainer(self, point: Point) -> Iterator[Point]:
        """Each with one option simpler."""

    def sizes(self, point: Point) -> Mapping[str, int]: ...

    def resized(self, point: Point, name: str, size: int) -> Iterator[Point]:
        """There are several, if other sizes may either follow this one or stay."""

    def reseeded(self, point: Point, step: int) -> Point:
        """With other data."""

    def retyped(self, point: Point) -> Iterator[Point]:
        """In each other dtype."""


class Batch(NamedTuple, Generic[Point]):
    points: Sequence[Point]
    is_shrinking: bool = False


Steps: TypeAlias = Generator[Batch[Point], Sequence[Result | None], _T]
"""It is sent the results of each batch, with `None` for a case that there was no time for."""


def drawn_budget(rng: Random) -> int:
    """A limit on a case's cost. Dear cases are rarer, so that each scale gets about equal time."""
    budgets = [2**power for power in range(10, _LARGEST_BUDGET.bit_length())]
    return rng.choices(budgets, [1 / (budget + 2 * OVERHEAD) for budget in budgets])[0]


def room(fits: Callable[[int], bool], most: int) -> int:
    """A little past the largest power of two that `fits`, trying none from twice `most` up."""
    size = 1
    while size < most and fits(2 * size):
        size *= 2
    return size + size // 4


def drawn_size(rng: Random, most: int) -> int:
    """Up to `most`. Each scale is as likely, and so are the sizes that tiles single out."""
    size = round(2 ** rng.uniform(0, math.log2(most)))
    if rng.random() < 0.3:
        size = rng.randint((most + 1) // 2, most)
    tile = rng.choice([1, 1, 2, 8, 32, 128, 1 << size.bit_length() - 1])
    size = size // tile * tile or size
    return min(max(size + rng.choice([-1, 0, 0, 0, 1]), 1), most)
