"""Matrix products and transposes in scratch memory. Strides count floats."""

from collections.abc import Callable

from numba.core import cgutils

from opspec_cpu.simd.compiler import builder, integer, primitive, routine
from opspec_cpu.simd.target import LANES, REGISTERS
from opspec_cpu.simd.vector import Floats, Vector, fma, shuffle, splat

# A tile of the product fills three quarters of the registers. The rest hold operands.
TILE_ROWS = 6
TILE_VECTORS = REGISTERS // 8


def _emit_tile(
    rows: int,
    vectors: int,
    c_row: Callable[[int], Floats],
    a_at: Callable[[int, int], Floats],
    b_row: Callable[[int], Floats],
    inner: int,
    accumulate: bool,
) -> None:
    llvm = builder()
    sums = {
        (i, j): cgutils.alloca_once_value(llvm, splat(0.0).llvm)
        for i in range(rows)
        for j in range(0, vectors * LANES, LANES)
    }
    with cgutils.for_range(llvm, inner) as loop:
        right = {j: b_row(loop.index)[j] for j in range(0, vectors * LANES, LANES)}
        for i in range(rows):
            left = splat(llvm.load(a_at(i, loop.index).llvm))
            for j, vector in right.items():
                llvm.store(fma(left, vector, Vector(llvm.load(sums[i, j]))).llvm, sums[i, j])
    # Adding the old value last makes a long sum a sum of blocks, which rounds less.
    with llvm.if_then(accumulate):
        for (i, j), slot in sums.items():
            llvm.store((Vector(llvm.load(slot)) + c_row(i)[j]).llvm, slot)
    for (i, j), slot in sums.items():
        c_row(i)[j] = Vector(llvm.load(slot))


@primitive
def _tile(
    rows: int,
    vectors: int,
    c: Floats,
    c_stride: int,
    a: Floats,
    a_stride: int,
    a_step: int,
    b: Floats,
    b_stride: int,
    inner: int,
    accumulate: bool,
) -> None:
    """Multiply one tile in registers, with unrolled code for each shape that it may have."""
    llvm = builder()

    def times(index: int, stride: int) -> int:
        offset: int = llvm.mul(integer(index), stride)
        return offset

    for height in (TILE_ROWS, 2, 1):
        for width in range(1, TILE_VECTORS + 1):
            same_height = llvm.icmp_signed("==", rows, integer(height))
            same_width = llvm.icmp_signed("==", vectors, integer(width))
            with llvm.if_then(llvm.and_(same_height, same_width)):
                _emit_tile(
                    height,
                    width,
                    lambda i: c + times(i, c_stride),
                    lambda i, k: a + times(i, a_stride) + times(k, a_step),
                    lambda k: b + times(k, b_stride),
                    inner,
                    accumulate,
                )


@routine
def multiply(
    c: Floats,
    c_stride: int,
    a: Floats,
    a_stride: int,
    a_step: int,
    b: Floats,
    b_stride: int,
    rows: int,
    inner: int,
    columns: int,
    accumulate: bool,
) -> None:
    """Set `c` to `a @ b`, or add that to it. `columns` is a whole number of vectors.

    `a[i, k]` lies at `i * a_stride + k * a_step`, so a transposed `a` costs nothing.
    An element's bits do not depend on the tile that it falls in.
    """
    j = 0
    while j < columns:
        vectors = (columns - j) // LANES
        if vectors > TILE_VECTORS:  # Two middling tiles beat a full one and a sliver.
            vectors = min(TILE_VECTORS, (vectors + 1) // 2)
        i = 0
        while i < rows:
            height = TILE_ROWS if rows - i >= TILE_ROWS else min(rows - i, 2)
            tile, left = c + (i * c_stride + j), a + i * a_stride
            _tile(
                height, vectors, tile, c_stride, left, a_stride, a_step, b + j, b_stride, inner,
                accumulate,
            )  # fmt: skip
            i += height
        j += vectors * LANES


@primitive
def transpose_square(target: Floats, target_stride: int, source: Floats, stride: int) -> None:
    """Transpose `LANES` by `LANES` floats."""
    rows = [source[builder().mul(integer(i), stride)].llvm for i in range(LANES)]
    for bit in (1 << power for power in range(LANES.bit_length() - 1)):
        # Swap one bit of the row number with the same bit of the lane number.
        upper = [LANES + j - bit if j & bit else j for j in range(LANES)]
        lower = [LANES + j if j & bit else j + bit for j in range(LANES)]
        rows = [
            shuffle(rows[i & ~bit], rows[i | bit], lower if i & bit else upper)
            for i in range(LANES)
        ]
    for i, row in enumerate(rows):
        target[builder().mul(integer(i), target_stride)] = Vector(row)
