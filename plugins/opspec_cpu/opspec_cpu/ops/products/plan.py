"""How a matrix product is cut into tasks."""

import math
from typing import NamedTuple

from opspec_cpu.ops.products.operands import Operand
from opspec_cpu.simd.compiler import inline
from opspec_cpu.simd.grid import ceil_quotient
from opspec_cpu.simd.memory import integer_at
from opspec_cpu.simd.record import record
from opspec_cpu.simd.storage import View, address_of
from opspec_cpu.simd.target import LANES
from opspec_cpu.simd.threads import pieces, threads_for

TALLEST = 240  # The most rows in a block.
NARROWEST, WIDEST = 256, 4096  # Limits on a task's columns, of which few rows take the most.

BlockFields = tuple[int, int, int, int, int, int]  # A `Block`, in compiled code.


class Block(NamedTuple):
    """Some rows that a task takes together. Rows count through an array's first three axes."""

    top: int  # Its first row in `x`,
    target: int  # and in `y`.
    rows: int
    begin: int  # The range of the inner axis.
    end: int
    group: int  # Which matrix of the weight, and which row of the bias. -1 gives zeros.


def cut(begin: int, end: int) -> list[tuple[int, int]]:
    """Return the first row and the height of each block, all of about one height."""
    if end - begin <= TALLEST:
        return [(begin, end - begin)] if begin < end else []
    height = math.ceil((end - begin) / math.ceil((end - begin) / TALLEST))
    return [(top, min(height, end - top)) for top in range(begin, end, height)]


@record
class Plan(NamedTuple):
    """A task takes one block, and one of the ranges of columns `across` it."""

    height: int
    width: int
    across: int
    may_split: bool  # Whether there is a thread for each task, with room for the whole result.


@record
class Job(NamedTuple):
    plan: Plan
    y: View
    x: Operand
    weight: Operand
    bias: View
    blocks: View  # If absent, the rows are cut evenly.
    history: int


@inline
def block_of(job: Job, index: int) -> BlockFields:
    if job.blocks.storage:
        return _listed(job, index)
    top = index * job.plan.height
    return top, top, min(job.plan.height, _rows(job) - top), 0, job.x.values.length, 0


@inline
def _listed(job: Job, index: int) -> BlockFields:
    at = address_of(job.blocks, 0, 0, index)
    top, target, rows = integer_at(at), integer_at(at + 8), integer_at(at + 16)
    return top, target, rows, integer_at(at + 24), integer_at(at + 32), integer_at(at + 40)


@inline
def _rows(job: Job) -> int:
    return job.y.size0 * job.y.size1 * job.y.size2


@inline
def _survey(job: Job) -> tuple[int, int, int]:
    """Return how many blocks there are, the tallest's rows, and the cycles for each column."""
    if not job.blocks.storage:
        rows, count = _rows(job), ceil_quotient(_rows(job), TALLEST)
        height = ceil_quotient(rows, max(count, 1))
        return count, height, job.x.values.length * (rows // (2 * LANES) + count)
    height = cycles = 0
    for index in range(job.blocks.size2):
        _, _, rows, begin, end, _ = _listed(job, index)
        height, cycles = max(height, rows), cycles + (end - begin) * (rows // (2 * LANES) + 1)
    return job.blocks.size2, height, cycles


@inline
def make_plan(job: Job, frame: int) -> tuple[int, int, tuple[int, ...]]:
    """Return the tasks, the threads, and the fields of a `Plan`."""
    (count, height, cycles), columns = _survey(job), job.y.length
    if not (height and columns):
        return 0, 0, (0, 0, 0, 0)
    threads = threads_for(frame, cycles * columns)
    across = ceil_quotient(columns, max(NARROWEST, (WIDEST // height) & -64))
    may_split = threads > 1 and count == across == 1
    width = 64 * ceil_quotient(columns, 64 * pieces(count, threads, across))
    across = ceil_quotient(columns, width)
    if count * across < threads and height >= 2 * LANES and not job.blocks.storage:
        # A router's weight is too narrow to share out.
        height = max(LANES, ceil_quotient(_rows(job), ceil_quotient(threads, across)))
        count, may_split = ceil_quotient(_rows(job), height), False
    return count * across, threads, (height, width, across, int(may_split))
