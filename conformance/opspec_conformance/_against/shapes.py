"""Other shapes for the example's arrays: across the edges of tiles, where the reference allows.

That a reference runs on a shape does not show that it means anything there. So axes of equal size
change together if they can, and structured arrays only shrink.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping

import numpy as np

from opspec_conformance._against import draws
from opspec_conformance._against.options import Options
from opspec_conformance._against.variations import Shapes
from opspec_conformance._tolerances.formats import Values

Axes = tuple[tuple[str, int], ...]
"""Each by its array's name and its number."""
Work = Callable[[Shapes], int | None]
"""The reference's cost on these shapes, counted in elements, or `None` if it refuses them."""

_LONG = (67, 259, 1031, 4099)  # Just past the usual tiles.
_WORK = 2**19
_SHORTEST_HALVED = 16


def resized(x: Values, shape: tuple[int, ...]) -> Values:
    """Cut or repeated, with its axes in the same order in memory."""
    result = np.empty_like(x, shape=shape, order="K")
    result[...] = x[
        np.ix_(*(np.arange(new) % old for new, old in zip(shape, x.shape, strict=True)))
    ]
    return result


class ShapeSearch:
    def __init__(self, inputs: Mapping[str, Values], options: Options, work: Work) -> None:
        self._inputs, self._options, self.work = inputs, options, work
        self._structured = {name for name, x in inputs.items() if draws.is_structured(name, x)}
        self._indices = [int(x.max()) for x in inputs.values() if x.dtype.kind in "iu" and x.size]
        sizes = {size for x in inputs.values() for size in x.shape}
        self._offsets = {  # They divide an axis into segments, and end at its size.
            name: int(x[-1])
            for name, x in inputs.items()
            if x.dtype.kind in "iu" and x.ndim == 1 and x.size > 1
            if x[-1] in sizes and (x[1:] >= x[:-1]).all()
        }
        self.free = list(self._free_axes())

    def untested(self) -> Iterator[str]:
        if not self.free:
            yield "other shapes: the reference takes none that was tried."
        for axes in self.free:
            names = [name for name, _ in axes]
            if square := [name for name in dict.fromkeys(names) if names.count(name) > 1]:
                yield f"unequal sizes for the equal axes of {', '.join(square)}."

    def shapes(self) -> Iterator[Shapes]:
        level = self._options.level
        for axes in self.free:
            size = self._size(axes)
            near = [n for n in (size + 1, size - 1) if self.allows(axes, n)]
            sizes = near if level == "full" else near[:1]
            if level != "quick":
                sizes += [1, *([2 * size + 1, 3] if level == "full" else [])]
            others = self._smaller_others(axes, size, _SHORTEST_HALVED)
            for n in dict.fromkeys(sizes):
                if n != size and self.allows(axes, n):
                    yield self.with_sizes(others | {axes: n})
            if level != "quick":
                yield from self._longest(axes)

    def _free_axes(self) -> Iterator[Axes]:
        by_size = defaultdict(list)
        most = max((x.ndim for x in self._inputs.values()), default=0)
        for name, x in self._inputs.items():
            for axis, size in enumerate(x.shape if x.size else ()):
                if size > 1 or (axis == 0 and x.ndim == most > 1):  # Otherwise it broadcasts.
                    by_size[size].append((name, axis))
        for equal in by_size.values():
            taken: set[tuple[str, int]] = set()
            for axes in self._groupings(tuple(equal)):
                if taken.isdisjoint(axes) and self._can_change(axes):
                    taken.update(axes)
                    yield axes

    def _groupings(self, equal: Axes) -> list[Axes]:
        """All together; those alike counted from either end; all but those."""
        alike: dict[int, list[tuple[str, int]]] = defaultdict(list)
        for name, axis in equal:
            alike[axis].append((name, axis))
            alike[axis - self._inputs[name].ndim].append((name, axis))
        parts = [tuple(axes) for axes in alike.values()]
        rests = [tuple(axis for axis in equal if axis not in part) for part in parts]
        return sorted({equal, *parts, *rests} - {()}, key=lambda axes: (-len(axes), axes))

    def _can_change(self, axes: Axes) -> bool:
        if any(self._is_pinned(name, axis) for name, axis in axes):
            return False
        size = self._size(axes)
        near = [n for n in (size + 1, size - 1) if self.allows(axes, n)]
        return bool(near) and self.work(self.with_sizes({axes: near[0]})) is not None

    def _is_pinned(self, name: str, axis: int) -> bool:
        x = self._inputs[name]
        if name in self._options.keep or self._options.keeps_axis(name, axis, x.ndim):
            return True
        return name in self._offsets or x.shape[axis] in self._offsets.values()

    def allows(self, axes: Axes, new: int) -> bool:
        size = self._size(axes)
        if new > size:
            return not any(name in self._structured for name, _ in axes)
        # An index or a length past the end may stop an accelerator for good.
        return new > 0 and not any(new <= largest <= size for largest in self._indices)

    def _smaller_others(self, axes: Axes, size: int, shortest: int) -> dict[Axes, int]:
        """Halve the other free axes until the case is cheap. Halves stay multiples of a tile."""
        sizes = {other: self._size(other) for other in self.free if other != axes}
        while self.elements(sizes | {axes: size}) > _WORK / 8:
            halved = [
                other
                for other, n in sizes.items()
                if n >= 2 * shortest and self.allows(other, n // 2)
            ]
            if not halved:
                break
            sizes[max(halved, key=sizes.__getitem__)] //= 2
        return sizes

    def _longest(self, axes: Axes) -> list[Shapes]:
        found = []
        for size in (n for n in _LONG if n > self._size(axes) + 1 and self.allows(axes, n)):
            sizes = self._smaller_others(axes, size, _SHORTEST_HALVED) | {axes: size}
            is_small = self.elements(sizes) <= _WORK
            work = self.work(self.with_sizes(sizes)) if is_small else None
            if work is None or work > 4 * _WORK:
                break
            found = [self.with_sizes(sizes)]
        return found

    def _size(self, axes: Axes) -> int:
        name, axis = axes[0]
        return self._inputs[name].shape[axis]

    def with_sizes(self, sizes: Mapping[Axes, int]) -> Shapes:
        shapes = {name: list(x.shape) for name, x in self._inputs.items()}
        for axes, size in sizes.items():
            for name, axis in axes:
                shapes[name][axis] = size
        new = ((name, tuple(shape)) for name, shape in shapes.items())
        return tuple((name, shape) for name, shape in new if shape != self._inputs[name].shape)

    def elements(self, sizes: Mapping[Axes, int]) -> int:
        shapes = {name: x.shape for name, x in self._inputs.items()} | dict(self.with_sizes(sizes))
        return sum(map(math.prod, shapes.values()))
