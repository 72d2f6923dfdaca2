"""Tests that need Triton's interpreter, which a process must choose before it imports Triton."""

import ml_dtypes
import numpy as np
import pytest
import torch

import opspec
from opspec_conformance import assert_conforms
from opspec_torch.triton import kernels, rms_norm, tiling

KERNELS = {kernel.op: kernel for kernel in kernels()}


def triton(op):
    return opspec.get(op, backend="triton")


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def test_dispatch_picks_them_only_when_asked(monkeypatch):
    x = torch.randn(3, 5)
    unasked = opspec.explain("softmax", x)
    assert unasked.chosen == "torch/simd"
    assert "never run on this hardware" in unasked.passed_over["torch/triton"]
    monkeypatch.setenv("OPSPEC_BACKENDS", "triton,torch")
    assert opspec.explain("softmax", x).chosen == "triton/triton"
    assert opspec.explain("gelu", x).chosen == "torch/simd"
    _, tangent = torch.func.jvp(opspec.get("softmax"), (x,), (x,))
    torch.testing.assert_close(tangent, torch.func.jvp(lambda x: x.softmax(-1), (x,), (x,))[1])


def block(get, x, weight, bias, cos, sin, labels):
    hidden = get("rotary")(get("rms_norm")(x, weight, offset=1.0), cos, sin)
    hidden = get("swiglu")(*hidden.chunk(2, -1))
    weights = get("softmax")(hidden, bias=bias, mask=labels[..., None] != 0, scale=0.5)
    loss = get("cross_entropy")(weights, labels, label_smoothing=0.1)
    return loss, *get("quantize_fp8")(x, 3.0)


def test_one_compiled_graph_serves_every_length():
    def run(function, length):
        torch.manual_seed(length)
        leaves = [torch.randn(s, requires_grad=True) for s in [(2, 3, length, 16), 16, 8]]
        angles, labels = torch.randn(2, length, 4), torch.randint(8, (2, 3, length))
        loss, codes, amax = function(*leaves, angles[0].clone(), angles[1].clone(), labels)
        return loss, codes.float(), amax, torch.autograd.grad(loss, leaves)

    def ours(*inputs):
        return block(triton, *inputs)

    compiled = torch.compile(ours, backend="aot_eager", fullgraph=True, dynamic=True)
    for length, stance in [(5, "default"), (7, "fail_on_recompile")]:
        expected = run(lambda *inputs: block(opspec.get, *inputs), length)
        with torch.compiler.set_stance(stance):
            torch.testing.assert_close(run(compiled, length), expected)
    torch.testing.assert_close(run(ours, length), expected)


@pytest.mark.parametrize("format", ["e4m3", "e5m2"])
def test_every_rounding_to_fp8(format):
    """Each tie is a bfloat16 value. So all of those are tried, and their float32 neighbours."""
    ties = np.arange(2**16, dtype=np.uint32) << 16
    x = np.stack([ties - 1, ties, ties + 1]).view(np.float32)
    dtype = ml_dtypes.float8_e4m3fn if format == "e4m3" else ml_dtypes.float8_e5m2
    largest = float(ml_dtypes.finfo(dtype).max)
    with np.errstate(invalid="ignore"):
        expected = x.clip(-largest, largest).astype(dtype).view(np.uint8)
    got, amax = triton("quantize_fp8")(torch.from_numpy(x), 1.0, format=format)
    is_nan = np.isnan(x)
    np.testing.assert_array_equal(got.float().isnan(), is_nan)
    np.testing.assert_array_equal(got.view(torch.uint8).numpy()[~is_nan], expected[~is_nan])
    assert amax.isnan()


def test_bfloat16_results_round_to_nearest_even():
    x = torch.randn(1, 1, 512, 8).bfloat16()
    cos = 1 + torch.randint(8, (512, 4)) / 8  # Short, so that many products are ties.
    got = triton("rotary")(x, cos, torch.zeros_like(cos))
    assert torch.equal(got, (x * cos.repeat(1, 2)).bfloat16())


def calls(x):
    """For each operator, the arguments of a call on the four-axis `x`."""
    width = x.shape[-1]
    vector, angles = torch.randn(width), torch.randn(2, x.shape[2], width // 3)
    labels = torch.tensor([width - 1, -100, 0]).repeat(len(x))[: x.shape[:-1].numel()]
    return {
        "softmax": ((x,), {"mask": torch.arange(width) > width // 2, "bias": vector}),
        "rms_norm": ((x, vector), {}),
        "swiglu": ((x, x), {}),
        "rotary": ((x, *angles), {}),
        "cross_entropy": ((x, labels.view(x.shape[:-1])), {"label_smoothing": 0.1}),
        "quantize_fp8": ((x, 3.0), {}),
    }


@pytest.mark.parametrize("op", KERNELS)
def test_rows_wider_than_a_block(op):
    x = (torch.randn(1, 1, 3, 16400) + torch.linspace(0, 20, 16400)).half()
    assert tiling.Tiling(x).blocks == 3
    args, options = calls(x)[op]
    assert_conforms(op, KERNELS[op], *args, **options)


@pytest.mark.parametrize("op", KERNELS)
@pytest.mark.parametrize("strides", [(2**30, 1, 1, 1), (1, 1, 1, 2**30)])
def test_offsets_beyond_32_bits(op, strides):
    """Each stride fits 32 bits, but not its multiples. Untouched pages take no memory."""
    near = torch.randn(3, 1, 1, 3).half()
    far = torch.empty_strided(near.shape, strides, dtype=near.dtype).copy_(near)
    (_, *rest), options = calls(near)[op]
    got, expected = (triton(op)(x, *rest, **options) for x in (far, near))
    torch.testing.assert_close(got, expected, rtol=0, atol=0)


def test_programs_that_sum_the_weights_gradient_over_many_tiles(monkeypatch):
    monkeypatch.setattr(rms_norm, "_SUMMING_PROGRAMS", 2)
    assert_conforms("rms_norm", KERNELS["rms_norm"], torch.randn(9, 1000), torch.randn(1000))
