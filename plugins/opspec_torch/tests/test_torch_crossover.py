"""Which calls stay with PyTorch's own operators."""

import pytest
import torch

import opspec


@pytest.mark.parametrize(
    ("shape", "axis", "trained", "kernel"),
    [
        ((64, 512), -1, None, "simd"),
        ((64, 512), 0, None, "native"),
        ((64, 512), -1, "x", "native"),
        ((2**15, 8), -1, None, "simd"),
        ((2048, 512), -1, None, "simd"),
        ((2048, 512), -1, "x", "native"),
        ((8192, 512), 1, "x", "simd"),
        ((2**21, 2), -1, "x", "native"),
        ((8192, 512), 0, "x", "simd"),
        ((1024, 512), 0, "bias", "native"),
        ((1024, 512), 1, "bias", "simd"),
    ],
)
def test_softmax(shape, axis, trained, kernel):
    x = torch.empty(shape, requires_grad=trained == "x")
    bias = torch.empty(shape[1], requires_grad=True) if trained == "bias" else None
    assert opspec.explain("softmax", x, bias=bias, axis=axis).chosen == f"torch/{kernel}"


@pytest.mark.parametrize(
    ("kv_heads", "dtype", "dropout", "kernel"),
    [
        (16, torch.float32, 0.0, "simd"),
        (4, torch.float32, 0.0, "simd"),
        (16, torch.bfloat16, 0.0, "simd"),
        (16, torch.float32, 0.1, "simd"),
    ],
)
def test_decoding(kv_heads, dtype, dropout, kernel):
    q, k = torch.empty(1, 16, 1, 128, dtype=dtype), torch.empty(1, kv_heads, 1024, 128, dtype=dtype)
    assert opspec.explain("attention", q, k, k, dropout=dropout).chosen == f"torch/{kernel}"


@pytest.mark.parametrize(
    ("shape", "kernel"),
    [((8, 768), "simd"), ((2**10, 8), "native"), ((2**13, 2**10), "simd"), ((2**21, 4), "native")],
)
def test_layer_norm(shape, kernel):
    assert opspec.explain("layer_norm", torch.empty(shape)).chosen == f"torch/{kernel}"


@pytest.mark.parametrize(
    ("rows", "trains_weight", "kernel"),
    [(63, False, "native"), (64, False, "simd"), (63, True, "simd")],
)
def test_layer_norm_with_gradients(rows, trains_weight, kernel):
    x = torch.empty(rows, 512, requires_grad=True)
    weight = torch.empty(512, requires_grad=trains_weight)
    assert opspec.explain("layer_norm", x, weight).chosen == f"torch/{kernel}"


@pytest.mark.parametrize(
    ("rows", "trained", "kernel"), [(64, False, "simd"), (65, False, "native"), (1, True, "native")]
)
def test_linear_in_float32(rows, trained, kernel):
    x, weight = torch.empty(rows, 64), torch.empty(64, 64, requires_grad=trained)
    assert opspec.explain("linear", x, weight).chosen == f"torch/{kernel}"


@pytest.mark.parametrize(("has_instructions", "kernel"), [(False, "simd"), (True, "native")])
def test_linear_in_16_bits(has_instructions, kernel, monkeypatch):
    monkeypatch.setattr("opspec_torch.crossover.cpu_has_products_of", lambda _: has_instructions)
    weight = torch.empty(64, 64, dtype=torch.bfloat16)
    assert opspec.explain("linear", weight[:8], weight).chosen == "torch/simd"
    assert opspec.explain("linear", weight[:9], weight).chosen == f"torch/{kernel}"
