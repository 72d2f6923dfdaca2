"""Which rows each task takes, and in what order."""

from typing import NamedTuple

from opspec_cpu.simd.compiler import inline
from opspec_cpu.simd.grid import Grid
from opspec_cpu.simd.record import record
from opspec_cpu.simd.threads import pieces, subrange

_SLICE = 1 << 15  # Elements of a bias, or of its gradient, that stay in a core's own cache.

Cursor = tuple[int, int, int]  # A turn, a row of the grid, and the row at which that turn ends.
START = -1, 0, 0


@record
class BiasReuse(NamedTuple):
    """How the rows of a bias repeat over the rows of a grid."""

    rows: int  # Row `r` of the grid uses row `r % rows` of the bias.
    parts: int = 1  # The repeats are divided among this many copies of its gradient,
    part_stride: int = 0  # which lie this many bytes apart.


@record
class Plan(NamedTuple):
    """A task takes one slice of the bias's rows through one part of their repeats."""

    grid: Grid
    reuse: BiasReuse
    slices: int


def make_plan(grid: Grid, reuse: BiasReuse, width: int, threads: int) -> Plan:
    """Cut the rows of the bias into slices."""
    groups = pieces(reuse.parts, threads)
    # Without repeats there is nothing to keep in cache, and a few slices even out the load.
    cuts = 1 + reuse.rows * width // (groups * _SLICE) if reuse.rows < grid.rows else 4
    return Plan(grid, reuse, min(reuse.rows, groups * cuts))


@inline
def row_count(plan: Plan, task: int) -> int:
    """Return how many rows a task takes."""
    reuse = plan.reuse
    first, last = subrange(plan.grid.rows // reuse.rows, task // plan.slices, reuse.parts)
    begin, end = subrange(reuse.rows, task % plan.slices, plan.slices)
    return (last - first) * (end - begin)


@inline
def advance(plan: Plan, task: int, cursor: Cursor) -> Cursor:
    """Move to a task's next row. Each turn takes its slice through one repeat."""
    turn, row, end = cursor
    if row + 1 < end:
        return turn, row + 1, end
    reuse, piece = plan.reuse, task % plan.slices
    first, last = subrange(plan.grid.rows // reuse.rows, task // plan.slices, reuse.parts)
    # Neighbouring slices start on different repeats. In step, they would fault in the same pages.
    repeat = first + (turn + 1 + (last - first) // 2 * piece) % (last - first)
    begin, end = subrange(reuse.rows, piece, plan.slices)
    return turn + 1, repeat * reuse.rows + begin, repeat * reuse.rows + end
