"""PyTorch's grouped product, and its CPU products with integer weights."""

from functools import partial

import torch
from torch import Tensor

from opspec_conformance import declare

aten = torch.ops.aten


@declare(
    op="grouped_linear",
    sizes={"inner": [24, 8, 64, 136], "columns": [16, 8, 40, 136]},
    leaves_open=["padding", "bad-sizes", "mixed-dtypes"],
)
def grouped_mm(x: Tensor, weight: Tensor, group_sizes: Tensor) -> Tensor:
    try:
        return torch.nn.functional.grouped_mm(x, weight, offs=group_sizes.cumsum(0).int())
    except RuntimeError as error:
        if "strides" in str(error):  # It takes some views, which "strided" would leave out too.
            raise NotImplementedError("it refuses these strides") from error
        raise


@declare(
    op="quantized_linear",
    fixed={"group_size": [32, 64, 128, 256]},
    sizes={"rank": 2, "columns": [16, 48, 64, 80, 144], "inner": [256, 512, 1280]},
    gradients=False,
    leaves_open=["mixed-dtypes"],
)
def int4pack_mm(
    x: Tensor, codes: Tensor, scales: Tensor, zeros: Tensor | None = None, *, group_size: int
) -> Tensor:
    wide = torch.stack([codes & 15, codes >> 4], 1).flatten(0, 1).T.int().contiguous()
    weight = aten._convert_weight_to_int4pack_for_cpu(wide, 1)
    offsets = scales * (0 if zeros is None else 8 - zeros.to(scales.dtype))
    pairs = torch.stack([scales, offsets], 2).contiguous()
    return aten._weight_int4pack_mm_for_cpu(x.contiguous(), weight, group_size, pairs)


declare_int8 = partial(
    declare,
    op="quantized_linear",
    fixed={"bits": 8, "group_size": 2**20},
    sizes={"rank": 2},
    gradients=False,
    leaves_open=["empty", "mixed-dtypes"],
)


@declare_int8(dtypes=["float32", "float16"])
def int8pack_mm(x: Tensor, codes: Tensor, scales: Tensor) -> Tensor:
    weight = (codes ^ 128).view(torch.int8).T.contiguous()
    return aten._weight_int8pack_mm(x.contiguous(), weight, scales[0])


@declare_int8(dtypes=["bfloat16"])
def int8pack_mm_bfloat16(x: Tensor, codes: Tensor, scales: Tensor) -> Tensor:
    """Apart from the others, since it crashes often enough to end a run."""
    return int8pack_mm(x, codes, scales)


KERNELS = [grouped_mm, int4pack_mm, int8pack_mm]
