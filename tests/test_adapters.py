"""What every framework's adapter must do. NumPy's namespace is the yardstick."""

import re
from importlib import import_module
from pathlib import Path
from types import SimpleNamespace

import ml_dtypes
import numpy as np
import pytest

import opspec
from opspec._adapters.framework import gaps
from opspec._contracts.primitives import SUBSET
from opspec._dispatch import registry
from opspec.plugin import ArrayNamespace, fallback_kernels

RNG = np.random.default_rng(0)
X, Y = RNG.normal(size=(2, 2, 3, 4)).astype(np.float32)
INDICES = RNG.integers(-4, 4, (2, 3, 2))


@pytest.fixture(params=["numpy", "torch", "tf", "paddle"])
def adapter(request):
    return registry.framework(request.param)


@pytest.mark.parametrize("shape", [(), (0, 3), (2, 3)])
@pytest.mark.parametrize(
    "dtype",
    [
        "bool",
        "uint8",
        "int32",
        "int64",
        "float16",
        "float32",
        "float64",
        ml_dtypes.bfloat16,
        ml_dtypes.float8_e4m3fn,
        ml_dtypes.float8_e5m2,
    ],
)
def test_arrays_cross_unchanged(adapter, shape, dtype):
    values = RNG.uniform(0, 9, shape[::-1]).astype(dtype).T
    array = adapter.from_numpy(values)
    info = adapter.describe(array)
    assert adapter.owns(array)
    assert not adapter.owns([1.0])
    assert (info.shape, info.dtype, info.device) == (shape, values.dtype.name, "cpu")
    assert adapter.to_numpy(array).dtype == values.dtype
    assert adapter.to_numpy(array).tobytes() == values.tobytes()


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16", "float8_e4m3fn"])
def test_rows_are_taken_from_a_pool_that_begins_inside_its_memory(adapter, dtype):
    cache = np.arange(96).reshape(4, 3, 8).astype(dtype)
    pool, indices = adapter.from_numpy(cache)[1], adapter.from_numpy(np.array([2, 0]))
    rows = adapter.to_numpy(adapter.take_rows(pool, indices))
    assert rows.tobytes() == cache[1, [2, 0]].tobytes()


def test_no_interface_is_implemented_in_part(adapter):
    assert gaps(adapter) == []


def test_the_namespace_has_all_that_references_use(adapter):
    assert [name for name in SUBSET if not hasattr(adapter.namespace(), name)] == []


@pytest.mark.parametrize("kind", ["namespace", "primitives"])
def test_an_adapter_of_the_first_release_gets_only_the_references_of_that_release(
    monkeypatch, kind
):
    def without_sorting(module):
        names = {*dir(module), *SUBSET} - {"argsort"}
        return SimpleNamespace(**{n: getattr(module, n) for n in names if hasattr(module, n)})

    adapter = registry.framework("numpy" if kind == "namespace" else "tf")
    assert len(fallback_kernels(adapter.name)) == len(registry.contracts())
    if kind == "namespace":
        xp = without_sorting(adapter.namespace())
    else:
        xp = ArrayNamespace(adapter, without_sorting(import_module("opspec_tf.primitives")))
    monkeypatch.setattr(adapter, "namespace", lambda: xp)
    listing = (Path(__file__).parent / "releases/c41c1b4/public_api.txt").read_text()
    released = re.findall(r"^operator (\w+)", listing, re.MULTILINE)
    assert sorted(kernel.op for kernel in fallback_kernels(adapter.name)) == sorted(released)


def test_the_namespace_of_the_first_release_runs_the_losses_later_options(monkeypatch):
    adapter, loss = registry.framework("numpy"), opspec.get("cross_entropy", backend="reference")
    call = {"logits": X[0], "labels": np.arange(3), "softcap": 2.0, "z_loss": 0.1}
    expected, whole = loss(**call), adapter.namespace()
    names = (
        "abs exp expm1 log sqrt tanh isfinite where clip sum max any matmul reshape permute_dims "
        "matrix_transpose broadcast_to concat stack take_along_axis arange zeros_like astype bool "
        "int64 asarray int32 float32"
    )
    xp = SimpleNamespace(**{name: getattr(whole, name) for name in names.split()})
    monkeypatch.setattr(adapter, "namespace", lambda: xp)
    (kernel,) = (each for each in fallback_kernels("numpy") if each.op == "cross_entropy")
    assert kernel.function(**call) == expected


GLUE = {
    "arithmetic": lambda xp, x, y, i: xp.divide(
        xp.subtract(xp.multiply(x, y), xp.square(y)), xp.add(xp.abs(x), 1.5)
    ),
    "functions": lambda xp, x, y, i: xp.stack(
        [f(xp.abs(x)) for f in (xp.exp, xp.log1p, xp.sqrt, xp.sin, xp.cos, xp.tanh, xp.floor)],
        axis=-1,
    ),
    "compare": lambda xp, x, y, i: xp.logical_or(xp.less(x, y), xp.greater_equal(x, 0.5)),
    "where": lambda xp, x, y, i: xp.where(xp.greater(x, 0), xp.maximum(x, y), -np.inf),
    "clip": lambda xp, x, y, i: xp.clip(xp.where(xp.greater(x, 1), np.nan, x), -0.5, 0.5),
    "sums": lambda xp, x, y, i: xp.add(xp.sum(x, axis=(0, 2), keepdims=True), xp.mean(y)),
    "spread": lambda xp, x, y, i: xp.std(x, axis=-1, correction=1),
    "extremes": lambda xp, x, y, i: xp.subtract(xp.max(x, axis=1), xp.min(y, axis=-2)),
    "argmax": lambda xp, x, y, i: xp.argmax(x, axis=-1, keepdims=True),
    "count": lambda xp, x, y, i: xp.sum(xp.any(xp.greater(x, 1), axis=0)),
    "matmul": lambda xp, x, y, i: xp.matmul(x, xp.matrix_transpose(y[0])),
    "vector": lambda xp, x, y, i: xp.matmul(x, y[0, 0]),
    "reshape": lambda xp, x, y, i: xp.reshape(xp.permute_dims(x, (2, 0, 1)), (4, -1)),
    "axes": lambda xp, x, y, i: xp.moveaxis(xp.squeeze(xp.expand_dims(x, axis=-2), axis=2), 0, -1),
    "broadcast": lambda xp, x, y, i: xp.broadcast_to(x[:, :1], (5, 2, 3, 4)),
    "join": lambda xp, x, y, i: xp.concat([*xp.unstack(x, axis=1), y[:, 0]], axis=-1),
    "take": lambda xp, x, y, i: xp.take(x, i[0, :, 0], axis=2),
    "gather": lambda xp, x, y, i: xp.take_along_axis(x, i, axis=-1),
    "triangles": lambda xp, x, y, i: xp.subtract(xp.tril(x), xp.triu(xp.ones_like(y), k=1)),
    "integers": lambda xp, x, y, i: xp.remainder(xp.floor_divide(xp.multiply(i, 7), 3), 5),
    "make": lambda xp, x, y, i: xp.add(
        xp.full((3,), 0.1, dtype=x.dtype), xp.astype(xp.arange(1, 7, 2), x.dtype)
    ),
    "exact": lambda xp, x, y, i: xp.multiply(xp.asarray([1.0], dtype=xp.float64), 1 + 2.0**-40),
}


@pytest.mark.parametrize("name", GLUE)
@pytest.mark.parametrize("dtype", [np.float32, np.float16])
@pytest.mark.parametrize("framework", ["tf", "paddle"])
def test_a_built_namespace_agrees_with_numpys(framework, dtype, name):
    adapter, arrays = registry.framework(framework), (X.astype(dtype), Y.astype(dtype), INDICES)
    expected = np.asarray(GLUE[name](np, *arrays))
    got = adapter.to_numpy(GLUE[name](adapter.namespace(), *map(adapter.from_numpy, arrays)))
    tolerance = 4 * np.finfo(expected.dtype).eps if expected.dtype.kind == "f" else 0
    np.testing.assert_allclose(got, expected, tolerance, tolerance, strict=True)


def test_a_variable_can_be_overwritten(adapter):
    variable = adapter.variable(adapter.from_numpy(X.copy()))
    assert adapter.is_writable(variable)
    adapter.assign(variable, adapter.from_numpy(Y))
    np.testing.assert_array_equal(adapter.to_numpy(variable), Y)


def test_a_seeded_generator_repeats_and_moves_on(adapter):
    def draws():
        with adapter.seeded(5):
            return [int(adapter.draw_seed(adapter.from_numpy(X))) for _ in range(2)]

    assert draws() == draws()
    assert len(set(draws())) == 2


@pytest.mark.parametrize("framework", ["torch", "tf", "paddle"])
def test_autograd_calls_a_custom_gradient(framework):
    adapter = registry.framework(framework)
    xp = adapter.namespace()

    def backward(arrays, outputs, cotangents, wanted, differentiable):
        return xp.multiply(cotangents[0], arrays[1]), None

    def function(x):
        arrays = (x, adapter.from_numpy(Y))
        return adapter.custom_gradient(lambda arrays: (xp.abs(arrays[0]),), backward, arrays)

    x = adapter.from_numpy(X)
    (y,), (dx,) = adapter.vjp(function, (x,), (x,))
    np.testing.assert_array_equal(adapter.to_numpy(y), np.abs(X))
    np.testing.assert_array_equal(adapter.to_numpy(dx), X * Y)
