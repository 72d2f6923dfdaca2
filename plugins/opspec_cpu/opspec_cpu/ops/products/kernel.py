"""One matrix product for every linear map and its gradients: `y = x @ weight + bias`.

A task takes a block of rows and a range of columns, and sums in float32 scratch memory. With few
rows it streams the weight, in whichever order that lies. With many, or in any other layout, it
copies panels of the weight and multiplies those in tiles. The threads share a narrow weight by its
rows instead, if those are what is dense, and the last to finish adds up their sums.
"""

from opspec_cpu.ops.products.operands import Operand, load_operand, load_scales
from opspec_cpu.ops.products.plan import (
    NARROWEST,
    TALLEST,
    WIDEST,
    BlockFields,
    Job,
    block_of,
    make_plan,
)
from opspec_cpu.ops.products.reuse import is_seldom_read
from opspec_cpu.simd.compiler import inline, routine
from opspec_cpu.simd.copies import store_block
from opspec_cpu.simd.launch import planned
from opspec_cpu.simd.matrix import Matrix, corner, matrix, multiply
from opspec_cpu.simd.storage import address_of, part, read, row_of
from opspec_cpu.simd.streams import (
    DOT_COLUMNS,
    NIBBLES,
    STRIP_ROWS,
    STRIP_WIDTH,
    add_dots,
    add_strips,
)
from opspec_cpu.simd.target import LANES, PREFETCHES_PAST_CACHE
from opspec_cpu.simd.threads import finishes_last, frame_of, offsets, scratch_of, set_plan, subrange
from opspec_cpu.simd.vector import Floats, fill, padded

_FEW_FOR_STRIPS, _FEW_FOR_DOTS = 12, 64
_DEPTH, _PANEL = 256, 128  # The rows and columns of the weight that are copied at once.
_RUN = 128  # Terms of a subtotal. In a longer one, equal terms would round one way too often.
_LONGEST_DOT = 4096
_SPLIT = 64  # The inner axis is split at multiples of this, which no strip crosses.
# With more rows or a longer dense axis, a fleeting line would be gone before its last use.
_FLEETING_ROWS, _FLEETING_LENGTH = 3, 3072
_SKEW = 16  # Floats added to a row in scratch. A power of two would crowd rows into few cache sets.

_LEFT_SIZE = (TALLEST + LANES) * (_DEPTH + _SKEW)
_SUMS, _LEFT, _RIGHT, _SCALES, _SCRATCH = offsets(
    max(TALLEST * (NARROWEST + _SKEW), LANES * (WIDEST + _SKEW)) + LANES,
    _LEFT_SIZE,
    _DEPTH * (_PANEL + _SKEW),
    2 * WIDEST,
)

_DOTS, _STRIPS, _COPIES = range(3)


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
    is_fleeting: int,
    scratch: Floats,
) -> None:
    is_packed, pitch = int(weight.bits == 4), weight.values.stride2
    storage, scales = NIBBLES if is_packed else weight.values.storage, scratch + _SCALES
    ahead = STRIP_ROWS * pitch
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
            subtotals,
            corner(x, 0, k),
            rows,
            count,
            columns,
            storage,
            start,
            pitch,
            ahead,
            is_fleeting,
            scales,
        )
        k += count
    for i in range(rows):
        for j in range(0, columns, LANES):
            sums[i][j] += subtotals[i][j]


@inline
def _path(job: Job, rows: int, end: int) -> int:
    weight, size = job.weight, job.weight.values.storage & 7
    if rows <= _FEW_FOR_DOTS and weight.values.stride2 == size and not weight.bits:
        return _DOTS
    has_whole_groups = weight.group_size % STRIP_ROWS == 0 or weight.group_size >= end
    takes_strips = rows <= _FEW_FOR_STRIPS and weight.values.step == size and has_whole_groups
    return _STRIPS if takes_strips else _COPIES


@inline
def _add_products(
    sums: Matrix, job: Job, block: BlockFields, path: int, left: int, columns: int, scratch: Floats
) -> None:
    top, _, rows, begin, end, group = block
    weight, values = job.weight, job.weight.values
    storage, size, depth, pitch = values.storage, values.storage & 7, _DEPTH, values.stride2
    if path == _DOTS:
        depth = min(_LONGEST_DOT, (_LEFT_SIZE // padded(rows) - _SKEW) & -_DEPTH)
        pitch = values.step
    may_be_fleeting = rows <= _FLEETING_ROWS and pitch <= _FLEETING_LENGTH * size
    may_be_fleeting &= PREFETCHES_PAST_CACHE and path != _COPIES
    is_packed = int(weight.bits == 4)
    x = matrix(scratch + _LEFT, depth + _SKEW)
    for start in range(begin, end, depth):
        inner, first = min(depth, end - start), group * values.size2 + start
        load_operand(x, job.x, top, rows, start, inner, scratch + _SCALES)
        at = address_of(values, 0, group, start >> is_packed) + left * values.step
        extent = (inner >> is_packed) * columns * size
        is_fleeting = may_be_fleeting and is_seldom_read(job.history, at, extent)
        # The streams take whole vectors, and what is left at either edge is copied.
        deep = wide = 0
        if path == _DOTS:
            deep, wide = inner & -LANES, columns & -DOT_COLUMNS
            ahead = DOT_COLUMNS * pitch
            add_dots(sums, x, rows, deep, wide, storage, at, pitch, ahead, is_fleeting)
        elif path == _STRIPS:
            deep, wide = inner & -STRIP_ROWS, columns & -STRIP_WIDTH
            _add_strips(sums, x, rows, weight, at, start, deep, left, wide, is_fleeting, scratch)
        edge = corner(sums, 0, wide)
        _add_copied(edge, x, rows, weight, first, deep, left + wide, columns - wide, scratch)
        rest = corner(x, 0, deep)
        _add_copied(sums, rest, rows, weight, first + deep, inner - deep, left, columns, scratch)


def _plan(job: Job, frame: int) -> None:
    tasks, threads, plan = make_plan(job, frame)
    set_plan(frame, tasks, threads, _SCRATCH, plan)


@planned(_plan)
def product(job: Job, task: int, scratch: Floats) -> None:
    plan = job.plan
    top, target, rows, begin, end, group = block_of(job, task // plan.across)
    path, left, frame = _path(job, rows, end), task % plan.across * plan.width, frame_of(job)
    columns, home = min(plan.width, job.y.length - left), scratch
    # Reading a part of each row, the processor would prefetch the other threads' parts too.
    splits_inner = plan.may_split and path == _STRIPS
    if splits_inner:
        first, last = subrange((end - begin + _SPLIT - 1) // _SPLIT, task, plan.across)
        begin, end = begin + _SPLIT * first, min(begin + _SPLIT * last, end)
        left, columns, home = 0, job.y.length, scratch_of(frame, task)
    stride = padded(columns) + _SKEW
    sums = matrix(home + _SUMS, stride)
    fill(sums[0], rows * stride, 0.0)
    _add_products(sums, job, (top, target, rows, begin, end, group), path, left, columns, scratch)

    if splits_inner:
        if not finishes_last(frame):
            return
        sums = matrix(scratch_of(frame, 0) + _SUMS, stride)
        for other in range(1, plan.across):
            for j in range(0, rows * stride, LANES):
                sums[0][j] += scratch_of(frame, other)[_SUMS + j]
    if job.bias.storage and group >= 0:
        bias = part(row_of(job.bias, 0, 0, group), left, left + columns)
        for j in range(0, columns, LANES):
            value = read(bias, j)
            for i in range(rows):
                sums[i][j] += value
    store_block(job.y, target, rows, left, columns, sums)
