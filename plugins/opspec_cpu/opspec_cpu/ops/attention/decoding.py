"""The forward pass's two products for a few rows, as in decoding.

So few rows would not repay transposing the keys. Keys and values instead pass through a strip
that stays in the nearest cache, and the time is that of reading them from memory.
"""

from opspec_cpu.ops.attention.packing import pack_keys
from opspec_cpu.simd.compiler import routine
from opspec_cpu.simd.matrix import Matrix, corner, dot_rows, multiply
from opspec_cpu.simd.storage import View
from opspec_cpu.simd.target import LANES
from opspec_cpu.simd.vector import padded

FEW_ROWS = 12
_STRIP = 16  # Of values. A whole number of vectors.


@routine
def multiply_keys(
    scores: Matrix,
    queries: Matrix,
    rows: int,
    strip: Matrix,
    k: View,
    batch: int,
    kv_head: int,
    begin: int,
    end: int,
) -> None:
    """Set `scores` to `queries @ k[begin:end].T`."""
    for key in range(begin, end, LANES):
        pack_keys(strip, k, batch, kv_head, key, min(key + LANES, end))
        for i in range(rows):
            scores[i][key - begin] = dot_rows(strip, queries[i], k.length)


@routine
def add_values(
    sums: Matrix,
    weights: Matrix,
    rows: int,
    strip: Matrix,
    v: View,
    batch: int,
    kv_head: int,
    begin: int,
    end: int,
) -> None:
    """Add `weights @ v[begin:end]` to `sums`. The `rows` rows after the strip are spare."""
    depth, subtotals = padded(v.length), corner(strip, _STRIP, 0)
    for key in range(begin, end, _STRIP):
        count = min(_STRIP, end - key)
        pack_keys(strip, v, batch, kv_head, key, key + count)
        multiply(subtotals, corner(weights, 0, key - begin), strip, rows, count, depth, key > begin)
    for i in range(rows):
        for d in range(0, depth, LANES):
            sums[i][d] += subtotals[i][d]
