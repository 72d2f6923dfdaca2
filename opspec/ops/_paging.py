"""Attention on a paged cache, as `paged_attention` and `latent_attention` share it.

The packed queries are cut into tiles of one height, each within one sequence. A tile gathers its
sequence's keys once, and is one batch item of `attention`. The height is the mean number of
queries, so there are at most two tiles a sequence, and no size depends on a value in a graph.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from opspec._adapters.symbolic_sizes import at_least, at_most, some
from opspec._base.formats import FP8_FORMATS, wide_dtype
from opspec._contracts import Array, ArrayInfo, Call, Namespace, check
from opspec.ops.attention import attention

_UNLIMITED = 2**40  # A side of a window that no cache reaches, and no sum of positions overflows.


class _Tiles(NamedTuple):
    owners: Array  # (tiles,): the sequence. A spare tile's is past the last.
    from_end: Array  # (tiles,): how many of its queries are in this tile or a later one.
    rows: Array  # (tiles, height): in q. A last tile is padded with any rows.
    places: Array  # (tokens,): each token's place among all the tiles' rows.


def _at(xp: Namespace, x: Array, indices: Array) -> Array:
    """`x[indices]` for a vector of indices, which may be out of range."""
    return xp.take(x, xp.clip(indices, 0, xp.shape(x)[0] - 1), axis=0)


def _runs_of(xp: Namespace, ends: Array, places: Array) -> Array:
    """For each of `places`, which count from 0, how many of the `ends` are at or before it."""
    ranks = xp.argsort(xp.argsort(xp.concat([ends, places])))
    return _at(xp, ranks, places + xp.shape(ends)[0]) - places


def _tiles(xp: Namespace, q: Array, query_starts: Array | None) -> _Tiles:
    arange = partial(xp.arange, dtype=xp.int64, device=q.device)
    tokens = xp.shape(q)[0]
    token = arange(tokens)
    if query_starts is None:
        return _Tiles(token, xp.ones_like(token), token[:, None], token)
    batch = xp.shape(query_starts)[0] - 1
    bounds = xp.clip(xp.astype(query_starts, xp.int64), 0, tokens)
    starts, ends = (_at(xp, bounds, arange(batch) + step) for step in (0, 1))
    height = at_least((tokens + batch - 1) // at_least(batch, 1), 1)
    counts = (xp.clip(ends - starts, 0, None) + (height - 1)) // height
    tile_ends = xp.cumulative_sum(counts)
    # From a query's row in q to its place in the tiles.
    shifts = (tile_ends - counts) * height - starts

    tile = arange(xp.largest(tile_ends, (tokens + batch * (height - 1)) // height))
    owners = _runs_of(xp, tile_ends, tile)
    first_rows = tile * height - _at(xp, shifts, owners)
    rows = first_rows[:, None] + arange(height)
    places = token + _at(xp, shifts, _runs_of(xp, ends, token))
    return _Tiles(owners, _at(xp, ends, owners) - first_rows, rows, places)


class Paging:
    """Which slots of the cache each query of one call sees."""

    def __init__(
        self,
        xp: Namespace,
        q: Array,
        page_size: int,
        page_table: Array,
        key_lengths: Array,
        query_starts: Array | None,
        causal: bool,
        window: tuple[int, int] | None = None,
    ) -> None:
        self.xp, self.q = xp, q
        self.tiles = tiles = _tiles(xp, q, query_starts)
        arange = partial(xp.arange, dtype=xp.int64, device=q.device)
        (batch, width), (count, height) = xp.shape(page_table), xp.shape(tiles.rows)
        left, right = (min(side, _UNLIMITED) for side in window or (_UNLIMITED, _UNLIMITED))
        right = 0 if causal else right

        lengths = xp.clip(xp.astype(key_lengths, xp.int64), 0, width * page_size)
        lengths = _at(xp, lengths, tiles.owners)[:, None]
        first = lengths - tiles.from_end[:, None]
        low, high = xp.clip(first - left, 0, None), xp.minimum(first + (height + right), lengths)

        # Only the pages from `low` to `high` are gathered, however wide the table is.
        first_page = low // page_size
        most = width
        if window is not None:
            most = at_most(width, (left + height + right + page_size - 2) // page_size + 1)
        span = xp.largest((high + (page_size - 1)) // page_size - first_page, most)
        entries = tiles.owners[:, None] * width + first_page + arange(span)
        table = xp.reshape(xp.astype(page_table, xp.int64), (batch * width,))
        self.pages = _at(xp, table, xp.reshape(entries, (count * span,)))

        key = first_page * page_size + arange(span * page_size)
        self.is_read = (low <= key) & (key < high)
        position = (first + arange(height))[:, None, :, None]
        key, is_read = key[:, None, None, :], self.is_read[:, None, None, :]
        self.visible = is_read & (position - left <= key) & (key <= position + right)

    def read(self, pool: Array, scale: float | Array = 1.0) -> Array:
        """Each tile's keys or values, as (tiles, kv_heads, keys, width), with zeros for padding."""
        xp, (count, keys) = self.xp, self.xp.shape(self.is_read)
        pages, _, *heads, width = xp.shape(pool)
        found = xp.rows(pool, xp.clip(self.pages, 0, pages - 1), self.q)
        found = xp.reshape(found, (count, keys, heads[0] if heads else 1, width))
        found = xp.where(self.is_read[:, :, None, None], found, 0.0)
        if not (isinstance(scale, int | float) and scale == 1):
            found = found * scale
        return xp.permute_dims(xp.stored(found), (0, 2, 1, 3))

    def attend(self, k: Array, v: Array, return_lse: bool, **options: Any) -> Any:
        xp, tiles = self.xp, self.tiles
        (count, height), (_, heads, depth) = xp.shape(tiles.rows), xp.shape(self.q)
        q = _at(xp, self.q, xp.reshape(tiles.rows, (count * height,)))
        q = xp.moveaxis(xp.reshape(q, (count, height, heads, depth)), 1, 2)
        output, lse = attention(xp, q, k, v, mask=self.visible, return_lse=True, **options)

        def packed(x: Array) -> Array:
            rows = xp.reshape(xp.moveaxis(x, 1, 2), (count * height, heads, *xp.shape(x)[3:]))
            return _at(xp, rows, tiles.places)

        return (packed(output), packed(lse)) if return_lse else packed(output)


def validate_pool(call: Call, name: str, axes: str) -> tuple[Any, ...]:
    """Returns its shape."""
    dtypes = (call.dtype, "float32", *(format.dtype for format in FP8_FORMATS.values()))
    if (dtype := check.array(call, name).dtype) in ("uint8", "int8"):  # A cast would be wrong.
        problem = (
            f"{name} must have dtype {' or '.join(dict.fromkeys(dtypes))}, got {dtype}. If it "
            "holds the bytes of fp8 codes, view them as their format."
        )
        check.refuse(call, problem, TypeError)
    shape = check.of_dtype(call, name, dtypes, f"pages, page_size, {axes}").shape
    check.require(
        call,
        shape[0] * shape[1] != 0,
        lambda: f"{name} has no slot, with shape {shape}. Give it a page, even if none is used.",
    )
    return shape


def validate_sequences(call: Call, tokens: int) -> None:
    batch, _ = check.integers(call, "page_table", "batch, most_pages").shape
    check.integers(call, "key_lengths")
    check.shape(call, "key_lengths", (batch,), "one length for each row of page_table")
    if call["query_starts"] is None:
        fits, remedy = batch == tokens, "Pass query_starts, unless each sequence has one query"
    else:
        check.integers(call, "query_starts")
        check.shape(call, "query_starts", (batch + 1,), "each sequence's start and then the end")
        fits, remedy = some([batch != 0, tokens == 0]), "Give each query a sequence"
    check.require(
        call, fits, lambda: f"got {tokens} queries for the {batch} rows of page_table. {remedy}."
    )
    check.flag(call, "causal")
    check.flag(call, "return_lse")


def value_rules(q: str, pool: str) -> dict[Any, Callable[..., None]]:
    """For an operator whose queries and first pool have these names."""
    return {
        ("page_table", "key_lengths"): partial(_pages_in_range, pool),
        "query_starts": partial(_starts_in_order, q),
    }


def _pages_in_range(pool: str, call: Call, table: NDArray[Any], lengths: NDArray[Any]) -> None:
    (pages, page_size), width = call[pool].shape[:2], table.shape[1]
    lengths = lengths.astype(np.int64)
    if (stray := np.flatnonzero((lengths < 0) | (lengths > width * page_size))).size:
        check.refuse(
            call,
            f"key_lengths must be from 0 to {width * page_size}, for {width} pages of {page_size} "
            f"slots; got {lengths[stray[0]]} for sequence {stray[0]}. Count keys, and give "
            "page_table a column for each page.",
        )
    firsts = np.arange(0, lengths.max(initial=0), page_size)
    table = table[:, : len(firsts)].astype(np.int64)
    is_stray = (firsts < lengths[:, None]) & ((table < 0) | (table >= pages))
    if is_stray.any():
        row, column = np.argwhere(is_stray)[0]
        check.refuse(
            call,
            f"page_table[{row}, {column}] must be from 0 to {pages - 1}, a page of {pool}; got "
            f"{table[row, column]}. Fill it in, or lower key_lengths[{row}] from {lengths[row]}.",
        )


def _starts_in_order(q: str, call: Call, starts: NDArray[Any]) -> None:
    tokens, starts = call[q].shape[0], starts.astype(np.int64)
    if starts[0] != 0 or starts[-1] != tokens or np.any(starts[1:] < starts[:-1]):
        check.refuse(
            call,
            f"query_starts must go from 0 to {tokens}, the rows of {q}, and never fall; got "
            f"{check.describe(starts.tolist())}. Pass 0 and the running sums of the queries.",
        )


def results(call: Call, q: str, width: int) -> dict[str, ArrayInfo]:
    rows = call[q].shape[:2]
    output = {"output": ArrayInfo((*rows, width), call.dtype)}
    if call["return_lse"]:
        return {**output, "lse": ArrayInfo(rows, wide_dtype(call.dtype))}
    return output
