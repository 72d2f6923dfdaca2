"""Triton kernels that its interpreter gets wrong when left alone. `test_interpreter` runs them."""

import math

import ml_dtypes
import numpy as np
import pytest
import torch

from opspec_conformance import _interpreter

_interpreter.enable()

import triton  # noqa: E402
import triton.language as tl  # noqa: E402
from triton.language import exp  # noqa: E402
from triton.language.extra import libdevice  # noqa: E402
from triton.language.extra.cuda.libdevice import tanh  # noqa: E402

pytestmark = pytest.mark.filterwarnings("error")

X = torch.randn(4, 16, generator=torch.Generator().manual_seed(0))
HALF = X.bfloat16()
WHOLE = (4 * X).round().bfloat16()  # Its sums are exact.


@triton.jit
def apply(x_at, out_at, function: tl.constexpr):
    at = tl.arange(0, 4)[:, None] * 16 + tl.arange(0, 16)
    tl.store(out_at + at, function(tl.load(x_at + at)))


def agrees(x, expected, **tolerances):
    """A test that the decorated Triton function turns `x` into `expected`."""

    def decorate(function):
        def test():
            out = torch.empty(4, 16, dtype=expected.dtype)
            apply[(1,)](x, out, triton.jit(function))
            limits = {"rtol": 0, "atol": 0, "equal_nan": True} | tolerances
            torch.testing.assert_close(out, expected.expand(4, 16), **limits)

        return test

    return decorate


@agrees(X, HALF)
def test_a_cast_rounds_to_nearest(x):
    return x.to(tl.bfloat16)


@agrees(X, (X.view(torch.int32) & -65536).view(torch.float32))
def test_a_cast_may_truncate(x):
    return x.to(tl.bfloat16, fp_downcast_rounding="rtz")


@agrees(X**7, (X**7).clamp(-448, 448).to(torch.float8_e4m3fn).float())
def test_float8_rounds_and_saturates(x):
    return x.to(tl.float8e4nv).to(tl.float32)


@agrees(HALF, torch.where(HALF < -0.5, -HALF * HALF + 1.5, HALF.abs().clamp(max=1)))
def test_bfloat16_arithmetic(x):
    return tl.where(x < -0.5, -x * x + 1.5, tl.minimum(tl.abs(x), tl.full([], 1, tl.bfloat16)))


@agrees(HALF, HALF.amin(1, keepdim=True) + HALF.argmax(0))
def test_bfloat16_extremes(x):
    return tl.min(x, 1, keep_dims=True) + tl.argmax(x, 0)[None, :]


@agrees(torch.full_like(X, math.nan), torch.tensor(math.nan))
def test_the_largest_of_nothing_but_nan(x):
    return tl.max(x, 1, return_indices=True, keep_dims=True)[0]


@agrees(WHOLE, WHOLE.sum(0) + WHOLE.sum() + WHOLE.flip(1).cumsum(1).flip(1))
def test_bfloat16_sums(x):
    return tl.sum(x, 0)[None, :] + tl.sum(x) + tl.cumsum(x, 1, reverse=True)


@agrees(WHOLE, WHOLE.float() @ (WHOLE.float().T @ WHOLE.float()).bfloat16().float())
def test_bfloat16_products(x):
    return tl.dot(x, tl.dot(tl.trans(x), x).to(tl.bfloat16))


@triton.jit
def first_positive(a, b):
    return tl.where(a > 0, a, b)


@triton.jit
def larger(a, b):
    if a > b:
        return a
    return b


@triton.jit
def recur(decay_a, a, decay_b, b):
    return decay_a * decay_b, a * decay_b + b


@agrees(HALF, HALF.gather(1, (HALF > 0).int().argmax(1, keepdim=True)))
def test_a_custom_reduction_keeps_its_order(x):
    return tl.reduce(x, 1, first_positive, keep_dims=True)


@agrees(HALF, HALF.cummax(1).values + HALF.amax(0))
def test_a_custom_function_may_branch(x):
    return tl.associative_scan(x, 1, larger) + tl.reduce(x, 0, larger, keep_dims=True)


@agrees(X, torch.tril(0.5 ** (torch.arange(4.0)[:, None] - torch.arange(4))) @ X, atol=1e-6)
def test_a_scan_of_pairs(x):
    return tl.associative_scan((tl.full(x.shape, 0.5, tl.float32), x), 0, recur)[1]


@agrees(HALF, HALF.sort().values)
def test_sorting(x):
    return tl.sort(x)


@agrees(X, X.tanh() + X.exp() + X.abs() ** 1.5 + X.erfc() + (X / 4).erfinv(), atol=1e-5)
def test_libdevice_under_each_name(x):
    power = libdevice.pow(tl.math.abs(x), 1.5)
    return tanh(x) + exp(x) + power + tl.extra.libdevice.erfc(x) + libdevice.erfinv(x / 4)


@agrees(X, X.tanh(), atol=1e-6)
def test_an_approximate_instruction(x):
    return tl.inline_asm_elementwise("tanh.approx.f32 $0, $1;", "=r,r", [x], tl.float32, True, 1)


@agrees(X, torch.where((X > 0) & (X < 1) | ~(X > -1), X.clamp(min=0.5), 3.0))
def test_python_means_what_it_does_to_the_compiler(x):
    total = 0.0
    for i in range(3):
        total += i.to(tl.float32)
    is_kept = (x > 0 and x < 1) or not x > -1
    return tl.where(is_kept, max(x, 0.5), total)


@agrees(X.log(), X.log().nan_to_num(-1).clamp(-1, 0) + X.log().nan_to_num(-1).clamp(min=-1))
def test_a_bound_replaces_nan(x):
    return tl.clamp(x, -1, 0) + tl.maximum(x, -1)


@agrees(X, X.log().nan_to_num(0), atol=1e-6)
def test_unused_lanes_do_not_warn(x):
    return tl.where(x > 0, tl.log(x), 0)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_atomic_sums_with_repeated_addresses(dtype):
    @triton.jit
    def add_up(x_at, out_at):
        at = tl.arange(0, 16)
        tl.atomic_add(out_at + at % 2, tl.load(x_at + 16 * tl.program_id(0) + at), mask=at < 14)

    out = torch.zeros(2, dtype=dtype)
    add_up[(4,)](WHOLE.to(dtype), out)
    assert out.tolist() == WHOLE[:, :14].reshape(-1, 2).sum(0).tolist()


def test_scalars_are_float32_unless_annotated():
    @triton.jit
    def keep(out_at, plain, wide: tl.float64, narrow: tl.bfloat16):
        tl.store(out_at, plain)
        tl.store(out_at + 1, wide)
        tl.store(out_at + 2, narrow)

    out = torch.zeros(3, dtype=torch.float64)
    keep[(1,)](out, 0.1, 0.1, narrow=0.1)
    assert out.tolist() == [float(np.float32(0.1)), 0.1, float(ml_dtypes.bfloat16(0.1))]


def test_a_tuned_persistent_kernel_runs_once_without_a_gpu():
    @triton.autotune([triton.Config({"BLOCK": 4}), triton.Config({"BLOCK": 8})], key=["n"])
    @triton.heuristics({"STEP": lambda arguments: arguments["n"] // 50})
    @triton.jit
    def increment(x_at, n, BLOCK: tl.constexpr, STEP: tl.constexpr):
        for start in tl.range(tl.program_id(0) * BLOCK, n, tl.num_programs(0) * BLOCK):
            at = start + tl.arange(0, BLOCK)
            tl.store(x_at + at, tl.load(x_at + at, at < n) + STEP, at < n)

    driver = triton.runtime.driver.active
    x = torch.zeros(101, device=driver.get_active_torch_device())
    most = driver.utils.get_device_properties(x.device.index)["multiprocessor_count"]
    increment[lambda given: [min(most, triton.cdiv(given["n"], given["BLOCK"]))]](x, 101)
    assert x.tolist() == [2] * 101


@pytest.mark.parametrize(("programs", "turns"), [(2**31 - 1, 0), (1, 10**9)])
def test_a_huge_launch_is_declined(programs, turns):
    @triton.jit
    def spin(turns):
        for _ in range(turns):
            tl.broadcast_to(tl.arange(0, 1024)[:, None], 1024, 1024)

    with pytest.raises(NotImplementedError, match="spin is too large to interpret"):
        spin[(programs,)](turns)
    spin[(2,)](2)


def test_what_is_not_emulated_is_declined():
    @triton.jit
    def bessel(x):
        return libdevice.j0(x)

    with pytest.raises(NotImplementedError, match="__nv_j0f"):
        apply[(1,)](X, X.clone(), bessel)
