from typing import Literal

from opspec._contracts import Array, ArrayInfo, Call, Contract, Namespace, check
from opspec.ops.swiglu import sigmoid, silu_slope


def causal_conv1d(
    xp: Namespace,
    x: Array,
    weight: Array,
    bias: Array | None = None,
    *,
    state: Array | None = None,
    activation: Literal["silu"] | None = None,
) -> tuple[Array, Array]:
    """Convolve each channel with its own short filter, which sees no later step.

        p = concat(state, x) along the length
        y[t] = activation(bias + sum over j < taps of weight[j] * p[t + j])

    `x` is (batch, length, channels), `weight` is (taps, channels) and `bias` is (channels,). The
    last tap meets the current step. `weight` and `bias` have the dtype of `x`, or float32.
    `activation` is None or "silu".

    Returns `y` and the new state, which is the last taps - 1 rows of `p`, exactly. `state` is
    (batch, taps - 1, channels) in the dtype of `x`, or zeros, and is left unchanged. A sequence
    that is cut anywhere, with the state passed on, gives the same result. A NaN in `x` reaches only
    the steps whose filter covers it.

    Gradients: `x`, `weight`, `bias` and `state`. A kernel may round `weight` and `bias` to the
    dtype of `x`; likewise the sum, before and after the bias is added, and each gradient.

    Left open: an infinity; a sum or a gradient that overflows when it is so rounded.
    """
    padded, history = _padded(xp, x, weight, state), weight.shape[0] - 1
    y = _filtered(xp, padded, weight, bias)
    last = padded[:, -history:] if history else padded[:, :0]
    # A view would keep the whole sequence alive.
    return y * sigmoid(xp, y) if activation else y, xp.astype(last, x.dtype, copy=True)


def sum_of_steps(xp: Namespace, x: Array) -> Array:
    """Over the batch and the length.

    One loop over both carries each sequence's sum through the others' steps, even where the
    sequences cancel in the end. As in any sum, that may cost a tenth of a rounding a step.
    """
    batch, length = xp.shape(x)[:2]
    return xp.sum(xp.slack(xp.sum(x, axis=1), (batch - 1) * length // 10), axis=0)


def _blank(xp: Namespace, x: Array, weight: Array) -> Array:
    batch, _, channels = xp.shape(x)
    return xp.zeros((batch, weight.shape[0] - 1, channels), dtype=x.dtype, device=x.device)


def _padded(xp: Namespace, x: Array, weight: Array, state: Array | None) -> Array:
    return xp.concat([_blank(xp, x, weight) if state is None else state, x], axis=1)


def _windows(padded: Array, taps: int) -> list[Array]:
    """What each tap meets. They are counted from the ends, as a graph may not know the length."""
    return [padded[:, tap : tap + 1 - taps or None] for tap in range(taps)]


def _weighted(xp: Namespace, windows: list[Array], weight: Array) -> Array:
    weight = xp.stored(weight)
    total = windows[0] * weight[0]
    for tap in range(1, len(windows)):
        total = total + windows[tap] * weight[tap]
    return xp.stored(total)


def _filtered(xp: Namespace, padded: Array, weight: Array, bias: Array | None) -> Array:
    taps = weight.shape[0]
    total = _weighted(xp, _windows(padded, taps), weight)
    return total if bias is None else xp.stored(total + xp.slack(xp.stored(bias), 1, terms=taps))


def gradient(
    xp: Namespace,
    cotangent: tuple[Array, Array | None],
    x: Array,
    weight: Array,
    bias: Array | None,
    *,
    state: Array | None,
    activation: str | None,
) -> dict[str, Array]:
    (dy, dlast), taps = cotangent, weight.shape[0]
    padded, blank = _padded(xp, x, weight, state), _blank(xp, x, weight)
    if activation:
        y = _filtered(xp, padded, weight, bias)
        dy = xp.stored(dy * silu_slope(y, sigmoid(xp, y)))
    dpadded = _weighted(xp, _windows(xp.concat([blank, dy, blank], axis=1), taps)[::-1], weight)
    if dlast is not None:
        dpadded = dpadded + xp.concat([xp.zeros_like(x), dlast], axis=1)
    dweight = [sum_of_steps(xp, dy * window) for window in _windows(padded, taps)]
    return {
        "x": dpadded[:, taps - 1 :],
        "weight": xp.stored(xp.stack(dweight)),
        "bias": xp.stored(sum_of_steps(xp, dy)),
        "state": dpadded[:, : taps - 1],
    }


def validate(call: Call) -> None:
    batch, _, channels = check.floating(call, "x", "batch, length, channels").shape
    taps, columns = check.parameter(call, "weight", "taps, channels").shape
    check.require(
        call,
        columns == channels,
        lambda: (
            f"weight must be (taps, channels) with the {channels} channels of x, its last axis; "
            f"got shape {(taps, columns)}. If either has its channels first, pass its transpose."
        ),
    )
    if taps == 0:
        check.refuse(call, f"weight has no taps, in shape {(taps, columns)}. Give it at least one.")
    if call["bias"] is not None:
        check.parameter(call, "bias")
        check.shape(call, "bias", (channels,), "one value for each channel")
    if call["state"] is not None:
        check.like_data(call, "state")
        check.shape(call, "state", (batch, taps - 1, channels), "the last taps - 1 steps of x")
    if call["activation"] not in (None, "silu"):
        got = check.describe(call["activation"])
        check.refuse(call, f'activation must be "silu" or None, got {got}. Swish is "silu".')


def results(call: Call) -> dict[str, ArrayInfo]:
    batch, _, channels = shape = call["x"].shape
    state = batch, call["weight"].shape[0] - 1, channels
    return {"y": ArrayInfo(shape, call.dtype), "state": ArrayInfo(state, call.dtype)}


CONTRACT = Contract(
    causal_conv1d,
    validate=validate,
    results=results,
    gradient=gradient,
    differentiable=("x", "weight", "bias", "state"),
    autocast=("x", "weight", "bias", "state"),
    multiplies_matrices=False,
)
