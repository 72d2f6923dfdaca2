from opspec._contracts import Array, ArrayInfo, Call, Contract, Namespace, check
from opspec.ops import rms_norm
from opspec.ops.layer_norm import deviation


def add_rms_norm(
    xp: Namespace,
    x: Array,
    residual: Array,
    weight: Array | None = None,
    *,
    eps: float = 1e-6,
    offset: float = 0.0,
) -> tuple[Array, Array]:
    """Add a residual and normalise the sum, giving `y` and `total`.

        total = x + residual
        y = rms_norm(total, weight, eps=eps, offset=offset)

    `residual` has the shape of `x`, and its dtype or float32. `y` has the dtype of `x`, and
    `total` that of `residual`. The other arguments are those of `rms_norm`. No input is changed.

    Gradients: `x`, `residual` and `weight`. The first two are equal: that of `total` plus the one
    through the norm. A kernel may normalise the float32 sum, or the sum rounded to the dtype of
    `x`, and its backward pass may mix the two. It may also round whatever `rms_norm` may.

    Left open: a sum that overflows the dtype of `x`; whatever `rms_norm` leaves open.
    """
    total = x + residual
    return rms_norm.rms_norm(xp, xp.stored(total), weight, eps=eps, offset=offset), total


def gradient(
    xp: Namespace,
    cotangents: tuple[Array, Array | None],
    x: Array,
    residual: Array,
    weight: Array | None,
    *,
    eps: float,
    offset: float,
) -> dict[str, Array]:
    dy, dtotal = cotangents
    total = x + residual
    # Rounded apart, since a kernel may save the rounded sum beside the other's deviation.
    spread = deviation(xp, xp.stored(total), eps)
    gradients = rms_norm.gradient_at(xp, dy, xp.stored(total), spread, weight, offset)
    dsum = xp.stored(gradients["x"])
    if dtotal is not None:
        dsum = dsum + dtotal
    return gradients | {"x": dsum, "residual": dsum}


def validate(call: Call) -> None:
    rms_norm.validate(call)
    check.parameter(call, "residual")
    check.shape(call, "residual", call["x"].shape, "like x")


def results(call: Call) -> dict[str, ArrayInfo]:
    shape = call["x"].shape
    return {"y": ArrayInfo(shape, call.dtype), "total": ArrayInfo(shape, call["residual"].dtype)}


CONTRACT = Contract(
    add_rms_norm,
    validate=validate,
    results=results,
    gradient=gradient,
    differentiable=("x", "residual", "weight"),
)
