"""The quantised operators and the converters against torchao, gguf and onnxruntime.

Install those three, and run `python -m benchmarks.oracles.quantised`.
"""

from typing import Any

import gguf
import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torchao.prototype.mx_formats import mx_tensor, nvfp4_tensor

import opspec
from benchmarks.audit.ao import ELEMENTS, MODES, nvfp4_quantize, to_mx
from benchmarks.audit.ort_contrib import matmul_nbits
from opspec.converters import from_gguf

from . import relative_error

quantize_blocks = opspec.get("quantize_blocks")
block_scaled_linear = opspec.get("block_scaled_linear")
quantized_linear = opspec.get("quantized_linear")

RNG = np.random.default_rng(0)


def torchao(x: Tensor, format: str, **options: Any) -> tuple[Tensor, Tensor]:
    return nvfp4_quantize(x, **options) if format == "nvfp4" else to_mx(x, format, **options)


def against_torchao() -> None:
    x = torch.randn(512, 512) * 2 ** (3 * torch.randn(512, 1))
    settings: list[dict[str, Any]] = [{"format": f, "rounding": r} for f in ELEMENTS for r in MODES]
    settings += [{"format": "nvfp4", "tensor_scale": t} for t in (None, x.abs().max() / 2688)]
    for options in settings:
        pairs = zip(quantize_blocks(x, **options), torchao(x, **options), strict=True)
        differing = [int((a.view(torch.uint8) != b.view(torch.uint8)).sum()) for a, b in pairs]
        print(f"torchao {options}: bytes of codes and scales that differ: {differing}")
    for format, element in ELEMENTS.items():
        codes, scales = torchao(x, format=format)
        formats: Any = {"x_format": format, "weight_format": format, "dtype": "float32"}
        got = block_scaled_linear(codes, scales, codes.T, scales.T, **formats)
        e8m0 = scales.view(torch.float8_e8m0fnu)
        decoded = mx_tensor.to_dtype(codes, e8m0, element, 32, torch.float32).double()
        print(f"torchao {format} product: {relative_error(got, decoded @ decoded.T)}")
    stored = nvfp4_tensor.NVFP4Tensor.to_nvfp4(x, per_tensor_scale=x.abs().max() / 2688)
    codes, scales, decoded = stored.qdata, stored.scale, stored.dequantize(torch.float32).double()
    formats = {"x_format": "nvfp4", "weight_format": "nvfp4", "dtype": "float32"}
    both = stored.per_tensor_scale**2
    got = block_scaled_linear(codes, scales, codes.T, scales.T, **formats, tensor_scale=both)
    print(f"torchao nvfp4 product: {relative_error(got, decoded @ decoded.T)}")


def decoded(arguments: dict[str, Any], inner: int) -> NDArray[Any]:
    x = np.eye(inner, dtype=np.float32)
    if "codes" in arguments:
        return quantized_linear(x, **arguments).T
    return block_scaled_linear(x, None, **arguments, x_format=None, dtype="float32").T


def against_gguf() -> None:
    stored = RNG.standard_normal((512, 512), np.float32)
    kinds: Any = ("Q4_0", "Q8_0", "MXFP4")
    for kind in kinds:
        data = gguf.quants.quantize(stored, gguf.GGMLQuantizationType[kind])
        expected = gguf.quants.dequantize(data, gguf.GGMLQuantizationType[kind])
        differing = (decoded(from_gguf(data, kind), 512) != expected).sum()
        print(f"gguf {kind}: {differing} of {expected.size} decoded weights differ")
    codes, scales = quantize_blocks(stored, format="mxfp4", rounding="down")
    ours = decoded({"weight": codes.T, "weight_scales": scales.T, "weight_format": "mxfp4"}, 512)
    print(f"gguf's MXFP4 quantiser: {(ours != expected).sum()} of {ours.size} values differ")


def against_onnxruntime() -> None:
    x, scales = (RNG.standard_normal(shape, np.float32) for shape in ((8, 512), (16, 64)))
    for bits in (4, 8):
        codes = RNG.integers(256, size=(64 * bits, 64), dtype=np.uint8)
        arrays = x, codes, scales, RNG.integers(2**bits, size=scales.shape, dtype=np.uint8)
        ours, theirs = (
            f(*arrays, bits=bits, group_size=32) for f in (quantized_linear, matmul_nbits)
        )
        print(f"MatMulNBits, {bits} bits: {relative_error(ours, theirs)}")


if __name__ == "__main__":
    torch.manual_seed(0)
    against_torchao()
    against_gguf()
    against_onnxruntime()
