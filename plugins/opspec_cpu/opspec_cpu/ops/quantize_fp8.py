"""A scaled cast to fp8, which finds the largest magnitude in the same pass."""

from typing import NamedTuple

import ml_dtypes
import numpy as np

from opspec.plugin import FP8_FORMATS
from opspec_cpu.arrays import Array, data_address, result_like, zeros
from opspec_cpu.host import Host
from opspec_cpu.simd import formats
from opspec_cpu.simd.compiler import primitive
from opspec_cpu.simd.grid import position
from opspec_cpu.simd.launch import tiled
from opspec_cpu.simd.record import record
from opspec_cpu.simd.storage import View, read, row_of, write_bytes
from opspec_cpu.simd.target import LANES
from opspec_cpu.simd.tiling import Tiling, task_count, tile
from opspec_cpu.simd.vector import Floats, Vector, Words, floats_at, larger_magnitude, splat


@record
class _Format(NamedTuple):
    dropped_bits: int  # Of a float32's fraction.
    smallest_normal: float
    largest: float


def quantize_fp8(host: Host, x: Array, scale: float | Array, *, format: str) -> tuple[Array, Array]:
    """Return `x * scale` in fp8, and the largest magnitude in `x`."""
    to = FP8_FORMATS[format]
    limits = _Format(24 - to.bits, to.smallest_normal, to.largest)
    codes, amax = result_like(x, np.uint8), zeros((), np.float32)
    peaks = np.empty((task_count(host.threads), LANES), np.float32)
    tasks = _kernel.run(host.threads, codes, x, data_address(peaks), float(scale), limits)
    amax[...] = peaks[:tasks].max(initial=0)
    return codes.view(getattr(ml_dtypes, to.dtype)), amax


@primitive
def _encode(x: Vector, dropped_bits: int, smallest_normal: float, largest: float) -> Words:
    return formats.to_float8(x, dropped_bits, splat(smallest_normal), splat(largest))


@record
class _Job(NamedTuple):
    tiling: Tiling
    codes: View
    x: View
    peaks: int  # The address of one vector for each task.
    scale: float
    format: _Format


@tiled(0.8, any_order=True)
def _kernel(job: _Job, task: int, scratch: Floats) -> None:
    first, last, begin, end = tile(job.tiling, task)
    peak, to = splat(0.0), job.format
    for row in range(first, last):
        a, b, c = position(job.tiling.grid, row)
        xs, codes = row_of(job.x, a, b, c), row_of(job.codes, a, b, c)
        for j in range(begin, end, LANES):
            x = read(xs, j)
            peak = larger_magnitude(peak, x)
            code = _encode(x * job.scale, to.dropped_bits, to.smallest_normal, to.largest)
            write_bytes(codes, j, code)
    floats_at(job.peaks)[task * LANES] = peak
