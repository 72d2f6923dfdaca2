from opspec._contracts import Array, Call, Contract, Namespace, check, like_input


def swiglu(xp: Namespace, gate: Array, up: Array) -> Array:
    """A SiLU gate on a second array, element by element.

        y = gate * sigmoid(gate) * up

    The two have one shape and one dtype. The result and the gradients are right however large
    a finite `gate` is. NaN gives NaN.

    Gradients: `gate` and `up`. A kernel may round `gate * sigmoid(gate)` and its gradient to the
    storage dtype.

    Left open: an infinity; a product of the inputs and the cotangent that overflows.
    """
    return xp.stored(gate * sigmoid(xp, gate)) * up


def sigmoid(xp: Namespace, x: Array) -> Array:
    is_negative = xp.exact(x) < 0  # Both branches are the same function.
    small = xp.exp(xp.where(is_negative, x, -x))
    return xp.where(is_negative, small, 1.0) / (1 + small)


def silu_slope(x: Array, share: Array) -> Array:
    """`share` is the sigmoid of `x`."""
    return share * (1 + x * (1 - share))


def gradient(xp: Namespace, dy: Array, gate: Array, up: Array) -> dict[str, Array]:
    share = sigmoid(xp, gate)
    slope = silu_slope(gate, share)
    return {"gate": xp.stored(dy * up) * slope, "up": dy * xp.stored(gate * share)}


def validate(call: Call) -> None:
    gate = check.floating(call, "gate")
    check.like_data(call, "up")
    check.shape(call, "up", gate.shape, "like gate")


CONTRACT = Contract(
    swiglu, validate=validate, results=like_input, gradient=gradient, differentiable=("gate", "up")
)
