"""The backward pass: each tile of weights is rebuilt, used for every gradient, and dropped.

A task owns whole key heads, so it needs no locks. With too few heads for the threads, tasks
also split a head's key blocks, and each sums its own part of the queries' gradient. Heads that
share a bias go to one task, or else add to separate parts of its gradient.
"""

import functools
import math
from collections.abc import Collection
from typing import NamedTuple

import numpy as np

from opspec_cpu.arrays import Array, empty, sum_parts, zeros
from opspec_cpu.ops.attention.packing import pack_keys, pack_queries, pack_transposed
from opspec_cpu.ops.attention.scores import (
    AHEAD,
    KEYS,
    ROWS,
    STRIDE,
    Scores,
    block_size,
    finish_scores,
    first_seen,
    last_seen,
    locate,
)
from opspec_cpu.ops.attention.visibility import queries_of_blocks
from opspec_cpu.simd.compiler import inline
from opspec_cpu.simd.copies import add_to_row, write_row
from opspec_cpu.simd.dropout import dropped
from opspec_cpu.simd.functions import exp
from opspec_cpu.simd.matrix import corner, matrix, multiply, transposed
from opspec_cpu.simd.record import record
from opspec_cpu.simd.storage import (
    ABSENT,
    View,
    address_of,
    float_at,
    integer_at,
    moved,
    prefetch_far,
    read,
    row_of,
    view,
)
from opspec_cpu.simd.target import LANES
from opspec_cpu.simd.threads import Tasks, offsets, pieces, share, thread_count
from opspec_cpu.simd.vector import Floats, fill, first, fma, pad, padded, splat, sum_across, where


class Saved(NamedTuple):
    """What the forward pass gave, and the cotangents. A weight is `exp(score - shift) * norm`."""

    output: Array
    do: Array
    shifts: Array
    norms: Array
    dlse: Array


def run(
    s: Scores, spans: Array, inputs: dict[str, Array], saved: Saved, needs: Collection[str]
) -> dict[str, Array]:
    """Return the gradients of the `inputs` that `needs` names."""
    q, v = inputs["q"], inputs["v"]
    depth, value_depth = pad(q.shape[3]), pad(v.shape[3])
    bias = inputs["bias"] if "bias" in needs else None
    cycles = s.batch * s.kv_heads * (s.rows + 16) * s.keys * (3 * depth + 2 * value_depth + 16)
    threads = thread_count(cycles // LANES)
    plan, copies = _plan(s, bias, threads)

    # Each gradient has a first axis for its parts.
    parts = {name: empty((1, *inputs[name].shape), v.dtype) for name in "kv" if name in needs}
    if "q" in needs:
        parts["q"] = empty((plan.splits, *q.shape), q.dtype if plan.splits == 1 else np.float32)
    dbias = dbias_parts = ABSENT
    if bias is not None:
        summed = bias.size < s.batch * s.kv_heads * s.rows * s.keys
        sums = zeros((*copies, *bias.shape), np.float32 if summed else bias.dtype)
        parts["bias"] = sums.reshape(-1, *bias.shape)
        dbias = view(sums[0, 0, 0, ...], s.keys)
        dbias_parts = view(sums.reshape(*copies, -1))

    at, scratch = _lay_out(depth, value_depth, s.rows)
    queries = queries_of_blocks(spans, s.keys, plan.block)
    job = _Job(
        scores=s,
        plan=plan,
        at=at,
        queries=view(queries),
        v=view(v),
        output=view(saved.output),
        do=view(saved.do),
        shifts=view(saved.shifts[..., None]),
        norms=view(saved.norms[..., None]),
        dlse=view(saved.dlse[..., None]),
        dq=_end_to_end(parts.get("q")),
        dk=_end_to_end(parts.get("k")),
        dv=_end_to_end(parts.get("v")),
        dbias=dbias,
        dbias_parts=dbias_parts,
    )
    tasks = plan.batch_groups * plan.head_groups * plan.splits
    _differentiate.run(job, tasks=tasks, threads=threads, scratch=scratch)
    return {name: sum_parts(array, inputs[name].dtype) for name, array in parts.items()}


def _end_to_end(parts: Array | None) -> View:
    """View the parts of a gradient as one array, with a longer batch."""
    if parts is None:
        return ABSENT
    count, batch, *rest = parts.shape
    return view(parts.reshape(count * batch, *rest))


@record
class _Plan(NamedTuple):
    """A task is one group of batch items, one group of key heads and one split of the keys."""

    batch_groups: int
    head_groups: int
    splits: int
    block: int


def _plan(s: Scores, bias: Array | None, threads: int) -> tuple[_Plan, tuple[int, int, int]]:
    """Share out the work. Also return how many parts each way gives the bias's gradient."""
    sizes = (0,) * 4 if bias is None else (1,) * (4 - bias.ndim) + bias.shape
    same_batch, same_heads, _, same_keys = (size == 1 for size in sizes)
    batches, heads = 1 if same_batch else s.batch, 1 if same_heads else s.kv_heads
    if same_batch:
        batches = min(s.batch, pieces(heads, threads))
    if same_heads:
        heads = min(s.kv_heads, pieces(batches, threads))
    splits = pieces(batches * heads, threads)
    block = block_size(s.keys, 1 if splits == 1 else 2 * splits)
    splits = min(splits, math.ceil(s.keys / block))
    copies = batches if same_batch else 1, heads if same_heads else 1, splits if same_keys else 1
    return _Plan(batches, heads, splits, block), copies


@record
class _Layout(NamedTuple):
    """A number for each buffer in a task's scratch memory: its size, or where it starts."""

    keys: int
    keys_t: int  # Transposed.
    values_t: int
    queries: int
    do: int
    weights: int
    dscores: int
    slopes: int
    dq: int
    dk: int
    dv: int
    row_terms: int


@functools.lru_cache
def _lay_out(depth: int, value_depth: int, rows: int) -> tuple[_Layout, int]:
    sizes = _Layout(
        keys=KEYS * depth,
        keys_t=depth * STRIDE,
        values_t=value_depth * STRIDE,
        queries=ROWS * depth,
        do=ROWS * value_depth,
        weights=ROWS * STRIDE,
        dscores=ROWS * STRIDE,
        slopes=STRIDE,
        dq=rows * depth,
        dk=KEYS * depth,
        dv=KEYS * value_depth,
        row_terms=rows + LANES,
    )
    *starts, total = offsets(*sizes)
    return _Layout(*starts), total


@record
class _Job(NamedTuple):
    scores: Scores
    plan: _Plan
    at: _Layout
    queries: View  # The range that may see each block of keys.
    v: View
    output: View
    do: View
    shifts: View
    norms: View
    dlse: View
    dq: View
    dk: View
    dv: View
    dbias: View
    dbias_parts: View  # Indexed by a task's three coordinates.


@inline
def _find_row_terms(job: _Job, batch: int, kv_head: int, scratch: Floats) -> None:
    """Find what the softmax's gradient subtracts in each row: `sum(do * output) - dlse`."""
    s, depth = job.scores, padded(job.v.length)
    do, output = matrix(scratch + job.at.do, depth), matrix(scratch + job.at.dv, depth)
    for top in range(0, s.rows, ROWS):
        rows = min(ROWS, s.rows - top)
        pack_queries(do, job.do, s, batch, kv_head, top, rows, 1.0)
        pack_queries(output, job.output, s, batch, kv_head, top, rows, 1.0)
        for i in range(rows):
            head, query = locate(s, kv_head, top + i)
            total = splat(0.0)
            for d in range(0, depth, LANES):
                total = fma(do[i][d], output[i][d], total)
            term = sum_across(total) - float_at(address_of(job.dlse, batch, head, query))
            scratch[job.at.row_terms + top + i] = term  # The next row overwrites all but one lane.


@inline
def _differentiate_row(
    job: _Job,
    weights: Floats,
    dscores: Floats,
    term: float,
    batch: int,
    head: int,
    query: int,
    begin: int,
    width: int,
) -> None:
    """Turn scores into weights after dropout, and their gradients into those of the scores."""
    s, zero = job.scores, splat(0.0)
    shift = float_at(address_of(job.shifts, batch, head, query))
    norm = float_at(address_of(job.norms, batch, head, query))
    if not s.row_keys.storage:
        for j in range(0, width, LANES):
            weight = exp(weights[j] - shift) * norm
            weights[j] = weight
            # A huge hidden value may have overflowed its product, and 0 * inf is NaN.
            dscores[j] = where(weight == 0.0, zero, weight * (dscores[j] - term))
        return
    row_key = splat(float_at(address_of(s.row_keys, batch, head, query)))
    column_keys = row_of(s.column_keys, 0, 0, 0)
    for j in range(0, width, LANES):
        drop = dropped(row_key, read(column_keys, begin + j), s.threshold)
        weight = exp(weights[j] - shift) * norm
        weights[j] = where(drop, zero, weight * s.gain)
        dweight = where(drop, zero, dscores[j] * s.gain)
        dscores[j] = where(weight == 0.0, zero, weight * (dweight - term))


@inline
def _differentiate_block(
    job: _Job,
    batch: int,
    kv_head: int,
    block: int,
    block_end: int,
    first_row: int,
    end_row: int,
    dbias_part: int,
    scratch: Floats,
) -> None:
    """Add what one block of keys gives to `dq`, `dk` and `dv` in scratch, and to `dbias`."""
    s, at = job.scores, job.at
    depth, value_depth = padded(s.q.length), padded(job.v.length)
    queries, dq = matrix(scratch + at.queries, depth), matrix(scratch + at.dq, depth)
    keys, dk = matrix(scratch + at.keys, depth), matrix(scratch + at.dk, depth)
    do, dv = matrix(scratch + at.do, value_depth), matrix(scratch + at.dv, value_depth)
    keys_t, values_t = matrix(scratch + at.keys_t, STRIDE), matrix(scratch + at.values_t, STRIDE)
    weights, dscores = matrix(scratch + at.weights, STRIDE), matrix(scratch + at.dscores, STRIDE)
    slopes = scratch + at.slopes

    pack_transposed(keys_t, queries, s.k, batch, kv_head, block, block_end)
    pack_transposed(values_t, do, job.v, batch, kv_head, block, block_end)
    pack_keys(keys, s.k, batch, kv_head, block, block_end)
    for top in range(first_row // ROWS * ROWS, end_row, ROWS):
        rows = min(ROWS, s.rows - top)
        begin = first_seen(s, batch, kv_head, top, rows, block, block_end)
        if begin == block_end:
            continue
        seen = last_seen(s, batch, kv_head, top, rows, begin, block_end) - begin
        width, skip = padded(seen), begin - block

        pack_queries(queries, s.q, s, batch, kv_head, top, rows, s.scale)
        pack_queries(do, job.do, s, batch, kv_head, top, rows, 1.0)
        multiply(weights, queries, corner(keys_t, 0, skip), rows, s.q.length, width, False)
        multiply(dscores, do, corner(values_t, 0, skip), rows, job.v.length, width, False)
        for i in range(rows):
            head, query = locate(s, kv_head, top + i)
            row, drow, term = weights[i], dscores[i], first(scratch[at.row_terms + top + i])
            finish_scores(row, slopes, s, batch, head, query, begin, width)
            _differentiate_row(job, row, drow, term, batch, head, query, begin, width)
            if job.dbias.storage:
                upcoming = moved(row_of(job.dbias, batch, head, query + AHEAD), dbias_part)
                for j in range(begin, begin + width, LANES):
                    prefetch_far(upcoming, j)
                add_to_row(job.dbias, dbias_part, batch, head, query, drow, begin, begin + width)
            if s.softcap:
                for j in range(0, width, LANES):  # A hidden key's slope may be NaN.
                    drow[j] = where(drow[j] == 0.0, drow[j], drow[j] * slopes[j])

        if job.dv.storage:
            multiply(corner(dv, skip, 0), transposed(weights), do, seen, rows, value_depth, True)
        if job.dk.storage:  # The packed queries already carry the scale.
            multiply(corner(dk, skip, 0), transposed(dscores), queries, seen, rows, depth, True)
        if job.dq.storage:
            multiply(corner(dq, top, 0), dscores, corner(keys, skip, 0), rows, seen, depth, True)


@inline
def _differentiate_head(
    job: _Job, batch: int, kv_head: int, split: int, dbias_part: int, scratch: Floats
) -> None:
    s, plan = job.scores, job.plan
    dq, dk, dv = scratch + job.at.dq, scratch + job.at.dk, scratch + job.at.dv
    depth, value_depth = padded(s.q.length), padded(job.v.length)
    _find_row_terms(job, batch, kv_head, scratch)
    fill(dq, s.rows * depth, 0.0)
    for number in range((s.keys + plan.block - 1) // plan.block):
        # Dealing the blocks out there and back gives each split an equal share of a triangle.
        turn = number % (2 * plan.splits)
        if min(turn, 2 * plan.splits - 1 - turn) != split:
            continue
        block = number * plan.block
        count = min(plan.block, s.keys - block)
        fill(dk, count * depth, 0.0)
        fill(dv, count * value_depth, 0.0)
        address = address_of(job.queries, batch, 0, number)
        top, end = integer_at(address) * s.group, integer_at(address + job.queries.step) * s.group
        reach = last_seen(s, batch, kv_head, top, end - top, block, block + count)
        if reach > block:
            _differentiate_block(job, batch, kv_head, block, reach, top, end, dbias_part, scratch)
        for j in range(count):
            write_row(job.dk, batch, kv_head, block + j, dk + j * depth, 1.0)
            write_row(job.dv, batch, kv_head, block + j, dv + j * value_depth, 1.0)
    for row in range(s.rows):
        head, query = locate(s, kv_head, row)
        write_row(job.dq, split * s.batch + batch, head, query, dq + row * depth, s.scale)


@Tasks
def _differentiate(job: _Job, task: int, scratch: Floats) -> None:
    s, plan = job.scores, job.plan
    group, split = task // plan.splits, task % plan.splits
    b, h = group // plan.head_groups, group % plan.head_groups
    dbias_part = address_of(job.dbias_parts, b, h, split) - job.dbias.address
    first_batch, end_batch = share(s.batch, b, plan.batch_groups)
    first_head, end_head = share(s.kv_heads, h, plan.head_groups)
    for kv_head in range(first_head, end_head):
        for batch in range(first_batch, end_batch):
            _differentiate_head(job, batch, kv_head, split, dbias_part, scratch)
