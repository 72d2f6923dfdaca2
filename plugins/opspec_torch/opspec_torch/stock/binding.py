"""What the stock kernels share."""

from collections.abc import Callable
from typing import Any

from opspec import Call, Kernel
from opspec_torch.native import native_kernel


def stock_kernel(
    op: str,
    name: str,
    function: Callable[..., Any],
    declines: Callable[[Call], str | None] | None = None,
) -> Kernel:
    return native_kernel(op, function, declines, name=name)


def mixes_dtypes(call: Call, *names: str) -> str | None:
    """Why the arguments `names` cannot go to an operator that takes one dtype."""
    for path, array in call.arrays.items():
        if path.partition(".")[0] in names and array.dtype != call.dtype:
            return "it takes one dtype"
    return None
