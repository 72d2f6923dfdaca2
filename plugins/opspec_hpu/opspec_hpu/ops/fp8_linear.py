from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from opspec_hpu.casts import E4M3, E5M2, as_scale, rounded, to_fp8
from opspec_hpu.device import fused_kernel, has_narrow_e4m3, lacks_fp8
from opspec_hpu.private_api import unsafe_view

Scale = float | Tensor


class Operand(NamedTuple):
    """A matrix of fp8 values. On Gaudi2, whose E4M3 cannot hold them all, they are in float32."""

    values: Tensor
    inverse_scale: Tensor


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
    y = _product(_operand(x, x_scale), _operand(weight, weight_scale), x.dtype)
    if bias is not None:
        y = y + bias
    return unsafe_view(y.to(x.dtype), (*x.shape[:-1], weight.shape[1]))


def backward(
    dy: Tensor,
    y: None,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    x_scale: Scale,
    weight_scale: Scale,
    gradient_scale: Scale,
    format: str,
    needs: Sequence[str],
) -> dict[str, Tensor]:
    dy8 = _operand(dy, gradient_scale, E5M2 if format == "hybrid" else E4M3)
    gradients = {}
    if "x" in needs:
        dx = _product(dy8, _operand(weight, weight_scale), x.dtype, transpose_b=True)
        gradients["x"] = dx.to(x.dtype).reshape(x.shape)
    if "weight" in needs:
        dweight = _product(_operand(x, x_scale), dy8, weight.dtype, transpose_a=True)
        gradients["weight"] = dweight.to(weight.dtype)
    if bias is not None and "bias" in needs:
        gradients["bias"] = dy.float().reshape(-1, dy.shape[-1]).sum(0).to(bias.dtype)
    return gradients


def _operand(x: Tensor, scale: Scale, dtype: torch.dtype = E4M3) -> Operand:
    rows, scale = x.reshape(-1, x.shape[-1]), as_scale(scale, x)
    values = rounded(rows, scale, dtype) if has_narrow_e4m3() else to_fp8(rows, scale, dtype)[0]
    return Operand(values, scale.reciprocal())


def _product(
    a: Operand, b: Operand, dtype: torch.dtype, transpose_a: bool = False, transpose_b: bool = False
) -> Tensor:
    """`a @ b`, unscaled, in `dtype` if the bridge can return that, and otherwise in float32."""
    if a.values.dtype == torch.float32:
        left = a.values.T if transpose_a else a.values
        right = b.values.T if transpose_b else b.values
        return left @ right * a.inverse_scale * b.inverse_scale
    dtype = dtype if dtype == torch.bfloat16 else torch.float32
    return torch.ops.hpu.fp8_gemm_v2(
        a.values, transpose_a, b.values, transpose_b, None, dtype, a.inverse_scale, b.inverse_scale
    )


KERNEL = fused_kernel("fp8_linear", fp8_linear, lacks_fp8, backward=backward, reads_result=False)
