"""Dropout. The backward pass draws the same bits again, so no mask is kept."""

from collections.abc import Collection
from typing import NamedTuple

from opspec_cpu.arrays import Array, empty
from opspec_cpu.host import Host
from opspec_cpu.simd.dropout import Settings, dropped_at, settings
from opspec_cpu.simd.grid import grids, position
from opspec_cpu.simd.launch import tiled
from opspec_cpu.simd.record import record
from opspec_cpu.simd.storage import View, read, row_of, store_fence, write_result
from opspec_cpu.simd.target import LANES
from opspec_cpu.simd.tiling import Tiling, tile
from opspec_cpu.simd.vector import Floats, splat, where


def dropout(host: Host, x: Array, *, rate: float, seed: int | Array | None) -> Array:
    """Return `x` with each element zeroed with probability `rate`, and the rest scaled up."""
    y, shape = empty(x.shape, x.dtype), x.shape or (1,)
    drawn = settings(rate, seed if rate > 0 else 0)
    for index, (grid, views) in enumerate(grids([y, x], shape, range(len(shape)))):
        _kernel.run(host.threads, *views, drawn, index * grid.rows)
    return y


def dropout_backward(
    host: Host,
    dy: Array,
    y: None,
    x: Array,
    *,
    needs: Collection[str],
    rate: float,
    seed: int | Array | None,
) -> dict[str, Array]:
    """Return the gradient of `x`."""
    return {"x": dropout(host, dy, rate=rate, seed=seed)}


@record
class _Job(NamedTuple):
    tiling: Tiling
    y: View
    x: View
    drawn: Settings
    rows_before: int


@tiled(1)
def _kernel(job: _Job, task: int, scratch: Floats) -> None:
    first, last, begin, end = tile(job.tiling, task)
    low, high, threshold = job.drawn.seed_low, job.drawn.seed_high, job.drawn.threshold
    for row in range(first, last):
        a, b, c = position(job.tiling.grid, row)
        x, y = row_of(job.x, a, b, c), row_of(job.y, a, b, c)
        for j in range(begin, end, LANES):
            dropped = dropped_at(low, high, threshold, job.rows_before + row, j)
            value = where(dropped, splat(0.0), read(x, j) * job.drawn.gain)
            write_result(y, j, value, job.tiling.streaming)
    store_fence()
