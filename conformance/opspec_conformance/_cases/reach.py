"""How far a third party's cases can be taken past the sizes that its author has listed.

Its `cost` may overlook a square or a loop, and its `valid` may take the listed sizes for granted.
"""

import math
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np

from opspec._base.trees import arrays_of
from opspec_conformance._cases.case import Case
from opspec_conformance._cases.factors import SAME, SIZE_CLASSES
from opspec_conformance._oracles.evaluation import evaluate
from opspec_conformance._tolerances.bounds import Bounds
from opspec_conformance._tolerances.formats import STRICT, Values
from opspec_conformance._tolerances.tracked import CannotFollow, Tracked

_ELEMENTS_AN_OPERATION = 100
"""One operation takes as long as an array of this many elements does over a whole reference."""


def longest(base: Case, axis: str, most: int) -> int:
    """The last size class at which the work of `base` stays within `most`, found by doubling."""
    if base.space.is_built_in:
        return SIZE_CLASSES[-1]
    listed = [size for size in base.space.factors[axis].values if size != SAME and size]
    size, reached, earlier = min(max(listed, default=1), base.choice[axis]), 0, 0
    while size <= 2 * SIZE_CLASSES[-1]:
        work = _work(replace(base, non_defaults=base.non_defaults | {axis: size}), 2 * most)
        if work is None:
            break
        reached = size
        if earlier and work * (work / earlier) > 4 * most:
            break
        size, earlier = 2 * size, work
    return reached


def can_be_made(case: Case, most: int) -> bool:
    return case.space.is_built_in or _work(case, most) is not None


def _work(case: Case, most: int) -> int | None:
    """In the units of `cost`, or `None` if it is more, or the contract or its cases fail there."""
    try:
        inputs = replace(case.build(most), needs=())
        counter = _Counter(inputs.storage_dtype, most)
        with suppress(CannotFollow):
            evaluate(counter, inputs)
    except Exception:
        return None
    arrays = (*arrays_of(inputs.arguments).values(), *inputs.outputs.values())
    work = max(counter.work, *(math.prod(array.shape) for array in arrays))
    return work if work <= most else None


class _Counter(Bounds):
    """It works out no error, and gives up once the work is too much."""

    def __init__(self, dtype: str, most: int) -> None:
        super().__init__(dtype, STRICT)
        self._most, self._operations, self._largest = most, 0, 0

    @property
    def work(self) -> int:
        return self._largest + _ELEMENTS_AN_OPERATION * self._operations

    def with_error(self, value: Values, *_: Any) -> Tracked:
        self._operations, self._largest = self._operations + 1, max(self._largest, np.size(value))
        if self.work > self._most:
            raise OverflowError("too much work")
        return Tracked(self, value)

    def kept(self, x: Tracked, rate: float, seed: Any) -> Values:
        return np.ones(x.shape, bool)
