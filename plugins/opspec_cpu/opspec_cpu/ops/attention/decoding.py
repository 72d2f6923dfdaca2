"""The forward pass's two products for a few rows, as in decoding.

So few rows would not repay transposing the keys, and the time is that of reading them from memory.
Keys and values are streamed from where they lie, a run at a time. A run in any other layout or
format passes through a strip that stays in the nearest cache.
"""

from opspec_cpu.ops.attention.packing import KEYS_AHEAD, key_row, pack_keys
from opspec_cpu.ops.attention.scores import Scores
from opspec_cpu.simd.compiler import inline, routine
from opspec_cpu.simd.matrix import Matrix, corner, dot_rows, multiply
from opspec_cpu.simd.storage import View, start_of
from opspec_cpu.simd.streams import STRIP_ROWS, STRIP_WIDTH, add_dots, add_strips
from opspec_cpu.simd.target import LANES
from opspec_cpu.simd.vector import fill, padded

FEW_ROWS = 12
_RUN = max(LANES, STRIP_ROWS)  # Keys.


@inline
def _pitch(array: View, s: Scores) -> int:
    """Return the bytes from one key of a run to the next."""
    return array.stride1 if s.pages.storage else array.stride2


@inline
def _run_at(
    array: View, s: Scores, batch: int, kv_head: int, key: int, end: int
) -> tuple[int, int]:
    """Return a run's address, or 0 if it cannot be streamed, and the bytes to a later run."""
    size = array.storage & 7
    is_dense = size > 1 and array.step == size and array.length % STRIP_WIDTH == 0
    is_split = s.pages.storage and key % array.size1 + _RUN > array.size1
    if not is_dense or is_split or key + _RUN > end:
        return 0, 0
    address = start_of(key_row(array, s, batch, kv_head, key))
    return address, start_of(key_row(array, s, batch, kv_head, key + KEYS_AHEAD)) - address


@routine
def multiply_keys(
    scores: Matrix,
    queries: Matrix,
    rows: int,
    strip: Matrix,
    s: Scores,
    batch: int,
    kv_head: int,
    begin: int,
    end: int,
) -> None:
    """Set `scores` to `queries @ k[begin:end].T`."""
    k, pitch = s.k, _pitch(s.k, s)
    for i in range(rows):
        fill(scores[i], end - begin + LANES, 0.0)
    for key in range(begin, end, _RUN):
        address, ahead = _run_at(k, s, batch, kv_head, key, end)
        if address:
            target = corner(scores, 0, key - begin)
            add_dots(target, queries, rows, k.length, _RUN, k.storage, address, pitch, ahead, False)
            continue
        for first in range(key, min(key + _RUN, end), LANES):
            pack_keys(strip, k, s, batch, kv_head, first, min(first + LANES, end))
            for i in range(rows):
                scores[i][first - begin] = dot_rows(strip, queries[i], k.length)


@routine
def add_values(
    sums: Matrix,
    weights: Matrix,
    rows: int,
    strip: Matrix,
    v: View,
    s: Scores,
    batch: int,
    kv_head: int,
    begin: int,
    end: int,
) -> None:
    """Add `weights @ v[begin:end]` to `sums`. The `rows` rows after the strip are spare."""
    depth, subtotals = padded(v.length), corner(strip, _RUN, 0)
    fill(subtotals[0], rows * depth, 0.0)
    for key in range(begin, end, _RUN):
        address, ahead = _run_at(v, s, batch, kv_head, key, end)
        left, count = corner(weights, 0, key - begin), min(_RUN, end - key)
        if address:
            add_strips(
                subtotals,
                left,
                rows,
                count,
                depth,
                v.storage,
                address,
                _pitch(v, s),
                ahead,
                False,
                strip[0],
            )
        else:
            pack_keys(strip, v, s, batch, kv_head, key, key + count)
            multiply(subtotals, left, strip, rows, count, depth, True)
    for i in range(rows):
        for d in range(0, depth, LANES):
            sums[i][d] += subtotals[i][d]
