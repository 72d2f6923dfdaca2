"""Which rows each task takes, and in what order."""

from typing import NamedTuple

from opspec_cpu.simd.compiler import inline
from opspec_cpu.simd.grid import Grid
from opspec_cpu.simd.record import record
from opspec_cpu.simd.threads import pieces, share

_SLICE = 1 << 15  # Elements of a bias, or of its gradient, that stay in a core's own cache.

Cursor = tuple[int, int, int]  # A turn, a row of the grid, and the row at which that turn ends.
START = -1, 0, 0


@record
class Sharing(NamedTuple):
    """How the rows of a grid share the rows of a bias."""

    rows: int  # Row `r` of the grid uses row `r % rows` of the bias.
    parts: int = 1  # The repeats are shared out among this many copies of its gradient,
    part_stride: int = 0  # which lie this many bytes apart.


@record
class Plan(NamedTuple):
    """A task takes one slice of the bias's rows through one part of their repeats."""

    grid: Grid
    sharing: Sharing
    slices: int


def make_plan(grid: Grid, sharing: Sharing, width: int, threads: int) -> Plan:
    """Cut the rows of the bias into slices."""
    shares = pieces(sharing.parts, threads)
    # Without repeats there is nothing to keep in cache, and a few slices even out the load.
    cuts = 1 + sharing.rows * width // (shares * _SLICE) if sharing.rows < grid.rows else 4
    return Plan(grid, sharing, min(sharing.rows, shares * cuts))


@inline
def row_count(plan: Plan, task: int) -> int:
    """Return how many rows a task takes."""
    sharing = plan.sharing
    first, last = share(plan.grid.rows // sharing.rows, task // plan.slices, sharing.parts)
    begin, end = share(sharing.rows, task % plan.slices, plan.slices)
    return (last - first) * (end - begin)


@inline
def advance(plan: Plan, task: int, cursor: Cursor) -> Cursor:
    """Move to a task's next row. Each turn takes its slice through one repeat."""
    turn, row, end = cursor
    if row + 1 < end:
        return turn, row + 1, end
    sharing, piece = plan.sharing, task % plan.slices
    first, last = share(plan.grid.rows // sharing.rows, task // plan.slices, sharing.parts)
    # Neighbouring slices start on different repeats. In step, they would fault in the same pages.
    repeat = first + (turn + 1 + (last - first) // 2 * piece) % (last - first)
    begin, end = share(sharing.rows, piece, plan.slices)
    return turn + 1, repeat * sharing.rows + begin, repeat * sharing.rows + end
