"""The random data of a case."""

import hashlib
from collections.abc import Mapping
from typing import Any

import numpy as np

from opspec import ArrayInfo
from opspec._base.formats import FORMATS
from opspec_conformance._cases.factors import Choice
from opspec_conformance._cases.layouts import LAYOUTS, arranged, laid_out
from opspec_conformance._tolerances.formats import FLOAT_FORMATS, Values
from opspec_conformance._tolerances.repeats import Repeats

PERIOD = 7
"""How many distinct rows a huge case repeats. No other axis of that case may have this size."""

_BLOCK = 15 / 16
"""The share of an axis that a leading or a trailing block fills."""


class Draw:
    """`choice` has the values of the suite's own factors."""

    def __init__(self, case_id: str, dtype: str, choice: Choice) -> None:
        self.rng = np.random.default_rng(int.from_bytes(hashlib.sha256(case_id.encode()).digest()))
        self.dtype = dtype
        self.repeats = Repeats(PERIOD, choice["repeats"]) if choice.get("repeats") else None
        self._choice = choice
        self._has_far = False
        self.has_placed = False
        """Whether the factor "position" has had any effect."""

    def normal(self, shape: tuple[int, ...], spread: float = 1.0, mean: float = 0.0) -> Values:
        """In float64, to be shaped further and then `stored`."""
        return np.asarray(self.rng.standard_normal(shape) * spread + mean)

    def chance(self, shape: tuple[int, ...], probability: float) -> Values:
        return np.asarray(self.rng.random(shape) < probability)

    def placed(self, otherwise: Values, axis: int | None = None) -> Values:
        """Where special values go: the booleans `otherwise`, unless the case has a position.

        That marks the first or last element along `axis`, by default the longest, or a block there
        that leaves a few elements out.
        """
        self.has_placed = True
        position, shape = self._choice.get("position", "random"), otherwise.shape
        if position == "random" or not shape:
            return otherwise
        axis = int(np.argmax(shape)) if axis is None else axis % len(shape)
        count = 1 if position in ("first", "last") else max(int(shape[axis] * _BLOCK), 1)
        line = np.arange(shape[axis]) < count
        line = line if position in ("first", "leading") else line[::-1]
        return np.broadcast_to(line.reshape(-1, *(1,) * (len(shape) - 1 - axis)), shape)

    def sparse(self, values: Values) -> Values:
        """`values` with exact zeros: a third of the elements, and some whole rows."""
        zero = self.chance(values.shape, 1 / 3) | self.chance(
            (*values.shape[:-1], 1)[: values.ndim], 1 / 5
        )
        return np.where(self.placed(zero), 0.0, values)

    def inject(self, values: Values, special: float) -> Values:
        """`values` with `special` in one place, or in one block of one line."""
        values = np.array(values, order="C")
        if values.size:
            spot = np.zeros(values.shape, bool)
            spot.flat[self.rng.integers(values.size)] = True
            values[self._in_one_line(self.placed(spot))] = special
        return values

    def _in_one_line(self, marked: Values) -> Values:
        """So that the other lines show whether it spreads."""
        position = self._choice.get("position", "random")
        if position == "random" or marked.ndim < 2:
            return marked
        line: list[Any] = [0 if position in ("first", "leading") else -1] * marked.ndim
        line[np.argmax(marked.shape)] = slice(None)
        only = np.zeros_like(marked)
        only[tuple(line)] = marked[tuple(line)]
        return only

    spoil = inject  # Its released name.

    def stored(self, values: Any, dtype: str | None = None) -> Values:
        """`values` in the case's dtype, or in `dtype`. They saturate, but for a wide infinity."""
        dtype = dtype or self.dtype
        if dtype not in FORMATS:
            raise ValueError(
                f"stored rounds to {', '.join(FORMATS)}; got {dtype!r}. Use values.astype(dtype)."
            )
        if (to := FORMATS[dtype]).width <= 8:
            nearest = np.rint if to.is_integer else to.nearest
            return nearest(np.clip(values, to.lowest, to.largest)).astype(dtype, order="C")
        largest = min(to.largest, FORMATS["float32"].largest)
        clipped = np.where(np.isinf(values), values, np.clip(values, -largest, largest))
        if dtype == "bfloat16":
            clipped = _rounded_to_odd(clipped)
        return clipped.astype(dtype, order="C")

    def laid_out(self, array: Values, parameter: str = "") -> Values:
        layout = self._choice["layout"]
        if self._choice.get("only") not in (None, parameter):
            return array
        if layout == "mixed":  # A broadcast would change values that other arrays depend on.
            layout = self.rng.choice([name for name in ("dense", *LAYOUTS) if name != "broadcast"])
        if layout == "any" and array.ndim and array.size:
            gaps = self.rng.choice([0, 0, 1, 8], array.ndim)
            gaps[:-1] = np.minimum(gaps[:-1], 1)
            return arranged(array, self.rng.permutation(array.ndim).tolist(), gaps.tolist())
        if layout == "far":  # One such array is enough, and a device must hold all its gaps.
            layout, self._has_far = "dense" if self._has_far else layout, True
        return laid_out(array, layout)

    def cotangents(self, results: Mapping[str, ArrayInfo]) -> dict[str, Values]:
        """By default random, with a non-zero mean. For all ones, a softmax's gradient is zero."""
        kind = self._choice.get("upstream", "normal")
        cotangents = {}
        floats = [(name, info) for name, info in results.items() if info.dtype in FLOAT_FORMATS]
        for name, info in floats[: 1 if kind == "first" else None]:
            values = self.normal(info.shape, mean=0.25)
            if kind in ("ones", "zeros"):
                values = np.full(info.shape, float(kind == "ones"))
            stored = self.stored(self.sparse(values) if kind == "sparse" else values, info.dtype)
            if kind == "ones":  # As the gradient of a sum arrives.
                stored = np.broadcast_to(np.ones((), info.dtype), info.shape)
            cotangents[name] = laid_out(stored, kind) if kind in LAYOUTS else self.laid_out(stored)
        return cotangents


@np.errstate(all="ignore")
def _rounded_to_odd(values: Values) -> Values:
    """Round to odd in float32, so that narrowing it further avoids double rounding.

    `ml_dtypes` before 0.7 goes through float32, and a case's data must not depend on its version.
    """
    near = values.astype(np.float32)
    towards_zero = near.view(np.uint32) - (abs(near) > abs(values))
    return np.asarray(towards_zero | (abs(values - near) > 0)).view(np.float32)
