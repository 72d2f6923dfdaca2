"""Causality, windows, key lengths and segments, as one range of keys for each query."""

import functools

import numpy as np

from opspec_cpu.arrays import Array

Window = tuple[int, int]


def key_spans(
    queries: int, keys: int, causal: bool | str, window: Window | None, key_lengths: Array | None
) -> Array:
    """Return the first key that each query sees and the one after its last.

    The shape is (batch or 1, 1, queries, 2). A span may be empty or reversed.
    """
    rule = causal == "bottom_right", *reach(queries, keys, causal, window)
    if key_lengths is None:
        return _shared_spans(queries, keys, *rule)
    # Every length that matters is exact in float64, whatever the integer type.
    lengths = key_lengths.astype(np.float64).clip(0, keys).astype(np.int64)
    return _spans(queries, lengths[:, None], *rule)


def reach(queries: int, keys: int, causal: bool | str, window: Window | None) -> Window:
    """Return how far a query sees to the left of its position, and to the right."""
    unbounded = queries + keys
    if window is None:
        return unbounded, 0 if causal else unbounded
    return min(int(window[0]), unbounded), 0 if causal else min(int(window[1]), unbounded)


@functools.lru_cache(8)  # Each layer of a model asks for the same ones, in both passes.
def _shared_spans(queries: int, keys: int, at_the_end: bool, left: int, right: int) -> Array:
    return _spans(queries, np.array([[keys]], np.int64), at_the_end, left, right)


def _spans(queries: int, lengths: Array, at_the_end: bool, left: int, right: int) -> Array:
    position = np.arange(queries, dtype=np.int64)
    if at_the_end:
        position = position + (lengths - queries)
    spans = np.empty((len(lengths), 1, queries, 2), np.int64)
    begin, end = spans[:, 0, :, 0], spans[:, 0, :, 1]
    begin[...] = np.maximum(position - left, 0)
    end[...] = np.minimum(position + (right + 1), lengths)
    return spans


def segment_codes(query_ids: Array, key_ids: Array) -> tuple[Array, Array]:
    """Renumber ids of any two integer types as 32-bit codes, equal where the ids are."""
    common = np.result_type(query_ids, key_ids)
    exact = common if common.kind in "iu" else np.dtype(object)  # uint64 beside a signed type.
    ids = np.concatenate([query_ids.astype(exact), key_ids.astype(exact)], axis=1)
    codes = np.unique(ids, return_inverse=True)[1].astype(np.uint32)
    return codes[:, : query_ids.shape[1]], codes[:, query_ids.shape[1] :]


def within_segments(spans: Array, query_codes: Array, key_codes: Array) -> Array:
    """Narrow each span to the first and last key of its query's segment."""
    batch, keys = key_codes.shape
    item = np.arange(batch, dtype=np.int64)[:, None] << 32
    labels = (item + key_codes).ravel()
    order = np.argsort(labels, kind="stable")
    low, high = (
        np.searchsorted(labels[order], item + query_codes, side) for side in ("left", "right")
    )
    begin = order.take(low, mode="clip") % keys
    end = np.where(high > low, order[high - 1] % keys + 1, 0)
    narrowed = np.maximum(spans[:, 0, :, 0], begin), np.minimum(spans[:, 0, :, 1], end)
    return np.stack(narrowed, axis=-1)[:, None]


def queries_of_blocks(spans: Array, keys: int, block: int) -> Array:
    """Return, for each block of keys, a range of queries outside which none sees any of them.

    The shape is (batch or 1, 1, blocks, 2). Neither end of the range ever moves back.
    """
    items, _, queries, _ = spans.shape
    if keys <= block:
        return np.array([[[[0, queries]]]], np.int64)
    # Made monotonic within an item, and then across the items, so that one search serves all.
    item = np.arange(items)[:, None]
    begins, ends = np.moveaxis(spans[:, 0].clip(0, keys), -1, 0) + item * (keys + 1)
    begins, ends = (
        np.minimum.accumulate(begins[:, ::-1], 1)[:, ::-1],
        np.maximum.accumulate(ends, 1),
    )
    starts = np.arange(0, keys, block)
    first = np.searchsorted(ends.ravel(), starts + item * (keys + 1), "right")
    last = np.searchsorted(begins.ravel(), np.minimum(starts + block, keys) + item * (keys + 1))
    return (np.stack([first, last], axis=-1) - item[..., None] * queries)[:, None].astype(np.int64)


def equal_runs(queries: Array, count: int) -> Array:
    """Cut the blocks of `queries_of_blocks` into `count` ranges of about equal work.

    The shape is (batch or 1, 1, count, 2). A range may be empty.
    """
    # A block that no query sees still has its gradients to clear.
    work = np.cumsum((queries[..., 1] - queries[..., 0]).clip(0) + 16, axis=-1)[:, :, None]
    targets = work[..., -1:] * np.arange(count + 1)[:, None] // count
    cuts = (work <= targets).sum(-1, dtype=np.int64)
    return np.stack([cuts[..., :-1], cuts[..., 1:]], axis=-1)
