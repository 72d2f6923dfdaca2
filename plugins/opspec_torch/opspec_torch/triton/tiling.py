"""How a call is cut into tiles, and launched."""

import math
from contextlib import nullcontext
from typing import Any, NamedTuple

import numpy as np
import torch
import triton.language as tl
from torch import Tensor

from opspec_torch.triton.casts import INTERPRETED

# In elements. A thread holds 16 of each operand, which is two 16-byte loads of 16-bit data.
_TILE = 2048
_PER_WARP = 512
_MOST_WARPS = 16
_LONGEST_HELD = 16384
_STREAMED = 8192
# Where rows are adjacent in memory and columns are not, a tile needs many rows to read whole lines.
_ADJACENT_ROWS = 32


class View(NamedTuple):
    """A tensor as rows. `sizes` and `strides` find a row, and `step` moves along it."""

    base: Any
    sizes: tuple[int, ...]
    strides: tuple[int, ...]
    step: int


class Plan(NamedTuple):
    """`rows` by `width` elements, in tiles of `ROWS` by `BLOCK`. A `WIDE` row has many `blocks`."""

    rows: int
    width: int
    blocks: int
    ROWS: tl.constexpr
    BLOCK: tl.constexpr
    WIDE: tl.constexpr
    INDEX: tl.constexpr
    """The dtype of a row's number. It is divided, which is far cheaper in 32 bits."""


class Tiling:
    """The tiles of `like`, whose rows run along `axis`. A row up to `longest` is one block."""

    def __init__(self, like: Tensor, axis: int = -1, longest: int = _LONGEST_HELD) -> None:
        self.like, self.axis = like, axis % like.ndim
        width = like.shape[axis]
        rows = math.prod(like.shape[: self.axis] + like.shape[self.axis + 1 :])
        _, _, strides, step = self._view(like)
        if step > 1 and strides[-1] == 1:
            longest = min(longest, _STREAMED) // _ADJACENT_ROWS
            block = _power_of_two(min(width, longest))
            height = max(_TILE // block, _ADJACENT_ROWS)
        else:
            block = _power_of_two(width) if width <= longest else min(longest, _STREAMED)
            height = max(_TILE // block, 1)
        self.row_tiles, self.blocks = -(-rows // height), -(-width // block)
        self.warps = min(height * block // _PER_WARP, _MOST_WARPS)
        index = tl.int32 if rows < 2**31 else tl.int64
        constants = map(tl.constexpr, (height, block, self.blocks > 1, index))
        self.plan = Plan(rows, width, self.blocks, *constants)

    @classmethod
    def elementwise(cls, like: Tensor, size: int = _TILE) -> "Tiling":
        """For a kernel that needs no whole row."""
        return cls(like, longest=size)

    def over_rows(self, kernel: Any, *operands: Any, **others: Any) -> None:
        """Run a program for each tile of whole rows."""
        self.launch(kernel, self.row_tiles, *operands, **others)

    def over_tiles(self, kernel: Any, *operands: Any, **others: Any) -> None:
        self.launch(kernel, self.row_tiles * self.blocks, *operands, **others)

    def launch(self, kernel: Any, programs: int, *operands: Any, **others: Any) -> None:
        """Call `kernel(plan, *operands, **others)`, with a `View` of each tensor in `operands`."""
        if self.like.numel() == 0:
            return
        views = [self._view(x) if isinstance(x, Tensor) else x for x in operands]
        quietly = np.errstate(all="ignore") if INTERPRETED else nullcontext()
        with torch.cuda.device_of(self.like), quietly:
            # A fused `x * scale - top` would subtract a rounded score from an unrounded one. With
            # no fusion, a GPU also rounds each sum and product as the interpreter does.
            kernel[(programs,)](
                self.plan, *views, **others, num_warps=self.warps, enable_fp_fusion=False
            )

    def _view(self, tensor: Tensor) -> View:
        """`tensor`, broadcast by strides of 0, with as few axes as a kernel must divide by."""
        tensor, shape = tensor.resolve_neg(), self.like.shape
        own = zip(tensor.shape, tensor.stride(), strict=True)
        spread = [0] * (len(shape) - tensor.ndim) + [s if n > 1 else 0 for n, s in own]
        sizes: list[int] = []
        strides: list[int] = []
        for axis, (size, stride) in enumerate(zip(shape, spread, strict=True)):
            if axis == self.axis or size == 1:
                continue
            if sizes and strides[-1] == size * stride:
                size *= sizes.pop()
                strides.pop()
            sizes.append(size)
            strides.append(stride)
        return View(tensor, tuple(sizes or [1]), tuple(strides or [0]), spread[self.axis])


def flattened(*tensors: Any) -> list[Any]:
    """Tensors of one shape, and `None`s, as one row each if that needs no copy."""
    if all(x is None or x.is_contiguous() for x in tensors):
        return [None if x is None else x.view(-1) for x in tensors]
    return list(tensors)


def _power_of_two(least: int) -> int:
    return 1 << max(least - 1, 0).bit_length()
