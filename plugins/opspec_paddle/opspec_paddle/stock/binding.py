"""What the stock kernels share."""

from collections.abc import Callable, Sequence
from typing import Any

from opspec import Call, Kernel

WIDE = ("float64", "float32")  # On a CPU, few of Paddle's operators take 16 bits.


def stock_kernel(
    op: str,
    name: str,
    function: Callable[..., Any],
    declines: Callable[[Call], str | None] | None = None,
    dtypes: Sequence[str] = WIDE,
) -> Kernel:
    return Kernel(
        op, function, framework="paddle", devices=None, dtypes=dtypes, declines=declines, name=name
    )
