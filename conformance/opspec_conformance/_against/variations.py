"""How a case differs from the example, and its id: `against/float32/values=signed,x=5x129@3`."""

import re
from dataclasses import dataclass
from enum import Enum
from typing import Self

from opspec._base.suggestions import nearest
from opspec_conformance._against.draws import DRAWS, NON_FINITE
from opspec_conformance._cases.case import check_dtype
from opspec_conformance._results import AGAINST

LAYOUTS = ("transposed", "stepped", "padded", "offset", "swapped", "channels_last")
COTANGENTS = ("broadcast", "first")
"""With a stride of zero, as `sum().backward()` gives; for the first result alone."""

_CHOICES = {"values": (*DRAWS, *NON_FINITE), "layout": LAYOUTS, "cotangent": COTANGENTS}

Shapes = tuple[tuple[str, tuple[int, ...]], ...]


class Scope(Enum):
    """How far from the example a case is. Failures are reported apart for each."""

    OWN = "the example's own shapes"
    STRIDES = "other strides"
    SHAPES = "new shapes"
    NON_FINITE = "non-finite input"


@dataclass(frozen=True)
class Variation:
    dtype: str
    seed: int = 0
    values: str | None = None
    """`None` for the example's."""
    layout: str | None = None
    cotangent: str | None = None
    shapes: Shapes = ()

    @property
    def scope(self) -> Scope:
        if self.values in NON_FINITE:
            return Scope.NON_FINITE
        if self.shapes:
            return Scope.SHAPES
        return Scope.STRIDES if self.layout or self.cotangent == "broadcast" else Scope.OWN

    @property
    def factors(self) -> list[str]:
        chosen = [f"{name}={getattr(self, name)}" for name in _CHOICES if getattr(self, name)]
        return chosen + [f"{name}={'x'.join(map(str, shape))}" for name, shape in self.shapes]

    @property
    def id(self) -> str:
        factors = ",".join(self.factors) or "example"
        return f"{AGAINST}{self.dtype}/{factors}{f'@{self.seed}' if self.seed else ''}"

    @classmethod
    def parse(cls, case: str) -> Self:
        match = re.fullmatch(
            rf"{AGAINST}(\w+)/(example|[^=,]+=\w+(?:,[^=,]+=\w+)*)(?:@(\d+))?", case
        )
        if not match:
            raise ValueError(
                f"{case!r} is not the id of a case against a reference. One looks like "
                f"{AGAINST}float32/values=signed."
            )
        dtype, factors, seed = match.groups()
        check_dtype(dtype)
        chosen, shapes = {}, []
        for name, value in re.findall(r"([^=,]+)=(\w+)", factors):
            if re.fullmatch(r"\d+(x\d+)*", value):  # An input may be called "values" too.
                shapes.append((name, tuple(map(int, value.split("x")))))
            elif name not in _CHOICES:
                raise ValueError(f"{case}: {nearest('factor', name, _CHOICES)}")
            elif value not in _CHOICES[name]:
                raise ValueError(f"{case}: {nearest(name, value, _CHOICES[name])}")
            else:
                chosen[name] = value
        return cls(dtype, int(seed or 0), **chosen, shapes=tuple(shapes))
