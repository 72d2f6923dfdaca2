"""Where in an output the errors lie."""

from dataclasses import dataclass

import numpy as np

from opspec._bound import BoundKernel
from opspec_conformance._judge import examine, trial_of
from opspec_conformance._results import Result
from opspec_conformance._rules import element_shares, wrong_bits

_MOST_CELLS = (32, 96)
_LARGEST = 1e9


@dataclass(frozen=True)
class HeatMap:
    output: str
    shape: tuple[int, ...]
    cells: list[list[float]]
    """Error over pass mark. Columns are the last axis and rows all the others. A large output is
    cut into blocks, and a cell holds its block's worst."""


def heat_map(kernel: BoundKernel, result: Result) -> HeatMap | None:
    """Of the first output whose values are wrong. This runs the kernel again."""
    name = next((f.output for f in result.findings if f.worst and f.output), None)
    if name is None or (trial := trial_of(result.case)).inputs.repeats:
        return None
    verdict = examine(kernel, trial, result.device, only_once=True)
    if name not in verdict.outputs:
        return None
    got, oracle = verdict.outputs[name], trial.oracle(kernel.kernel.precision, verdict.kept)
    if (exact := oracle.exact(name)) is not None:
        shares = wrong_bits(got, exact) * _LARGEST
    else:
        shares = element_shares(got.astype(np.float64), oracle[name])
    cells = np.minimum(shares, _LARGEST).reshape(-1, got.shape[-1] if got.ndim else 1)
    for axis, most in enumerate(_MOST_CELLS):
        count = min(cells.shape[axis], most)
        cells = np.maximum.reduceat(cells, np.arange(count) * cells.shape[axis] // count, axis)
    return HeatMap(name, got.shape, [[float(f"{cell:.3g}") for cell in row] for row in cells])
