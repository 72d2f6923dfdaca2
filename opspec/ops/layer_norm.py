from opspec._adapters.symbolic_sizes import at_least
from opspec._contracts import Array, Call, Contract, Namespace, check, like_input
from opspec.ops.linear import as_rows


def layer_norm(
    xp: Namespace,
    x: Array,
    weight: Array | None = None,
    bias: Array | None = None,
    *,
    eps: float = 1e-5,
) -> Array:
    """Give the last axis mean 0 and variance 1, then scale and shift it.

        normal = (x - mean(x)) / sqrt(variance(x) + eps)
        y = normal * weight + bias

    The variance divides by the width, not by one less. `weight` and `bias` are (width,), with
    the dtype of `x` or float32. A NaN makes its row NaN.

    Gradients: `x`, `weight` and `bias`. A kernel may round `normal`, `weight`, `bias` and the
    gradients to the dtype of `x`, but not the mean or the variance.

    Left open: an infinity; squares that overflow float32; a constant row with an `eps` that is
    0 in float32.
    """
    normal = _centred(xp, x)
    normal = xp.stored(normal / deviation(xp, normal, eps))
    y = normal if weight is None else normal * xp.stored(weight)
    return y if bias is None else y + xp.stored(bias)


def gradient(
    xp: Namespace, dy: Array, x: Array, weight: Array | None, bias: Array | None, *, eps: float
) -> dict[str, Array]:
    centred = _centred(xp, x)
    spread = deviation(xp, centred, eps)
    normal = xp.stored(centred / spread)
    dnormal = dy if weight is None else xp.stored(dy * xp.stored(weight))
    gradients = {"x": (_centred(xp, dnormal) - normal * mean(xp, dnormal * normal)) / spread}
    if weight is not None:
        gradients["weight"] = sum_of_rows(xp, dy * normal)
    if bias is not None:
        gradients["bias"] = sum_of_rows(xp, dy)
    return gradients


def mean(xp: Namespace, x: Array) -> Array:
    return xp.sum(x, axis=-1, keepdims=True) / at_least(x.shape[-1], 1)


def _centred(xp: Namespace, x: Array) -> Array:
    return x - mean(xp, x)


def deviation(xp: Namespace, x: Array, eps: float) -> Array:
    return xp.sqrt(mean(xp, x * x) + eps)


def sum_of_rows(xp: Namespace, x: Array) -> Array:
    return xp.stored(xp.sum(as_rows(xp, x), axis=0))


def validate_norm(call: Call, *vectors: str) -> None:
    width = check.floating(call, "x", "..., width").shape[-1]
    for name in vectors:
        if call[name] is not None:
            check.parameter(call, name)
            check.shape(call, name, (width,), "one value for each element of the last axis of x")
    check.number(call, "eps", 0)


def validate(call: Call) -> None:
    validate_norm(call, "weight", "bias")


CONTRACT = Contract(
    layer_norm,
    validate=validate,
    results=like_input,
    gradient=gradient,
    differentiable=("x", "weight", "bias"),
)
