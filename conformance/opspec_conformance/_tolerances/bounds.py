"""The ways to run the error model: adding up every allowed rounding, or making it."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from opspec._base.formats import Format
from opspec_conformance._tolerances.error_model import Inherited
from opspec_conformance._tolerances.formats import Values
from opspec_conformance._tolerances.namespace import TrackingNamespace
from opspec_conformance._tolerances.rules import MARGIN, SIMULATIONS
from opspec_conformance._tolerances.tracked import Tracked, limits_of, value_of

_SLIGHT = 2.0**-12
"""A term this far below the other loses half its digits in their sum."""


class Doubt(NamedTuple):
    """The right result of a comparison or another step, and the furthest that is also allowed."""

    right: Values
    other: Values


class Bounds(TrackingNamespace):
    """Carries a bound on each element's error beside its right value.

    Args:
        choices: The kernel's own answers to the reference's `xp.chosen`, by name.
    """

    def __init__(self, *args: Any, choices: Mapping[str, Values] | None = None) -> None:
        super().__init__(*args)
        self._offered = choices or {}
        self.choices: dict[str, Values] = {}
        """The answers that the reference has gone on from."""
        self.doubts: list[Doubt | None] = []
        """For each step so far, in order."""
        self.is_unbounded = False
        """Whether rounding has chosen between a number and an infinity or a NaN. An infinite
        bound then stands for any value at all."""
        self.overflowed = False
        """Whether an intermediate that a kernel may store is too large for that."""

    def with_error(
        self, value: Values, own: Any, inherited: Inherited, *operands: Tracked
    ) -> Tracked:
        carried = inherited()
        # An infinity or a NaN must be matched, so it has no error.
        error = _where(np.isfinite(value), own + carried, 0.0)
        if self.is_unbounded:
            source = sum(x.error for x in operands) if operands else carried
            error = np.where(np.isfinite(source), error, np.inf)
        return Tracked(self, value, error)

    def _result(self, value: Values, own: Any, inherited: Inherited, *operands: Tracked) -> Tracked:
        if self.precision.stores_anywhere:
            self.overflowed |= bool(self._overflows(value).any())
        return super()._result(value, own, inherited, *operands)

    def stored(self, x: Any) -> Tracked:
        x = self.lift(x)
        if not (x.is_stored or self.precision.stores_anywhere):
            self.overflowed |= bool(self._overflows(x.value).any())
        return super().stored(x)

    def chosen(self, name: str, right: Any, allows: Callable[[Any], Any] | None = None) -> Any:
        if name not in self.choices:
            answer = np.asarray(value_of(right))
            if name in self._offered:
                own = np.asarray(self._offered[name]).astype(answer.dtype)
                answer = np.where(self._may_choose(own, right, allows), own, answer)
            self.choices[name] = answer
        return _like(right, self.choices[name])

    def _may_choose(self, own: Values, right: Any, allows: Callable[[Any], Any] | None) -> Any:
        if allows is not None:
            steps = len(self.doubts)  # A simulation makes none of the steps of `allows`.
            allowed = limits_of(allows(_like(right, own)))[1]
            del self.doubts[steps:]
            return allowed
        if isinstance(right, Tracked):
            return np.abs(own - right.value) <= MARGIN * right.error
        low, high = limits_of(right)
        return (low <= own) & (own <= high)

    def _unlucky_order(self, terms: Any) -> Any:
        """Vector lanes, or rows that repeat, may keep terms of one sign together. The partial sums
        are then far larger than the total. That is too rare to simulate."""
        return 1.5 + np.sqrt(terms) / 12

    def _overflows(self, value: Values) -> Values:
        size = np.abs(value)
        return (size > self.storage.largest) & (size < np.inf)

    def _round(self, x: Tracked, to: Format) -> Tracked:
        size = np.abs(x.value) + x.error
        own = to.roundoff * size + to.tiny
        if self.precision.stores_anywhere:
            # However small y * (a - b) is, y * a and y * b may round to different subnormals.
            return self.with_error(x.value, np.where(size > 0, own, 0.0), lambda: x.error)
        return self.with_error(x.value, np.minimum(own, size), lambda: x.error)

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


class Overflows(Bounds):
    """Finds what an intermediate can reach if it is stored and overflows.

    There the bound is infinite, or the value is not the right one.
    """

    # Stands for a sum that overflows to -inf. That is how masks hide, and exp makes it harmless.
    _SUNK = -1e100

    def __init__(self, *args: Any, choices: Mapping[str, Values]) -> None:
        super().__init__(*args, choices=choices)
        self.is_unbounded = True

    def _result(self, value: Values, own: Any, inherited: Inherited, *operands: Tracked) -> Tracked:
        result = super()._result(value, own, inherited, *operands)
        return self._lost_if_large(result) if self.precision.stores_anywhere else result

    def stored(self, x: Any) -> Tracked:
        result = super().stored(x)
        return result if self.precision.stores_anywhere else self._lost_if_large(result)

    def _lost_if_large(self, x: Tracked) -> Tracked:
        error = np.where(self._overflows(x.value), np.inf, x.error)
        return Tracked(self, x.value, error, is_stored=True)

    def _add(self, a: Tracked, b: Tracked) -> Tracked:
        total = super()._add(a, b)
        if not self.precision.stores_anywhere:
            return total
        sunk = self._overflows(total.value) & (total.value < 0) & (a.error + b.error < np.inf)
        value, error = np.where(sunk, self._SUNK, total.value), np.where(sunk, 0.0, total.error)
        return Tracked(self, value, error, is_stored=True)

    def shift(self, x: Any, axis: int) -> Tracked:
        peak = super().shift(x, axis).value
        return Tracked(self, peak, np.where(peak == self._SUNK, np.inf, 0.0))

    def _chosen(self, condition: Values, a: Tracked, b: Tracked) -> Tracked:
        chosen = super()._chosen(condition, a, b)
        for filler, other in ((a, b), (b, a)):
            # A kernel may hide by adding -inf or by multiplying by 0, and so get NaN.
            if filler.ndim == 0 and filler.is_exact and filler.value in (0, -np.inf):
                error = np.where(other.error == np.inf, np.inf, chosen.error)
                return Tracked(self, chosen.value, np.broadcast_to(error, chosen.shape))
        return chosen


class Simulation(TrackingNamespace):
    """Makes every allowed rounding. Each is a function of the value, so equal inputs err alike.

    Args:
        bounds: It has run the same reference, and so has its doubts and its choices.
    """

    def __init__(self, number: int, bounds: Bounds, *args: Any) -> None:
        super().__init__(*args)
        self._rng = np.random.default_rng(number)
        self._doubts, self._choices = iter(bounds.doubts), bounds.choices
        self._is_last = number == SIMULATIONS - 1
        self._share_swayed = 0.5 if number % 2 else 1.0

    def _add(self, a: Tracked, b: Tracked) -> Tracked:
        if self.precision.stores_anywhere and self.storage.roundoff > self.roundoff:
            return super()._add(a, b)  # The sum is stored, even where it is one of its terms.
        total = super()._add(a, b).value
        for large, small in ((a.value, b.value), (b.value, a.value)):
            if not (is_slight := np.abs(small) < _SLIGHT * np.abs(large)).any():
                continue
            # Two scores beside a mask of -1e9 may round together, or a step apart. In a kernel that
            # adds as float32 does, every row's may round together: the last simulation has no step.
            step = self.roundoff * np.abs(large)
            stray = self._signed(step, small) * (not self._is_last)
            apart = np.asarray(large + small, np.float32) + stray
            # A term far below that step is always lost whole.
            total = np.where(is_slight, np.where(np.abs(small) < step / 2, large, apart), total)
        return Tracked(self, total)

    def chosen(self, name: str, right: Any, allows: Callable[[Any], Any] | None = None) -> Any:
        return _like(right, self._choices[name])

    def _drift(self, total: Values, squares: Values, terms: Any) -> Any:
        """One simulation has the worst of equal terms, as no margin covers that once squared."""
        usual = super()._drift(total, squares, terms)
        if not self._is_last:
            return usual
        return np.where(total**2 > (1 - 1e-9) * terms * squares, 3 / 8, usual)

    def _signed(self, size: Any, by: Values) -> Values:
        """`size`, with a random sign that is the same wherever float32 has `by` the same."""
        odd = np.uint32(2 * self._rng.integers(2**31) + 1)
        return np.copysign(size, (np.asarray(by, np.float32).view(np.uint32) * odd).view(np.int32))

    def with_error(
        self, value: Values, own: Any, inherited: Inherited, *operands: Tracked
    ) -> Tracked:
        single = np.asarray(value, np.float32)
        # Values that float32 cannot tell apart come out equal, as scores do beside a huge bias.
        rounded = _where((own > 0) & np.isfinite(single), single, value)
        nudged = rounded.astype(np.float64, copy=False) + self._signed(own, single)
        return Tracked(self, _where(np.isfinite(value), nudged, value))

    def _round(self, x: Tracked, to: Format) -> Tracked:
        # The grid is stretched at random, or all simulations would round alike.
        rounded = to.nearest(x.value, grid=2 ** self._rng.random())
        # A kernel need not round, and may then keep the errors that a flush to zero would hide.
        return Tracked(self, np.where(rounded == 0, x.value, rounded) if self._is_last else rounded)

    def _decide(self, value: Values, low: Values, high: Values) -> tuple[Values, Values, Values]:
        # Left to their own roundings, all eight could miss a side that a kernel may take.
        if doubt := next(self._doubts, None):
            swayed = self._rng.random(np.shape(value)) < self._share_swayed
            value = np.where(swayed & (doubt.other != doubt.right), doubt.other, value)
        return value, value, value

    def _either(self, chosen: Tracked, other: Tracked, doubt: Values) -> Tracked:
        return chosen


def _like(right: Any, answer: Values) -> Any:
    return Tracked(right.xp, answer) if isinstance(right, Tracked) else answer


def _where(usual: Values, x: Any, otherwise: Any) -> Values:
    """`np.where`, which is slow, for a condition that nearly always holds everywhere."""
    return x if np.shape(x) == usual.shape and usual.all() else np.where(usual, x, otherwise)
