"""The cast to fp8 and the amax, from one read. Each program leaves its own maximum."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from opspec import ArrayInfo
from opspec.plugin import FP8_FORMATS
from opspec_torch.triton.binding import triton_kernel
from opspec_torch.triton.casts import fp8_codes
from opspec_torch.triton.tiles import load, own_tile, pointers
from opspec_torch.triton.tiling import Tiling, flattened

_TILE = 4096


@triton.jit
def _quantize_fp8(plan, x, codes, maxima, scale, IN_MEMORY: tl.constexpr, E4M3: tl.constexpr):
    tile = own_tile(plan)
    values = load(x, tile)
    factor = tl.load(scale) if IN_MEMORY else scale
    tl.store(pointers(codes, tile), fp8_codes(values * factor, E4M3), tile.inside)
    # As integers, magnitudes keep their order, and NaN is above them all.
    magnitudes = values.to(tl.int32, bitcast=True) & 0x7FFFFFFF
    tl.store(maxima + tl.program_id(0), tl.max(magnitudes))


def quantize_fp8(x: Tensor, scale: float | Tensor, *, format: str) -> tuple[Tensor, Tensor]:
    codes = x.new_empty(x.shape, dtype=torch.uint8)
    operands = flattened(x, codes)
    tiling = Tiling.elementwise(operands[0], _TILE)
    maxima = x.new_empty(tiling.row_tiles * tiling.blocks, dtype=torch.int32)
    tiling.over_tiles(
        _quantize_fp8,
        *operands,
        maxima=maxima,
        scale=scale if isinstance(scale, Tensor) else float(scale),
        IN_MEMORY=isinstance(scale, Tensor),
        E4M3=format == "e4m3",
    )
    amax = maxima.amax() if x.numel() else maxima.new_zeros(())
    return codes.view(getattr(torch, FP8_FORMATS[format].dtype)), amax.view(torch.float32)


def results(arguments: dict[str, Any]) -> list[ArrayInfo]:
    y = ArrayInfo(tuple(arguments["x"].shape), FP8_FORMATS[arguments["format"]].dtype)
    return [y, ArrayInfo((), "float32")]


KERNEL = triton_kernel("quantize_fp8", quantize_fp8, results=results)
