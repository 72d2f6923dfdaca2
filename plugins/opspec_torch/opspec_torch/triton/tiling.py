"""How a call is cut into tiles, and launched."""

import math
from contextlib import nullcontext
from typing import Any, NamedTuple, TypeAlias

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


View: TypeAlias = tuple[Any, ...]
"""A tensor as rows: the tensor, the step along a row, and the axes that find a row.

Those are a stride and a size each, innermost first, but the outermost needs no size. It is flat
because in a loop Triton 3.6 loses the constants of a nested tuple, such as a stride of 1.
"""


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
        step, row_stride = self._view(like)[1:3]
        if step > 1 and row_stride == 1:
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
        with torch.cuda.device_of(self.like), quietly:  # type: ignore[no-untyped-call]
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
        axes: list[int] = []
        for axis in reversed(range(len(shape))):
            if axis == self.axis or shape[axis] == 1:
                continue
            if axes and axes[-2] * axes[-1] == spread[axis]:
                axes[-1] *= shape[axis]
            else:
                axes += spread[axis], shape[axis]
        return tensor, spread[self.axis], *(axes[:-1] or [0])


def flattened(*tensors: Any) -> list[Any]:
    """Tensors of one shape, and `None`s, as one row each if that needs no copy."""
    if all(x is None or x.is_contiguous() for x in tensors):
        return [None if x is None else x.view(-1) for x in tensors]
    return list(tensors)


def _power_of_two(least: int) -> int:
    return 1 << max(least - 1, 0).bit_length()
