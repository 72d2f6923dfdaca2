"""The two ways to run the error model: adding up every allowed rounding, or making it."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from opspec_conformance._tolerances.error_model import Inherited
from opspec_conformance._tolerances.formats import Format, Values
from opspec_conformance._tolerances.namespace import TrackingNamespace
from opspec_conformance._tolerances.tracked import Tracked


class Doubt(NamedTuple):
    """The right result of a comparison or another step, and the furthest that is also allowed."""

    right: Values
    other: Values


class Bounds(TrackingNamespace):
    """Carries a bound on each element's error beside its right value."""

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self.doubts: list[Doubt | None] = []
        """For each step so far, in order."""
        self.is_unbounded = False
        """Whether rounding has chosen between a number and an infinity or a NaN. An infinite
        bound then stands for any value at all."""

    def with_error(
        self, value: Values, own: Any, inherited: Inherited, *operands: Tracked
    ) -> Tracked:
        carried = inherited()
        # An infinity or a NaN must be matched, so it has no error.
        error = np.where(np.isfinite(value), own + carried, 0.0)
        if self.is_unbounded:
            source = sum(x.error for x in operands) if operands else carried
            error = np.where(np.isfinite(source), error, np.inf)
        return Tracked(self, value, error)

    def _round(self, x: Tracked, to: Format) -> Tracked:
        size = np.abs(x.value) + x.error
        return self.with_error(
            x.value, np.minimum(to.roundoff * size + to.tiny, size), lambda: x.error
        )

    def _decide(self, value: Values, low: Values, high: Values) -> tuple[Values, Values, Values]:
        doubt = None
        if np.any(low < high):
            right = np.asarray(value, np.float64)
            doubt = Doubt(value, np.where(high - right >= right - low, high, low))
        self.doubts.append(doubt)
        return value, low, high

    def _either(self, chosen: Tracked, other: Tracked, doubt: Values) -> Tracked:
        a, b = chosen.value, other.value
        gap = np.where((a == b) | (np.isnan(a) & np.isnan(b)), 0.0, np.abs(a - b))
        reach = np.where(np.isnan(gap), np.inf, np.maximum(gap + other.error, chosen.error))
        self.is_unbounded |= bool(np.any(doubt & (reach == np.inf)))
        return Tracked(self, a, np.where(doubt, reach, chosen.error))


class Simulation(TrackingNamespace):
    """Makes every allowed rounding. Each is a function of the value, so equal inputs err alike.

    Args:
        doubts: Those that `Bounds` met in the same reference.
    """

    def __init__(self, number: int, doubts: Sequence[Doubt | None], *args: Any) -> None:
        super().__init__(*args)
        self._rng = np.random.default_rng(number)
        self._doubts = iter(doubts)
        self._share_swayed = 0.5 if number % 2 else 1.0

    def _add(self, a: Tracked, b: Tracked) -> Tracked:
        # A term far below the other, as a score beside a mask of -1e9, is always lost whole.
        total = super()._add(a, b).value
        for large, small in ((a.value, b.value), (b.value, a.value)):
            total = np.where(np.abs(small) < self.roundoff / 2 * np.abs(large), large, total)
        return Tracked(self, total)

    def with_error(
        self, value: Values, own: Any, inherited: Inherited, *operands: Tracked
    ) -> Tracked:
        odd = np.uint32(2 * self._rng.integers(2**31) + 1)
        hashed = np.asarray(value, np.float32).view(np.uint32) * odd
        nudged = value + np.copysign(own, hashed.view(np.int32))
        return Tracked(self, np.where(np.isfinite(value), nudged, value))

    def _round(self, x: Tracked, to: Format) -> Tracked:
        # The grid is stretched at random, or all simulations would round alike.
        return Tracked(self, to.nearest(x.value, grid=2 ** self._rng.random()))

    def _decide(self, value: Values, low: Values, high: Values) -> tuple[Values, Values, Values]:
        # Left to their own roundings, all eight could miss a side that a kernel may take.
        if doubt := next(self._doubts, None):
            swayed = self._rng.random(np.shape(value)) < self._share_swayed
            value = np.where(swayed & (doubt.other != doubt.right), doubt.other, value)
        return value, value, value

    def _either(self, chosen: Tracked, other: Tracked, doubt: Values) -> Tracked:
        return chosen
