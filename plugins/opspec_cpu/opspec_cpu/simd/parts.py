"""Adds up partial gradients, which tasks or heads have left side by side."""

import math
from typing import NamedTuple

from opspec_cpu.arrays import Array, is_as_allocated
from opspec_cpu.host import Host, Tensor
from opspec_cpu.simd.grid import position
from opspec_cpu.simd.launch import tiled
from opspec_cpu.simd.memory import STACK_WORDS, stack_words
from opspec_cpu.simd.record import record
from opspec_cpu.simd.storage import View, read, row_of, write
from opspec_cpu.simd.target import LANES
from opspec_cpu.simd.tiling import Tiling, tile
from opspec_cpu.simd.vector import Floats, fill, floats_at

_STRIP = 2 * STACK_WORDS  # Floats that are read from one part before the next.


def summed(host: Host, like: Tensor, shape: tuple[int, ...], parts: Array) -> Tensor:
    """Return the sum of `parts` along their last axis but one, rounded once.

    It has the dtype of `like`, and a `shape` of up to three axes whose rows may be shorter.
    """
    total = host.empty(like, shape)
    _kernel.run(host.threads, total, parts)
    return total


def sum_parts(host: Host, like: Array, parts: Array) -> Array:
    """`summed` along the first axis, for NumPy's arrays of any rank. One part needs no copy."""
    if len(parts) == 1 and parts.dtype == like.dtype and is_as_allocated(parts):
        return parts[0, ...]
    size = math.prod(parts.shape[1:])
    return summed(host, like, (size,), parts.reshape(len(parts), size)).reshape(parts.shape[1:])


@record
class _Job(NamedTuple):
    tiling: Tiling
    total: View
    parts: View


@tiled(4)
def _kernel(job: _Job, task: int, scratch: Floats) -> None:
    first, last, begin, end = tile(job.tiling, task)
    totals = floats_at(stack_words())
    for row in range(first, last):
        _, b, c = position(job.tiling.grid, row)
        for start in range(begin, end, _STRIP):
            width = min(_STRIP, end - start)
            fill(totals, width, 0.0)
            for part in range(job.parts.size2):
                source = row_of(job.parts, b, c, part)
                for j in range(0, width, LANES):
                    totals[j] += read(source, start + j)
            for j in range(0, width, LANES):
                write(row_of(job.total, 0, b, c), start + j, totals[j])
