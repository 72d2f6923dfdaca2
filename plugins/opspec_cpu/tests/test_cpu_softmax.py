"""Softmax against PyTorch's float64 autograd."""

import tracemalloc

import numpy as np
import pytest
import torch
from ml_dtypes import bfloat16

import opspec
from opspec_cpu.catalogue import simd_kernel
from opspec_cpu.ops import softmax as module

softmax, softmax_backward = simd_kernel("softmax").function, simd_kernel("softmax").backward

TOLERANCES = {np.float32: 2e-6, bfloat16: 2e-2, np.float16: 2e-3}


def normal(*shape, dtype=np.float32, seed=0):
    return np.asarray(np.random.default_rng([seed, *shape]).standard_normal(shape)).astype(dtype)


def wide(array):
    return torch.tensor(array.astype(np.float64).copy(), requires_grad=True)


def check(x, *, mask=None, bias=None, scale=1.0, axis=-1, dy=None):
    dy = normal(*x.shape, dtype=x.dtype, seed=1) if dy is None else dy
    inputs = {"x": x} if bias is None else {"x": x, "bias": bias}
    options = {"mask": mask, "bias": bias, "scale": scale, "axis": axis}
    y = softmax(x, **options)
    got = {"y": y, **softmax_backward(dy, y, x, needs=set(inputs), **options)}

    leaves = {name: wide(array) for name, array in inputs.items()}
    scores = leaves["x"] * scale + leaves.get("bias", 0)
    if mask is not None:
        scores = scores + wide(np.where(mask, 0, -np.inf) if mask.dtype == bool else mask)
    hidden = scores.isneginf().all(axis, keepdim=True)
    weights = scores.masked_fill(hidden, 0).softmax(axis).masked_fill(hidden, 0)
    weights.backward(wide(dy))
    expected = {"y": weights.detach(), **{name: leaf.grad for name, leaf in leaves.items()}}

    for name, array in got.items():
        like = inputs.get(name, x)
        assert (array.shape, array.dtype) == (like.shape, like.dtype)
        assert array.flags.c_contiguous
        assert array.size == 0 or array.ctypes.data % 64 == 0
        want = expected[name].numpy()
        size = max(np.abs(want).max(initial=0), 0.1 * (x.size / max(like.size, 1)) ** 0.5)
        limit = TOLERANCES[x.dtype.type] * size
        np.testing.assert_allclose(array.astype(np.float64), want, rtol=0, atol=limit, err_msg=name)
    return got


@pytest.mark.parametrize("dtype", TOLERANCES)
@pytest.mark.parametrize("width", [1, 3, 8, 15, 16, 17, 129, 523, 70001])
def test_widths(width, dtype):
    x, bias = normal(2, 3, width, dtype=dtype), normal(3, width, dtype=dtype)
    check(x, bias=bias, mask=normal(2, 1, width), scale=0.7)


@pytest.mark.parametrize("axis", [0, 1, -1])
@pytest.mark.parametrize("shape", [(), (70,), (33, 1), (1, 33, 70), (50, 1, 70), (50, 33, 70)])
def test_broadcast_bias(shape, axis):
    check(normal(50, 33, 70), bias=normal(*shape), axis=axis)


@pytest.mark.parametrize("dtype", TOLERANCES)
@pytest.mark.parametrize("shape", [(5, 8), (300, 1001), (3, 4, 5, 7), (2, 3, 2, 17)])
def test_outer_axes(shape, dtype):
    x, mask = normal(*shape, dtype=dtype), normal(*shape[1:]) > -0.5
    for axis in range(x.ndim - 1):
        check(x, mask=mask, axis=axis, scale=0.5)
        check(x, bias=normal(shape[-1]), axis=axis)


@pytest.mark.parametrize("threads", [2, 3, 7])
@pytest.mark.parametrize("shape", [(70,), (2, 1, 20000), (5, 20000)])
def test_any_thread_count(monkeypatch, shape, threads):
    monkeypatch.setattr(module, "thread_count", lambda *_: threads)
    check(normal(2, 5, shape[-1]), bias=normal(*shape))


def test_more_axes_than_a_view_holds():
    x = normal(2, 3, 2, 3, 2, 3, 5)
    check(x, bias=normal(2, 1, 2, 1, 2, 1, 5), mask=normal(3, 1, 3, 1, 3, 1) > -1)
    check(x.T, bias=normal(3, 1, 1, 2, 3, 2), axis=2)


def misaligned(array):
    moved = np.ndarray(array.shape, array.dtype, np.empty(array.nbytes + 1, np.uint8), 1)
    moved[...] = array
    return moved


@pytest.mark.parametrize("dtype", TOLERANCES)
@pytest.mark.parametrize(
    "arrange",
    [
        np.asfortranarray,
        misaligned,
        lambda a: a[::-1, ::-1],
        lambda a: a.repeat(2, 1)[:, ::2],
        lambda a: np.broadcast_to(a[:, :1], a.shape),
    ],
)
def test_strides(arrange, dtype):
    x, bias, dy = (arrange(normal(9, 37, dtype=dtype, seed=seed)) for seed in range(3))
    check(x, bias=bias, dy=dy, mask=arrange(normal(9, 37, seed=4) > -1))


@pytest.mark.parametrize("scale", [0.0, -2.0])
def test_scales(scale):
    check(normal(4, 21), mask=normal(4, 21, seed=2) > 0, scale=scale)


@pytest.mark.parametrize("shape", [(0, 5), (5, 0)])
def test_empty(shape):
    check(normal(*shape), bias=normal(shape[1]))


@pytest.mark.parametrize("width", [2, 16, 40])
def test_hidden_rows_and_nan(width):
    x, mask = normal(4, width), np.ones((4, width), bool)
    x[0], mask[1], x[2, -1], mask[2, -1] = -np.inf, False, 1e30, False
    got = check(x, mask=mask)
    for array in got.values():
        assert not array[:2].any()
        assert array[2, -1] == 0
    x[0, -1] = x[3, 0] = np.nan
    y = softmax(x, mask=mask, bias=None, scale=1.0, axis=-1)
    assert np.isnan(y[[0, 3]]).all()
    assert not np.isnan(y[1:3]).any()


@pytest.mark.parametrize("width", [64, 150])
def test_neighbouring_rows_do_not_mix(width):
    x, mask = normal(60, width), np.where(normal(60, width, seed=2) > -1, 0, -np.inf).astype("f4")
    mask[3::7], x[mask < 0] = -np.inf, 3e38
    clean = check(x, mask=mask, scale=2.0)["y"]
    x[5::7, 9], mask[5::7, 9] = np.nan, 0
    clean[5::7] = np.nan
    np.testing.assert_array_equal(softmax(x, mask=mask, bias=None, scale=2.0, axis=-1), clean)


@pytest.mark.parametrize("width", [64, 77])
@pytest.mark.parametrize("last", [1, None])
def test_strided_inputs_with_results_past_the_cache(width, last, monkeypatch):
    monkeypatch.setattr(module.rows, "_STREAMING_SIZE", 0)
    x, dy = (np.asfortranarray(normal(3, 20, width, seed=seed)) for seed in (2, 3))
    check(x, dy=dy, bias=normal(20, last or width), mask=normal(width) > -1)


def test_needs_no_memory_beyond_its_outputs():
    x = normal(1, 32, 4, 128, 512)
    options = {"mask": normal(1, 32, 1, 1, 512), "bias": normal(1, 1, 4, 128, 512)}
    options |= {"scale": 1.0, "axis": -1}
    y = softmax(x, **options)
    softmax_backward(x, y, x, needs={"x"}, **options)
    tracemalloc.start()
    softmax_backward(x, y, x, needs={"x", "bias"}, **options)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 1.2 * x.nbytes


@pytest.mark.parametrize("width", [5, 509])
def test_results_written_past_the_cache_have_the_same_bits(width, monkeypatch):
    rng = np.random.default_rng(0)
    x, dy = rng.standard_normal((2, 2, 5, 3, 70, width), np.float32)
    bias = rng.standard_normal((2, 1, 3, 70, width), np.float32)
    options = {"mask": None, "bias": bias, "scale": 0.5, "axis": -1}

    def both_passes():
        y = softmax(x, **options)
        return y, softmax_backward(dy, y, x, needs=("x", "bias"), **options)

    cached = both_passes()
    monkeypatch.setattr(module.rows, "_STREAMING_SIZE", 0)
    np.testing.assert_equal(both_passes(), cached)
    exact = opspec.get("softmax", backend="reference")(x.astype(np.float64), **options)
    np.testing.assert_allclose(cached[0], exact, rtol=1e-5)
