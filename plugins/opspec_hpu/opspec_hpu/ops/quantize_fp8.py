from torch import Tensor

from opspec_hpu.casts import E4M3, E5M2, as_scale, to_fp8
from opspec_hpu.device import fused_kernel, lacks_format


def quantize_fp8(x: Tensor, scale: float | Tensor, *, format: str) -> tuple[Tensor, Tensor]:
    y, amax = to_fp8(x, as_scale(scale, x), E4M3 if format == "e4m3" else E5M2, with_amax=True)
    return y, amax.reshape(())


KERNEL = fused_kernel("quantize_fp8", quantize_fp8, lacks_format)
