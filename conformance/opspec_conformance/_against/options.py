"""The keywords of `check_against`, checked."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from numbers import Real
from pathlib import Path
from typing import Any, Self

from opspec._base.suggestions import nearest
from opspec_conformance._against.call import Call
from opspec_conformance._against.variations import Variation
from opspec_conformance._cases.case import check_dtype
from opspec_conformance._cases.generation import LEVELS
from opspec_conformance._declaration import Declaration
from opspec_conformance._oracles.recording import PRECISIONS
from opspec_conformance._search.driving import check_seconds

MAX_ELEMENTS = 2**26
_KINDS = ("values", "shapes", "strides")


@dataclass(frozen=True, kw_only=True)
class Options:
    dtypes: Sequence[str] = ()
    gradients: bool | None = None
    level: str = "standard"
    seed: int = 0
    precision: str = "strict"
    is_precision_given: bool = False
    keep: Sequence[str] = ()
    ranges: Mapping[str, tuple[float, float]] = field(default_factory=dict)
    overwrites: Sequence[str] = ()
    repeatable: bool = True
    device: str | None = None
    max_elements: int = MAX_ELEMENTS
    cases: Sequence[str] = ()
    search: float = 0
    found: Path | None = None

    def __post_init__(self) -> None:
        check_seconds("search", self.search)
        for dtype in self.dtypes:
            check_dtype(dtype)
        for case in self.cases:
            Variation.parse(case)
        if self.level not in LEVELS:
            raise ValueError(nearest("level", self.level, LEVELS))
        if self.precision not in PRECISIONS:
            raise ValueError(nearest("precision", self.precision, PRECISIONS))
        for name, number, least in (("seed", self.seed, 0), ("max_elements", self.max_elements, 1)):
            if type(number) is not int or number < least:
                raise ValueError(f"{name} must be an integer from {least} up, got {number!r}.")
        for name, bounds in self.ranges.items():
            is_pair = isinstance(bounds, tuple | list) and len(bounds) == 2
            if not (is_pair and all(isinstance(b, Real) for b in bounds) and bounds[0] < bounds[1]):
                raise ValueError(
                    f"ranges: {name} must have a low and a higher bound, as in (0, {math.inf}), "
                    f"got {bounds!r}."
                )

    @property
    def settings(self) -> dict[str, Any]:
        """As a report records them."""
        searched = {"search": self.search} if self.search else {}
        return {"level": self.level, "seed": self.seed, "precision": self.precision, **searched}

    def under(self, declaration: Declaration) -> Self:
        """With what the kernel declares, where the caller has not said."""
        precision = None if self.is_precision_given else declaration.precision
        return replace(
            self,
            dtypes=self.dtypes or declaration.dtypes or (),
            gradients=declaration.gradients if self.gradients is None else self.gradients,
            precision=precision or self.precision,
            overwrites=self.overwrites or declaration.overwrites,
        )

    @property
    def is_strict(self) -> bool:
        """Whether the kernel runs with its framework's TF32 and the like turned off."""
        return self.precision in ("strict", "fused")

    def check_names(self, call: Call) -> None:
        """Those of arrays, which only the example can tell."""
        axes = [
            f"{name}:{axis}" for name, x in call.inputs.items() for axis in range(-x.ndim, x.ndim)
        ]
        arrays = [*call.inputs, *call.state]
        for keyword, given, known, hidden in (
            ("keep", self.keep, [*_KINDS, *arrays], axes),
            ("ranges", self.ranges, list(call.inputs), []),
            ("overwrites", self.overwrites, [*arrays, "cotangent"], []),
        ):
            if unknown := [name for name in given if name not in (*known, *hidden)]:
                raise ValueError(f"{keyword}: {nearest('name', unknown[0], known)}")

    def keeps_axis(self, name: str, axis: int, rank: int) -> bool:
        return f"{name}:{axis}" in self.keep or f"{name}:{axis - rank}" in self.keep
