"""Reported faults of softmax kernels."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from ..fault import Function, reported, wrong_on
from ..first import softmax as first

ALL = ["float32", "bfloat16", "float16"]

_softmax = first.nan_row_is_zeros.build(False)
_masked_softmax = first.hidden_row_is_uniform.build(False)


@reported(
    "softmax",
    "https://github.com/paiml/aprender/pull/2152",
    ALL,
    wrong_on("softmax", lambda: {"x": torch.tensor([[1.0, 2.0], [3.0, 4.0]]), "axis": 0}),
)
def axis_is_ignored(faulty: bool) -> Function:
    """The last axis is normalised, whichever one is asked for."""

    def softmax(x: Tensor, axis: int = -1) -> Tensor:
        return _softmax(x, -1 if faulty else axis)

    return softmax


@reported(
    "softmax",
    "https://github.com/tracel-ai/burn/issues/4815",
    ALL,
    wrong_on("softmax", lambda: {"x": torch.arange(1.0, 13.0).reshape(3, 4).T, "axis": 1}),
)
def view_is_read_in_storage_order(faulty: bool) -> Function:
    """A transposed or otherwise strided `x` is read as if its storage were contiguous."""

    def softmax(x: Tensor, axis: int = -1) -> Tensor:
        if faulty and not x.is_contiguous():
            stored = x.untyped_storage().nbytes() // x.element_size() - x.storage_offset()
            memory = x.detach().as_strided((min(stored, x.numel()),), (1,))
            misread = pad(memory, (0, x.numel() - len(memory))).reshape(x.shape)
            x = misread + torch.where(x.isfinite(), x - x.detach(), 0.0)
        return _softmax(x, axis)

    return softmax


def _short_sentence() -> dict[str, Any]:
    mask = torch.ones(4, 1, 24, 24, dtype=torch.bool)
    return {"x": torch.randn(4, 12, 24, 24).half(), "mask": mask}


@reported(
    "softmax",
    "https://github.com/NVIDIA/Megatron-LM/issues/132",
    ["bfloat16", "float16"],
    wrong_on("softmax", _short_sentence),
)
def short_rows_sum_part_of_each_load(faulty: bool) -> Function:
    """In masked 16-bit rows of at most 64, a thread loads four scores but sums only one or two."""

    def softmax(x: Tensor, mask: Tensor | None = None, scale: float = 1.0) -> Tensor:
        width = x.shape[-1]
        # The fix applies where a row, padded to a power of two, is under four for each of 32 lanes.
        if not (faulty and mask is not None and x.element_size() == 2 and 0 < width <= 64):
            return _masked_softmax(x, mask, scale)
        y = _masked_softmax(x.double(), mask, scale)
        summed = torch.arange(width) % 4 < math.ceil(width / 32)
        total = (y * summed).sum(-1, keepdim=True)
        return (y / torch.where(total > 0, total, 1.0)).to(x.dtype)

    return softmax
