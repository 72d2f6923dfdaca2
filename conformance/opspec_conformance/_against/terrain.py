"""A reference's cases as a search's terrain: any sizes of its free axes, with any draw."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import replace
from random import Random
from typing import Any

from opspec_conformance._against.draws import DRAWS
from opspec_conformance._against.options import Options
from opspec_conformance._against.problem import Problem
from opspec_conformance._against.shapes import Axes
from opspec_conformance._against.variations import COTANGENTS, LAYOUTS, Variation
from opspec_conformance._search.terrain import drawn_budget, drawn_size, room

_LONGEST = 2**18
_ELEMENT = 4
"""What an element of a recording costs, beside one of a contract's case."""
_DEAREST = 2**21


class VariationTerrain:
    """`problems` has one for each dtype."""

    def __init__(self, problems: Mapping[str, Problem], options: Options) -> None:
        self._problems, self._seed = problems, options.seed
        first = next(iter(problems.values()))
        self._shapes, self._ordinary = first.shapes, first.ordinary.values
        free = [] if "shapes" in options.keep else self._shapes.free
        self.axes = {f"{axes[0][0]}:{axes[0][1]}": axes for axes in free}
        self._own = {name: x.shape for name, x in first.example.inputs.items()}
        self._dearest = max(_DEAREST, self._shapes.elements({}))
        self._choices: dict[str, tuple[Any, ...]] = {}
        if "values" not in options.keep:
            self._choices["values"] = DRAWS
        if "strides" not in options.keep:
            self._choices["layout"] = (*[None] * len(LAYOUTS), *LAYOUTS)
            self._choices["cotangent"] = (*[None] * 3 * len(COTANGENTS), *COTANGENTS)

    def drawn(self, rng: Random) -> Variation | None:
        chosen = {name: rng.choice(values) for name, values in self._choices.items()}
        point = Variation(rng.choice(list(self._problems)), self._seed, **chosen)
        if not self.axes or rng.random() < 0.1:
            return replace(point, seed=self._seed + rng.randrange(1000))
        sizes = {axes: self._least(axes) for axes in self.axes.values()}
        budget = drawn_budget(rng)
        for axes in rng.sample(list(sizes), len(sizes)):
            size = drawn_size(rng, self._room(sizes, axes, budget))
            sizes |= {axes: size} if self._shapes.allows(axes, size) else {}
        return self._with_sizes(point, sizes)

    def nudged(self, point: Variation, rng: Random) -> Variation | None:
        name = rng.choice([*self._choices, *self.axes, "seed"])
        if name in self._choices:
            return replace(point, **{name: rng.choice(self._choices[name])})
        if name in self.axes:
            size = drawn_size(rng, 3 * self.sizes(point)[name])
            return next(self.resized(point, name, size), None)
        return replace(point, seed=self._seed + rng.randrange(1000))

    def _room(self, sizes: dict[Axes, int], axes: Axes, budget: int) -> int:
        return room(lambda size: self._shapes.elements(sizes | {axes: size}) <= budget, _LONGEST)

    def _least(self, axes: Axes) -> int:
        return 2 if self._shapes.allows(axes, 2) else self._own[axes[0][0]][axes[0][1]]

    def _with_sizes(self, point: Variation, sizes: Mapping[Axes, int]) -> Variation | None:
        shapes = self._shapes.with_sizes(sizes)
        work = self._shapes.elements(sizes) <= self._dearest and self._shapes.work(shapes)
        return replace(point, shapes=shapes) if work and work <= 8 * self._dearest else None

    def cost(self, point: Variation) -> int:
        return _ELEMENT * sum(map(math.prod, (self._own | dict(point.shapes)).values()))

    def options(self, point: Variation) -> Mapping[str, Any]:
        own = {name: getattr(point, name) for name in ("values", "layout", "cotangent")}
        return {name: value for name, value in own.items() if value not in (None, self._ordinary)}

    def plainer(self, point: Variation) -> Iterator[Variation]:
        for name in self.options(point):
            plain: dict[str, Any] = {name: self._ordinary if name == "values" else None}
            yield replace(point, **plain)

    def sizes(self, point: Variation) -> Mapping[str, int]:
        shapes = self._own | dict(point.shapes)
        return {name: shapes[axes[0][0]][axes[0][1]] for name, axes in self.axes.items()}

    def resized(self, point: Variation, name: str, size: int) -> Iterator[Variation]:
        sizes = {self.axes[each]: n for each, n in (dict(self.sizes(point)) | {name: size}).items()}
        if self._shapes.allows(self.axes[name], size):
            yield from filter(None, [self._with_sizes(point, sizes)])

    def reseeded(self, point: Variation, step: int) -> Variation:
        return replace(point, seed=self._seed + step)

    def retyped(self, point: Variation) -> Iterator[Variation]:
        return (replace(point, dtype=dtype) for dtype in self._problems if dtype != point.dtype)
