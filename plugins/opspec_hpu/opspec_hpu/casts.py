"""The contract's casts to fp8, built on those of the Gaudi bridge."""

import torch
from torch import Tensor

E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2


def as_scale(scale: float | Tensor, like: Tensor) -> Tensor:
    if isinstance(scale, Tensor):
        return scale.detach()
    return torch.full((), scale, dtype=torch.float32, device=like.device)


def to_fp8(
    x: Tensor, scale: Tensor | None, dtype: torch.dtype, *, with_amax: bool = False
) -> tuple[Tensor, Tensor]:
    # From float32, so that the product with the scale is not rounded to 16 bits first.
    return torch.ops.hpu.cast_to_fp8_v2(x.detach().float(), scale, False, with_amax, dtype)


def rounded(x: Tensor, scale: Tensor, dtype: torch.dtype) -> Tensor:
    """The contract's fp8 values of `x * scale`, in float32, even where E4M3 ends at 240."""
    scaled = x.float() * scale
    if dtype == E5M2:
        return _round_trip(scaled, dtype)
    # Halving changes no significand, except near the subnormals.
    factor = torch.where(scaled.abs() > 1, 2.0, 1.0)
    return _round_trip(scaled.clamp(-448, 448) / factor, dtype) * factor


def _round_trip(x: Tensor, dtype: torch.dtype) -> Tensor:
    return torch.ops.hpu.cast_from_fp8(to_fp8(x, None, dtype)[0], None, torch.float32)
