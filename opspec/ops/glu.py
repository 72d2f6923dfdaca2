from typing import Literal, TypeAlias, get_args

from opspec._contracts import Array, Call, Contract, Namespace, check, like_input
from opspec.ops import gelu, swiglu
from opspec.ops.softmax import scaled

Activation: TypeAlias = Literal["silu", "gelu", "gelu_tanh", "relu", "sigmoid"]
ACTIVATIONS = get_args(Activation)


def glu(
    xp: Namespace,
    gate: Array,
    up: Array,
    *,
    activation: Activation = "silu",
    alpha: float = 1.0,
    limit: float | None = None,
    up_offset: float = 0.0,
) -> Array:
    """A gate with any of five activations on a second array, element by element.

        g = min(gate, limit)
        u = clip(up, -limit, limit)
        y = activation(g) * (u + up_offset)

    "silu" is g * sigmoid(alpha * g), and no other activation takes `alpha`. "gelu" and
    "gelu_tanh" are the two forms of `gelu`. The gate is limited from above only. gpt-oss has
    `alpha` = 1.702, `limit` = 7 and `up_offset` = 1.

    The two arrays have one shape and one dtype. Pass the halves of one array, or its alternate
    channels, as views. The result and the gradients are right however large a finite `gate` is.
    NaN gives NaN.

    Gradients: `gate` and `up`. They are zero for a limited element, and "relu" has no slope at 0.
    A kernel may round `limit`, `up_offset`, `activation(g)`, `u + up_offset` and their gradients
    to the storage dtype.

    Left open: which slope an element has exactly at the limit; an infinity; a product of the
    inputs, `alpha` and the cotangent that overflows.
    """
    opened = activated(xp, _capped(xp, gate, limit), activation, alpha)
    return opened * _offset(xp, up, limit, up_offset)


def activated(xp: Namespace, x: Array, activation: str, alpha: float = 1.0) -> Array:
    if activation == "relu":
        return xp.where(x <= 0, 0.0, x)
    if activation in ("gelu", "gelu_tanh"):
        return xp.stored(gelu.gelu(xp, x, approximate=activation == "gelu_tanh"))
    share = swiglu.sigmoid(xp, scaled(x, alpha))
    return xp.stored(x * share if activation == "silu" else share)


def activation_gradient(
    xp: Namespace, dy: Array, x: Array, activation: str, alpha: float = 1.0
) -> Array:
    if activation == "relu":
        return xp.where(x <= 0, 0.0, dy)
    if activation in ("gelu", "gelu_tanh"):
        return gelu.gradient(xp, dy, x, approximate=activation == "gelu_tanh")["x"]
    if activation == "silu":
        steep = scaled(x, alpha)
        return dy * swiglu.silu_slope(steep, swiglu.sigmoid(xp, steep))
    share = activated(xp, x, "sigmoid")
    return dy * (share * (1 - share))


def _capped(xp: Namespace, x: Array, limit: float | None) -> Array:
    return x if limit is None else xp.stored(xp.where(x > limit, limit, x))


def _offset(xp: Namespace, up: Array, limit: float | None, offset: float) -> Array:
    if limit is not None:
        up = _capped(xp, xp.where(up < -limit, -limit, up), limit)
    return up if offset == 0 else xp.stored(up + xp.stored(offset))


def gradient(
    xp: Namespace,
    dy: Array,
    gate: Array,
    up: Array,
    *,
    activation: Activation,
    alpha: float,
    limit: float | None,
    up_offset: float,
) -> dict[str, Array]:
    capped, dopened = _capped(xp, gate, limit), xp.stored(dy * _offset(xp, up, limit, up_offset))
    dgate = activation_gradient(xp, dopened, capped, activation, alpha)
    dup = dy * activated(xp, capped, activation, alpha)
    if limit is None:
        return {"gate": dgate, "up": dup}
    edge = xp.stored(xp.slack(limit, 1))  # So that an element at the limit may take either side.
    return {"gate": xp.where(gate > edge, 0.0, dgate), "up": xp.where(abs(up) > edge, 0.0, dup)}


def validate(call: Call) -> None:
    swiglu.validate(call)
    activation = check.word(call, "activation", ACTIVATIONS)
    if check.number(call, "alpha") != 1 and activation != "silu":
        problem = f'alpha={call["alpha"]} applies only to "silu", and activation is "{activation}".'
        check.refuse(call, f"{problem} Leave alpha out.")
    check.limit(call, "limit")
    check.number(call, "up_offset")


CONTRACT = Contract(
    glu, validate=validate, results=like_input, gradient=gradient, differentiable=("gate", "up")
)
