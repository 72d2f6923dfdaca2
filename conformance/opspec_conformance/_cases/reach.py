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
from opspec_conformance._cases.suite import suite_for
from opspec_conformance._oracles.evaluation import evaluate
from opspec_conformance._tolerances.bounds import Bounds
from opspec_conformance._tolerances.formats import STRICT, Values
from opspec_conformance._tolerances.tracked import CannotFollow, Tracked

_ELEMENTS_A_STEP = 100
"""A step takes as long as an array of this many elements does over a whole reference."""


def longest(base: Case, axis: str, most: int) -> int:
    """The last size class at which the work of `base` stays within `most`, found by doubling."""
    if suite_for(base.contract).is_built_in:
        return SIZE_CLASSES[-1]
    listed = [size for size in base.space.factors[axis].values if size != SAME and size]
    size, reached, earlier = min(max(listed, default=1), base.choice[axis]), 0, 0
    while size <= 2 * SIZE_CLASSES[-1]:
        work = _work(replace(base, non_defaults=base.non_defaults | {axis: size}))
        if work is None or work > 2 * most:
            break
        reached = size
        if earlier and work * (work / earlier) > 4 * most:
            break
        size, earlier = 2 * size, work
    return reached


def can_be_made(case: Case) -> bool:
    return suite_for(case.contract).is_built_in or _work(case) is not None


def _work(case: Case) -> int | None:
    """In the units of `cost`, or `None` if the contract or its cases fail there."""
    try:
        inputs = replace(case.build(), needs=())
        counter = _Counter(inputs.call.dtype, STRICT)
        with suppress(CannotFollow):
            evaluate(counter, inputs)
    except Exception:
        return None
    arrays = (*arrays_of(inputs.arguments).values(), *inputs.outputs.values())
    largest = max(counter.largest, *(math.prod(array.shape) for array in arrays))
    return largest + _ELEMENTS_A_STEP * counter.steps


class _Counter(Bounds):
    """It works out no error."""

    steps = largest = 0

    def with_error(self, value: Values, *_: Any) -> Tracked:
        self.steps, self.largest = self.steps + 1, max(self.largest, np.size(value))
        return Tracked(self, value)

    def kept(self, x: Tracked, rate: float, seed: Any) -> Values:
        return np.ones(x.shape, bool)
