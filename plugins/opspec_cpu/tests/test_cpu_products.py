"""Each path of the product kernel, on both sides of its limits, and inside its inputs."""

import itertools

import numpy as np
import pytest
from ml_dtypes import bfloat16

import opspec
from opspec_cpu.catalogue import simd_kernel
from opspec_cpu.host import numpy_host
from opspec_cpu.ops import products

ROWS = [1, 2, 3, 4, 5, 12, 13, 16, 17, 64, 65, 240, 241]
RANDOM = np.random.default_rng(0)


def whole(*shape, dtype=np.float32):
    """Small integers, whose products and sums are exact in any order."""
    return RANDOM.integers(-3, 4, shape).astype(dtype)


def exact(op, *arrays, **options):
    wide = [x.astype(np.float64) if x.dtype.kind not in "iu" else x for x in arrays]
    return opspec.get(op, backend="reference")(*wide, **options)


@pytest.mark.parametrize("dtype", [np.float32, bfloat16, np.float16])
@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize(("inner", "columns"), [(70, 37), (256, 256), (4133, 11), (19, 4200)])
def test_linear(dtype, order, inner, columns):
    weight, bias = np.asarray(whole(inner, columns, dtype=dtype), order=order), whole(columns)
    for rows in ROWS:
        x = whole(rows, inner, dtype=dtype)
        expected = exact("linear", x, weight, bias).astype(dtype)
        np.testing.assert_array_equal(simd_kernel("linear").function(x, weight, bias), expected)


@pytest.mark.parametrize(("bits", "group_size"), [*itertools.product([4, 8], [7, 32, 200, 2**20])])
def test_quantized_linear(bits, group_size):
    inner, columns = 602, 75
    codes = RANDOM.integers(256, size=(inner * bits // 8, columns), dtype=np.uint8)
    scales = whole(-(-inner // group_size), columns)
    zeros = RANDOM.integers(2**bits, size=scales.shape, dtype=np.uint8)
    for rows in ROWS:
        call, options = (
            (whole(rows, inner), codes, scales, zeros),
            {"bits": bits, "group_size": group_size},
        )
        got = opspec.get("quantized_linear", backend="cpu")(*call, **options)
        np.testing.assert_array_equal(got, exact("quantized_linear", *call, **options))


@pytest.mark.parametrize("threads", [2, 3, 16])
@pytest.mark.parametrize(("inner", "columns"), [(2054, 333), (70, 4096), (130, 4097), (9000, 70)])
def test_threads_that_share_a_weight_by_its_rows(threads, inner, columns):
    host, bias = numpy_host()._replace(threads=threads), whole(columns)
    weight, scales = whole(inner, columns), whole(-(-inner // 200), columns)
    codes = RANDOM.integers(256, size=(inner // 2, columns), dtype=np.uint8)
    for rows in (1, 3, 12, 13):
        x, options = whole(rows, inner), {"bits": 4, "group_size": 200}
        np.testing.assert_array_equal(products.linear(host, x, weight, bias), x @ weight + bias)
        np.testing.assert_array_equal(
            products.quantized_linear(host, x, codes, scales, None, bias, **options),
            exact("quantized_linear", x, codes, scales, **options) + bias,
        )


@pytest.mark.parametrize("threads", [2, 3, 16])
@pytest.mark.parametrize("columns", [8, 64, 65])
def test_threads_that_share_the_rows_for_a_narrow_weight(threads, columns):
    host, weight = numpy_host()._replace(threads=threads), whole(9000, columns)
    for rows in (7, 8, 15, 16, 17, 31, 32, 33, 240, 241):
        x, bias = whole(rows, 9000), whole(columns)
        np.testing.assert_array_equal(products.linear(host, x, weight, bias), x @ weight + bias)


@pytest.mark.parametrize("order", "CF")
def test_weights_that_are_too_many_for_the_cache(order):
    x = whole(1, 1024)
    weights = [np.asarray(whole(1024, 1024), order=order) for _ in range(10)]
    for weight in 2 * weights:
        np.testing.assert_array_equal(simd_kernel("linear").function(x, weight, None), x @ weight)


@pytest.mark.parametrize("is_transposed", [False, True])
def test_groups_of_every_height_in_one_call(is_transposed):
    sizes = np.array([*ROWS, 0, 500])
    x, dy, weight = (
        whole(sum(sizes) + 9, 300),
        whole(sum(sizes) + 9, 70),
        whole(len(sizes), 300, 70),
    )
    weight, bias = weight.mT.copy().mT if is_transposed else weight, whole(len(sizes), 70)
    kernel = simd_kernel("grouped_linear")
    expected = exact("grouped_linear", x, weight, sizes, bias)
    np.testing.assert_array_equal(kernel.function(x, weight, sizes, bias), expected)

    found = kernel.backward(dy, None, x, weight, sizes, bias, needs=["x", "weight", "bias"])
    np.testing.assert_array_equal(found["x"], exact("grouped_linear", dy, weight.mT, sizes))
    for group, rows in enumerate(np.split(np.arange(sum(sizes)), sizes.cumsum()[:-1])):
        np.testing.assert_array_equal(found["weight"][group], x[rows].T @ dy[rows])
        np.testing.assert_array_equal(found["bias"][group], dy[rows].sum(0))
    assert found["weight"].strides == weight.strides


@pytest.mark.parametrize("at_end", [False, True])
@pytest.mark.parametrize("rows", [1, 7, 70])
def test_products_stay_inside_their_inputs(at_end, rows, fenced):
    def place(*arrays):
        return [fenced(x, at_end) for x in arrays]

    x, weight, bias = place(whole(rows, 78), whole(78, 39, dtype=bfloat16), whole(39))
    for each in (weight, place(weight.T)[0].T):
        got = simd_kernel("linear").function(x, each, bias)
        np.testing.assert_array_equal(got, exact("linear", x, weight, bias))
    call = x, *place(np.full((39, 39), 0x5A, np.uint8), whole(3, 39), np.ones((3, 39), np.uint8))
    got = opspec.get("quantized_linear", backend="cpu")(*call, group_size=32)
    np.testing.assert_array_equal(got, exact("quantized_linear", *call, group_size=32))
