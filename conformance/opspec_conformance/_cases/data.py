"""The random data of a case, and the factors that every operator shares."""

import hashlib
from collections.abc import Mapping
from functools import cache
from typing import Any

import numpy as np

from opspec import ArrayInfo
from opspec_conformance._cases.factors import Choice, Factor, option, size
from opspec_conformance._cases.layouts import LAYOUTS, laid_out
from opspec_conformance._oracles.inputs import GRAPH_CALLS
from opspec_conformance._tolerances.formats import FORMATS, Values
from opspec_conformance._tolerances.repeats import Repeats

PERIOD = 7
"""How many distinct rows a huge case repeats. No other axis of that case may have this size."""

REPEATS = size(0)
"""The factor "repeats": how many rows a huge case has, or 0."""


@cache
def shared_factors(*differentiable: str) -> dict[str, Factor]:
    """How the arrays lie in memory, what other calls surround this one, and its gradients."""
    common = {
        "layout": option(
            "dense", "mixed", "transposed", "swapped", alone=LAYOUTS[2:], full_only=["far"]
        ),
        "calls": option(
            "alone",
            alone=["refilled", "interleaved"][: 1 + bool(differentiable)],
            full_only=GRAPH_CALLS,
        ),
    }
    if not differentiable:
        return common
    return common | {
        "gradients": option("all", "off", *(differentiable if len(differentiable) > 1 else ())),
        "upstream": option("normal", alone=("ones", "sparse", "zeros", "first", *LAYOUTS)),
    }


class Draw:
    def __init__(self, case_id: str, dtype: str, choice: Choice) -> None:
        self.rng = np.random.default_rng(int.from_bytes(hashlib.sha256(case_id.encode()).digest()))
        self.dtype = dtype
        self.repeats = Repeats(PERIOD, choice["repeats"]) if choice.get("repeats") else None
        self._choice = choice
        self._has_far = False

    def normal(self, shape: tuple[int, ...], spread: float = 1.0, mean: float = 0.0) -> Values:
        """In float64, to be shaped further and then `stored`."""
        return np.asarray(self.rng.standard_normal(shape) * spread + mean)

    def chance(self, shape: tuple[int, ...], probability: float) -> Values:
        return np.asarray(self.rng.random(shape) < probability)

    def sparse(self, values: Values) -> Values:
        """`values` with exact zeros: a third of the elements, and some whole rows."""
        zero = self.chance(values.shape, 1 / 3) | self.chance(
            (*values.shape[:-1], 1)[: values.ndim], 1 / 5
        )
        return np.where(zero, 0.0, values)

    def inject(self, values: Values, special: float) -> Values:
        """`values` with `special` in one place."""
        values = values.copy()
        if values.size:
            values.flat[self.rng.integers(values.size)] = special
        return values

    spoil = inject  # Its released name.

    def stored(self, values: Any, dtype: str | None = None) -> Values:
        """`values` in the case's dtype, or in `dtype`. Finite ones saturate."""
        dtype = dtype or self.dtype
        if dtype not in FORMATS:
            raise ValueError(
                f"stored rounds to {', '.join(FORMATS)}; got {dtype!r}. Use values.astype(dtype)."
            )
        largest = min(FORMATS[dtype].largest, FORMATS["float32"].largest)
        clipped = np.where(np.isinf(values), values, np.clip(values, -largest, largest))
        if dtype == "bfloat16":
            clipped = _rounded_to_odd(clipped)
        return clipped.astype(dtype, order="C")

    def laid_out(self, array: Values) -> Values:
        layout = self._choice["layout"]
        if layout == "mixed":  # A broadcast would change values that other arrays depend on.
            layout = self.rng.choice([name for name in ("dense", *LAYOUTS) if name != "broadcast"])
        if layout == "far":  # One such array is enough, and a device must hold all its gaps.
            layout, self._has_far = "dense" if self._has_far else layout, True
        return laid_out(array, layout)

    def cotangents(self, results: Mapping[str, ArrayInfo]) -> dict[str, Values]:
        """By default random, with a non-zero mean. For all ones, a softmax's gradient is zero."""
        kind = self._choice.get("upstream", "normal")
        cotangents = {}
        floats = [(name, info) for name, info in results.items() if info.dtype in FORMATS]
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
    is_even = near.view(np.uint32) % 2 == 0
    towards = np.where(values > near, np.inf, -np.inf).astype(np.float32)
    return np.where(is_even & (abs(values - near) > 0), np.nextafter(near, towards), near)
