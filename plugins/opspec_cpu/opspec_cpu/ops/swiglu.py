"""A SiLU gate on a second array."""

from collections.abc import Collection
from typing import NamedTuple

from opspec_cpu.arrays import Array
from opspec_cpu.simd.compiler import primitive
from opspec_cpu.simd.functions import sigmoid
from opspec_cpu.simd.grid import position
from opspec_cpu.simd.record import record
from opspec_cpu.simd.storage import View, read, row_of, store_fence, write_result
from opspec_cpu.simd.target import LANES
from opspec_cpu.simd.threads import Tasks
from opspec_cpu.simd.tiling import Tiling, element_grids, result_like, tile, tiled
from opspec_cpu.simd.vector import Floats, Vector, fma


def swiglu(gate: Array, up: Array) -> Array:
    """Return `gate * sigmoid(gate) * up`."""
    y = result_like(gate)
    _run(gate, up, y)
    return y


def swiglu_backward(
    dy: Array, y: Array, gate: Array, up: Array, *, needs: Collection[str]
) -> dict[str, Array]:
    """Return the gradients named in `needs`."""
    gradients = {name: result_like(gate) for name in needs}
    # The gradient of `up` is the forward pass on the cotangent.
    _run(gate, dy, gradients.get("up"), up, gradients.get("gate"))
    return gradients


def _run(
    gate: Array,
    factor: Array,
    gated: Array | None,
    up: Array | None = None,
    dgate: Array | None = None,
) -> None:
    for grid, views in element_grids([gated, dgate, gate, factor, up], gate):
        tiling = tiled(grid, views[gated is None], cycles=1.2)
        tiling.run(_kernel, _Job(tiling, *views))


@primitive
def _silu(x: Vector) -> Vector:
    return x * sigmoid(x)[0]


@primitive
def _silu_slope(x: Vector) -> Vector:
    value, slope = sigmoid(x)  # LLVM shares this with `_silu`.
    return fma(x, slope, value)


@record
class _Job(NamedTuple):
    tiling: Tiling
    gated: View  # Gets `silu(gate) * factor`. Either result may be absent.
    dgate: View
    gate: View
    factor: View
    up: View


@Tasks
def _kernel(job: _Job, task: int, scratch: Floats) -> None:
    first, last, begin, end = tile(job.tiling, task)
    for row in range(first, last):
        a, b, c = position(job.tiling.grid, row)
        gates, factors = row_of(job.gate, a, b, c), row_of(job.factor, a, b, c)
        up, gated, dgate = (
            row_of(job.up, a, b, c),
            row_of(job.gated, a, b, c),
            row_of(job.dgate, a, b, c),
        )
        for j in range(begin, end, LANES):
            gate, factor = read(gates, j), read(factors, j)
            product = _silu(gate) * factor
            if job.dgate.storage:
                slope = _silu_slope(gate)
                write_result(dgate, j, factor * read(up, j) * slope, job.tiling.streaming)
            if job.gated.storage:
                write_result(gated, j, product, job.tiling.streaming)
    store_fence()
