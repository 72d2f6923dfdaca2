"""`scaled_dot_product_attention`, with the derivatives that its fused kernels lack."""

import functools
import math
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import has_static_value
from torch.nn.functional import scaled_dot_product_attention

from opspec_torch import modes, private_api
from opspec_torch.autograd import twice_differentiable


def attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    *,
    is_causal: bool,
    scale: float | None,
    dropout: float,
    fused: bool,
) -> Tensor:
    """Attention under a `mask` that needs no gradient."""
    compiling = torch.compiler.is_compiling()
    if compiling and scale is not None and not has_static_value(scale) and q.itemsize >= 4:
        q, scale = q * scale, 1.0  # As an argument, each value would get a graph of its own.
    options: dict[str, Any] = {
        "dropout_p": dropout,
        "is_causal": is_causal,
        "scale": scale,
        "enable_gqa": plain_bool(k.shape[1] != q.shape[1]),
    }
    if not fused or (not compiling and (modes.in_transform() or modes.in_forward_mode())):
        return unfused(q, k, v, mask, options)
    output = scaled_dot_product_attention(q, k, v, mask, **options)
    if dropout > 0:
        return output
    return twice_differentiable(
        output, functools.partial(unfused, options=options), (q, k, v), mask
    )


def plain_bool(condition: bool) -> bool:
    """Decide a condition on symbolic values, which `bool` would leave symbolic."""
    return True if condition else False  # noqa: SIM210


def unfused(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, options: Any) -> Tensor:
    if mask is not None and mask.dtype == torch.bool:
        mask = torch.where(mask, q.new_zeros(()), -math.inf)
    return private_api.math_attention(q, k, v, mask, **options)[0]
