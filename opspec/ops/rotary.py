from opspec._adapters.symbolic_sizes import same_shape, some
from opspec._contracts import Array, Call, Contract, Namespace, check, like_input


def rotary(xp: Namespace, x: Array, cos: Array, sin: Array, *, interleaved: bool = False) -> Array:
    """Rotate pairs of channels by an angle that depends on the position.

        (a, b) -> (a * cos - b * sin, b * cos + a * sin)

    `x` is (batch, heads, length, depth). The tables are (length, r / 2) or (batch, length, r / 2),
    where a batch of 1 serves every item. They turn the first r channels; the rest pass through.
    Pair i is channels (i, i + r / 2), or (2i, 2i + 1) if `interleaved`.

    The tables have the dtype of `x` or float32, and a kernel may round them to the former. They
    need not hold true cosines and sines, so a scale can be folded in.

    Gradients: `x`.
    """
    pairs = cos.shape[-1]
    if cos.ndim == 3:
        cos, sin = cos[:, None, ...], sin[:, None, ...]
    cos, sin = xp.stored(cos), xp.stored(sin)
    if interleaved:
        a, b = x[..., 0 : 2 * pairs : 2], x[..., 1 : 2 * pairs : 2]
    else:
        a, b = x[..., :pairs], x[..., pairs : 2 * pairs]
    parts = [a * cos - b * sin, b * cos + a * sin]
    if interleaved:
        parts = [xp.reshape(xp.stack(parts, axis=-1), (*xp.shape(x)[:3], 2 * pairs))]
    if 2 * pairs < x.shape[3]:
        parts.append(x[..., 2 * pairs :])
    return xp.concat(parts, axis=-1)


def gradient(
    xp: Namespace, dy: Array, x: Array, cos: Array, sin: Array, *, interleaved: bool
) -> dict[str, Array]:
    return {"x": rotary(xp, dy, cos, -sin, interleaved=interleaved)}


def validate(call: Call) -> None:
    batch, _, length, depth = check.floating(call, "x", "batch, heads, length, depth").shape
    shape = check.parameter(call, "cos").shape
    rows = [same_shape(shape[:-1], form) for form in ((length,), (batch, length), (1, length))]
    check.require(
        call,
        len(shape) > 0 and 2 * shape[-1] <= depth and some(rows),
        lambda: (
            f"cos must be ({length}, pairs) or ({batch}, {length}, pairs), with at most "
            f"{depth // 2} pairs; got shape {shape}. Give one row for each position, and each "
            "angle once."
        ),
    )
    check.parameter(call, "sin")
    check.shape(call, "sin", shape, "like cos")
    check.flag(call, "interleaved")


CONTRACT = Contract(
    rotary, validate=validate, results=like_input, gradient=gradient, differentiable=("x",)
)
