"""torchao's MX and NVFP4 quantisers."""

from typing import Any

import torch
from torch import Tensor
from torchao.prototype.mx_formats import mx_tensor, nvfp4_tensor

from opspec_conformance import declare

DTYPES = ["float32", "bfloat16"]
ELEMENTS = {
    "mxfp4": torch.float4_e2m1fn_x2,
    "mxfp8_e4m3": torch.float8_e4m3fn,
    "mxfp8_e5m2": torch.float8_e5m2,
}
MODES = {"up": "RCEIL", "down": "FLOOR", "even": "EVEN", "ceil": "CEIL"}


@declare(op="quantize_blocks", dtypes=DTYPES, fixed={"format": list(ELEMENTS)})
def to_mx(x: Tensor, format: str, rounding: str = "up") -> tuple[Tensor, Tensor]:
    mode = mx_tensor.ScaleCalculationMode[MODES[rounding]]
    scales, codes = mx_tensor.to_mx(x.contiguous(), ELEMENTS[format], 32, mode)
    return codes, scales.view(torch.uint8)


@declare(
    op="quantize_blocks",
    dtypes=DTYPES,
    fixed={"format": "nvfp4"},
    sizes={"rank": 2},
    leaves_open=["empty"],
)
def nvfp4_quantize(x: Tensor, tensor_scale: Any = None) -> tuple[Tensor, Tensor]:
    scale = None if tensor_scale is None else torch.as_tensor(tensor_scale).float()
    scales, codes = nvfp4_tensor.nvfp4_quantize(x.contiguous(), 16, scale)
    return codes, scales


KERNELS = [to_mx, nvfp4_quantize]
