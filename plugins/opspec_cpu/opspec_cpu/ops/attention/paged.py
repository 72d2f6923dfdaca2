"""Attention on a paged cache. The flash kernel finds each key's row through the page table."""

from typing import NamedTuple

import numpy as np

from opspec_cpu.arrays import Array, empty
from opspec_cpu.host import Host, Tensor
from opspec_cpu.ops.attention import forward
from opspec_cpu.ops.attention.scores import Scores
from opspec_cpu.ops.attention.visibility import Window, reach
from opspec_cpu.simd.grid import ceil_quotient, index_at
from opspec_cpu.simd.launch import Tasks
from opspec_cpu.simd.memory import set_integer_at
from opspec_cpu.simd.record import record
from opspec_cpu.simd.storage import Given
from opspec_cpu.simd.threads import REFUSED, RESULT, frame_of
from opspec_cpu.simd.vector import Floats


def paged_attention(
    host: Host,
    q: Tensor,
    k_pages: Tensor,
    v_pages: Tensor,
    page_table: Tensor,
    key_lengths: Tensor,
    *,
    query_starts: Array | None,
    causal: bool,
    scale: float | None,
    window: Window | None,
    softcap: float | None,
    sinks: Tensor | None,
    k_scale: float | Array,
    v_scale: float | Array,
    return_lse: bool,
) -> Tensor | tuple[Array, Array]:
    (tokens, heads, depth), (pages, page_size, kv_heads, value_depth) = q.shape, v_pages.shape
    page_table, key_lengths = _readable(page_table), _readable(key_lengths)
    scale = (max(depth, 1) ** -0.5 if scale is None else scale) * float(k_scale)

    def attend(q: Tensor, table: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
        """`q` and the results have the axes (sequences, heads, queries, ...)."""
        survey = _Survey(table, lengths, pages, page_size, host.checks_values)
        if (keys := _longest.run(survey, tasks=1, threads=1)) == REFUSED:
            raise ValueError("a page or a length is out of range")
        batch, _, queries, _ = q.shape
        left, right = reach(queries, keys, causal, window)
        s = Scores(
            *(batch, kv_heads, heads // kv_heads, heads // kv_heads * queries, keys),
            *(q, k_pages, scale, softcap or 0.0),
            sinks=sinks,
            begin=keys - queries - left,
            end=keys - queries + right + 1,
            pages=table,
            lengths=lengths,
            gain=float(v_scale),
        )
        output = host.empty(q, (batch, heads, queries, value_depth))
        lse = empty((batch, heads, queries), np.float32) if return_lse else None
        forward.run(host, s, v_pages, output, lse)
        return output, lse

    if query_starts is None:
        output, lse = attend(q[:, :, None], page_table, key_lengths)
        return (output[:, :, 0], lse[:, :, 0]) if return_lse else host.detach(output[:, :, 0])
    output, lse = empty((tokens, heads, value_depth), q.dtype), empty((tokens, heads), np.float32)
    starts = np.maximum.accumulate(query_starts.astype(np.int64).clip(0, tokens))
    counts = np.diff(starts)
    for count in np.unique(counts[counts > 0]):  # Sequences with as many queries share a launch.
        items = np.flatnonzero(counts == count)
        rows = starts[items, None] + np.arange(count)
        outputs, lses = attend(q[rows].swapaxes(1, 2), page_table[items], key_lengths[items])
        output[rows] = outputs.swapaxes(1, 2)
        if return_lse:
            lse[rows] = lses.swapaxes(1, 2)
    return (output, lse) if return_lse else output


def _readable(indices: Tensor) -> Tensor:
    """Another host's already are."""
    is_unusual = isinstance(indices, np.ndarray) and indices.dtype not in (np.int32, np.int64)
    return indices.astype(np.int64) if is_unusual else indices


@record
class _Survey(NamedTuple):
    table: Given
    lengths: Given
    pages: int
    page_size: int
    checks_ranges: bool


@Tasks
def _longest(job: _Survey, task: int, scratch: Floats) -> None:
    """Leave as the launch's result the length of the longest sequence, or `REFUSED`."""
    room = job.table.length * job.page_size
    longest = strays = 0
    for sequence in range(job.lengths.length):
        given = index_at(job.lengths, 0, sequence)
        length = min(max(given, 0), room)
        longest, strays = max(longest, length), strays + (length != given)
        for entry in range(ceil_quotient(length, job.page_size)):
            page = index_at(job.table, sequence, entry)
            strays += page < 0 or page >= job.pages
    set_integer_at(frame_of(job) + RESULT, REFUSED if strays and job.checks_ranges else longest)
