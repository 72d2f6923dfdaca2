from collections.abc import Sequence
from typing import Any

from opspec._base.formats import HALF_DTYPES, wide_dtype
from opspec._contracts import Array, ArrayInfo, Call, Contract, Namespace, check


def unscale_gradients(
    xp: Namespace, grads: Sequence[Array], scale: float | Array
) -> tuple[tuple[Array, ...], Array]:
    """Divide gradients by the loss scale. Also return whether any is not finite.

        unscaled = [g / scale for g in grads]
        found_inf = any element of any g is infinite or NaN

    `grads` is a list of any shapes, in float32 and 16-bit dtypes, or all in float64. 16-bit
    gradients come back in float32, since they would underflow again in their own dtype. `scale`
    is a positive number or a 0-d float32 array.

    `found_inf` is a 0-d boolean array, judged exactly, for `adamw`'s `skip` and for
    `update_loss_scale`.

    Left open: `found_inf` when only the division overflows.
    """
    found = [xp.any(~xp.isfinite(g)) for g in grads]
    return tuple(g / scale for g in grads), xp.any(xp.stack(found))


def validate(call: Call) -> None:
    count = check.sequence(call, "grads")
    is_double = check.floating(call, "grads.0").dtype == "float64"
    dtypes = ("float64",) if is_double else ("float32", *HALF_DTYPES)
    for index in range(count):
        check.of_dtype(call, f"grads.{index}", dtypes)
    check.scale(call, "scale")


def results(call: Call) -> dict[str, Any]:
    unscaled = tuple(ArrayInfo(g.shape, wide_dtype(g.dtype)) for g in call["grads"])
    return {"unscaled": unscaled, "found_inf": ArrayInfo((), "bool")}


CONTRACT = Contract(unscale_gradients, validate=validate, results=results)
