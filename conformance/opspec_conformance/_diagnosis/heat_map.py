"""Where in an output the errors lie."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from opspec_conformance._tolerances.formats import Values

_MOST_CELLS = (32, 96)
_LARGEST = 1e9


@dataclass(frozen=True)
class HeatMap:
    output: str
    shape: tuple[int, ...]
    cells: list[list[float]]
    """Error over tolerance. Columns are the last axis and rows all the others. A large output is
    cut into blocks, and a cell holds its block's worst."""

    @classmethod
    def of(cls, output: str, ratios: Values) -> Self:
        cells = np.minimum(ratios, _LARGEST).reshape(-1, ratios.shape[-1] if ratios.ndim else 1)
        for axis, most in enumerate(_MOST_CELLS):
            count = min(cells.shape[axis], most)
            cells = np.maximum.reduceat(cells, np.arange(count) * cells.shape[axis] // count, axis)
        return cls(output, ratios.shape, [[float(f"{cell:.3g}") for cell in row] for row in cells])
