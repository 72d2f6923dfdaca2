"""Matrices in scratch memory: products and transposes."""

from llvmlite import ir

from opspec_cpu.private_api import alloca_value, for_range, for_range_slice
from opspec_cpu.simd.compiler import INT64, Value, builder, integer, primitive, routine
from opspec_cpu.simd.target import LANES, REGISTERS
from opspec_cpu.simd.vector import Floats, Vector, expose, fma, shuffle, splat

# A tile of the product fills three quarters of the registers. The rest hold operands.
TILE_ROWS = 6
TILE_VECTORS = REGISTERS // 8

_LANE_BITS = [1 << power for power in range(LANES.bit_length() - 1)]


class Matrix(Value):
    """A pointer, and the floats from one row and from one column to the next. `m[i]` is a row."""

    llvm_type = ir.LiteralStructType([Floats.llvm_type, INT64, INT64])

    def __getitem__(self, i: int) -> Floats:
        return self.pointer_to(i, 0)

    def pointer_to(self, i: int, j: int) -> Floats:
        """Return the address of an element."""
        b, (pointer, stride, step) = builder(), self.fields()
        return Floats(pointer) + b.mul(integer(i), stride) + b.mul(integer(j), step)


expose("getitem", Floats, Matrix, int)


@primitive
def matrix(start: Floats, stride: int) -> Matrix:
    """Return the matrix whose rows are dense, and `stride` floats apart."""
    return Matrix.of(start.llvm, stride, integer(1))


@primitive
def transposed(m: Matrix) -> Matrix:
    """Swap rows and columns, moving nothing."""
    pointer, stride, step = m.fields()
    return Matrix.of(pointer, step, stride)


@primitive
def corner(m: Matrix, i: int, j: int) -> Matrix:
    """Return `m[i:, j:]`."""
    return Matrix.of(m.pointer_to(i, j).llvm, *m.fields()[1:])


@primitive
def _multiply_tile(
    c: Matrix, a: Matrix, b: Matrix, rows: int, inner: int, vectors: int, accumulate: bool
) -> None:
    """Multiply one tile in registers, with unrolled code for each shape that it may have."""
    llvm = builder()
    for height in (TILE_ROWS, 2, 1):
        for width in range(1, TILE_VECTORS + 1):
            same_height = llvm.icmp_signed("==", rows, integer(height))
            same_width = llvm.icmp_signed("==", vectors, integer(width))
            with llvm.if_then(llvm.and_(same_height, same_width)):
                _emit_tile(c, a, b, height, inner, width, accumulate)


def _emit_tile(
    c: Matrix, a: Matrix, b: Matrix, rows: int, inner: int, vectors: int, accumulate: bool
) -> None:
    llvm, columns = builder(), range(0, vectors * LANES, LANES)
    sums = {(i, j): alloca_value(llvm, splat(0.0).llvm) for i in range(rows) for j in columns}
    with for_range(llvm, inner) as loop:
        right = {j: b[loop.index][j] for j in columns}
        for i in range(rows):
            left = splat(llvm.load(a.pointer_to(i, loop.index).llvm))
            for j in columns:
                llvm.store(fma(left, right[j], Vector(llvm.load(sums[i, j]))).llvm, sums[i, j])
    # Adding the old value last makes a long sum a sum of blocks, which rounds less.
    with llvm.if_then(accumulate):
        for (i, j), slot in sums.items():
            llvm.store((Vector(llvm.load(slot)) + c[i][j]).llvm, slot)
    for (i, j), slot in sums.items():
        c[i][j] = Vector(llvm.load(slot))


@routine
def multiply(
    c: Matrix, a: Matrix, b: Matrix, rows: int, inner: int, columns: int, accumulate: bool
) -> None:
    """Set `c` to `a @ b`, or add that to it. Only `a` may be transposed.

    `columns` is a whole number of vectors. An element's bits do not depend on its tile.
    """
    j = 0
    while j < columns:
        vectors = (columns - j) // LANES
        if vectors > TILE_VECTORS:  # Two medium tiles beat a full one and a very narrow one.
            vectors = min(TILE_VECTORS, (vectors + 1) // 2)
        i = 0
        while i < rows:
            height = TILE_ROWS if rows - i >= TILE_ROWS else min(rows - i, 2)
            left, right = corner(a, i, 0), corner(b, 0, j)
            _multiply_tile(corner(c, i, j), left, right, height, inner, vectors, accumulate)
            i += height
        j += vectors * LANES


@primitive
def dot_rows(m: Matrix, x: Floats, length: int) -> Vector:
    """Return the product of `x` with each of the first `LANES` rows of `m`, one to a lane."""
    llvm = builder()
    slots = [alloca_value(llvm, splat(0.0).llvm) for _ in range(LANES)]
    with for_range_slice(llvm, integer(0), length, integer(LANES)) as (d, _):
        for i, slot in enumerate(slots):
            llvm.store(fma(m[i][d], x[d], Vector(llvm.load(slot))).llvm, slot)
    return sums_across([Vector(llvm.load(slot)) for slot in slots])


def sums_across(vectors: list[Vector]) -> Vector:
    """Return each vector's sum in a lane of its own, for use inside primitives.

    Their number is a power of two, up to `LANES`.
    """
    for bit in _LANE_BITS:
        pairs = zip(vectors[::2], vectors[1::2] or vectors, strict=True)
        vectors = [upper + lower for upper, lower in (_exchange(a, b, bit) for a, b in pairs)]
    return vectors[0]


@primitive
def transpose_square(target: Matrix, source: Matrix) -> None:
    """Transpose `LANES` by `LANES` floats."""
    rows = [source[i][0] for i in range(LANES)]
    for bit in _LANE_BITS:
        for i in range(LANES):
            if not i & bit:
                rows[i], rows[i + bit] = _exchange(rows[i], rows[i + bit], bit)
    for i, row in enumerate(rows):
        target[i][0] = row


def _exchange(a: Vector, b: Vector, bit: int) -> tuple[Vector, Vector]:
    """One stage of a transpose: swap `a`'s lanes that have `bit` set with `b`'s that do not."""
    upper = [LANES + j - bit if j & bit else j for j in range(LANES)]
    lower = [LANES + j if j & bit else j + bit for j in range(LANES)]
    return Vector(shuffle(a.llvm, b.llvm, upper)), Vector(shuffle(a.llvm, b.llvm, lower))
