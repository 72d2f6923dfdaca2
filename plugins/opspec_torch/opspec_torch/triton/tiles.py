"""What a program reads and writes. Every offset has 64 bits, and every value is float32."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from opspec_torch.triton.casts import narrowed, widened


class Tile(NamedTuple):
    rows: Any
    columns: Any
    inside: Any


@triton.jit
def span(plan, row_tile, start, end, BLOCK: tl.constexpr):
    """`BLOCK` columns from `start`, as far as they are before `end`."""
    rows = tl.cast(row_tile, plan.INDEX) * plan.ROWS + tl.arange(0, plan.ROWS)[:, None]
    columns = tl.cast(start, tl.int64) + tl.arange(0, BLOCK)[None, :]
    return Tile(rows, columns, (rows < plan.rows) & (columns < end))


@triton.jit
def tile_at(plan, row_tile, block):
    return span(plan, row_tile, tl.cast(block, tl.int64) * plan.BLOCK, plan.width, plan.BLOCK)


@triton.jit
def own_tile(plan):
    """The program's tile, under `Tiling.over_tiles`."""
    return tile_at(plan, tl.program_id(0) // plan.blocks, tl.program_id(0) % plan.blocks)


@triton.jit
def own_rows(plan):
    """One column of the program's rows, under `Tiling.over_rows`."""
    return span(plan, tl.program_id(0), 0, 1, 1)


@triton.jit
def pointers(view, tile):
    """The addresses of the tile's elements in a `tiling.View`."""
    rows, starts = tile.rows, view[0]
    for at in tl.static_range(2, len(view) - 1, 2):  # A stride, then a size.
        starts += (rows % view[at + 1]).to(tl.int64) * view[at]
        rows //= view[at + 1]
    return starts + rows.to(tl.int64) * view[len(view) - 1] + tile.columns * view[1]


@triton.jit
def load(view, tile):
    """The tile's values, with zeros outside."""
    return widened(tl.load(pointers(view, tile), tile.inside, 0))


@triton.jit
def store(view, tile, values):
    tl.store(pointers(view, tile), narrowed(values, view[0].dtype.element_ty), tile.inside)


@triton.jit
def dot(a, b):
    """Each row's inner product, as a column."""
    return tl.sum(a * b, 1, keep_dims=True)
