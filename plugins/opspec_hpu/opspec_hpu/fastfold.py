"""FastFold's two fused softmaxes, for code that already calls them. They run on any device."""

from typing import Any

import opspec


def fused_softmax(x: Any, mask: Any, dim: int) -> Any:
    """`softmax(x + mask)` along `dim`. The mask broadcasts to `x`, and has no gradient."""
    return fused_softmax_bias(x, mask, None, dim)


def fused_softmax_bias(x: Any, mask: Any, bias: Any, dim: int) -> Any:
    """`softmax(x + mask + bias)` along `dim`. The bias broadcasts to `x`, and has a gradient."""
    if str(getattr(mask, "dtype", "")).endswith("bool"):  # opspec would not add it.
        raise TypeError(
            "fused_softmax: mask is added to x, but it is boolean. Pass 0 to keep and -inf to "
            'hide, or call opspec.get("softmax"), where true keeps.'
        )
    return opspec.get("softmax")(x, mask=mask, bias=bias, axis=dim)
