import math
from typing import Literal

from opspec._base.formats import FP8_FORMATS
from opspec._contracts import Array, ArrayInfo, Call, Contract, Namespace, check
from opspec.ops.quantize_fp8 import Fp8Format

_SMALLEST = 2.0**-126


def update_fp8_scale(
    xp: Namespace,
    scale: Array,
    history: Array,
    *,
    format: Fp8Format = "e4m3",
    margin: int = 0,
    algorithm: Literal["max", "most_recent"] = "max",
    power_of_two: bool = False,
    interval: int = 1,
    step: int | Array = 0,
) -> tuple[Array, Array]:
    """One update of delayed scaling: return the new scale and the new history.

        amax = max(history), or history[0] with "most_recent"
        scale = largest / amax / 2**margin
        history = [0, history[2], ..., history[-1], history[0]]

    `scale` has any shape, an element for each quantised tensor, and `history` is
    (length, *scale.shape). Both are float32. Between updates the caller keeps the largest amax
    from `quantize_fp8` in `history[0]`, so "max" sees the last `length` updates.

    `largest` is 448 or 57344, by `format`. The quotient is rounded to float32, and is the largest
    float32 if it overflows. With `power_of_two` it is then rounded down to a power of two, as in
    Transformer Engine up to 0.12. The scale is at least 2**-126. Where amax is 0, infinite or
    NaN, the scale stays as it is.

    The update happens only when `interval` divides `step`, an integer or a 0-d integer array.
    Otherwise both arrays are returned as they are.

    Both results are judged bit for bit.

    Left open: a negative or subnormal amax.
    """
    amax = xp.max(history, axis=0) if algorithm == "max" else history[0, ...]
    usable = (amax > 0) & (amax < math.inf)
    ratio = xp.clip(xp.quotient(FP8_FORMATS[format].largest, amax), None, check.FLOAT32_MAX)
    if power_of_two:
        ratio = _power_of_two_below(xp, ratio)
    updated = xp.where(usable, xp.clip(ratio * 2.0**-margin, _SMALLEST, None), scale)

    newest = history[:1, ...]
    rolled = xp.zeros_like(newest)
    if history.shape[0] > 1:
        rolled = xp.concat([rolled, history[1:, ...][1:, ...], newest], axis=0)
    is_due = (xp.astype(xp.zeros_like(scale), xp.int64) + step) % interval == 0
    return xp.where(is_due, updated, scale), xp.where(is_due, rolled, history)


def _power_of_two_below(xp: Namespace, x: Array) -> Array:
    """By bisection, which is exact where a logarithm is not."""
    power = xp.zeros_like(x) + _SMALLEST
    for exponent in (127, 64, 32, 16, 8, 4, 2, 1):
        larger = power * 2.0**exponent
        power = xp.where(larger <= x, larger, power)
    return power


def validate(call: Call) -> None:
    shape = check.of_dtype(call, "scale", ("float32",)).shape
    history = check.of_dtype(call, "history", ("float32",), "length, ...")
    length = max(history.shape[0], 1)
    check.shape(call, "history", (length, *shape), "some steps of amax for each scale")
    check.word(call, "format", tuple(FP8_FORMATS))
    check.integer(call, "margin", 0, 126)
    check.word(call, "algorithm", ("max", "most_recent"))
    check.flag(call, "power_of_two")
    check.integer(call, "interval", 1, 2**31 - 1)
    if "step" in call.arrays:
        check.counter(call, "step")
    else:
        check.integer(call, "step", 0, 2**63 - 1)


def results(call: Call) -> dict[str, ArrayInfo]:
    return {name: ArrayInfo(call[name].shape, "float32") for name in ("scale", "history")}


CONTRACT = Contract(update_fp8_scale, validate=validate, results=results)
