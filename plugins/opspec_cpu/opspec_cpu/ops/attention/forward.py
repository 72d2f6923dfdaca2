"""The forward pass: a running softmax over blocks of keys, which never holds a whole row.

A task is a chunk of the rows of one key head. It packs each block of keys and values once,
and takes every tile of its rows through that block. With too few rows and heads for the
threads, tasks also split the keys.
"""

import math
from typing import NamedTuple

import numpy as np

from opspec_cpu.arrays import Array, empty
from opspec_cpu.host import Host, Tensor
from opspec_cpu.ops.attention.decoding import FEW_ROWS, add_values, multiply_keys
from opspec_cpu.ops.attention.packing import pack_keys, pack_queries, pack_transposed
from opspec_cpu.ops.attention.scores import (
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
from opspec_cpu.simd.compiler import inline
from opspec_cpu.simd.copies import write_row
from opspec_cpu.simd.dropout import dropped
from opspec_cpu.simd.functions import exp, reciprocal_or_zero, shift_for
from opspec_cpu.simd.grid import ceil_quotient
from opspec_cpu.simd.launch import planned
from opspec_cpu.simd.matrix import TILE_ROWS, corner, matrix, multiply
from opspec_cpu.simd.memory import float_at, set_float_at
from opspec_cpu.simd.record import record
from opspec_cpu.simd.storage import View, address_of, read, read_one, row_of
from opspec_cpu.simd.target import LANES
from opspec_cpu.simd.threads import pieces, set_plan, subrange, threads_for, whole_lines
from opspec_cpu.simd.vector import (
    Floats,
    fill,
    first,
    first_lanes,
    fma,
    larger,
    max_across,
    padded,
    splat,
    sum_across,
    where,
)

_CHUNK = 1024  # Rows: enough to amortise packing, while their sums still fit in cache.
_SPLIT = 2048  # The fewest keys in a split, to amortise merging the splits.
# A row's state is a vector of its running peak, and one of partial totals.
_PEAK, _TOTAL, _SUMS = 0, LANES, 2 * LANES


def run(host: Host, s: Scores, v: Tensor, output: Tensor, lse: Array | None = None) -> None:
    """Fill `output`, and `lse` if it is given."""
    decoding = s.rows <= FEW_ROWS
    if lse is None and s.keys < 2 * _SPLIT:
        _attend.run(host.threads, s, v, output, None, None, 1, decoding)
        return
    found = _run_in_splits(host, s, v, output, lse is not None, decoding)
    if lse is not None:
        with np.errstate(all="ignore"):
            np.add(found[0], np.log(found[1]), out=lse)


def normalisers(host: Host, s: Scores, v: Array) -> tuple[Array, ...]:
    """Return each row's largest score, and its sum of `exp(score - largest)`.

    The scores have the very bits of the backward pass's, even for a few rows.
    """
    nothing = empty((*s.q.shape[:3], 0), v.dtype)
    return _run_in_splits(host, s, v[..., :0], nothing, True, False)


def _run_in_splits(
    host: Host, s: Scores, v: Tensor, output: Tensor, has_normalisers: bool, decoding: bool
) -> tuple[Array, ...]:
    units, rows, keys, shape = s.batch * s.kv_heads, s.rows, s.keys, output.shape
    splits = min(pieces(units, host.threads), max(keys // _SPLIT, 1)) if rows <= 2 * ROWS else 1

    parts, peaks, totals = output, None, None
    if splits > 1:  # The splits lie end to end, as a longer batch.
        parts = empty((splits * s.batch, *shape[1:]), np.float32)
    if splits > 1 or has_normalisers:
        peaks, totals = np.empty((2, splits * s.batch, *shape[1:3], 1), np.float32)
    _attend.run(host.threads, s, v, parts, peaks, totals, splits, decoding)
    if peaks is None or totals is None:
        return ()
    if splits > 1:
        by_split = (x.reshape(splits, s.batch, *x.shape[1:]) for x in (parts, peaks, totals))
        with np.errstate(all="ignore"):
            host.to_numpy(output)[...], peaks, totals = _merge(*by_split)
    return peaks[..., 0], totals[..., 0]


def _merge(outputs: Array, peaks: Array, totals: Array) -> tuple[Array, Array, Array]:
    """Combine the results of the key splits, which lie along the first axis."""
    peak = peaks.max(0)
    weights = totals * np.exp(peaks - np.where(peak == -math.inf, 0, peak))
    total = weights.sum(0)
    return (outputs * (weights / np.where(total == 0, 1, total))).sum(0), peak, total


@record
class _Layout(NamedTuple):
    """Where each buffer in a task's scratch memory starts."""

    keys: int
    values: int
    queries: int
    weights: int
    slopes: int
    rows: int  # Each row of the chunk has its state and then its sums,
    row_size: int  # in so many floats.


@record
class _Plan(NamedTuple):
    """A task is one of a key head's chunks of rows, and one split of the keys."""

    chunk: int
    chunks: int
    block: int
    at: _Layout


@record
class _Job(NamedTuple):
    plan: _Plan
    scores: Scores
    v: View
    output: View
    peaks: View
    totals: View
    splits: int
    decoding: bool


@inline
def _chunk_size(rows: int, units: int, threads: int) -> int:
    if units >= threads and rows <= ROWS:  # A second chunk would read all the keys again.
        return max(rows, 1)
    chunks = max(pieces(units, threads), ceil_quotient(rows, _CHUNK))
    # Causal chunks differ in cost, and even out only if each thread gets several.
    if units < 2 * threads and threads > 1 and rows >= 2 * chunks * ROWS:
        chunks *= 2
    return max(ceil_quotient(rows, chunks * TILE_ROWS), 1) * TILE_ROWS


def _plan(job: _Job, frame: int) -> None:
    s, depth, value_depth = job.scores, padded(job.scores.q.length), padded(job.v.length)
    units, cycles = s.batch * s.kv_heads, (depth + value_depth + 16) // LANES
    threads = threads_for(frame, units * (s.rows + 16) * s.keys * cycles)
    chunk = _chunk_size(s.rows, units * job.splits, threads)
    chunks = ceil_quotient(s.rows, chunk)

    values = whole_lines(depth * STRIDE)
    queries = values + whole_lines(KEYS * value_depth)
    weights = queries + whole_lines(ROWS * depth)
    slopes = weights + ROWS * STRIDE
    rows, row_size = slopes + STRIDE, _SUMS + value_depth
    layout = 0, values, queries, weights, slopes, rows, row_size
    plan = (chunk, chunks, block_size(max(s.keys, 1)), *layout)
    set_plan(frame, units * chunks * job.splits, threads, rows + chunk * row_size, plan)


@inline
def _update_row(weights: Floats, width: int, state: Floats, sums: Floats, depth: int) -> None:
    """Turn a row of scores into weights, and bring its running sums to the new peak."""
    peak = state[_PEAK]
    for j in range(0, width, LANES):
        peak = larger(weights[j], peak)  # This skips a NaN, but the total will not.
    peak = max_across(peak)
    shift = shift_for(peak)
    decay = exp(state[_PEAK] - shift)
    total = splat(0.0)
    for j in range(0, width, LANES):
        weight = exp(weights[j] - shift)
        weights[j] = weight
        total += weight
    state[_PEAK], state[_TOTAL] = peak, fma(state[_TOTAL], decay, total)
    for d in range(0, depth, LANES):
        sums[d] = sums[d] * decay


@inline
def _drop(
    weights: Floats, s: Scores, batch: int, head: int, query: int, begin: int, width: int
) -> None:
    """Zero the dropped weights of a row. The gain is applied when the row is written."""
    row_key = splat(float_at(address_of(s.row_keys, batch, head, query)))
    column_keys = row_of(s.column_keys, 0, 0, 0)
    for j in range(0, width, LANES):
        drop = dropped(row_key, read(column_keys, begin + j), s.threshold)
        weights[j] = where(drop, splat(0.0), weights[j])


@planned(_plan)
def _attend(job: _Job, task: int, scratch: Floats) -> None:
    s, plan, at = job.scores, job.plan, job.plan.at
    depth, value_depth = padded(s.q.length), padded(job.v.length)
    queries, keys = matrix(scratch + at.queries, depth), matrix(scratch + at.keys, STRIDE)
    weights, states = matrix(scratch + at.weights, STRIDE), matrix(scratch + at.rows, at.row_size)
    values, sums = matrix(scratch + at.values, value_depth), corner(states, 0, _SUMS)

    piece, split = task // job.splits, task % job.splits
    unit = piece // plan.chunks
    if s.bias.storage and not s.bias.stride0:  # In this order a head's bias stays in cache.
        kv_head, batch = unit // s.batch, unit % s.batch
    else:
        batch, kv_head = unit // s.kv_heads, unit % s.kv_heads
    start = (plan.chunks - 1 - piece % plan.chunks) * plan.chunk  # Longest causal chunk first.
    count = min(plan.chunk, s.rows - start)
    fill(states[0], count * at.row_size, 0.0)
    for i in range(count):
        states[i][_PEAK] = splat(-math.inf)
        if s.sinks.storage and split == 0:  # A sink is a first score, whose value is zero.
            head = locate(s, kv_head, start + i)[0]
            sink = read_one(row_of(s.sinks, 0, 0, 0), head)
            weight = where(first_lanes(1), exp(sink - shift_for(sink)), splat(0.0))
            states[i][_PEAK], states[i][_TOTAL] = sink, weight

    reach = last_seen(s, batch, kv_head, start, count, 0, s.keys)
    block = first_seen(s, batch, kv_head, start, count, 0, reach)
    low, high = subrange(padded(reach - block) // LANES, split, job.splits)
    block, reach = block + low * LANES, min(block + high * LANES, reach)
    while block < reach:
        block_end = min(block + plan.block, reach)
        if not job.decoding:
            pack_transposed(keys, queries, s.k, s, batch, kv_head, block, block_end)
            pack_keys(values, job.v, s, batch, kv_head, block, block_end)
        for tile in range(0, count, ROWS):
            top, rows = start + tile, min(ROWS, count - tile)
            begin = first_seen(s, batch, kv_head, top, rows, block, block_end)
            if begin == block_end:
                continue
            end = last_seen(s, batch, kv_head, top, rows, begin, block_end)
            width, skip = padded(end - begin), begin - block

            pack_queries(queries, s.q, s, batch, kv_head, top, rows, s.scale)
            if job.decoding:
                strip = matrix(scratch + at.keys, depth)
                multiply_keys(weights, queries, rows, strip, s, batch, kv_head, begin, end)
            else:
                multiply(weights, queries, corner(keys, 0, skip), rows, s.q.length, width, False)
            for i in range(rows):
                head, query = locate(s, kv_head, top + i)
                finish_scores(weights[i], scratch + at.slopes, s, batch, head, query, begin, width)
                _update_row(weights[i], width, states[tile + i], sums[tile + i], value_depth)
                if s.row_keys.storage:
                    _drop(weights[i], s, batch, head, query, begin, width)
            if job.decoding:
                add_values(sums, weights, rows, values, job.v, s, batch, kv_head, begin, end)
            else:
                seen = corner(values, skip, 0)
                multiply(corner(sums, tile, 0), weights, seen, rows, width, value_depth, True)
        block = first_seen(s, batch, kv_head, start, count, block_end, reach)

    batch += split * s.batch
    for i in range(count):
        head, query = locate(s, kv_head, start + i)
        total = sum_across(states[i][_TOTAL])
        write_row(
            job.output, batch, head, query, sums[i], first(reciprocal_or_zero(total) * s.gain)
        )
        if job.peaks.storage:
            set_float_at(address_of(job.peaks, batch, head, query), first(states[i][_PEAK]))
            set_float_at(address_of(job.totals, batch, head, query), first(total))
