"""What the kernels made of PyTorch's own operators share."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from opspec import Call, Kernel
from opspec.plugin import FLOAT_DTYPES
from opspec_torch import modes

NATIVE = "native"


def native_kernel(
    op: str,
    function: Callable[..., Any],
    declines: Callable[[Call], str | None] | None = None,
    defers: Callable[[Call], str | None] | None = None,
    name: str = NATIVE,
    caveat: Callable[[Call], str | None] | None = None,
) -> Kernel:
    return Kernel(
        op,
        function,
        framework="torch",
        devices=None,
        dtypes=FLOAT_DTYPES,
        declines=declines,
        defers=defers,
        name=name,
        caveat=caveat,
    )


def when_traced(call: Call) -> str | None:
    """For a kernel whose operator writes to a list of tensors, which tracers follow badly."""
    if torch.compiler.is_compiling() or modes.in_transform():
        return "a compiler or a transform does better with the reference's operations"
    return None


def as_dtype(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """`Tensor.to`, without its microsecond when there is nothing to do."""
    return tensor if tensor.dtype == dtype else tensor.to(dtype)


def widened(tensor: Tensor) -> Tensor:
    """`tensor` in at least float32."""
    return tensor.float() if tensor.dtype in (torch.bfloat16, torch.float16) else tensor
