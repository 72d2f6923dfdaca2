"""One matrix product for every linear map and its gradients: `y = x @ weight + bias`.

A task takes a block of rows and a range of columns, and sums in float32 scratch memory. With few
rows it streams the weight, in whichever order that lies. With many, or in any other layout, it
copies panels of the weight and multiplies those in tiles.
"""

import functools
import itertools
import math
from typing import NamedTuple

import numpy as np

from opspec_cpu.host import Host, Tensor
from opspec_cpu.ops.products.operands import Operand, load_operand, load_scales
from opspec_cpu.simd.compiler import inline, routine
from opspec_cpu.simd.copies import store_block
from opspec_cpu.simd.launch import Tasks
from opspec_cpu.simd.matrix import Matrix, corner, matrix, multiply
from opspec_cpu.simd.memory import integer_at
from opspec_cpu.simd.record import record
from opspec_cpu.simd.storage import View, address_of, part, read, row_of
from opspec_cpu.simd.streams import (
    DOT_COLUMNS,
    NIBBLES,
    STRIP_ROWS,
    STRIP_WIDTH,
    add_dots,
    add_strips,
)
from opspec_cpu.simd.target import LANES
from opspec_cpu.simd.threads import offsets, pieces, thread_count
from opspec_cpu.simd.vector import Floats, fill, padded

TALLEST = 240  # The most rows in a block.
_NARROWEST, _WIDEST = 256, 4096  # Limits on a task's columns, of which few rows take the most.
_FEW_FOR_STRIPS, _FEW_FOR_DOTS = 12, 64
_DEPTH, _PANEL = 256, 128  # The rows and columns of the weight that are copied at once.
_RUN = 128  # Terms of a subtotal. In a longer one, equal terms would round one way too often.
_LONGEST_DOT = 4096
_SKEW = 16  # Floats added to a row in scratch. A power of two would crowd rows into few cache sets.

_LEFT_SIZE = (TALLEST + LANES) * (_DEPTH + _SKEW)
_SUMS, _LEFT, _RIGHT, _SCALES, _SCRATCH = offsets(
    max(TALLEST * (_NARROWEST + _SKEW), LANES * (_WIDEST + _SKEW)) + LANES,
    _LEFT_SIZE,
    _DEPTH * (_PANEL + _SKEW),
    2 * _WIDEST,
)


class Block(NamedTuple):
    """Some rows that a task takes together. Rows count through an array's first three axes."""

    top: int  # Its first row in `x`,
    target: int  # and in `y`.
    rows: int
    begin: int  # The range of the inner axis.
    end: int
    group: int  # Which matrix of the weight, and which row of the bias. -1 gives zeros.


def run(
    host: Host,
    y: Tensor,
    x: tuple[Tensor, ...],
    weight: tuple[Tensor, ...],
    bias: Tensor | None,
    shape: tuple[int, int, int],
    blocks: list[Block] | None = None,
) -> None:
    """Fill `y` from two `Operand`s. `shape` is (rows, inner, columns).

    If rows have different weights or ranges of the inner axis, `blocks` must cover them.
    """
    rows, inner, columns = shape
    if blocks is None:
        tasks, threads, *cuts = _plan_evenly(rows, inner, columns, host.threads)
    else:
        height = max([block.rows for block in blocks], default=0)
        tasks, threads, *cuts = _plan(len(blocks), height, shape, host.threads)
    table = blocks and np.fromiter(itertools.chain(*blocks), np.int64).reshape(len(blocks), -1)
    if tasks:
        _kernel.launch(tasks, threads, _SCRATCH, y, x, weight, bias, table, rows, inner, *cuts)


@functools.lru_cache(1024)  # It takes longer than a small product.
def _plan_evenly(rows: int, inner: int, columns: int, threads: int) -> tuple[int, ...]:
    if 0 < rows <= LANES and 0 < columns <= _NARROWEST and inner <= _DEPTH:
        return 1, 1, rows, (columns + 63) & -64, 1  # So that a new tiny size is quick too.
    count = -(-rows // TALLEST)
    return _plan(count, -(-rows // (count or 1)), (rows, inner, columns), threads)


def _plan(count: int, height: int, shape: tuple[int, int, int], most: int) -> tuple[int, ...]:
    """Return the tasks and the threads for `count` blocks, and the job's last three fields."""
    rows, inner, columns = shape
    if not (height and columns):
        return 0, 0
    threads = thread_count(inner * columns * (rows // (2 * LANES) + count), most)
    across = -(-columns // max(_NARROWEST, (_WIDEST // height) & -64))
    if threads > 1:
        across *= pieces(count * across, threads)
    width = math.ceil(columns / (64 * across)) * 64
    across = -(-columns // width)
    return count * across, threads, height, width, across


@record
class _Job(NamedTuple):
    y: View
    x: Operand
    weight: Operand
    bias: View
    blocks: View  # If absent, the rows are cut evenly.
    rows: int
    inner: int
    height: int
    width: int
    across: int


@routine
def _add_copied(
    sums: Matrix,
    x: Matrix,
    rows: int,
    weight: Operand,
    top: int,
    inner: int,
    left: int,
    columns: int,
    scratch: Floats,
) -> None:
    """Add `x @ weight[top:top + inner, left:left + columns]`, a panel at a time."""
    panel = matrix(scratch + _RIGHT, _PANEL + _SKEW)
    for k in range(0, inner, _DEPTH):
        for j in range(0, columns, _PANEL):
            depth, width = min(_DEPTH, inner - k), min(_PANEL, columns - j)
            load_operand(panel, weight, top + k, depth, left + j, width, scratch + _SCALES)
            for start in range(0, depth, _RUN):
                a, b = corner(x, 0, k + start), corner(panel, start, 0)
                terms = min(_RUN, depth - start)
                multiply(corner(sums, 0, j), a, b, rows, terms, padded(width), True)


@routine
def _add_strips(
    sums: Matrix,
    x: Matrix,
    rows: int,
    weight: Operand,
    address: int,
    top: int,
    inner: int,
    left: int,
    columns: int,
    scratch: Floats,
) -> None:
    is_packed, pitch = int(weight.bits == 4), weight.values.stride2
    storage, scales = NIBBLES if is_packed else weight.values.storage, scratch + _SCALES
    ahead = 2 * STRIP_ROWS * pitch
    # Subtotals round less than one long sum would.
    subtotals = matrix(scratch + _RIGHT, columns + _SKEW)
    fill(subtotals[0], rows * (columns + _SKEW), 0.0)
    k = 0
    while k < inner:
        count, start = inner - k, address + (k >> is_packed) * pitch
        if weight.bits:
            count = min(count, weight.group_size - (top + k) % weight.group_size)
            load_scales(scales, weight, (top + k) // weight.group_size, left, columns)
        add_strips(
            subtotals, corner(x, 0, k), rows, count, columns, storage, start, pitch, ahead, scales
        )
        k += count
    for i in range(rows):
        for j in range(0, columns, LANES):
            sums[i][j] += subtotals[i][j]


@inline
def _block(job: _Job, index: int) -> tuple[int, int, int, int, int, int]:
    if not job.blocks.storage:
        top = index * job.height
        return top, top, min(job.height, job.rows - top), 0, job.inner, 0
    at = address_of(job.blocks, 0, 0, index)
    top, target, rows = integer_at(at), integer_at(at + 8), integer_at(at + 16)
    return top, target, rows, integer_at(at + 24), integer_at(at + 32), integer_at(at + 40)


@Tasks
def _kernel(job: _Job, task: int, scratch: Floats) -> None:
    top, target, rows, begin, end, group = _block(job, task // job.across)
    weight, values, left = job.weight, job.weight.values, task % job.across * job.width
    columns, size = min(job.width, job.y.length - left), values.storage & 7
    sums = matrix(scratch + _SUMS, job.width + _SKEW)
    fill(sums[0], rows * (job.width + _SKEW), 0.0)

    has_whole_groups = weight.group_size % STRIP_ROWS == 0 or weight.group_size >= end
    takes_strips = rows <= _FEW_FOR_STRIPS and values.step == size and has_whole_groups
    takes_dots = rows <= _FEW_FOR_DOTS and values.stride2 == size and not weight.bits
    depth = _DEPTH
    if takes_dots:
        depth = min(_LONGEST_DOT, (_LEFT_SIZE // padded(rows) - _SKEW) & -_DEPTH)
    x = matrix(scratch + _LEFT, depth + _SKEW)
    for start in range(begin, end, depth):
        inner, first = min(depth, end - start), group * values.size2 + start
        load_operand(x, job.x, top, rows, start, inner, scratch + _SCALES)
        # The streams take whole vectors, and what is left at either edge is copied.
        line = start >> 1 if weight.bits == 4 else start
        address = address_of(values, 0, group, line) + left * values.step
        deep = wide = 0
        if takes_dots:
            deep, wide = inner & -LANES, columns & -DOT_COLUMNS
            ahead = DOT_COLUMNS * values.step
            add_dots(sums, x, rows, deep, wide, values.storage, address, values.step, ahead)
        elif takes_strips:
            deep, wide = inner & -STRIP_ROWS, columns & -STRIP_WIDTH
            _add_strips(sums, x, rows, weight, address, start, deep, left, wide, scratch)
        edge = corner(sums, 0, wide)
        _add_copied(edge, x, rows, weight, first, deep, left + wide, columns - wide, scratch)
        rest = corner(x, 0, deep)
        _add_copied(sums, rest, rows, weight, first + deep, inner - deep, left, columns, scratch)

    if job.bias.storage and group >= 0:
        bias = part(row_of(job.bias, 0, 0, group), left, left + columns)
        for j in range(0, columns, LANES):
            value = read(bias, j)
            for i in range(rows):
                sums[i][j] += value
    store_block(job.y, target, rows, left, columns, sums)
