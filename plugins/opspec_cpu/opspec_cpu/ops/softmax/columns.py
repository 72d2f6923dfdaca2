"""Softmax along an outer axis, with a separate softmax on each lane.

Walking such an axis would use one element of each cache line. A task instead takes a panel of
neighbouring columns down the whole axis.
"""

import math
from typing import NamedTuple

from opspec_cpu.simd.compiler import inline
from opspec_cpu.simd.functions import add_mask, exp, reciprocal_or_zero, shift_for
from opspec_cpu.simd.grid import Grid
from opspec_cpu.simd.launch import Tasks
from opspec_cpu.simd.record import record
from opspec_cpu.simd.storage import View, read, row_of, write
from opspec_cpu.simd.target import LANES
from opspec_cpu.simd.threads import pieces
from opspec_cpu.simd.vector import Floats, fill, fma, larger, pad

_PANEL = 1 << 17  # Floats that stay in cache between passes.


def is_suitable(grid: Grid, output: View) -> bool:
    """Whether neighbouring rows of the grid are neighbours in memory, and fill the lanes."""
    return 0 < output.stride2 < output.step and 2 * grid.size2 >= LANES


def forward(
    grid: Grid, x: View, mask: View, bias: View, y: View, scale: float, threads: int
) -> None:
    """Fill `y`."""
    panels = _cut(grid, y.length, threads)
    x, mask, bias, y = (_swapped(array, grid) for array in (x, mask, bias, y))
    scratch = (panels.height + 2) * panels.width
    job = _Forward(panels, x, mask, bias, y, scale)
    _forward.run(job, tasks=panels.tasks, threads=threads, scratch=scratch)


def backward(grid: Grid, dy: View, y: View, dx: View, scale: float, threads: int) -> None:
    """Fill `dx`."""
    panels = _cut(grid, y.length, threads)
    job = _Backward(panels, _swapped(dy, grid), _swapped(y, grid), _swapped(dx, grid), scale)
    _backward.run(job, tasks=panels.tasks, threads=threads, scratch=panels.width)


@record
class _Panels(NamedTuple):
    grid: Grid
    height: int
    width: int
    across: int  # How many lie side by side.
    tasks: int


def _cut(grid: Grid, height: int, threads: int) -> _Panels:
    matrices = grid.rows // grid.size2
    across = max(math.ceil(grid.size2 * height / _PANEL), pieces(matrices, threads))
    width = pad(math.ceil(grid.size2 / across))
    across = math.ceil(grid.size2 / width)
    return _Panels(grid, height, width, across, matrices * across)


def _swapped(array: View, grid: Grid) -> View:
    return array._replace(length=grid.size2, stride2=array.step, step=array.stride2)


@inline
def _locate(panels: _Panels, task: int) -> tuple[int, int, int, int]:
    """Return a panel's two outer indices, its first column and its width."""
    matrix, left = task // panels.across, task % panels.across * panels.width
    width = min(panels.width, panels.grid.size2 - left)
    return matrix // panels.grid.size1, matrix % panels.grid.size1, left, width


@record
class _Forward(NamedTuple):
    panels: _Panels
    x: View
    mask: View
    bias: View
    y: View
    scale: float


@Tasks
def _forward(job: _Forward, task: int, scratch: Floats) -> None:
    height, stride = job.panels.height, job.panels.width
    a, b, left, width = _locate(job.panels, task)
    peaks, totals, scores = scratch, scratch + stride, scratch + 2 * stride
    fill(peaks, width, -math.inf)
    fill(totals, width, 0.0)
    for i in range(height):
        x, mask, bias = row_of(job.x, a, b, i), row_of(job.mask, a, b, i), row_of(job.bias, a, b, i)
        for j in range(0, width, LANES):
            score = read(x, left + j) * job.scale
            if job.bias.storage:
                score += read(bias, left + j)
            if job.mask.storage:
                score = add_mask(score, read(mask, left + j))
            scores[i * stride + j], peaks[j] = score, larger(score, peaks[j])
    for i in range(height):
        for j in range(0, width, LANES):
            weight = exp(scores[i * stride + j] - shift_for(peaks[j]))
            scores[i * stride + j], totals[j] = weight, totals[j] + weight
    norms = totals
    for j in range(0, width, LANES):
        norms[j] = reciprocal_or_zero(totals[j])
    for i in range(height):
        y = row_of(job.y, a, b, i)
        for j in range(0, width, LANES):
            write(y, left + j, scores[i * stride + j] * norms[j])


@record
class _Backward(NamedTuple):
    panels: _Panels
    dy: View
    y: View
    dx: View
    scale: float


@Tasks
def _backward(job: _Backward, task: int, means: Floats) -> None:
    a, b, left, width = _locate(job.panels, task)
    fill(means, width, 0.0)
    for i in range(job.panels.height):
        y, dy = row_of(job.y, a, b, i), row_of(job.dy, a, b, i)
        for j in range(0, width, LANES):
            means[j] = fma(read(y, left + j), read(dy, left + j), means[j])
    for i in range(job.panels.height):
        y, dy, dx = row_of(job.y, a, b, i), row_of(job.dy, a, b, i), row_of(job.dx, a, b, i)
        for j in range(0, width, LANES):
            write(dx, left + j, read(y, left + j) * (read(dy, left + j) - means[j]) * job.scale)
