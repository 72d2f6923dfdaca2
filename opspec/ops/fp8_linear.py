from typing import Literal

from opspec._contracts import Array, Call, Contract, Namespace, check
from opspec.ops import linear


def fp8_linear(
    xp: Namespace,
    x: Array,
    weight: Array,
    bias: Array | None = None,
    *,
    x_scale: float | Array = 1.0,
    weight_scale: float | Array = 1.0,
    gradient_scale: float | Array = 1.0,
    format: Literal["hybrid", "e4m3"] = "hybrid",
) -> Array:
    """`linear` with its three products taken in fp8.

        Q(z) = quantize_fp8(z, z_scale) / z_scale
        y = Q(x) @ Q(weight) + bias
        dx = Q(dy) @ Q(weight).T,  dweight = Q(x).T @ Q(dy),  dbias = sum(dy)

    `x` and `weight` are quantised to e4m3, each from its own dtype. The cotangent is quantised to
    e5m2 with "hybrid", and to e4m3 with "e4m3"; the bias's gradient uses it unquantised. Each
    scale is a positive number or a 0-d float32 array. Shapes and dtypes are those of `linear`.

    Gradients: `x`, `weight` and `bias`, as above: rounding and clipping count as the identity.
    Tolerances start from the exact fp8 operands. A kernel may round the product, the bias and the
    gradients to the dtype of `x`; a relaxed one may also accumulate in 14 bits.

    Left open: second derivatives; scales whose product overflows or underflows float32.
    """
    product = xp.matmul(xp.fp8(x, x_scale, "e4m3"), xp.fp8(weight, weight_scale, "e4m3"))
    y = xp.stored(product / x_scale / weight_scale)
    return y if bias is None else y + xp.stored(bias)


def gradient(
    xp: Namespace,
    dy: Array,
    x: Array,
    weight: Array,
    bias: Array | None,
    *,
    x_scale: float | Array,
    weight_scale: float | Array,
    gradient_scale: float | Array,
    format: str,
) -> dict[str, Array]:
    dy8 = xp.fp8(dy, gradient_scale, "e5m2" if format == "hybrid" else "e4m3")
    x8, weight8 = xp.fp8(x, x_scale, "e4m3"), xp.fp8(weight, weight_scale, "e4m3")
    dweight = xp.matmul(xp.matrix_transpose(linear.as_rows(xp, x8)), linear.as_rows(xp, dy8))
    gradients = {
        "x": xp.matmul(dy8, xp.matrix_transpose(weight8)) / gradient_scale / weight_scale,
        "weight": xp.stored(dweight / gradient_scale / x_scale),
    }
    if bias is not None:
        gradients["bias"] = xp.stored(xp.sum(linear.as_rows(xp, dy), axis=0))
    return gradients


def validate(call: Call) -> None:
    linear.validate(call)
    for name in ("x_scale", "weight_scale", "gradient_scale"):
        check.scale(call, name)
    check.word(call, "format", ("hybrid", "e4m3"))


CONTRACT = Contract(
    fp8_linear,
    validate=validate,
    results=linear.results,
    gradient=gradient,
    differentiable=("x", "weight", "bias"),
    autograd=False,
    autocast=("x",),
    multiplies_matrices=False,  # TF32 holds fp8 values exactly.
)
