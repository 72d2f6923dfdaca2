"""One register of floats, of words or of flags, and a pointer to scratch memory.

Numba's auto-vectoriser handles neither `exp` nor a register-tiled product, so kernels
spell their vectors out. LLVM lowers them to AVX-512, AVX2, SSE or NEON.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable
from typing import Any, ClassVar, Self

from llvmlite import ir
from numba import types

from opspec_cpu.private_api import type_operator
from opspec_cpu.simd.compiler import (
    INT32,
    NUMBA_TYPES,
    Value,
    builder,
    call,
    inline,
    integer,
    lower,
    primitive,
)
from opspec_cpu.simd.target import LANES

FLOAT = ir.FloatType()


def lanes_of(element: Any) -> Any:
    """Return the LLVM type of one register's worth of `element`."""
    return ir.VectorType(element, LANES)


def shuffle(a: Any, b: Any, order: Iterable[int]) -> Any:
    """Pick lanes from the concatenation of two LLVM vectors."""
    return builder().shuffle_vector(a, b, lanes_of(INT32)(list(order)))


def _broadcast(value: Any, element: Any) -> Any:
    if isinstance(value, Value):
        return value.llvm
    if isinstance(value, int | float):
        return lanes_of(element)([value] * LANES)
    if value.type != element:
        value = builder().trunc(value, element)
    first = builder().insert_element(lanes_of(element)(ir.Undefined), value, INT32(0))
    return shuffle(first, first, [0] * LANES)


class Flags(Value):
    """One boolean a lane."""

    llvm_type = lanes_of(ir.IntType(1))


class _Numbers(Value):
    """One number a lane. A scalar on the right of an operator is broadcast."""

    prefix: ClassVar[str]  # Of LLVM's arithmetic instructions.
    comparison: ClassVar[str]  # The builder's method.

    def _apply(self, instruction: str, other: Self | float) -> Self:
        operands = self.llvm, _broadcast(other, self.llvm_type.element)
        return type(self)(getattr(builder(), self.prefix + instruction)(*operands))

    def _compare(self, relation: str, other: Self | float) -> Flags:
        operands = self.llvm, _broadcast(other, self.llvm_type.element)
        return Flags(getattr(builder(), self.comparison)(relation, *operands))

    def __add__(self, other: Self | float) -> Self:
        return self._apply("add", other)

    def __sub__(self, other: Self | float) -> Self:
        return self._apply("sub", other)

    def __mul__(self, other: Self | float) -> Self:
        return self._apply("mul", other)

    def __lt__(self, other: Self | float) -> Flags:
        return self._compare("<", other)

    def __gt__(self, other: Self | float) -> Flags:
        return self._compare(">", other)

    def __eq__(self, other: Self | float) -> Flags:  # type: ignore[override]
        return self._compare("==", other)


class Vector(_Numbers):
    """One float32 a lane."""

    llvm_type, prefix, comparison = lanes_of(FLOAT), "f", "fcmp_ordered"

    def __truediv__(self, other: Vector | float) -> Vector:
        return self._apply("div", other)


class Words(_Numbers):
    """One unsigned 32-bit integer a lane. Arithmetic wraps."""

    llvm_type, prefix, comparison = lanes_of(INT32), "", "icmp_unsigned"

    def __and__(self, other: Words | int) -> Words:
        return self._apply("and_", other)

    def __or__(self, other: Words | int) -> Words:
        return self._apply("or_", other)

    def __xor__(self, other: Words | int) -> Words:
        return self._apply("xor", other)

    def __lshift__(self, other: int) -> Words:
        return self._apply("shl", other)

    def __rshift__(self, other: int) -> Words:
        return self._apply("lshr", other)


class Floats(Value):
    """A pointer into scratch memory. `p[j]` is the vector that starts `j` floats on."""

    llvm_type = FLOAT.as_pointer()

    def __add__(self, count: int) -> Floats:
        return Floats(builder().gep(self.llvm, [integer(count)]))

    def __getitem__(self, index: int) -> Vector:
        return Vector(builder().load(self._vector_at(index), align=4))

    def __setitem__(self, index: int, value: Vector) -> None:
        builder().store(value.llvm, self._vector_at(index), align=4)

    def _vector_at(self, index: int) -> Any:
        return builder().bitcast((self + index).llvm, Vector.llvm_type.as_pointer())


def expose(name: str, result: Any, *parameters: Any) -> None:
    """Make an operator of a `Value`, and its in-place form, work in Numba code."""
    signature = NUMBA_TYPES[result](*(NUMBA_TYPES[parameter] for parameter in parameters))

    def fits(given: Any, wanted: Any) -> bool:
        return bool(given == wanted) or all(isinstance(t, types.Number) for t in (given, wanted))

    def resolve(arguments: Any) -> Any:
        return signature if all(map(fits, arguments, signature.args)) else None

    for key in filter(None, (getattr(operator, name), getattr(operator, f"i{name}", None))):
        type_operator(key, resolve)
        lower(key, signature, getattr(operator, name))


for _operand in (Vector, float):
    for _name in ("add", "sub", "mul", "truediv"):
        expose(_name, Vector, Vector, _operand)
    for _name in ("lt", "gt", "eq"):
        expose(_name, Flags, Vector, _operand)
expose("add", Floats, Floats, int)
expose("getitem", Vector, Floats, int)
expose("setitem", None, Floats, int, Vector)


@primitive
def splat(x: float) -> Vector:
    """Return `x` in every lane."""
    return Vector(_broadcast(x, FLOAT))


@primitive
def splat_at(row: Floats, index: int) -> Vector:
    """Return one float of `row` in every lane."""
    return splat(builder().load((row + index).llvm))


@primitive
def set_one(row: Floats, index: int, value: Vector) -> None:
    """Store the first lane as one float of `row`."""
    builder().store(first(value), (row + index).llvm)


@primitive
def splat_word(x: int) -> Words:
    """Return the low 32 bits of `x` in every lane."""
    return Words(_broadcast(x, INT32))


@primitive
def lane_numbers() -> Words:
    """Return 0, 1, 2 and so on."""
    return Words(Words.llvm_type(list(range(LANES))))


@primitive
def to_bits(x: Vector) -> Words:
    """Reinterpret floats as words."""
    return Words(builder().bitcast(x.llvm, Words.llvm_type))


@primitive
def from_bits(x: Words) -> Vector:
    """Reinterpret words as floats."""
    return Vector(builder().bitcast(x.llvm, Vector.llvm_type))


@primitive
def to_floats(x: Words) -> Vector:
    """Convert words that are below 2**31."""
    return Vector(builder().sitofp(x.llvm, Vector.llvm_type))


@primitive
def same_bits(a: Vector, b: Vector) -> Flags:
    """Flag the lanes that are equal as words."""
    return to_bits(a) == to_bits(b)


@primitive
def fma(a: Vector, b: Vector, c: Vector) -> Vector:
    """Return `a * b + c`, rounded once where the processor can."""
    return Vector(call(f"llvm.fmuladd.v{LANES}f32", Vector.llvm_type, a.llvm, b.llvm, c.llvm))


@primitive
def sqrt(x: Vector) -> Vector:
    """Return the square root, correctly rounded."""
    return Vector(call(f"llvm.sqrt.v{LANES}f32", Vector.llvm_type, x.llvm))


@primitive
def magnitude(x: Vector) -> Vector:
    """Return the absolute value."""
    return from_bits(to_bits(x) & 0x7FFF_FFFF)


@primitive
def where(flags: Flags, a: Vector, b: Vector) -> Vector:
    """Return `a` in the flagged lanes and `b` in the rest."""
    return Vector(builder().select(flags.llvm, a.llvm, b.llvm))


@primitive
def larger(a: Vector, b: Vector) -> Vector:
    """Return the larger value in each lane, or `b` if either is NaN."""
    return where(a > b, a, b)


@primitive
def smaller(a: Vector, b: Vector) -> Vector:
    """Return the smaller value in each lane, or `b` if either is NaN."""
    return where(a < b, a, b)


@primitive
def larger_magnitude(peak: Vector, x: Vector) -> Vector:
    """Return the larger of `peak` and `abs(x)` in each lane, or NaN if either is NaN."""
    words = to_bits(peak).llvm, to_bits(magnitude(x)).llvm
    return from_bits(Words(call(f"llvm.umax.v{LANES}i32", Words.llvm_type, *words)))


@primitive
def first_lanes(count: int) -> Flags:
    """Flag the first `count` lanes. Any count is allowed, even a negative one."""
    count = call("llvm.smax.i64", integer(0).type, count, integer(0))
    return lane_numbers() < call("llvm.smin.i64", integer(0).type, count, integer(LANES))


@primitive
def every(flags: Flags) -> bool:
    """Return whether all lanes are flagged."""
    return call(f"llvm.vector.reduce.and.v{LANES}i1", ir.IntType(1), flags.llvm)


@primitive
def first(x: Vector) -> float:
    """Return the first lane."""
    return builder().extract_element(x.llvm, INT32(0))


def _across(combine: Callable[[Vector, Vector], Vector], x: Vector) -> Vector:
    for bit in reversed(range(LANES.bit_length() - 1)):
        x = combine(x, Vector(shuffle(x.llvm, x.llvm, (i ^ 1 << bit for i in range(LANES)))))
    return x


@primitive
def sum_across(x: Vector) -> Vector:
    """Return the sum of the lanes, in every lane."""
    return _across(operator.add, x)


@primitive
def max_across(x: Vector) -> Vector:
    """Return the largest of the lanes, none of them NaN, in every lane."""
    return _across(larger, x)


@primitive
def floats_at(address: int) -> Floats:
    """Return a pointer to float32 values that are padded to whole vectors."""
    return Floats(builder().inttoptr(address, Floats.llvm_type))


@primitive
def padded(count: int) -> int:
    """Round `count` up to whole vectors. See `pad` for use from Python."""
    return builder().and_(builder().add(count, integer(LANES - 1)), integer(-LANES))


def pad(count: int) -> int:
    """Round `count` up to whole vectors."""
    return (count + LANES - 1) & -LANES


@inline
def fill(target: Floats, count: int, value: float) -> None:
    """Set `count` floats, rounded up to whole vectors."""
    for j in range(0, count, LANES):
        target[j] = splat(value)
