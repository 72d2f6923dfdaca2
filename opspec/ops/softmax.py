import math
from typing import Any

from opspec._contracts import Array, Call, Contract, Namespace, check, like_input

LSE_LIMIT = 1e4


def softmax(
    xp: Namespace,
    x: Array,
    *,
    mask: Array | None = None,
    bias: Array | None = None,
    scale: float = 1.0,
    axis: int = -1,
) -> Array:
    """Normalise scaled, biased and masked scores along one axis.

        s = x * scale + bias, then masked
        y = exp(s) / sum(exp(s), axis)

    A boolean `mask` keeps where it is true. A float `mask` is added, like `bias`, but has no
    gradient. Both broadcast to `x`, and have its dtype or float32.

    Only false or -inf hides. A hidden weight is exactly 0, and a fully hidden row gives zeros
    and zero gradients. A NaN among the visible scores makes its row NaN.

    Gradients: `x` and `bias`. A kernel may compute them from the rounded `y`.

    Left open: a NaN in a hidden score; a score of +inf, or one that overflows float32; -inf in
    `x` unless `scale` is positive; a row of nothing but -inf in a call with neither `mask` nor
    `bias` (opspec's own kernels give zeros, the frameworks NaN).
    """
    weights, _ = normalise(xp, bias_and_mask(xp, scaled(x, scale), bias, mask), axis)
    return weights


def gradient(
    xp: Namespace, dy: Array, x: Array, *, bias: Array | None, scale: float, axis: int, **rest: Any
) -> dict[str, Array]:
    y = xp.stored(softmax(xp, x, bias=bias, scale=scale, axis=axis, **rest))
    ds = xp.stored(y * (dy - xp.sum(y * dy, axis=axis, keepdims=True)))
    gradients = {"x": scaled(ds, scale)}
    if bias is not None:
        gradients["bias"] = xp.stored(sum_to_shape(xp, ds, bias))
    return gradients


def scaled(x: Array, scale: float) -> Array:
    return x if scale == 1 else x * scale


def bias_and_mask(xp: Namespace, scores: Array, bias: Array | None, mask: Array | None) -> Array:
    if bias is not None:
        scores = scores + bias
    if mask is None:
        return scores
    return xp.where(mask, scores, -math.inf) if mask.dtype == xp.bool else scores + mask


def normalise(xp: Namespace, scores: Array, axis: int) -> tuple[Array, Array]:
    """The softmax and the log-sum-exp, which keeps `axis`."""
    shift = xp.shift(scores, axis)
    powers = xp.exp(scores - shift)
    total = xp.sum(powers, axis=axis, keepdims=True)
    hidden = xp.exact(total) == 0  # It is 0, or at least the peak's own 1.
    total = xp.where(hidden, 1.0, total)
    return powers / total, xp.where(hidden, -math.inf, shift + xp.log(total))


def lse_roundings(xp: Namespace, lse: Array) -> Array:
    """What weights lose when they are rebuilt from a float32 log-sum-exp, as far as is allowed."""
    size = xp.abs(xp.exact(lse))
    return xp.where(size < LSE_LIMIT, size, 0.0)


def sum_to_shape(xp: Namespace, full: Array, like: Array) -> Array:
    """The gradient of `like`, from that of its broadcast."""
    extra = full.ndim - like.ndim
    axes = tuple(a for a in range(full.ndim) if a < extra or like.shape[a - extra] == 1)
    return xp.reshape(xp.sum(full, axis=axes, keepdims=True), xp.shape(like)) if axes else full


def validate_bias_and_mask(call: Call, shape: tuple[int, ...], what: str) -> None:
    if call["mask"] is not None:
        dtype = check.array(call, "mask").dtype
        if "int" in dtype:  # "Cast it" would invite a float mask, whose zeros hide nothing.
            problem = f"mask must be boolean or float, got {dtype}. If 0 hides, pass mask != 0."
            check.refuse(call, problem, TypeError)
        check.of_dtype(call, "mask", ("bool", call.dtype, "float32"))
        check.broadcasts(call, "mask", shape, what)
    if call.arguments.get("bias") is not None:
        check.parameter(call, "bias")
        check.broadcasts(call, "bias", shape, what)


def validate(call: Call) -> None:
    x = check.floating(call, "x", "..., width")
    validate_bias_and_mask(call, x.shape, "the shape of x")
    check.number(call, "scale")
    check.integer(call, "axis", -x.ndim, x.ndim - 1)


CONTRACT = Contract(
    softmax,
    validate=validate,
    results=like_input,
    gradient=gradient,
    differentiable=("x", "bias"),
)
