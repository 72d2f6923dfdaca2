"""Elementary functions of a vector. Each keeps NaN."""

import math

from opspec_cpu.simd.compiler import primitive
from opspec_cpu.simd.vector import Vector, fma, from_bits, larger, splat, to_bits, where

# Adding this rounds to an integer, and leaves it in the low bits as a biased exponent.
_ROUNDER = 1.5 * 2**23 + 127
_LN2_HIGH = 355 / 512  # Few bits, so that its product with an exponent is exact.
# A minimax fit of (exp(r) - 1 - r) / r**2 for |r| <= ln(2) / 2, highest power first.
_COEFFICIENTS = 0.0013882517, 0.008366538, 0.0416672, 0.16666543, 0.49999997
# And of (2**r - 1) / r for |r| <= 1 / 2.
_BINARY_COEFFICIENTS = 0.0013264732, 0.009671533, 0.05550734, 0.24022242, 0.693147
_SMALLEST = -126 * math.log(2)
_SIGN = -(1 << 31)


def polynomial(x: Vector, *coefficients: float) -> Vector:
    """Evaluate a polynomial, given highest power first, for use inside primitives."""
    p = splat(coefficients[0])
    for coefficient in coefficients[1:]:
        p = fma(p, x, splat(coefficient))
    return p


def _reduce(x: Vector) -> tuple[Vector, Vector, Vector]:
    """Return `power`, `r` and `p`, with `exp(x) = power * (1 + r + r * r * p)`."""
    shifted = fma(x, splat(1 / math.log(2)), splat(_ROUNDER))
    n = shifted - _ROUNDER
    r = fma(n, splat(_LN2_HIGH - math.log(2)), fma(n, splat(-_LN2_HIGH), x))
    return from_bits(to_bits(shifted) << 23), r, polynomial(r, *_COEFFICIENTS)


@primitive
def exp(x: Vector) -> Vector:
    """Return `exp(x)` to about 1 ulp for `x` up to 88, and zero in place of a subnormal."""
    power, r, p = _reduce(x)
    one = splat(1.0)
    return where(x < _SMALLEST, splat(0.0), fma(fma(p, r, one), r, one) * power)


@primitive
def exp2(x: Vector) -> Vector:
    """Return `2**x` for `x` up to 127, as `exp` would but in fewer steps."""
    shifted = x + _ROUNDER
    fraction = polynomial(x - (shifted - _ROUNDER), *_BINARY_COEFFICIENTS, 1.0)
    return where(x < -126.0, splat(0.0), fraction * from_bits(to_bits(shifted) << 23))


@primitive
def tanh(x: Vector) -> Vector:
    """Return `tanh(x)` to about 3 ulp. Going through `expm1` keeps that true near zero."""
    sign = to_bits(x) & _SIGN
    power, r, p = _reduce(larger(splat(-40.0), from_bits(to_bits(x) ^ sign) * -2.0))
    expm1 = fma(power, fma(r * r, p, r), power - 1.0)
    return from_bits(to_bits(expm1 / (expm1 + 2.0)) & ~_SIGN | sign)


def sigmoid(x: Vector) -> tuple[Vector, Vector]:
    """Return `1 / (1 + exp(-x))` and its derivative, for use inside primitives."""
    small = exp(from_bits(to_bits(x) | _SIGN))
    upper = splat(1.0) / (small + 1.0)
    lower = small * upper
    return where(x < 0.0, lower, upper), lower * upper


@primitive
def add_mask(scores: Vector, mask: Vector) -> Vector:
    """Add a mask whose -inf hides even a score that has overflowed."""
    return where(mask == -math.inf, mask, scores + mask)


@primitive
def shift_for(peak: Vector) -> Vector:
    """Return what a softmax subtracts from a row with this maximum: never -inf."""
    return where(peak == -math.inf, splat(0.0), peak)


@primitive
def reciprocal_or_zero(total: Vector) -> Vector:
    """Return what normalises a row with this sum. A wholly hidden row stays zero."""
    return where(total == 0.0, total, splat(1.0) / total)
