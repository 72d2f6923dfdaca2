import math

from opspec._contracts import Array, Call, Contract, Namespace, check, like_input

_SATURATED = 10.0  # From here on the result is x, or 0, even in float64.
_CUBIC = 0.044715
_TANH_SCALE = math.sqrt(2 / math.pi)


def gelu(xp: Namespace, x: Array, *, approximate: bool = False) -> Array:
    """The Gaussian error linear unit, element by element.

        y = x * (1 + erf(x / sqrt(2))) / 2
        y = x * (1 + tanh(sqrt(2 / pi) * (x + 0.044715 * x**3))) / 2     if approximate

    However large a finite `x` is, the result is `x` or 0, and the derivative 1 or 0. NaN gives NaN.

    Gradients: `x`.

    Left open: an infinity.
    """
    near = xp.clip(x, -_SATURATED, _SATURATED)
    # The bound itself takes the first branch: frameworks disagree on the slope of `clip` there.
    return xp.where(x >= _SATURATED, x, near * ((1 + _sigmoidal(xp, near, approximate)) * 0.5))


def _sigmoidal(xp: Namespace, x: Array, approximate: bool) -> Array:
    if approximate:
        return xp.tanh((x + x * x * x * _CUBIC) * _TANH_SCALE)
    return xp.erf(x * math.sqrt(0.5))


def gradient(xp: Namespace, dy: Array, x: Array, *, approximate: bool) -> dict[str, Array]:
    x = xp.clip(x, -_SATURATED, _SATURATED)
    curve = _sigmoidal(xp, x, approximate)
    if approximate:
        slope = (1 - curve * curve) * (1 + x * x * (3 * _CUBIC)) * _TANH_SCALE
    else:
        slope = xp.exp(x * x * -0.5) * _TANH_SCALE
    return {"x": dy * ((1 + curve + x * slope) * 0.5)}


def validate(call: Call) -> None:
    check.floating(call, "x")
    check.flag(call, "approximate")


CONTRACT = Contract(
    gelu, validate=validate, results=like_input, gradient=gradient, differentiable=("x",)
)
