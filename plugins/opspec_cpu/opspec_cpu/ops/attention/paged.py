"""Attention on a paged cache. The flash kernel finds each key's row through the page table."""

import numpy as np

from opspec_cpu.arrays import Array, empty
from opspec_cpu.host import Host
from opspec_cpu.ops.attention import forward
from opspec_cpu.ops.attention.scores import Scores
from opspec_cpu.ops.attention.visibility import Window, key_spans


def paged_attention(
    host: Host,
    q: Array,
    k_pages: Array,
    v_pages: Array,
    page_table: Array,
    key_lengths: Array,
    *,
    query_starts: Array | None,
    causal: bool,
    scale: float | None,
    window: Window | None,
    softcap: float | None,
    sinks: Array | None,
    k_scale: float | Array,
    v_scale: float | Array,
    return_lse: bool,
) -> Array | tuple[Array, Array]:
    (tokens, heads, depth), (pages, page_size, kv_heads, value_depth) = q.shape, v_pages.shape
    output, lse = empty((tokens, heads, value_depth), q.dtype), empty((tokens, heads), np.float32)
    # In a graph nothing has checked these, and they must lead to no read outside an array.
    lengths = np.minimum(
        np.maximum(key_lengths.astype(np.int64), 0), page_table.shape[1] * page_size
    )
    table = page_table[:, : -(-int(lengths.max(initial=0)) // page_size)].astype(np.int64)
    table = np.minimum(np.maximum(table, 0), pages - 1)
    k, v = k_pages.swapaxes(1, 2), v_pages.swapaxes(1, 2)
    scale = (max(depth, 1) ** -0.5 if scale is None else scale) * float(k_scale)

    def attend(items: Array | slice, q: Array, output: Array, lse: Array) -> None:
        """The arrays have the axes (sequences, heads, queries, ...)."""
        batch, queries, keys = len(q), q.shape[2], int(lengths[items].max(initial=0))
        spans = key_spans(queries, keys, causal, window, lengths[items], at_the_end=True)
        sizes = batch, kv_heads, heads // kv_heads, heads // kv_heads * queries, keys
        rules = {"spans": spans, "pages": table[items], "sinks": sinks, "gain": float(v_scale)}
        s = Scores(*sizes, q, k, scale, softcap or 0.0, **rules)
        forward.run(host, s, v, output, lse if return_lse else None)

    if query_starts is None:
        attend(slice(None), q[:, :, None], output[:, :, None], lse[:, :, None])
        return (output, lse) if return_lse else output
    starts = np.maximum.accumulate(query_starts.astype(np.int64).clip(0, tokens))
    counts = np.diff(starts)
    for count in np.unique(counts[counts > 0]):  # Sequences with as many queries share a launch.
        items = np.flatnonzero(counts == count)
        rows = starts[items, None] + np.arange(count)
        outputs, lses = (empty((*rows.shape, *x.shape[1:]), x.dtype) for x in (output, lse))
        attend(items, *(x.swapaxes(1, 2) for x in (q[rows], outputs, lses)))
        output[rows], lse[rows] = outputs, lses
    return (output, lse) if return_lse else output
