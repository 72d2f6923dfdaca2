from opspec._contracts import Array, Call, Contract, Namespace, check, like_input
from opspec.ops.layer_norm import deviation, mean, sum_of_rows, validate_norm


def rms_norm(
    xp: Namespace, x: Array, weight: Array | None = None, *, eps: float = 1e-6, offset: float = 0.0
) -> Array:
    """Give the last axis a root mean square of 1, then scale it.

        normal = x / sqrt(mean(x * x) + eps)
        y = normal * (offset + weight)

    `weight` is (width,), with the dtype of `x` or float32. Gemma's norm has `offset` = 1. Without
    a weight nothing is scaled, and `offset` must be 0. A NaN makes its row NaN.

    Gradients: `x` and `weight`. A kernel may round `normal`, `offset + weight` and the gradients
    to the dtype of `x`, but not the mean square.

    Left open: an infinity; squares that overflow float32; a row of zeros with an `eps` that is
    0 in float32.
    """
    normal = xp.stored(x / deviation(xp, x, eps))
    return normal if weight is None else normal * _gain(xp, weight, offset)


def _gain(xp: Namespace, weight: Array, offset: float) -> Array:
    return xp.stored(weight if offset == 0 else weight + offset)


def gradient(
    xp: Namespace, dy: Array, x: Array, weight: Array | None, *, eps: float, offset: float
) -> dict[str, Array]:
    return gradient_at(xp, dy, x, deviation(xp, x, eps), weight, offset)


def gradient_at(
    xp: Namespace, dy: Array, x: Array, spread: Array, weight: Array | None, offset: float
) -> dict[str, Array]:
    """`spread` is what the forward pass divided by."""
    normal = xp.stored(x / spread)
    dnormal = dy if weight is None else xp.stored(dy * _gain(xp, weight, offset))
    gradients = {"x": (dnormal - normal * mean(xp, dnormal * normal)) / spread}
    if weight is not None:
        gradients["weight"] = sum_of_rows(xp, dy * normal)
    return gradients


def validate(call: Call) -> None:
    validate_norm(call, "weight")
    if check.number(call, "offset") != 0 and call["weight"] is None:
        check.refuse(call, f"offset={call['offset']} is added to weight, which is None. Pass one.")


CONTRACT = Contract(
    rms_norm,
    validate=validate,
    results=like_input,
    gradient=gradient,
    differentiable=("x", "weight"),
)
