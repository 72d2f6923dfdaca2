"""The operators on block-quantised arrays, against their oracles.

`benchmarks/oracles/quantised.py` compares them with torchao, gguf and onnxruntime too.
"""

import math
from fractions import Fraction

import ml_dtypes
import numpy as np
import pytest
import torch
from onnx import helper
from onnx.reference import ReferenceEvaluator
from quantised_arrays import integers, normal

import opspec
from opspec._dispatch import registry
from opspec_conformance import check
from opspec_conformance._cases.suite import suite_for

quantize_blocks = opspec.get("quantize_blocks")
block_scaled_linear = opspec.get("block_scaled_linear")
quantized_linear = opspec.get("quantized_linear")

ELEMENTS = {
    "mxfp8_e4m3": ml_dtypes.float8_e4m3fn,
    "mxfp8_e5m2": ml_dtypes.float8_e5m2,
    "mxfp4": ml_dtypes.float4_e2m1fn,
    "nvfp4": ml_dtypes.float4_e2m1fn,
}
MX = list(ELEMENTS)[:3]
ROUNDINGS = ["up", "down", "even", "ceil"]


def pack(codes):
    return codes[..., ::2] | codes[..., 1::2] << 4


def unpack(pairs):
    return np.stack([pairs % 16, pairs // 16], -1).reshape(*pairs.shape[:-1], -1)


def decode(codes, scales):
    """In float64, with blocks along the last axis."""
    codes = unpack(codes).view("float4_e2m1fn") if codes.dtype == np.uint8 else codes
    scales = 2.0 ** (scales - 127.0) if scales.dtype == np.uint8 else scales.astype(float)
    return codes.astype(float) * scales.repeat(codes.shape[-1] // scales.shape[-1], -1)


# quantize_blocks


def floor_log2(value):
    power = value.numerator.bit_length() - value.denominator.bit_length()
    return power - (Fraction(2) ** power > value)


def exponent(amax, format, rounding):
    """The four rules as they are usually written, in exact arithmetic."""
    info, a = ml_dtypes.finfo(ELEMENTS[format]), Fraction(float(amax))
    largest = Fraction(float(info.max))
    top, significand = floor_log2(largest), a / Fraction(2) ** floor_log2(a)
    e = {
        "down": floor_log2(a) - top,
        "up": -floor_log2(largest / a),
        "even": floor_log2(a) - top + (significand >= 2 - 2.0 ** -(info.nmant + 1)),
        "ceil": -floor_log2(1 / a) - top,
    }[rounding]
    return min(max(e, -127), 127)


def blocks_at_each_threshold(least=-149):
    """In each binade of float32, blocks whose largest element is on or beside a rule's step."""
    steps = np.outer(2.0 ** np.arange(least, 128), [1, 1.5, 1.75, 1.875, 1.9375]).ravel()
    bits = steps.astype(np.float32).view(np.int32)[:, None] + np.int32([-1, 0, 1])
    amax = bits[bits > 0].view(np.float32)
    x = amax[:, None] * np.tanh(normal(len(amax), 32))
    x[:, 7] = -amax
    return x


@pytest.mark.parametrize("rounding", ROUNDINGS)
@pytest.mark.parametrize("format", MX)
def test_mx_bit_for_bit_in_every_binade(format, rounding):
    x, largest = blocks_at_each_threshold(), float(ml_dtypes.finfo(ELEMENTS[format]).max)
    e = np.array([[exponent(a, format, rounding)] for a in abs(x).max(-1)])
    expected = (x * 2.0**-e).clip(-largest, largest).astype(ELEMENTS[format]).view(np.uint8)
    codes, scales = quantize_blocks(x, format=format, rounding=rounding)
    np.testing.assert_array_equal(scales, e + 127)
    np.testing.assert_array_equal(
        codes.view(np.uint8), pack(expected) if format == "mxfp4" else expected
    )


@pytest.mark.parametrize(
    ("framework", "calls"),
    [("torch", "eager"), ("tf", "eager"), ("tf", "compiled"), ("paddle", "eager")],
)
@pytest.mark.parametrize("format", ["mxfp4", "mxfp8_e5m2"])
def test_each_framework_gives_those_bits_for_normal_numbers(framework, calls, format):
    adapter, x = registry.framework(framework), blocks_at_each_threshold(least=-125)
    x = np.where(abs(x) < 2.0**-126, x * 0, x)

    def run(x):
        return quantize_blocks(x, format=format)

    got = (adapter.compile(run) if calls == "compiled" else run)(adapter.from_numpy(x))
    for ours, expected in zip(got, run(x), strict=True):
        np.testing.assert_array_equal(adapter.to_numpy(ours).view("u1"), expected.view("u1"))


def test_fp4_ties_go_to_the_even_code_and_zeros_keep_their_sign():
    x = np.zeros(32, np.float32)
    x[:12] = 0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5, 6, -0.0, -0.1, -0.75, -5
    codes, scales = quantize_blocks(x, format="mxfp4")
    assert (unpack(codes)[:13].tolist(), scales.tolist()) == (
        [0, 2, 2, 4, 4, 6, 6, 7, 8, 8, 10, 14, 0],
        [127],
    )


@pytest.mark.parametrize("t", [None, 0.013, np.asarray(7.0, np.float32)])
def test_nvfp4_follows_its_formula(t):
    x = normal(64, 48) * 2 ** (4 * normal(64, 1))
    blocks, wide = x.reshape(64, 3, 16).astype(float), float(np.float32(1 if t is None else t))
    s = (abs(blocks).max(-1) / 6 / wide).clip(2**-6, 448).astype("float8_e4m3fn")
    expected = (blocks / (s.astype(float)[..., None] * wide)).clip(-6, 6).astype("float4_e2m1fn")
    codes, scales = quantize_blocks(x, format="nvfp4", tensor_scale=t)
    np.testing.assert_array_equal(scales, s, strict=True)
    np.testing.assert_array_equal(codes, pack(expected.view(np.uint8).reshape(x.shape)))


@pytest.mark.parametrize("special", [math.nan, math.inf])
@pytest.mark.parametrize("format", ELEMENTS)
def test_a_special_value_spoils_its_own_row_of_a_product(format, special):
    x, weight = normal(3, 64), quantize_blocks(normal(5, 64), format=format)
    x[1, 40] = special
    formats = {"x_format": format, "weight_format": format, "dtype": "float32"}
    y = block_scaled_linear(*quantize_blocks(x, format=format), *(a.T for a in weight), **formats)
    assert np.isnan(y).tolist() == [[False] * 5, [True] * 5, [False] * 5]


def status(kernel, case):
    return (
        check("quantize_blocks", kernel, cases=[f"quantize_blocks/float32/{case}"])
        .results[0]
        .status
    )


@pytest.mark.parametrize(
    ("case", "result", "bit", "expected"),
    [
        *((f"format={format}", result, 1, "failed") for format in ELEMENTS for result in (0, 1)),
        ("values=zeros", 1, 64, "passed"),
        ("values=zeros", 0, 8, "passed"),
        ("values=zeros", 0, 1, "failed"),
        ("values=zeros", 1, 255, "failed"),
        ("values=nan,position=first", 0, 3, "passed"),
        ("values=nan,position=first", 1, 1, "failed"),
        ("values=inf,position=first", 1, 1, "passed"),
    ],
)
def test_one_wrong_bit_fails_unless_it_is_left_open(case, result, bit, expected):
    def kernel(x, format):
        results = [array.copy() for array in quantize_blocks(x, format=format)]
        results[result].view(np.uint8)[0, 0] ^= bit
        return tuple(results)

    assert status(kernel, case) == expected


@pytest.mark.parametrize(
    ("nudge", "follows", "expected"),
    [(3e-7, True, "passed"), (3e-7, False, "failed"), (0.2, True, "failed")],
)
def test_an_nvfp4_scale_may_go_either_way_if_its_codes_follow(nudge, follows, expected):
    def kernel(x, format):
        blocks = x.reshape(len(x), -1, 16).astype(float)
        wanted = abs(blocks).max(-1, keepdims=True) / 6
        own, usual = (
            (wanted * factor).clip(2**-6, 448).astype("float8_e4m3fn") for factor in (1 + nudge, 1)
        )
        assert (own != usual).any()
        scaled = blocks / (own if follows else usual).astype(float) * (1 - 1e-7)
        codes = scaled.clip(-6, 6).astype("float4_e2m1fn").view(np.uint8)
        return pack(codes.reshape(x.shape)), own[..., 0]

    assert status(kernel, "values=thresholds,format=nvfp4") == expected


# block_scaled_linear


@pytest.mark.parametrize("weight_format", ELEMENTS)
@pytest.mark.parametrize("x_format", [*ELEMENTS, None])
def test_the_product_of_what_quantize_blocks_gives(x_format, weight_format):
    x, stored, bias = normal(2, 3, 96), normal(7, 96), normal(7)
    left = quantize_blocks(x, format=x_format) if x_format else (x, None)
    right = quantize_blocks(stored, format=weight_format)
    options = {"x_format": x_format, "weight_format": weight_format, "tensor_scale": 0.3}
    y = block_scaled_linear(*left, *(a.T for a in right), bias, **options, dtype="float64")
    expected = 0.3 * (decode(*left) if x_format else x.astype(float)) @ decode(*right).T + bias
    np.testing.assert_allclose(y, expected, rtol=0, atol=1e-12, strict=True)
    exact = 0.3 * x @ stored.T + bias
    assert np.linalg.norm(y - exact) < 0.2 * np.linalg.norm(exact)


@pytest.mark.parametrize("framework", ["numpy", "torch"])
def test_a_scale_may_be_an_e8m0_array(framework):
    adapter = registry.framework(framework)
    codes, scales = quantize_blocks(normal(4, 64), format="mxfp4")
    scales[0, 0] = 255
    formats = {"x_format": "mxfp4", "weight_format": "mxfp4", "dtype": "bfloat16"}

    def product(scales):
        arrays = map(adapter.from_numpy, (codes, scales, codes.T, scales.T))
        return adapter.to_numpy(block_scaled_linear(*arrays, **formats)).astype(float)

    np.testing.assert_array_equal(product(scales.view("float8_e8m0fnu")), product(scales))
    assert np.isnan(product(scales)).sum() == 7


def test_gpt_oss_weights_as_transformers_decodes_them():
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    blocks, scales = (
        torch.tensor(integers(256, 1, 6, 3, 16)),
        torch.tensor(integers(9, 1, 6, 3) + 120),
    )
    y = block_scaled_linear(
        *(torch.eye(96), None, blocks[0].flatten(1).T, scales[0].T),
        x_format=None,
        weight_format="mxfp4",
        dtype="float32",
    )
    assert torch.equal(y, convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)[0])


def test_deepseeks_weights_as_transformers_decodes_them():
    from transformers.integrations.finegrained_fp8 import _dequantize_fp8_weight as decoded

    x, stored = (torch.tensor(normal(n, 300) * 50).to(torch.float8_e4m3fn) for n in (5, 200))
    x_scales, scales = (torch.tensor(abs(normal(n, 3))) for n in (5, 2))
    formats = {"x_format": "block_fp8", "weight_format": "block_fp8", "dtype": "float64"}
    torch.testing.assert_close(
        block_scaled_linear(x, x_scales, stored.T, scales.T, **formats),
        decoded(x, x_scales, [1, 128], torch.float64)
        @ decoded(stored, scales, [128, 128], torch.float64).T,
    )


# quantized_linear


def onnx_weight(codes, scales, zeros, bits, group_size):
    node = helper.make_node(
        "DequantizeLinear", ["x", "s", "z"], ["y"], axis=0, block_size=group_size
    )
    given = {"x": codes.astype(f"uint{bits}"), "s": scales, "z": zeros.astype(f"uint{bits}")}
    return ReferenceEvaluator(node).run(None, given)[0]


@pytest.mark.parametrize(("bits", "group_size"), [(4, 32), (4, 7), (8, 16), (8, 80)])
@pytest.mark.parametrize("has_zeros", [False, True])
def test_values_and_gradients_on_onnxs_weight(bits, group_size, has_zeros):
    groups = (math.ceil(80 / group_size), 6)
    codes, scales = integers(2**bits, 80, 6), normal(*groups).astype("float16").astype("float32")
    zeros = integers(2**bits, *groups) if has_zeros else np.full(groups, 2 ** (bits - 1), "uint8")
    weight = torch.tensor(onnx_weight(codes, scales, zeros, bits, group_size)).double()
    x, bias = (torch.tensor(a).double().requires_grad_() for a in (normal(2, 3, 80), normal(6)))
    given = [torch.tensor(a) for a in (pack(codes.T).T if bits == 4 else codes, scales, zeros)]
    given[2] = given[2] if has_zeros else None
    y = quantized_linear(x, *given, bias, bits=bits, group_size=group_size)
    ours, theirs = (
        (z, *torch.autograd.grad(z.square().sum(), (x, bias))) for z in (y, x @ weight + bias)
    )
    torch.testing.assert_close(ours, theirs, rtol=1e-11, atol=0)


def test_autograd_keeps_the_codes_and_not_the_decoded_weight():
    x, codes = torch.ones(1, 256, requires_grad=True), torch.tensor(integers(256, 128, 256))
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(
        lambda t: saved.append(t.nbytes) or t, lambda t: t
    ):
        quantized_linear(x, codes, torch.ones(2, 256), group_size=128)
    assert codes.nbytes <= sum(saved) < 1.2 * codes.nbytes


def test_pytorchs_int4_product_conforms():
    def int4pack(x, codes, scales, zeros=None, *, group_size):
        wide = torch.stack([codes & 15, codes >> 4], 1).flatten(0, 1).T.int().contiguous()
        weight = torch.ops.aten._convert_weight_to_int4pack_for_cpu(wide, 1)
        offsets = scales * (8 - (8 if zeros is None else zeros.float()))
        pairs = torch.stack([scales, offsets], -1)
        return torch.ops.aten._weight_int4pack_mm_for_cpu(x, weight, group_size, pairs)

    cases = [f"quantized_linear/float32/columns=64,inner=256{z}" for z in ("", ",zeros=bytes")]
    report = check("quantized_linear", int4pack, framework="torch", cases=cases, gradients=False)
    assert [result.status for result in report.results] == ["passed"] * 2, report


# Diagnosis, of kernels that share no code with the suite's

GRID = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6])


def nearest(sizes, last_wins=False):
    gaps = abs(sizes[..., None] - GRID)
    return 7 - gaps[..., ::-1].argmin(-1) if last_wins else gaps.argmin(-1)


def blackwell(scales):
    """Where the documented formula puts each scale."""
    rows, columns = np.indices(scales.shape)
    tile = rows // 128 * (scales.shape[1] // 4) + columns // 4
    return tile * 512 + rows % 32 * 16 + rows % 128 // 32 * 4 + columns % 4


def fp4_quantiser(mistake):
    def kernel(x, format, tensor_scale=None):
        size = 16 if format == "nvfp4" else 32
        blocks = x.astype(float).reshape(*x.shape[:-1], x.shape[-1] // size, size)
        amax = abs(blocks).max(-1, keepdims=True)
        if format == "nvfp4":
            t = float(tensor_scale or 1) ** (-1 if mistake == "tensor-scale-inverted" else 1)
            scales = (amax / 6 / t).clip(2**-6, 448).astype("float8_e4m3fn")
            scaled = blocks / scales.astype(float) / t
        else:
            e = {
                "scale-rounding:down": np.floor(np.log2(amax)) - 2,
                "scale-rounding:even": np.floor(np.log2(amax / 0.875)) - 2,
                "scale-rounding:ceil": np.ceil(np.log2(amax)) - 2,
            }.get(mistake, np.ceil(np.log2(amax / 6))).clip(-127, 127)
            scales, scaled = np.nan_to_num(e + 127, nan=255).astype(np.uint8), blocks / 2**e
        codes = scaled.clip(-6, 6).astype("float4_e2m1fn").view(np.uint8)
        if mistake.startswith("code-ties"):
            codes = codes & 8 | nearest(abs(scaled), mistake.endswith("away")).astype(np.uint8)
        if mistake == "zero-sign-dropped":
            codes[codes == 8] = 0
        pairs = {
            "nibble-order:swapped": codes[..., 1::2] | codes[..., ::2] << 4,
            "nibble-order:halves": codes[..., : size // 2] | codes[..., size // 2 :] << 4,
        }.get(mistake, pack(codes))
        scales = scales[..., 0]
        if mistake == "scale-layout:transposed":
            scales = scales.ravel("F").reshape(scales.shape)
        if mistake == "scale-layout:tiled":
            scales.put(blackwell(scales), scales.copy())
        return pairs.reshape(*x.shape[:-1], x.shape[-1] // 2), scales

    return np.errstate(all="ignore")(kernel)


def misread(pairs, mistake):
    """Bytes along the last axis, as a kernel with another order of codes takes them."""
    if mistake == "nibble-order:halves":
        runs = pairs.reshape(len(pairs), -1, 16)
        return np.concatenate([runs % 16, runs // 16], -1).reshape(len(pairs), -1)
    codes = unpack(pairs)
    return codes[:, np.arange(codes.shape[1]) ^ 1] if mistake == "nibble-order:swapped" else codes


def scaled_product(mistake):
    def kernel(x, x_scales, weight, weight_scales, *, x_format, weight_format, tensor_scale, dtype):
        scales = weight_scales.T
        if mistake == "scale-layout:transposed":
            scales = weight_scales.reshape(scales.shape)
        if mistake == "scale-layout:tiled":
            x_scales, scales = (s.take(blackwell(s)) for s in (x_scales, scales))
        left = x if x_format is None else decode(x, x_scales)
        right = decode(pack(misread(weight.T, mistake)), scales).T
        y = left @ right
        if mistake == "narrow-accumulator:14-bits":
            y = 0
            for k in range(0, len(right), 32):
                fraction, power = np.frexp(y + left[:, k : k + 32] @ right[k : k + 32])
                y = np.ldexp(np.trunc(fraction * 2**14), power - 14)
        power = {"tensor-scale-inverted": -1, "tensor-scale-twice": 2}.get(mistake, 1)
        return (y * float(tensor_scale) ** power).astype(dtype)

    return kernel


def int4_product(mistake):
    def kernel(x, codes, scales, zeros=None, *, group_size):
        stored = codes.reshape(codes.shape[::-1]) if mistake == "weight-transposed" else codes.T
        q = misread(stored, mistake).T.astype(float)
        z = 8 if zeros is None else zeros.repeat(group_size, 0) + (mistake == "zero-off-by-one")
        if mistake == "nibble-order:awq":
            q = q.reshape(len(q), -1, 2, 4).swapaxes(2, 3).reshape(q.shape)
        if mistake == "codes-signed":
            q, z = q - 16 * (q > 7), 0 if zeros is None else z
        if mistake == "activations-quantised":
            step = abs(x).max(-1, keepdims=True) / 127
            x = (x / step).round().astype(np.int8) * step
        return (x @ ((q - z) * scales.repeat(group_size, 0))).astype(x.dtype)

    return kernel


NIBBLES = ["nibble-order:swapped", "nibble-order:halves"]
TIES = ["code-ties:toward-zero", "code-ties:away", "zero-sign-dropped"]
RULES = [f"scale-rounding:{rounding}" for rounding in ROUNDINGS[1:]]
TILES = ["rows=128,inner=128,columns=128,weight_format=mxfp4"]
CONVENTIONS = [
    (
        *("quantize_blocks", fp4_quantiser),
        ["plain", "values=spread", "values=ties", "values=thresholds", "values=negative"],
        [*NIBBLES, *TIES, *RULES, "scale-layout:transposed"],
    ),
    (
        "quantize_blocks",
        fp4_quantiser,
        ["format=nvfp4,tensor_scale=0.37"],
        ["tensor-scale-inverted"],
    ),
    ("quantize_blocks", fp4_quantiser, ["values=nan", "values=inf"], ["zero-sign-dropped"]),
    ("quantize_blocks", fp4_quantiser, ["rows=128,width=256"], ["scale-layout:tiled"]),
    (
        *("block_scaled_linear", scaled_product),
        [f"{x}weight_format=mxfp4,tensor_scale=0.37" for x in ("", "x_format=none,")],
        [
            *(*NIBBLES, "tensor-scale-inverted", "tensor-scale-twice"),
            *("scale-layout:transposed", "narrow-accumulator:14-bits"),
        ],
    ),
    ("block_scaled_linear", scaled_product, TILES, ["scale-layout:tiled"]),
    (
        *("quantized_linear", int4_product, ["plain", "zeros=bytes", "zeros=floats"]),
        [
            *(*NIBBLES, "nibble-order:awq", "weight-transposed", "zero-off-by-one"),
            *("codes-signed", "activations-quantised"),
        ],
    ),
]


@pytest.mark.parametrize(
    ("op", "make", "cases", "mistake"),
    [(*row, mistake) for *row, mistakes in CONVENTIONS for mistake in ("none", *mistakes)],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_each_convention_is_named(op, make, cases, mistake):
    ids = [f"{op}/float32/{case}@{seed}" for case in cases for seed in (1, 2)]
    report = check(op, make(mistake), cases=ids)
    if mistake == "none":
        assert {result.status for result in report.results} == {"passed"}, report
        return
    (fault,) = (fault for fault in suite_for(registry.contract(op)).faults if fault.name == mistake)
    assert f"Differing convention ({mistake.partition(':')[0]})" in str(report)
    assert [cause.suggestion.mistake for cause in report.causes] == [fault.mistake], report
