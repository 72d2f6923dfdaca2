import math
from collections.abc import Callable
from typing import Any

from numpy.typing import NDArray

from opspec._base.trees import is_array
from opspec._contracts import Array, Call, Contract, Namespace, check, like_input

_RANGES = {
    "temperature": (2.0**-126, check.FLOAT32_MAX, "For greedy decoding, pass top_k=1."),
    "top_k": (1, math.inf, "To keep all, pass None or the size of the vocabulary."),
    "top_p": (0, 1, "To keep all, pass None or 1."),
    "min_p": (0, 1, "To keep all, pass None or 0."),
}


def filter_logits(
    xp: Namespace,
    logits: Array,
    *,
    temperature: float | Array = 1.0,
    top_k: int | Array | None = None,
    top_p: float | Array | None = None,
    min_p: float | Array | None = None,
) -> Array:
    """Divide logits by a temperature, and give -inf to the tokens that sampling must not draw.

        z = logits / temperature

    1. `top_k` keeps the tokens that are at least the k-th largest, so ties stay.
    2. `top_p` takes p = softmax(z) over the survivors, and keeps a token if the more probable
       ones sum to less than `top_p`.
    3. `min_p` keeps a token if its probability is at least `min_p` times the largest.

    The most probable token always stays. `logits` is (rows, vocabulary), and may hold -inf. Each
    option is a number, or an array (rows,): of integers for `top_k`, and otherwise of float32 or
    the dtype of `logits`. `temperature` is positive, `top_k` is at least 1, and the other two are
    from 0 to 1. An array with another value raises `ValueError` in an eager call on the CPU.

    A kernel compares in float32. It may give either verdict on a token that is within rounding of
    a threshold. Of the tokens that tie where `top_p` cuts, it may keep any that are enough to
    reach it; opspec's own kernels keep them all. There are no gradients.

    Left open: a row with a NaN or +inf, or with an option that is out of range; a z that overflows
    the dtype of `logits`.
    """
    temperature, top_k, top_p, min_p = map(_as_column, (temperature, top_k, top_p, min_p))
    z = logits / temperature
    if top_k is None and top_p is None and min_p is None:
        return z
    order = None if top_k is None and top_p is None else xp.argsort(logits)
    is_barred = logits == -math.inf
    if top_k is not None:
        kth = xp.take_along_axis(order, _place_of_kth(xp, order, top_k))
        is_barred = is_barred | _is_below(xp, logits, z, kth)
    dropped, nucleus = is_barred, None
    if top_p is not None or min_p is not None:
        powers = xp.where(is_barred, 0.0, xp.exp(z - xp.shift(z, -1)))
        if min_p is not None:
            is_barred = is_barred | ((powers < min_p) & (logits < xp.shift(logits, -1)))
        dropped = is_barred
        if top_p is not None:
            nucleus = _Nucleus(xp, logits, powers, top_p)
            dropped = dropped | nucleus.excluded(order)

    def allows(own: Array) -> Array:
        """Whether a row may drop just these."""
        may_go = is_barred if nucleus is None else is_barred | nucleus.may_exclude(own)
        is_right = xp.all((own & may_go) | (~own & ~is_barred), axis=-1, keepdims=True)
        return is_right if nucleus is None else is_right & nucleus.may_hold(~own)

    return xp.where(xp.chosen("dropped", dropped, allows), -math.inf, z)


def _as_column(option: Any) -> Any:
    return option[:, None] if is_array(option) else option


def _place_of_kth(xp: Namespace, order: Array, top_k: int | Array) -> Array:
    count = order.shape[1]
    k = xp.astype(top_k, xp.int64) if is_array(top_k) else min(top_k, count)
    return count - xp.clip(xp.zeros_like(order[:, :1]) + k, 1, count)


def _is_below(xp: Namespace, logits: Array, rounded: Array, token: Array) -> Array:
    """Equal logits always tie. Others may, once they are rounded."""
    is_lower = logits < xp.take_along_axis(logits, token)
    return is_lower & (rounded < xp.take_along_axis(rounded, token))


class _Nucleus:
    """The tokens that `top_p` keeps. `powers` are their probabilities, but for a factor."""

    def __init__(self, xp: Namespace, logits: Array, powers: Array, top_p: float | Array) -> None:
        self._xp, self._logits, self._powers, self._top_p = xp, logits, powers, top_p

    def excluded(self, order: Array) -> Array:
        """It sums from the least probable up, so that no small term is lost."""
        xp = self._xp
        tails = xp.cumulative_sum(xp.take_along_axis(self._powers, order), axis=-1)
        is_out = xp.exact(self._is_reached(tails[:, -1:], tails)) & (self._top_p < 1)
        count = xp.sum(xp.astype(is_out[:, :-1], xp.int64), axis=-1, keepdims=True)
        return self._logits < xp.take_along_axis(self._logits, xp.take_along_axis(order, count))

    def _is_reached(self, total: Array, rest: Array) -> Array:
        """Whether all but `rest` make up `top_p`. Summed either way, they err as `total` does."""
        return total - rest >= self._top_p * total

    def _are_enough_without(self, rest: Array) -> Array:
        xp, powers = self._xp, self._powers
        parts = (powers, xp.where(rest, powers, 0.0))
        return self._is_reached(*(xp.sum(part, axis=-1, keepdims=True) for part in parts))

    def _last(self, kept: Array) -> Array:
        return self._xp.argsort(self._xp.where(kept, self._logits, math.inf))[:, :1]

    def may_exclude(self, dropped: Array) -> Array:
        """The rest must be enough, and none of them less probable."""
        xp, powers = self._xp, self._powers
        is_less = powers <= xp.take_along_axis(powers, self._last(~dropped))
        has_rest = xp.any(~dropped, axis=-1, keepdims=True)
        return is_less & has_rest & self._are_enough_without(dropped)

    def may_hold(self, kept: Array) -> Array:
        """Those above the last that is kept must not be enough already."""
        is_above = _is_below(self._xp, -self._logits, -self._powers, self._last(kept))
        is_first = ~self._xp.any(is_above, axis=-1, keepdims=True)
        return is_first | ~self._are_enough_without(~is_above)


def validate(call: Call) -> None:
    shape = check.floating(call, "logits", "rows, vocabulary").shape
    if shape[1] == 0:
        check.refuse(call, f"logits has no tokens: its shape is {shape}. They are its last axis.")
    for name, (low, high, _) in _RANGES.items():
        if name in call.arrays:
            (check.integers if name == "top_k" else check.parameter)(call, name)
            check.shape(call, name, shape[:1], "one value for each row of logits")
        elif call[name] is not None or name == "temperature":
            value = call[name]
            if isinstance(value, tuple):
                problem = f"{name} must be a number or an array, got {check.describe(value)}."
                check.refuse(call, f"{problem} Convert it to an array.", TypeError)
            if isinstance(value, int | float) and not low <= value <= high:
                _refuse(call, name, value)
            if name == "top_k":
                check.integer(call, name, 1)
            else:
                check.number(call, name, low, high)


def _refuse(call: Call, name: str, value: Any) -> None:
    low, high, remedy = _RANGES[name]
    limits = {"temperature": "positive and finite", "top_k": "at least 1"}.get(
        name, f"from {low} to {high}"
    )
    check.refuse(call, f"{name} must be {limits}, got {value}. {remedy}")


def _in_range(name: str) -> Callable[[Call, NDArray[Any]], None]:
    def inspect(call: Call, values: NDArray[Any]) -> None:
        (low, high, _), wide = _RANGES[name], values.astype("float64")
        if (stray := values[~((wide >= low) & (wide <= high))]).size:
            _refuse(call, name, stray[0])

    return inspect


CONTRACT = Contract(
    filter_logits,
    validate=validate,
    results=like_input,
    value_rules={name: _in_range(name) for name in _RANGES},
)
