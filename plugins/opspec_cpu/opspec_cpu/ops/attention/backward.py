"""The backward pass: each tile of weights is rebuilt, used for every gradient, and dropped.

A task owns whole key heads, so it needs no locks. With too few heads for the threads, tasks
also split a head's key blocks, and each sums its own part of the queries' gradient. Heads that
share a bias go to one task, or else add to separate parts of its gradient.

The rows that see a block of keys form a band, which only moves forward. A task holds that band in
a ring, so under a window its scratch memory does not grow with the length. If the band is narrow,
each split is a run of blocks and a run of rows, and the queries' gradient needs no parts.
"""

import functools
import math
from collections.abc import Collection
from typing import NamedTuple

import numpy as np

from opspec_cpu.arrays import Array, empty, zeros
from opspec_cpu.host import Host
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
    range_at,
)
from opspec_cpu.ops.attention.visibility import equal_runs, queries_of_blocks
from opspec_cpu.simd.compiler import inline
from opspec_cpu.simd.copies import add_to_row, write_row
from opspec_cpu.simd.dropout import dropped
from opspec_cpu.simd.functions import exp
from opspec_cpu.simd.launch import Tasks
from opspec_cpu.simd.matrix import corner, matrix, multiply, transposed
from opspec_cpu.simd.memory import float_at
from opspec_cpu.simd.parts import sum_parts
from opspec_cpu.simd.record import record
from opspec_cpu.simd.storage import (
    Given,
    address_of,
    moved,
    prefetch_far,
    read,
    row_of,
    view,
)
from opspec_cpu.simd.target import LANES
from opspec_cpu.simd.threads import offsets, pieces, subrange, thread_count
from opspec_cpu.simd.vector import Floats, fill, first, fma, pad, padded, splat, sum_across, where

_TERMS = ROWS + LANES  # A tile's row terms. Each is stored as a vector, so the last needs room.


class Saved(NamedTuple):
    """What the forward pass gave, and the cotangents. A weight is `exp(score - shift) * norm`."""

    output: Array
    do: Array
    shifts: Array
    norms: Array
    dlse: Array


def run(
    host: Host, s: Scores, inputs: dict[str, Array], saved: Saved, needs: Collection[str]
) -> dict[str, Array]:
    """Return the gradients of the `inputs` that `needs` names."""
    q, v = inputs["q"], inputs["v"]
    depth, value_depth = pad(q.shape[3]), pad(v.shape[3])
    bias = inputs["bias"] if "bias" in needs else None
    cycles = s.batch * s.kv_heads * (s.rows + 16) * s.keys * (3 * depth + 2 * value_depth + 16)
    threads = thread_count(cycles // LANES, host.threads)
    plan, copies = _plan(s, bias, threads)
    queries = queries_of_blocks(s.spans, s.keys, plan.block)
    ring = _widest_band(queries, s.group)
    # Runs repeat some work where they meet, which must be a small fraction of each.
    is_narrow = plan.splits > 1 and 2 * plan.splits * ring * ROWS <= s.rows
    runs = equal_runs(queries, plan.splits) if is_narrow else None

    # Each gradient has a first axis for its parts.
    parts = {name: empty((1, *inputs[name].shape), v.dtype) for name in "kv" if name in needs}
    if "q" in needs:
        count = 1 if is_narrow else plan.splits
        parts["q"] = empty((count, *q.shape), q.dtype if count == 1 else np.float32)
    dbias = dbias_parts = None
    if bias is not None:
        summed = bias.size < s.batch * s.kv_heads * s.rows * s.keys
        sums = zeros((*copies, *bias.shape), np.float32 if summed else bias.dtype)
        parts["bias"] = sums.reshape(-1, *bias.shape)
        dbias = view(sums[0, 0, 0, ...], s.keys)
        dbias_parts = sums.reshape(*copies, -1)

    at, scratch = _scratch_layout(depth, value_depth, ring)
    job = _Job(
        scores=s,
        plan=plan,
        at=at,
        ring=ring,
        queries=queries,
        runs=runs,
        v=v,
        output=saved.output,
        do=saved.do,
        shifts=saved.shifts[..., None],
        norms=saved.norms[..., None],
        dlse=saved.dlse[..., None],
        dq=_concatenated(parts.get("q")),
        dk=_concatenated(parts.get("k")),
        dv=_concatenated(parts.get("v")),
        dbias=dbias,
        dbias_parts=dbias_parts,
    )
    tasks = plan.batch_groups * plan.head_groups * plan.splits
    _differentiate.run(job, tasks=tasks, threads=threads, scratch=scratch)
    return {name: sum_parts(host, inputs[name], array) for name, array in parts.items()}


def _widest_band(queries: Array, group: int) -> int:
    """Return the most tiles of rows that see one block of keys."""
    if queries.size == 2:  # Short calls have one block, and would feel the cost of NumPy's calls.
        return math.ceil(queries.item(1) * group / ROWS)
    rows = queries * group
    return int((-(-rows[..., 1] // ROWS) - rows[..., 0] // ROWS).max(initial=1))


def _concatenated(parts: Array | None) -> Array | None:
    """View the parts of a gradient as one array, with a longer batch."""
    if parts is None:
        return None
    count, batch, *rest = parts.shape
    return parts.reshape(count * batch, *rest)


@record
class _Plan(NamedTuple):
    """A task is one group of batch items, one group of key heads and one split of the keys."""

    batch_groups: int
    head_groups: int
    splits: int
    block: int


def _plan(s: Scores, bias: Array | None, threads: int) -> tuple[_Plan, tuple[int, int, int]]:
    """Return the tasks, and the copies of `dbias` needed along the batch, heads and splits."""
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
def _scratch_layout(depth: int, value_depth: int, ring: int) -> tuple[_Layout, int]:
    sizes = _Layout(
        keys=KEYS * depth,
        keys_t=depth * STRIDE,
        values_t=value_depth * STRIDE,
        queries=ROWS * depth,
        do=ROWS * value_depth,
        weights=ROWS * STRIDE,
        dscores=ROWS * STRIDE,
        slopes=STRIDE,
        dq=ring * ROWS * depth,
        dk=KEYS * depth,
        dv=KEYS * value_depth,
        row_terms=ring * _TERMS,
    )
    *starts, total = offsets(*sizes)
    return _Layout(*starts), total


@record
class _Job(NamedTuple):
    scores: Scores
    plan: _Plan
    at: _Layout
    ring: int  # How many tiles of `dq` and of row terms a task holds.
    queries: Given  # The range that may see each block of keys.
    runs: Given  # Each split's range of blocks. If absent, they are assigned in zigzag order.
    v: Given
    output: Given
    do: Given
    shifts: Given
    norms: Given
    dlse: Given
    dq: Given
    dk: Given
    dv: Given
    dbias: Given
    dbias_parts: Given  # Indexed by a task's three coordinates.


@inline
def _in_ring(job: _Job, top: int, scratch: Floats) -> tuple[Floats, Floats]:
    """Return where the `dq` and the row terms of the tile at `top` lie."""
    slot = top // ROWS % job.ring
    dq = scratch + job.at.dq + slot * ROWS * padded(job.scores.q.length)
    return dq, scratch + job.at.row_terms + slot * _TERMS


@inline
def _open_tile(job: _Job, batch: int, kv_head: int, top: int, scratch: Floats) -> None:
    """Zero a tile's `dq`, and compute each row's term `sum(do * output) - dlse`."""
    s, depth = job.scores, padded(job.v.length)
    do, output = matrix(scratch + job.at.do, depth), matrix(scratch + job.at.dv, depth)
    dq, terms = _in_ring(job, top, scratch)
    rows = min(ROWS, s.rows - top)
    fill(dq, rows * padded(s.q.length), 0.0)
    pack_queries(do, job.do, s, batch, kv_head, top, rows, 1.0)
    pack_queries(output, job.output, s, batch, kv_head, top, rows, 1.0)
    for i in range(rows):
        head, query = locate(s, kv_head, top + i)
        total = splat(0.0)
        for d in range(0, depth, LANES):
            total = fma(do[i][d], output[i][d], total)
        term = sum_across(total) - float_at(address_of(job.dlse, batch, head, query))
        terms[i] = term  # The next row overwrites all but one lane.


@inline
def _close_tile(job: _Job, dq_batch: int, kv_head: int, top: int, scratch: Floats) -> None:
    s = job.scores
    dq = matrix(_in_ring(job, top, scratch)[0], padded(s.q.length))
    for i in range(min(ROWS, s.rows - top)):
        head, query = locate(s, kv_head, top + i)
        write_row(job.dq, dq_batch, head, query, dq[i], s.scale)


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
    is_own: bool,
    dbias_part: int,
    scratch: Floats,
) -> None:
    """Add what a block of keys gives to `dq` and, if it `is_own`, to `dk`, `dv` and `dbias`."""
    s, at = job.scores, job.at
    depth, value_depth = padded(s.q.length), padded(job.v.length)
    queries = matrix(scratch + at.queries, depth)
    keys, dk = matrix(scratch + at.keys, depth), matrix(scratch + at.dk, depth)
    do, dv = matrix(scratch + at.do, value_depth), matrix(scratch + at.dv, value_depth)
    keys_t, values_t = matrix(scratch + at.keys_t, STRIDE), matrix(scratch + at.values_t, STRIDE)
    weights, dscores = matrix(scratch + at.weights, STRIDE), matrix(scratch + at.dscores, STRIDE)
    slopes = scratch + at.slopes

    pack_transposed(keys_t, queries, s.k, s, batch, kv_head, block, block_end)
    pack_transposed(values_t, do, job.v, s, batch, kv_head, block, block_end)
    pack_keys(keys, s.k, s, batch, kv_head, block, block_end)
    for top in range(first_row // ROWS * ROWS, end_row, ROWS):
        rows = min(ROWS, s.rows - top)
        begin = first_seen(s, batch, kv_head, top, rows, block, block_end)
        if begin == block_end:
            continue
        seen = last_seen(s, batch, kv_head, top, rows, begin, block_end) - begin
        width, skip = padded(seen), begin - block
        dq, terms = _in_ring(job, top, scratch)

        pack_queries(queries, s.q, s, batch, kv_head, top, rows, s.scale)
        pack_queries(do, job.do, s, batch, kv_head, top, rows, 1.0)
        multiply(weights, queries, corner(keys_t, 0, skip), rows, s.q.length, width, False)
        multiply(dscores, do, corner(values_t, 0, skip), rows, job.v.length, width, False)
        for i in range(rows):
            head, query = locate(s, kv_head, top + i)
            row, drow, term = weights[i], dscores[i], first(terms[i])
            finish_scores(row, slopes, s, batch, head, query, begin, width)
            _differentiate_row(job, row, drow, term, batch, head, query, begin, width)
            if is_own and job.dbias.storage:
                upcoming = moved(row_of(job.dbias, batch, head, query + AHEAD), dbias_part)
                for j in range(begin, begin + width, LANES):
                    prefetch_far(upcoming, j)
                add_to_row(job.dbias, dbias_part, batch, head, query, drow, begin, begin + width)
            if s.softcap:
                for j in range(0, width, LANES):  # A hidden key's slope may be NaN.
                    drow[j] = where(drow[j] == 0.0, drow[j], drow[j] * slopes[j])

        if is_own and job.dv.storage:
            multiply(corner(dv, skip, 0), transposed(weights), do, seen, rows, value_depth, True)
        if is_own and job.dk.storage:  # The packed queries already carry the scale.
            multiply(corner(dk, skip, 0), transposed(dscores), queries, seen, rows, depth, True)
        if job.dq.storage:
            multiply(matrix(dq, depth), dscores, corner(keys, skip, 0), rows, seen, depth, True)


@inline
def _first_row_of_run(job: _Job, batch: int, number: int, blocks: int) -> int:
    """Return the first row of the run that starts at block `number`. No earlier row sees it."""
    if number == 0:
        return 0
    if number == blocks:
        return job.scores.rows
    return range_at(job.queries, batch, 0, number)[0] * job.scores.group // ROWS * ROWS


@inline
def _differentiate_head(
    job: _Job, batch: int, kv_head: int, split: int, dbias_part: int, scratch: Floats
) -> None:
    s, plan = job.scores, job.plan
    dk, dv = scratch + job.at.dk, scratch + job.at.dv
    depth, value_depth = padded(s.q.length), padded(job.v.length)
    blocks, held = (s.keys + plan.block - 1) // plan.block, job.ring * ROWS
    first_block, end_block, dq_batch = 0, blocks, split * s.batch + batch
    if job.runs.storage:
        first_block, end_block = range_at(job.runs, batch, 0, split)
        dq_batch = batch
    first_row = _first_row_of_run(job, batch, first_block, blocks)
    end_row = _first_row_of_run(job, batch, end_block, blocks)
    if first_block == end_block:
        return

    opened = first_row
    for number in range(end_block):
        # Assigning blocks in zigzag order gives the splits equal work under a causal mask.
        turn = number % (2 * plan.splits)
        if not job.runs.storage and min(turn, 2 * plan.splits - 1 - turn) != split:
            continue
        top, end = range_at(job.queries, batch, 0, number)
        top, end, is_own = top * s.group, end * s.group, number >= first_block
        if not is_own:  # An earlier run's block, which this run's first rows may see.
            top, end = max(top, first_row), min(end, end_row)
            if top >= end or not job.dq.storage:
                continue
        while opened < end:
            if first_row <= opened - held < end_row:
                _close_tile(job, dq_batch, kv_head, opened - held, scratch)
            _open_tile(job, batch, kv_head, opened, scratch)
            opened += ROWS
        block = number * plan.block
        count = min(plan.block, s.keys - block)
        fill(dk, count * depth, 0.0)
        fill(dv, count * value_depth, 0.0)
        reach = last_seen(s, batch, kv_head, top, end - top, block, block + count)
        if reach > block:
            _differentiate_block(
                job, batch, kv_head, block, reach, top, end, is_own, dbias_part, scratch
            )
        for j in range(count if is_own else 0):
            write_row(job.dk, batch, kv_head, block + j, dk + j * depth, 1.0)
            write_row(job.dv, batch, kv_head, block + j, dv + j * value_depth, 1.0)
    for top in range(max(first_row, opened - held), end_row, ROWS):
        if top >= opened:  # No block reached it.
            fill(_in_ring(job, top, scratch)[0], ROWS * depth, 0.0)
        _close_tile(job, dq_batch, kv_head, top, scratch)


@Tasks
def _differentiate(job: _Job, task: int, scratch: Floats) -> None:
    s, plan = job.scores, job.plan
    group, split = task // plan.splits, task % plan.splits
    b, h = group // plan.head_groups, group % plan.head_groups
    dbias_part = address_of(job.dbias_parts, b, h, split) - job.dbias.address
    first_batch, end_batch = subrange(s.batch, b, plan.batch_groups)
    first_head, end_head = subrange(s.kv_heads, h, plan.head_groups)
    for kv_head in range(first_head, end_head):
        for batch in range(first_batch, end_batch):
            _differentiate_head(job, batch, kv_head, split, dbias_part, scratch)
