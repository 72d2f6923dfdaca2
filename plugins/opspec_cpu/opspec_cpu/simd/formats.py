"""Conversions between float32 and the storage formats, for use inside primitives.

Narrowing rounds to nearest even, overflows to infinity and keeps NaN.
"""

import math
from typing import Any

from llvmlite import ir

from opspec_cpu.simd.compiler import INT16, builder
from opspec_cpu.simd.target import CONVERTS_FLOAT16
from opspec_cpu.simd.vector import (
    Flags,
    Vector,
    Words,
    from_bits,
    lanes_of,
    larger,
    smaller,
    splat,
    splat_word,
    to_bits,
    where,
)

_MAGNITUDE, _INFINITY = 0x7FFF_FFFF, 0x7F80_0000
_REBIAS = (127 - 15) << 23  # From float16's exponent to float32's.
_HALVES = lanes_of(ir.HalfType())


def from_bool(bytes_: Any) -> Vector:
    """Return 0 for true and -inf for false."""
    keep = Flags(builder().icmp_unsigned("!=", bytes_, bytes_.type(None)))
    return where(keep, splat(0.0), splat(-math.inf))


def from_bfloat16(halves: Any) -> Vector:
    """Widen bfloat16 bits."""
    return from_bits(_extend(halves) << 16)


def to_bfloat16(x: Vector) -> Any:
    """Round to bfloat16 bits."""
    bits = to_bits(x)
    rounded = bits + ((bits >> 16) & 1) + 0x7FFF
    return _truncate(_choose(x == x, rounded, bits | 0x40_0000) >> 16)


def from_float16(halves: Any) -> Vector:
    """Widen float16 bits."""
    if CONVERTS_FLOAT16:
        return Vector(builder().fpext(builder().bitcast(halves, _HALVES), Vector.llvm_type))
    bits = _extend(halves)
    magnitude = bits & 0x7FFF
    normal = (magnitude << 13) + _REBIAS
    # In [0.5, 1), a float32's last bit is worth 2**-24, as a subnormal float16's is.
    subnormal = to_bits(from_bits(to_bits(splat(0.5)) + magnitude) - 0.5)
    finite = _choose(magnitude < 0x400, subnormal, normal)
    return from_bits(_choose(magnitude < 0x7C00, finite, normal | _INFINITY) | (bits >> 15) << 31)


def to_float16(x: Vector) -> Any:
    """Round to float16 bits."""
    if CONVERTS_FLOAT16:
        return builder().bitcast(builder().fptrunc(x.llvm, _HALVES), lanes_of(INT16))
    magnitude = to_bits(x) & _MAGNITUDE
    size = from_bits(magnitude)
    normal = (magnitude - _REBIAS + ((magnitude >> 13) & 1) + 0xFFF) >> 13
    subnormal = to_bits(size + 0.5) - to_bits(splat(0.5))
    finite = _choose(size < 2.0**-14, subnormal, normal)
    special = _choose(magnitude > _INFINITY, splat_word(0x7E00), splat_word(0x7C00))
    return _truncate(_choose(size < 2.0**16, finite, special) | (to_bits(x) >> 31) << 15)


def from_float8_e5m2(codes: Words) -> Vector:
    """Widen a format that is the upper half of float16."""
    return from_float16(_truncate(codes << 8))


def from_float8_e4m3(codes: Words) -> Vector:
    """Widen through float16, whose exponent's bias is greater by 8."""
    size = codes & 0x7F
    halves = _choose(size == 0x7F, splat_word(0x7E00), size << 7) | (codes >> 7) << 15
    return from_float16(_truncate(halves)) * 256.0


def to_float8(x: Vector, dropped_bits: Any, smallest_normal: Vector, largest: Vector) -> Words:
    """Round to an 8-bit format that has `dropped_bits` fewer than float32, and saturate.

    Each code is the low byte of its word.
    """
    size = smaller(largest, from_bits(to_bits(x) & _MAGNITUDE))
    power = to_bits(larger(from_bits(to_bits(size) & _INFINITY), smallest_normal))
    # Adding a number whose last bit is worth one step of the format counts the steps. That number's
    # own last bits take away the codes that float32 would have below the smallest normal.
    below = (splat_word(0) - (to_bits(smallest_normal) >> dropped_bits)) & 0xFF
    rounder = from_bits(power + ((splat_word(dropped_bits) << 23) + below))
    code = to_bits(size + rounder) + (power >> dropped_bits)
    return _choose(x == x, code, splat_word(0x7F)) | (to_bits(x) >> 24) & 0x80


def _extend(halves: Any) -> Words:
    return Words(builder().zext(halves, Words.llvm_type))


def _truncate(words: Words) -> Any:
    return builder().trunc(words.llvm, lanes_of(INT16))


def _choose(flags: Flags, a: Words, b: Words) -> Words:
    return Words(builder().select(flags.llvm, a.llvm, b.llvm))
