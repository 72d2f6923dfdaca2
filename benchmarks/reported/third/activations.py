"""Reported faults of gelu kernels."""

import torch
from torch import Tensor

from ..fault import Function, reported, wrong_on
from ..first.activations import ALL, _gelu
from ..first.products import read_densely, replaced


@reported(
    "gelu",
    "https://github.com/huggingface/kernels-community/issues/106",
    ALL,
    wrong_on("gelu", lambda: {"x": torch.randn(8, 2304).chunk(2, -1)[0]}),
)
def chunk_is_read_as_contiguous(faulty: bool) -> Function:
    """A strided input, such as one half of a gated projection, is read as if it had no gaps."""

    def gelu(x: Tensor, approximate: bool = False) -> Tensor:
        if faulty and not x.is_contiguous():
            x = replaced(x, read_densely(x))
        return _gelu(x, approximate).to(x.dtype)

    return gelu
