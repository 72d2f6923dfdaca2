"""Weights in the GGUF, GPTQ and AWQ layouts, converted and then multiplied."""

import warnings

import numpy as np
import pytest
from onnx import helper, numpy_helper
from onnx.backend.test.loader import load_model_tests
from onnx.reference import ReferenceEvaluator
from quantised_arrays import integers, normal

import opspec
from opspec.converters import from_awq, from_gguf, from_gptq

block_scaled_linear = opspec.get("block_scaled_linear")
quantized_linear = opspec.get("quantized_linear")


def weight_of(arguments, inner):
    x = np.eye(inner, dtype=np.float32)
    if "codes" in arguments:
        return quantized_linear(x, **arguments)
    return block_scaled_linear(x, None, **arguments, x_format=None, dtype="float32")


@pytest.mark.parametrize("kind", ["Q4_0", "MXFP4"])
def test_gguf_on_onnxs_node_cases(kind):
    with warnings.catch_warnings(action="ignore"):
        cases = {case.name: case for case in load_model_tests(kind="node")}
    ((data,), (expected,)), *_ = cases[f"test_dequantizepacked_{kind.lower()}"].data_sets
    data, expected = (
        x if isinstance(x, np.ndarray) else numpy_helper.to_array(x) for x in (data, expected)
    )
    expected = expected.reshape(-1, 32)
    got = weight_of(from_gguf(data.reshape(len(expected), -1), kind), 32)
    np.testing.assert_array_equal(got.T, expected)


@pytest.mark.parametrize(("kind", "size"), [("Q4_0", 18), ("Q8_0", 34), ("MXFP4", 17)])
def test_gguf_on_onnxs_evaluator(kind, size):
    data = integers(256, 5, 3, size)
    if kind == "MXFP4":
        data[..., 0] = 120 + data[..., 0] % 16
    else:
        data[..., :2] = normal(5, 3, 1).astype("<f2").view(np.uint8)
    node = helper.make_node(
        "DequantizePacked", ["x"], ["y"], format=f"gguf:{kind.lower()}", shape=[5, 96]
    )
    (expected,) = ReferenceEvaluator(node).run(None, {"x": data.ravel()})
    np.testing.assert_array_equal(weight_of(from_gguf(data.reshape(5, -1), kind), 96).T, expected)


def words(fields, bits, order=None):
    """Each row's fields in int32s, as the quantisers' own loops pack them."""
    count = 32 // bits
    packed = np.zeros((len(fields), fields.shape[1] // count), np.uint32)
    for place, source in enumerate(order or range(count)):
        packed |= fields[:, source::count].astype(np.uint32) << bits * place
    return packed.view(np.int32)


def layer(bits, groups):
    codes, zeros = integers(2**bits, 64, 16), integers(2**bits, groups.max() + 1, 16)
    zeros[0, :2] = 0, 2**bits - 1
    scales = normal(*zeros.shape).astype(np.float16)
    return codes, zeros, scales, (codes - zeros[groups].astype(float)) * scales[groups]


@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize(("bits", "group_size"), [(4, 16), (8, 24), (4, -1)])
@pytest.mark.parametrize("is_shuffled", [False, True])
def test_gptq(version, bits, group_size, is_shuffled):
    g_idx = np.arange(64) // (group_size % 65)
    g_idx = np.random.default_rng(0).permutation(g_idx) if is_shuffled else g_idx
    codes, zeros, scales, weight = layer(bits, g_idx)
    stored = (zeros.astype(int) - (version == 1)) % 2**bits
    arrays = words(codes.T, bits).T, words(stored, bits), scales
    options = {"version": version, "bits": bits, "group_size": group_size}
    if is_shuffled:
        options |= {"g_idx": g_idx, "order": np.argsort(g_idx)}
    x = normal(3, 64).astype(float)
    y = quantized_linear(x[..., options.get("order", slice(None))], **from_gptq(*arrays, **options))
    np.testing.assert_allclose(y, x @ weight, rtol=1e-10)


def test_awq():
    codes, zeros, scales, weight = layer(4, np.arange(64) // 32)
    qweight, qzeros = (words(x, 4, [0, 2, 4, 6, 1, 3, 5, 7]) for x in (codes, zeros))
    np.testing.assert_array_equal(
        weight_of(from_awq(qweight, qzeros, scales, group_size=32), 64), weight
    )
