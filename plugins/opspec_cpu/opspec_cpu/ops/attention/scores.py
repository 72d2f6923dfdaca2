"""One tile of scores, computed alike by the forward and the backward pass.

A tile is up to `ROWS` rows by one block of keys, with the keys on the lanes, as they are in a
mask or bias. The query heads that share a key head are interleaved, so row `r` is query
`r // group` of the group's head `r % group`: they share the packing of the keys, and a tile
still covers a narrow band of a causal mask.
"""

import math
from typing import NamedTuple

from opspec_cpu.simd.compiler import inline, routine, shared
from opspec_cpu.simd.functions import add_mask, tanh
from opspec_cpu.simd.grid import index_at
from opspec_cpu.simd.matrix import TILE_ROWS, TILE_VECTORS
from opspec_cpu.simd.memory import float_at, integer_at
from opspec_cpu.simd.record import record
from opspec_cpu.simd.storage import Given, View, address_of, part, prefetch_far, read, row_of
from opspec_cpu.simd.target import LANES
from opspec_cpu.simd.vector import (
    Floats,
    every,
    first_lanes,
    same_bits,
    splat,
    where,
)

ROWS = 4 * TILE_ROWS
KEYS = 256
STRIDE = KEYS + 16  # Of a tile's rows. A power of two would crowd them into few cache sets.
AHEAD = 4  # How many queries ahead a bias, its gradient or a mask is fetched.


@record
class Scores(NamedTuple):
    """Everything that the attention weights depend on."""

    batch: int
    kv_heads: int
    group: int
    rows: int  # For each key head: `group` times the number of queries.
    keys: int
    q: Given
    k: Given
    scale: float
    softcap: float  # Zero for none.
    bias: Given = None
    mask: Given = None
    sinks: Given = None
    begin: int = 0  # Query `i` sees only the keys from `begin + i` up to `end + i`,
    end: int = 0
    spans: Given = None  # unless this gives such a range for each query.
    pages: Given = None  # A page table. `k` and `v` are then (pages, page_size, kv_heads, depth).
    lengths: Given = None  # Each sequence's keys. Its ranges move back by `keys - length`.
    query_codes: Given = None
    key_codes: Given = None
    row_keys: Given = None
    column_keys: Given = None
    threshold: int = 0
    gain: float = 1.0


@shared
def block_size(keys: int, multiple: int = 1) -> int:
    """Return a size that cuts the keys evenly into a multiple of `multiple` blocks."""
    blocks = math.ceil(keys / (KEYS * multiple)) * multiple
    panel = TILE_VECTORS * LANES
    return math.ceil(keys / (blocks * panel)) * panel


@inline
def locate(s: Scores, kv_head: int, row: int) -> tuple[int, int]:
    """Return the head and the query of a row."""
    if s.group == 1:
        return kv_head, row
    query = row // s.group
    return kv_head * s.group + row - query * s.group, query


@inline
def range_at(ranges: View, i: int, j: int, k: int) -> tuple[int, int]:
    """Return `ranges[i, j, k]`, a pair of int64: where a range begins and ends."""
    address = address_of(ranges, i, j, k)
    return integer_at(address), integer_at(address + ranges.step)


@inline
def _span(s: Scores, batch: int, head: int, query: int) -> tuple[int, int]:
    if s.spans.storage:
        return range_at(s.spans, batch, head, query)
    length = min(max(index_at(s.lengths, 0, batch), 0), s.keys) if s.lengths.storage else s.keys
    position = query - (s.keys - length)
    return max(s.begin + position, 0), min(s.end + position, length)


@routine
def first_seen(
    s: Scores, batch: int, kv_head: int, top: int, rows: int, begin: int, end: int
) -> int:
    """Return the start of the first vector of `begin:end` that any row sees, or else `end`."""
    found = end
    for row in range(top, top + rows):
        head, query = locate(s, kv_head, row)
        low, high = _span(s, batch, head, query)
        j, high = max(low, begin), min(high, found)
        if j >= high:
            continue
        j &= -LANES
        if s.mask.storage:
            mask = part(row_of(s.mask, batch, head, query), 0, s.keys)
            while j < high and every(read(mask, j) == -math.inf):
                j += LANES
        if j < high:
            found = j
        if found == begin:
            break
    return found


@routine
def last_seen(
    s: Scores, batch: int, kv_head: int, top: int, rows: int, begin: int, end: int
) -> int:
    """Return a key in `begin:end` from which on no row sees any, or `begin` if none sees any."""
    found = begin
    for row in range(top + rows - 1, top - 1, -1):
        head, query = locate(s, kv_head, row)
        low, high = _span(s, batch, head, query)
        low, j = max(low, found), min(high, end)
        if s.mask.storage:
            mask = part(row_of(s.mask, batch, head, query), 0, s.keys)
            while j > low:
                start = (j - 1) & -LANES
                lanes = where(first_lanes(j - start), read(mask, start), splat(-math.inf))
                if not every(lanes == -math.inf):
                    break
                j = start
        if j > low:
            found = j
        if found == end:
            break
    return found


@inline
def _add_row(
    scores: Floats,
    array: View,
    s: Scores,
    batch: int,
    head: int,
    query: int,
    begin: int,
    width: int,
) -> None:
    row = part(row_of(array, batch, head, query), 0, s.keys)  # It may broadcast along the keys.
    upcoming = row_of(array, batch, head, query + AHEAD)
    for j in range(0, width, LANES):
        prefetch_far(upcoming, begin + j)
        scores[j] = add_mask(scores[j], read(row, begin + j))


@routine
def finish_scores(
    scores: Floats,
    slopes: Floats,
    s: Scores,
    batch: int,
    head: int,
    query: int,
    begin: int,
    width: int,
) -> None:
    """Cap, bias and mask one row of products, which is for `width` keys from `begin` on.

    `slopes` receives the derivative of the cap, if there is one.
    """
    hidden = splat(-math.inf)
    if s.softcap:
        inverse = 1 / s.softcap
        for j in range(0, width, LANES):
            capped = tanh(scores[j] * inverse)
            scores[j], slopes[j] = capped * s.softcap, splat(1.0) - capped * capped
    if s.bias.storage:
        _add_row(scores, s.bias, s, batch, head, query, begin, width)
    if s.mask.storage:
        _add_row(scores, s.mask, s, batch, head, query, begin, width)
    if s.key_codes.storage:
        code = splat(float_at(address_of(s.query_codes, batch, 0, query)))
        codes = row_of(s.key_codes, batch, 0, 0)
        for j in range(0, width, LANES):
            scores[j] = where(same_bits(read(codes, begin + j), code), scores[j], hidden)

    low, high = _span(s, batch, head, query)
    low, high = low - begin, high - begin
    for j in range(0, min(low, width), LANES):
        scores[j] = where(first_lanes(low - j), hidden, scores[j])
    for j in range(max(high, 0) & -LANES, width, LANES):
        scores[j] = where(first_lanes(high - j), scores[j], hidden)
