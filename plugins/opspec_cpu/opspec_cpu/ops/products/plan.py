"""How a matrix product is cut into tasks."""

import functools
import math
from typing import NamedTuple

from opspec_cpu.simd.target import LANES
from opspec_cpu.simd.threads import pieces, thread_count

TALLEST = 240  # The most rows in a block.
NARROWEST, WIDEST = 256, 4096  # Limits on a task's columns, of which few rows take the most.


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


@functools.lru_cache(1024)  # It takes longer than a small product.
def plan_evenly(rows: int, inner: int, columns: int, threads: int) -> tuple[int, ...]:
    if 0 < rows <= LANES and 0 < columns <= NARROWEST and inner <= NARROWEST:
        return 1, 1, rows, (columns + 63) & -64, 1, False  # So that a new tiny size is quick too.
    count = -(-rows // TALLEST)
    return plan(count, -(-rows // (count or 1)), (rows, inner, columns), threads)


def plan(count: int, height: int, shape: tuple[int, int, int], most: int) -> tuple[int, ...]:
    """Return the tasks and the threads for `count` blocks, a task's height and width, the tasks
    across a block, and whether they may split the inner axis instead."""
    rows, inner, columns = shape
    if not (height and columns):
        return 0, 0, 0, 0, 0, False
    threads = thread_count(inner * columns * (rows // (2 * LANES) + count), most)
    across = -(-columns // max(NARROWEST, (WIDEST // height) & -64))
    may_split = threads > 1 and count == across == 1
    if threads > 1:
        across *= pieces(count * across, threads)
    width = math.ceil(columns / (64 * across)) * 64
    across = -(-columns // width)
    return count * across, threads, height, width, across, may_split
