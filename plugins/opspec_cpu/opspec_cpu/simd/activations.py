"""The activations, and their derivatives. Each keeps NaN."""

import math

from opspec_cpu.simd.compiler import inline, primitive
from opspec_cpu.simd.functions import exp2, polynomial, sigmoid
from opspec_cpu.simd.vector import Vector, fma, larger, magnitude, smaller, splat, where

SILU, SIGMOID, GELU, GELU_TANH, RELU = range(5)
BY_NAME = {"silu": SILU, "sigmoid": SIGMOID, "gelu": GELU, "gelu_tanh": GELU_TANH, "relu": RELU}

_SATURATED = 14.0  # From here on the density is 0. Far beyond, it would be 0 times infinity.
_LINEAR = 2 * math.sqrt(2 / math.pi)  # (1 + tanh(u)) / 2 is the sigmoid of 2u.
_CUBIC = 0.044715 * _LINEAR
# The normal distribution's tail beyond x is exp(-x**2 / 2) * t * p(t), where t = 1 / (k + x).
# With this minimax fit of p, it is off by at most 2.4e-8, and at most 0.024% of itself.
_K = 3.5
_TAIL = -175.09079, 170.19325, -21.490026, 8.899274, 1.1129961, 0.40597317


def _bell_and_ratio(x: Vector) -> tuple[Vector, Vector]:
    """Return `exp(-x**2 / 2)`, and the tail beyond `abs(x)` over that."""
    t = splat(1.0) / (magnitude(x) + _K)
    return exp2(x * (-0.5 / math.log(2)) * x), t * polynomial(t, *_TAIL)


def _tanh_form(x: Vector) -> tuple[Vector, Vector]:
    """Return the probability and its derivative."""
    probability, slope = sigmoid(x * fma(x * x, splat(_CUBIC), splat(_LINEAR)))
    return probability, slope * fma(x * x, splat(3 * _CUBIC), splat(_LINEAR))


@primitive
def _gelu(x: Vector) -> Vector:
    bell, ratio = _bell_and_ratio(x)
    return larger(splat(0.0), x) - magnitude(x) * ratio * bell


@primitive
def _gelu_slope(x: Vector) -> Vector:
    bell, ratio = _bell_and_ratio(x)
    on_the_left = bell * fma(magnitude(x), splat(-((2 * math.pi) ** -0.5)), ratio)
    return where(x < 0.0, on_the_left, splat(1.0) - on_the_left)


@primitive
def _gelu_tanh(x: Vector) -> Vector:
    return x * _tanh_form(x)[0]


@primitive
def _gelu_tanh_slope(x: Vector) -> Vector:
    probability, density = _tanh_form(smaller(splat(_SATURATED), larger(splat(-_SATURATED), x)))
    return fma(x, density, probability)


@primitive
def logistic(x: Vector) -> Vector:
    """Return `1 / (1 + exp(-x))`."""
    return sigmoid(x)[0]


@primitive
def logistic_slope(x: Vector) -> Vector:
    """Return the derivative of `logistic`. Beside that, LLVM computes the exponential once."""
    return sigmoid(x)[1]


@inline
def silu_and_slope(x: Vector) -> tuple[Vector, Vector]:
    share = logistic(x)
    return x * share, fma(x, logistic_slope(x), share)


@inline
def activate(activation: int, x: Vector, alpha: float) -> tuple[Vector, Vector]:
    """Return the value and the derivative. What goes unused costs nothing. `alpha` is SiLU's."""
    if activation == SILU:
        steep = x * alpha
        share = logistic(steep)
        return x * share, fma(steep, logistic_slope(steep), share)
    if activation == SIGMOID:
        return logistic(x), logistic_slope(x)
    if activation == GELU:
        return _gelu(x), _gelu_slope(x)
    if activation == GELU_TANH:
        return _gelu_tanh(x), _gelu_tanh_slope(x)
    value = larger(splat(0.0), x)
    return value, where(value == 0.0, splat(0.0), splat(1.0))
