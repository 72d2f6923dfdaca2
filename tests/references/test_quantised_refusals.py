"""What the quantised operators and the converters say of bad arguments."""

import ml_dtypes
import numpy as np
import pytest
import torch
from quantised_arrays import integers, normal

import opspec
from opspec.converters import from_awq, from_gguf, from_gptq

quantize_blocks = opspec.get("quantize_blocks")
block_scaled_linear = opspec.get("block_scaled_linear")
quantized_linear = opspec.get("quantized_linear")

X, BYTES, SCALES = normal(2, 64), integers(256, 32, 8), normal(2, 8)
WORDS = np.zeros((8, 8), np.int32)
VALID = {
    quantize_blocks: {"x": X, "format": "mxfp4"},
    block_scaled_linear: {
        "x": X,
        "x_scales": None,
        "weight": BYTES,
        "weight_scales": BYTES[:2],
        "x_format": None,
        "weight_format": "mxfp4",
        "dtype": "float32",
    },
    quantized_linear: {"x": X, "codes": BYTES, "scales": SCALES, "group_size": 32},
    from_gptq: {
        "qweight": WORDS,
        "qzeros": WORDS[:2, :1],
        "scales": SCALES,
        "version": 2,
        "group_size": 32,
    },
    from_awq: {"qweight": WORDS[:, :1], "qzeros": WORDS[:2, :1], "scales": SCALES, "group_size": 4},
    from_gguf: {"data": np.zeros((2, 18), np.uint8), "kind": "Q4_0"},
}
REFUSALS = {
    quantize_blocks: [
        ({"x": X[:, :48]}, r"multiple of 32, .* got shape \(2, 48\). Pad"),
        ({"x": BYTES}, "x must have dtype"),
        ({"format": "fp4"}, "format must be .* got 'fp4'"),
        ({"rounding": "floor"}, "rounding must be .* got 'floor'"),
        ({"format": "nvfp4", "rounding": "down"}, 'rounding is for MX scales, got "down"'),
        ({"tensor_scale": 2.0}, 'tensor_scale is for "nvfp4", got 2.0'),
        ({"format": "nvfp4", "tensor_scale": 0.0}, "tensor_scale must be a number from"),
        ({"format": "nvfp4", "tensor_scale": np.zeros((), np.float32)}, "got 0.0. If .* pass 1"),
    ],
    block_scaled_linear: [
        ({"tensor_scale": np.array(-1, np.float32)}, "tensor_scale must be positive"),
        ({"dtype": "int8"}, "dtype must be .* got 'int8'"),
        ({"dtype": torch.float32}, "dtype must be a name"),
        ({"x_scales": SCALES}, "x_scales is an array .* x_format is None"),
        ({"x_format": "mxfp4"}, 'x must have dtype uint8 for "mxfp4", got float32'),
        ({"x": BYTES.T, "x_format": "mxfp4"}, "x_scales must be an array"),
        ({"x": X[:, :32]}, "in = 32 elements"),
        ({"weight": BYTES.astype(ml_dtypes.float4_e2m1fn)}, "got float4_e2m1fn. Pack two"),
        ({"weight_format": None}, "weight_format must be"),
        ({"weight": BYTES.T}, "whole blocks of 32 .* pass its transpose"),
        ({"weight_scales": BYTES[:2].T}, r"weight_scales must have shape \(2, 8\)"),
        ({"weight_scales": SCALES}, "weight_scales must have dtype uint8"),
        ({"bias": X[0]}, r"bias must have shape \(8,\)"),
        ({"tensor_scale": -1.0}, "tensor_scale must be a number from"),
    ],
    quantized_linear: [
        ({"bits": 3}, "bits must be 4 or 8, got 3"),
        ({"bits": 8}, r"codes must be \(in, out\) for bits=8"),
        ({"group_size": 0}, "group_size must be from 1 .* pass the width of x"),
        ({"group_size": 64}, r"scales must have shape \(1, 8\)"),
        ({"codes": BYTES.view(np.int8)}, "codes must have dtype uint8, got int8. Add"),
        ({"codes": BYTES.astype(ml_dtypes.uint4)}, "got uint4. .* Pack two"),
        ({"zeros": BYTES[:2, :4]}, r"zeros must have shape \(2, 8\)"),
        ({"zeros": SCALES.astype(np.int32)}, "zeros must have dtype uint8"),
        ({"bias": X[0]}, r"bias must have shape \(8,\)"),
    ],
    from_gptq: [
        ({"version": 3}, "version must be 1"),
        ({"bits": 3}, "bits must be 4 or 8"),
        ({"group_size": 0}, "group_size must be a positive integer"),
        ({"group_size": 32.0}, "group_size must be a positive integer, .* got 32.0"),
        ({"group_size": 16}, r"scales must have shape \(4, 8\)"),
        ({"qweight": BYTES}, "qweight must have dtype int32"),
        ({"qzeros": WORDS[:2]}, r"qzeros, once unpacked, must have shape \(2, 8\)"),
        ({"g_idx": np.arange(64) % 2}, r"Pass order=np.argsort\(g_idx\)"),
        ({"g_idx": np.arange(64) // 40}, "must give each group 32 rows"),
        ({"g_idx": np.arange(8)}, r"g_idx must have shape \(64,\)"),
        ({"order": np.zeros(64, int)}, "order must have each of the 64 rows once"),
        ({"order": np.arange(64.0)}, "order must have each of the 64 rows once, as an integer"),
    ],
    from_awq: [
        ({"group_size": None}, "group_size must be a positive integer, .* got None"),
        ({"qweight": WORDS}, r"scales must have shape \(2, 64\)"),
        ({"qweight": WORDS[:7, :1]}, "even number of rows"),
    ],
    from_gguf: [
        ({"kind": "Q4_K"}, "kind must be .* got 'Q4_K'"),
        ({"kind": "Q8_0"}, "whole blocks of 34 bytes"),
        ({"data": np.zeros(18, np.uint8)}, "data must be a matrix"),
    ],
}


@pytest.mark.parametrize(
    ("function", "change", "message"),
    [(function, *each) for function, listed in REFUSALS.items() for each in listed],
)
def test_a_refusal_names_the_argument(function, change, message):
    function(**VALID[function])
    with pytest.raises((TypeError, ValueError), match=message):
        function(**VALID[function] | change)
