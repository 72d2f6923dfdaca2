"""Where in an output the errors lie."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from opspec._kernels.bound import BoundKernel
from opspec_conformance._cases.case import Case
from opspec_conformance._judge.judge import judge
from opspec_conformance._results import Result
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


def heat_map(kernel: BoundKernel, case: Case, result: Result) -> HeatMap | None:
    """The map of the first output whose values are wrong. This runs the kernel again."""
    name = next((f.output for f in result.findings if f.worst and f.output), None)
    if name is None or (prepared := case.prepared()).inputs.repeats:
        return None
    verdict = judge(kernel, prepared, result.device, only_once=True)
    if name not in verdict.outputs:
        return None
    oracle = prepared.oracle(kernel.kernel.precision, verdict.kept)
    return HeatMap.of(name, oracle.error_ratios(name, verdict.outputs[name]))
