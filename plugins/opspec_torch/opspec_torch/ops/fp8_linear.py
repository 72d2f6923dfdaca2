"""`fp8_linear` on the fp8 tensor cores, whose sums keep about 14 bits."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from opspec import Call, Kernel
from opspec_torch.cuda import needs_capability
from opspec_torch.devices import is_cpu_or_nvidia
from opspec_torch.native import NATIVE, as_dtype
from opspec_torch.private_api import scaled_mm, unsafe_view

Scale = float | Tensor

_TILE = 16


class _Quantised(NamedTuple):
    matrix: Tensor
    inverse_scale: Tensor

    def transposed(self) -> "_Quantised":
        return _Quantised(self.matrix.t(), self.inverse_scale)


def _quantised(x: Tensor, scale: Scale, dtype: torch.dtype = torch.float8_e4m3fn) -> _Quantised:
    largest = torch.finfo(dtype).max  # Not every cast of PyTorch's saturates.
    matrix = (x.reshape(-1, x.shape[-1]).float() * scale).clamp_(-largest, largest).to(dtype)
    return _Quantised(matrix, x.new_ones((), dtype=torch.float32) / scale)


def _product(a: _Quantised, b: _Quantised, dtype: torch.dtype, bias: Any = None) -> Tensor:
    """cuBLASLt takes fp8 only with the summed axis contiguous in both operands."""
    left, right = a.matrix.contiguous(), b.matrix.t().contiguous().t()
    return scaled_mm(left, right, a.inverse_scale, b.inverse_scale, bias, out_dtype=dtype)


def fp8_linear(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    x_scale: Scale,
    weight_scale: Scale,
    gradient_scale: Scale,
    format: str,
) -> Tensor:
    operands = _quantised(x, x_scale), _quantised(weight, weight_scale)
    if bias is None:
        y = _product(*operands, x.dtype)
    elif x.dtype == torch.float32:  # The product adds a bias only to a 16-bit result.
        y = _product(*operands, x.dtype).add_(bias)
    else:
        y = _product(*operands, x.dtype, as_dtype(bias, x.dtype).contiguous())
    # Autograd forbids writing to a view that a custom gradient returns.
    return unsafe_view(y, (*x.shape[:-1], weight.shape[1]))


def backward(
    dy: Tensor,
    y: Tensor,
    x: Tensor,
    weight: Tensor,
    bias: Any = None,
    *,
    x_scale: Scale,
    weight_scale: Scale,
    gradient_scale: Scale,
    format: str,
    needs: Sequence[str],
) -> dict[str, Tensor]:
    gradients = {}
    if "x" in needs or "weight" in needs:
        dtype = torch.float8_e5m2 if format == "hybrid" else torch.float8_e4m3fn
        dy8 = _quantised(dy, gradient_scale, dtype)
    if "x" in needs:
        weight8 = _quantised(weight, weight_scale)
        gradients["x"] = _product(dy8, weight8.transposed(), x.dtype).view(x.shape)
    if "weight" in needs:
        gradients["weight"] = _product(_quantised(x, x_scale).transposed(), dy8, weight.dtype)
    if "bias" in needs:
        rows = dy.reshape(-1, dy.shape[-1])
        gradients["bias"] = as_dtype(rows.sum(0, dtype=torch.float32), bias.dtype)
    return gradients


def declines(call: Call) -> str | None:
    x, (inner, columns) = call["x"], call["weight"].shape
    if x.size == 0 or columns == 0:
        return "an input is empty"
    if inner % _TILE != 0 or columns % _TILE != 0:
        return "it needs a weight whose sizes 16 divides"
    if "weight" in call.needs_gradient and x.size // inner % _TILE != 0:
        return "the weight's gradient needs a number of rows that 16 divides"
    return needs_capability(call, 89)


KERNEL = Kernel(
    "fp8_linear",
    fp8_linear,
    framework="torch",
    devices=["cuda"],
    dtypes=["float32", "bfloat16", "float16"],
    precision="relaxed",
    declines=declines,
    backward=backward,
    reads_result=False,
    name=NATIVE,
    has_run_on=is_cpu_or_nvidia,
)
