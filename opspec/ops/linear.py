from opspec._adapters.symbolic_sizes import is_certain
from opspec._contracts import Array, ArrayInfo, Call, Contract, Namespace, check


def linear(xp: Namespace, x: Array, weight: Array, bias: Array | None = None) -> Array:
    """Map the last axis of `x` linearly.

        y = x @ weight + bias

    `x` is (..., in), `weight` is (in, out) and `bias` is (out,). Pass a weight that is stored as
    (out, in) as its transposed view, which is not copied. With `in` = 0 the result is the bias.

    `weight` and `bias` have the dtype of `x`, or float32. A kernel may round them to the dtype
    of `x`, as mixed precision does; likewise the product, before the bias is added, and each
    gradient. Its sums may start from the bias.

    Gradients: `x`, `weight` and `bias`.

    Left open: a weight, bias, product or gradient that overflows when it is so rounded.
    """
    y = xp.stored(xp.matmul(x, xp.stored(weight)))
    return y if bias is None else y + xp.slack(xp.stored(bias), 1, terms=xp.shape(x)[-1])


def gradient(
    xp: Namespace, dy: Array, x: Array, weight: Array, bias: Array | None
) -> dict[str, Array]:
    gradients = {
        "x": xp.matmul(dy, xp.matrix_transpose(xp.stored(weight))),
        "weight": xp.stored(xp.matmul(xp.matrix_transpose(as_rows(xp, x)), as_rows(xp, dy))),
    }
    if bias is not None:
        gradients["bias"] = xp.stored(xp.sum(as_rows(xp, dy), axis=0))
    return gradients


def as_rows(xp: Namespace, x: Array) -> Array:
    """`x` as a matrix. A size of -1 would be ambiguous when `x` is empty."""
    *leading, width = xp.shape(x)
    rows = 1
    for size in leading:
        rows = rows * size
    return xp.reshape(x, (rows, width))


def validate_map(call: Call, weight: str, bias: str, width: int, source: str) -> int:
    """Check a weight and a bias for inputs of `width`, and return the width of the outputs."""
    rows, columns = check.parameter(call, weight, "in, out").shape

    def misfit() -> str:
        hint = " If it is stored as (out, in), pass its transpose."
        return (
            f"{weight} must be (in, out) with in = {width}, the width of {source}; "
            f"got shape {(rows, columns)}.{hint if is_certain(columns == width) else ''}"
        )

    check.require(call, rows == width, misfit)
    if check.value_at(call, bias) is not None:
        check.parameter(call, bias)
        check.shape(call, bias, (columns,), f"one value for each column of {weight}")
    return columns


def validate(call: Call) -> None:
    x = check.floating(call, "x", "..., in")
    validate_map(call, "weight", "bias", x.shape[-1], "x")


def results(call: Call) -> dict[str, ArrayInfo]:
    return {"y": ArrayInfo((*call["x"].shape[:-1], call["weight"].shape[1]), call.dtype)}


CONTRACT = Contract(
    linear,
    validate=validate,
    results=results,
    gradient=gradient,
    differentiable=("x", "weight", "bias"),
    autocast=("x", "weight", "bias"),
    multiplies_matrices=True,
)
