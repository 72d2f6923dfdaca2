"""The vector layer's conversions and functions, against NumPy, and its care for array bounds."""

import mmap
import sys
from typing import NamedTuple

import numpy as np
import pytest
from ml_dtypes import bfloat16

from opspec_cpu.catalogue import simd_kernel
from opspec_cpu.simd.functions import exp, tanh
from opspec_cpu.simd.launch import Tasks
from opspec_cpu.simd.record import record
from opspec_cpu.simd.storage import View, read, row_of, view, write
from opspec_cpu.simd.target import LANES
from opspec_cpu.simd.vector import Floats

attention, attention_backward = simd_kernel("attention").function, simd_kernel("attention").backward
softmax, softmax_backward = simd_kernel("softmax").function, simd_kernel("softmax").backward
COPY, EXP, TANH = range(3)


@record
class Job(NamedTuple):
    function: int
    source: View
    target: View


@Tasks
def elementwise(job: Job, task: int, scratch: Floats) -> None:
    for j in range(0, job.source.length, LANES):
        x = read(row_of(job.source, 0, 0, 0), j)
        y = exp(x) if job.function == EXP else tanh(x) if job.function == TANH else x
        write(row_of(job.target, 0, 0, 0), j, y)


@pytest.fixture(autouse=True)
def _no_disk_cache(monkeypatch):
    """A cache entry names its module, and test modules cannot always be imported by name."""
    monkeypatch.setattr("numba.core.ccallback.CFunc.enable_caching", lambda self: None)


def apply(function, source, dtype=np.float32):
    target = np.empty(source.shape, dtype)
    elementwise.run(Job(function, view(source), view(target)), tasks=1, threads=1)
    return target


def assert_same(got, expected):
    nan = np.isnan(expected)
    np.testing.assert_array_equal(np.isnan(got), nan)
    assert got[~nan].tobytes() == expected[~nan].tobytes()


@pytest.mark.parametrize("dtype", [bfloat16, np.float16])
@np.errstate(all="ignore")
def test_every_16_bit_value_widens_exactly(dtype):
    values = np.arange(2**16, dtype=np.uint16).view(dtype)
    assert_same(apply(COPY, values), values.astype(np.float32))


@pytest.mark.parametrize("dtype", [bfloat16, np.float16])
@np.errstate(all="ignore")
def test_narrowing_rounds_to_nearest_even(dtype):
    # Every tie of either format is a multiple of 2**12 in float32's bits.
    ties = np.arange(2**20, dtype=np.uint32) << 12
    values = np.concatenate([ties - 1, ties, ties + 1]).view(np.float32)
    assert_same(apply(COPY, values, dtype), values.astype(dtype))


@pytest.mark.parametrize(
    ("function", "exact", "points", "ulps"),
    [
        (EXP, np.exp, np.linspace(-87.3, 88, 10**6), 1.5),
        (TANH, np.tanh, np.linspace(-12, 12, 10**6), 3),
        (TANH, np.tanh, np.geomspace(1e-36, 1e38, 10**6), 3),
    ],
)
def test_accuracy(function, exact, points, ulps):
    x = points.astype(np.float32)
    expected = exact(x.astype(np.float64))
    error = (apply(function, x) - expected) / np.spacing(expected.astype(np.float32))
    assert np.abs(error).max() <= ulps


def test_special_values():
    x = np.array([-np.inf, -3e38, -88, 0, np.nan], np.float32)
    np.testing.assert_array_equal(apply(EXP, x), [0, 0, 0, 1, np.nan])
    np.testing.assert_array_equal(apply(TANH, -x), [1, 1, 1, 0, np.nan])


@pytest.mark.parametrize("dtype", [np.float32, bfloat16, np.float16])
@pytest.mark.parametrize("at_end", [False, True])
def test_kernels_stay_inside_their_inputs_and_never_write_to_them(dtype, at_end, fenced):
    values = np.random.default_rng(0).standard_normal((1, 2, 19, 19))
    x, mask = fenced(values.astype(dtype), at_end), fenced(values > -1, at_end)
    for axis in (2, 3):
        options = {"mask": mask, "bias": x, "scale": 1.0, "axis": axis}
        y = fenced(softmax(x, **options), at_end)
        for needs in (["x"], ["x", "bias"]):
            softmax_backward(x, y, x, needs=needs, **options)
    options = dict.fromkeys(["scale", "window", "softcap", "key_lengths", "segments"])
    options |= {"mask": mask, "bias": x, "causal": False, "dropout": 0.1, "seed": 1}
    result = [fenced(a, at_end) for a in attention(x, x, x, return_lse=True, **options)]
    needs = ["q", "k", "v", "bias"]
    attention_backward(result, result, x, x, x, needs=needs, return_lse=True, **options)


@pytest.mark.skipif(sys.platform != "linux", reason="needs memory that is free until touched")
def test_offsets_beyond_32_bits():
    memory = np.frombuffer(mmap.mmap(-1, 2**32 + 4096), np.uint8)
    x = np.ndarray((2, 20), np.float32, memory, strides=(2**32 + 64, 4))
    x[...] = np.random.default_rng(0).standard_normal(x.shape)
    for axis in (0, 1):
        expected = np.exp(x) / np.exp(x).sum(axis, keepdims=True)
        got = softmax(x, mask=None, bias=None, scale=1.0, axis=axis)
        np.testing.assert_allclose(got, expected, rtol=1e-5)
