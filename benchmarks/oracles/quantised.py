"""The quantised operators and the converters against torchao, gguf and onnxruntime.

Install those three, and run `python benchmarks/oracles/quantised.py`.
"""

from typing import Any

import gguf
import numpy as np
import onnxruntime
import torch
from numpy.typing import NDArray
from onnx import TensorProto, helper, numpy_helper
from torch import Tensor
from torchao.prototype.mx_formats import mx_tensor, nvfp4_tensor

import opspec
from opspec.converters import from_gguf
from opspec_conformance import check

quantize_blocks = opspec.get("quantize_blocks")
block_scaled_linear = opspec.get("block_scaled_linear")
quantized_linear = opspec.get("quantized_linear")

ELEMENTS = {
    "mxfp8_e4m3": torch.float8_e4m3fn,
    "mxfp8_e5m2": torch.float8_e5m2,
    "mxfp4": torch.float4_e2m1fn_x2,
}
MODES = {"up": "RCEIL", "down": "FLOOR", "even": "EVEN", "ceil": "CEIL"}
RNG = np.random.default_rng(0)


def torchao(
    x: Tensor, *, format: Any, rounding: Any = "up", tensor_scale: Any = None
) -> tuple[Tensor, Tensor]:
    if not x.numel():
        raise NotImplementedError
    rows = x.reshape(-1, x.shape[-1]).contiguous()
    if format == "nvfp4":
        scale = None if tensor_scale is None else torch.as_tensor(tensor_scale).float()
        scales, codes = nvfp4_tensor.nvfp4_quantize(rows, 16, scale)
    else:
        mode = mx_tensor.ScaleCalculationMode[MODES[rounding]]
        scales, codes = mx_tensor.to_mx(rows, ELEMENTS[format], 32, mode)
        scales = scales.view(torch.uint8)
    return codes.reshape(*x.shape[:-1], -1), scales.reshape(*x.shape[:-1], -1)


def relative_error(got: Any, expected: Any) -> str:
    return f"{float(abs(got - expected).max() / abs(expected).max()):.1e}"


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
    print(check("quantize_blocks", torchao, framework="torch", dtypes=["float32", "bfloat16"]))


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


def matmul_nbits(
    x: NDArray[Any],
    codes: NDArray[Any],
    scales: NDArray[Any],
    zeros: NDArray[Any] | None = None,
    *,
    bits: int,
    group_size: int,
    accuracy_level: int = 0,
) -> NDArray[Any]:
    groups, columns = scales.shape
    is_supported = group_size in (16, 32, 64, 128) and scales.dtype == x.dtype
    if not (is_supported and x.size and columns) or (zeros is not None and zeros.dtype != np.uint8):
        raise NotImplementedError
    padded = np.pad(codes.T, [(0, 0), (0, groups * group_size * bits // 8 - len(codes))])
    weights = {"codes": padded.reshape(columns, groups, -1), "scales": scales.T}
    if zeros is not None:
        even = np.pad(zeros.T, [(0, 0), (0, groups % 2)])
        weights["zeros"] = even[:, ::2] | even[:, 1::2] << 4 if bits == 4 else zeros.T
    sizes: Any = {"K": x.shape[-1], "N": columns, "bits": bits, "block_size": group_size}
    sizes |= {"domain": "com.microsoft", "accuracy_level": accuracy_level}
    graph = helper.make_graph(
        [helper.make_node("MatMulNBits", ["x", *weights], ["y"], **sizes)],
        "product",
        [helper.make_tensor_value_info("x", TensorProto.FLOAT, None)],
        [helper.make_tensor_value_info("y", TensorProto.FLOAT, None)],
        initializer=[numpy_helper.from_array(a.copy(), name) for name, a in weights.items()],
    )
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)]
    model = helper.make_model(graph, opset_imports=opsets, ir_version=10)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    return session.run(None, {"x": x.copy()})[0]


def against_onnxruntime() -> None:
    x, scales = (RNG.standard_normal(shape, np.float32) for shape in ((8, 512), (16, 64)))
    for bits in (4, 8):
        codes = RNG.integers(256, size=(64 * bits, 64), dtype=np.uint8)
        arrays = x, codes, scales, RNG.integers(2**bits, size=scales.shape, dtype=np.uint8)
        ours, theirs = (
            f(*arrays, bits=bits, group_size=32) for f in (quantized_linear, matmul_nbits)
        )
        print(f"MatMulNBits, {bits} bits: {relative_error(ours, theirs)}")
    print(check("quantized_linear", matmul_nbits, framework="numpy", dtypes=["float32"]))


if __name__ == "__main__":
    torch.manual_seed(0)
    against_torchao()
    against_gguf()
    against_onnxruntime()
