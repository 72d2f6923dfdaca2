"""All that a reference may use means the same on every framework and in the error model."""

import inspect
from types import SimpleNamespace

import numpy as np
import pytest

from opspec import ArrayInfo, Contract
from opspec._adapters.numpy import NUMPY, NumpyFramework
from opspec._contracts.primitives import FUNCTIONS, SUBSET, ReferenceNamespace
from opspec._dispatch import registry
from opspec_conformance import check
from opspec_conformance._tolerances.bounds import Bounds
from opspec_conformance._tolerances.formats import STRICT
from opspec_conformance._tolerances.tracked import Tracked
from opspec_conformance.cases import Cases, Draw

SHAPE = (3, 4, 4)


def unary(name, operand=lambda x: x * 1.7):
    return lambda xp, x, y, i: getattr(xp, name)(operand(x))


def binary(name):
    def use(xp, x, y, i):
        function = getattr(xp, name)
        return xp.stack([function(x * 1.1, y), function(x, 0.3), function(0.3, y)])

    return use


def logical(name):
    return lambda xp, x, y, i: getattr(xp, name)(x * 0.1 > 0.05, y < 0)


def reduction(name, operand=lambda x: x * 1.1):
    def use(xp, x, y, i):
        axes = [{}, {"axis": 1}, {"axis": -1, "keepdims": True}, {"axis": (0, 2)}]
        parts = [getattr(xp, name)(operand(x), **how) for how in [*axes, {"keepdims": True}]]
        assert [part.ndim for part in parts] == [0, 2, 3, 1, 3]
        return xp.concat([xp.reshape(part, (-1,)) for part in parts])

    return use


# `x` holds halves, so that it meets ties and thresholds. `y` is random, and `i` indexes an axis.
USES = {
    **{n: unary(n) for n in ("abs", "negative", "sign", "square")},
    **{n: unary(n) for n in ("exp", "expm1", "sin", "cos", "tanh", "erf")},
    **{n: unary(n, abs) for n in ("sqrt", "log", "log1p")},
    **{n: unary(n, lambda x: x) for n in ("floor", "ceil", "round", "matrix_transpose")},
    **{n: unary(n, lambda x: x / (x * x * abs(x - 1))) for n in ("isfinite", "isinf", "isnan")},
    **{n: binary(n) for n in ["add", "subtract", "multiply", "divide", "maximum", "minimum"]},
    **{
        n: binary(n)
        for n in ["equal", "not_equal", "less", "less_equal", "greater", "greater_equal"]
    },
    **{n: logical(n) for n in ("logical_and", "logical_or", "logical_xor")},
    **{n: reduction(n) for n in ("sum", "mean", "max", "min", "var", "std")},
    **{n: reduction(n, lambda x: x > -1.5) for n in ("any", "all")},
    "logical_not": unary("logical_not", lambda x: x > 0),
    "pow": lambda xp, x, y, i: xp.pow(abs(x), y * y) + xp.pow(2.0, y) + xp.pow(x, 3),
    "matmul": lambda xp, x, y, i: xp.matmul(x, y[0]) + xp.matmul(x, y[0, 0])[..., None],
    "where": lambda xp, x, y, i: xp.where(x > 0, y, -xp.inf) + xp.where(x == 1, 2.0, y),
    "where:numbers": lambda xp, x, y, i: y * xp.where(x > 0, 1.0, -0.5),
    "where:integers": lambda xp, x, y, i: xp.where(x * 0.1 > 0.05, i, 7),
    "clip": lambda xp, x, y, i: xp.stack(
        [xp.clip(y, -0.3, 1), xp.clip(y, min=0.0), xp.clip(y, max=x), xp.clip(y), xp.clip(y, x)]
    ),
    "clip:integers": lambda xp, x, y, i: xp.clip(i, 1, 2) + xp.maximum(i, 2) + xp.abs(i - 2),
    "var:correction": lambda xp, x, y, i: xp.var(y, axis=0, correction=1) - xp.std(y, correction=1),
    "sum:booleans": lambda xp, x, y, i: xp.sum(x * 0.1 >= 0.05, axis=-1),
    "cumulative_sum": lambda xp, x, y, i: (
        xp.cumulative_sum(y, axis=-2, include_initial=True) + xp.cumulative_sum(y[0, 0])
    ),
    "cumulative_sum:integers": lambda xp, x, y, i: xp.cumulative_sum(i, axis=0),
    "argsort": lambda xp, x, y, i: xp.stack(
        [xp.argsort(y * 3), xp.argsort(abs(x), axis=1, descending=True), xp.argsort(i, axis=0)]
    ),
    "argsort:infinities": lambda xp, x, y, i: xp.argsort(
        xp.where(x > 0, -xp.inf, xp.where(y > 0, x, -x))
    ),
    "chosen": lambda xp, x, y, i: xp.chosen("positive", y > 0) * y,
    "reshape": lambda xp, x, y, i: xp.reshape(y * 3, shape=(2, -1)),
    "broadcast_to": lambda xp, x, y, i: xp.broadcast_to(y[:, :1] * 3, shape=(2, *xp.shape(x))),
    "permute_dims": lambda xp, x, y, i: xp.permute_dims(y * 3, axes=(2, 0, 1)),
    "moveaxis": lambda xp, x, y, i: xp.moveaxis(y * 3, 0, -1),
    "expand_dims": lambda xp, x, y, i: xp.expand_dims(y * 3, axis=-2),
    "squeeze": lambda xp, x, y, i: xp.squeeze(y[:, :1] * 3, axis=1),
    "concat": lambda xp, x, y, i: xp.concat((x, y * 3), axis=-1),
    "stack": lambda xp, x, y, i: xp.stack([x * 0.1 > 0.05, y > 0], axis=1),
    "take": lambda xp, x, y, i: xp.take(y * 3, i[0, 0] - 2, axis=1),
    "take_along_axis": lambda xp, x, y, i: (
        xp.take_along_axis(y * 3, i) + xp.take_along_axis(y, i, axis=1)
    ),
    "tril": lambda xp, x, y, i: xp.tril(y * 3) + xp.tril(y, k=-1),
    "triu": lambda xp, x, y, i: xp.triu(y > 0, k=1),
    "astype": lambda xp, x, y, i: (
        xp.astype(x, x.dtype, copy=False) * xp.astype(i, xp.float32) - xp.astype(y > 0, y.dtype)
    ),
    "astype:integers": lambda xp, x, y, i: xp.astype(x * 0.1 * 20, xp.int8),
    "astype:booleans": lambda xp, x, y, i: xp.astype(x, xp.bool),
    "asarray": lambda xp, x, y, i: y * xp.asarray([0.1, 1, 2, 3], dtype=y.dtype, device=y.device),
    "arange": lambda xp, x, y, i: (
        y * xp.arange(0.1, 0.45, 0.1, dtype=y.dtype, device=y.device)
        + xp.astype(xp.arange(4, device=y.device), y.dtype)
    ),
    "zeros": lambda xp, x, y, i: y + xp.zeros((4,), dtype=y.dtype, device=y.device),
    "ones": lambda xp, x, y, i: i + xp.ones((4, 1), dtype=i.dtype, device=i.device),
    "full": lambda xp, x, y, i: y * xp.full((4,), xp.pi, dtype=y.dtype, device=y.device),
    "zeros_like": lambda xp, x, y, i: xp.zeros_like(i, dtype=y.dtype) + xp.zeros_like(x),
    "ones_like": lambda xp, x, y, i: xp.ones_like(x, dtype=xp.bool),
    "full_like": lambda xp, x, y, i: xp.full_like(x, 0.1) * y,
    "quotient": lambda xp, x, y, i: xp.quotient(3.0, y),
    "exponents": lambda xp, x, y, i: xp.exp(xp.exponents(-abs(y), 1, 2)),
    "recur": lambda xp, x, y, i: xp.recur(y[0], x[..., :1], y * 3),
    "recur:matrices": lambda xp, x, y, i: xp.recur(x[0], y / 3, x, matrices=True, reverse=True),
    "recur:one-step": lambda xp, x, y, i: xp.recur(y[0] * 3, x[:1], y[:1]),
    "unit_inverse": lambda xp, x, y, i: xp.unit_inverse(xp.tril(y[:, :3, :3] * 0.7, k=-1)),
    "shift": lambda xp, x, y, i: xp.stored(y - xp.shift(y, -1)),
    "operators": lambda xp, x, y, i: abs(-x) * +y / 3 - (1 - y) + (2 + 3 * x) + 1 / y,
    "operators:powers": lambda xp, x, y, i: x**2 + abs(y) ** -0.5 + 10.0**x + y**-1 + x**0,
    "operators:matrices": lambda xp, x, y, i: x @ y.mT @ y[0].T,
    "operators:booleans": lambda xp, x, y, i: ((x < 0) & (y >= 0)) | (~(x * 0.1 != 0.1) ^ (x > y)),
    "operators:integers": lambda xp, x, y, i: (i * 7 - 9) // 2 % 5 + (i >> 1) + i**2,
    "operators:masks": lambda xp, x, y, i: y * (x * 0.1 > 0.05) + (x > 0) * y,
    "indexing": lambda xp, x, y, i: (y * 3)[1:, None, ..., ::2][:, :, -1],
}


def build(choice, draw):
    return {
        "x": draw.stored(np.resize(np.arange(-5, 6) / 2, SHAPE)),
        "y": draw.stored(draw.normal(SHAPE)),
        "i": draw.rng.integers(4, size=SHAPE),
    }


def contract_of(use):
    def reference(xp, x, y, i):
        return use(xp, x, y, i)

    with np.errstate(all="ignore"):
        example = use(ReferenceNamespace(NUMPY), *np.ones((2, *SHAPE)), np.ones(SHAPE, int))

    def results(call):
        dtype = call.dtype if example.dtype.kind == "f" else example.dtype.name
        return {"z": ArrayInfo(example.shape, dtype)}

    return Contract(reference, validate=lambda call: None, results=results, cases=Cases({}, build))


def ids(*dtypes):
    return [f"reference/{dtype}/plain" for dtype in dtypes]


def test_each_function_has_its_listed_signature_and_a_use_here():
    xp = Bounds("float32", STRICT)
    for name, signature in FUNCTIONS.items():
        parameters = inspect.signature(getattr(xp, name)).parameters.values()
        bare = inspect.Signature([p.replace(annotation=p.empty) for p in parameters])
        assert (name, str(bare)) == (name, signature)
    assert FUNCTIONS.keys() - USES.keys() == set()


@pytest.mark.parametrize("framework", ["numpy", "torch", "tf", "paddle"])
@pytest.mark.parametrize("name", USES)
def test_a_framework_agrees_with_the_error_model(name, framework):
    cases = ids("float32", "bfloat16", "float64")
    report = check(contract_of(USES[name]), framework=framework, cases=cases)
    assert report.ok, report
    assert all("RMS error of float64" in line for line in report.untested)


@pytest.mark.parametrize("name", USES)
def test_a_slightly_wrong_kernel_fails(name):
    contract = contract_of(USES[name])

    def kernel(x, y, i):
        z = np.asarray(contract.reference(ReferenceNamespace(NUMPY), x, y, i))
        if z.dtype.kind == "f":
            return (z * 1.0001 + 1e-30).astype(x.dtype)
        return (z == 0).astype(z.dtype)

    report = check(contract, kernel, cases=ids("float32"))
    assert report.results[0].rules & {"element", "bits"}


@pytest.mark.parametrize("framework", ["tf", "paddle"])
@pytest.mark.parametrize("name", USES)
def test_autograd_through_a_use_agrees_with_pytorchs(name, framework):
    x, y, i = build({}, Draw(name, "float64", {})).values()

    def gradient(adapter):
        def function(y):
            arrays = adapter.from_numpy(x + 0.25), y, adapter.from_numpy(i)
            return (ReferenceNamespace(adapter).run(total, *arrays),)

        def total(xp, x, y, i):
            return xp.sum(xp.astype(USES[name](xp, x * y, y, i), y.dtype)) + xp.sum(y)

        one = adapter.from_numpy(np.ones(()))
        _, (found,) = adapter.vjp(function, (adapter.from_numpy(y),), (one,))
        return adapter.to_numpy(found)

    got, wanted = (gradient(registry.framework(each)) for each in (framework, "torch"))
    np.testing.assert_allclose(got, wanted, rtol=1e-9, atol=1e-9)


def test_an_adapter_with_only_the_subset_runs_a_recurrence():
    class Bare(NumpyFramework):
        def namespace(self):
            return SimpleNamespace(**{name: getattr(NUMPY.namespace(), name) for name in SUBSET})

    xp, steps = ReferenceNamespace(Bare()), (np.ones(1), np.full((3, 1), 2), np.arange(3)[:, None])
    assert xp.recur(*steps).ravel().tolist() == [1, 2, 5]
    assert xp.recur(*steps, reverse=True).ravel().tolist() == [9, 4, 1]


CARRIERS = {
    **{
        n: lambda xp, a, b, n=n: getattr(xp, n)(a)
        for n in ["log1p", "sin", "cos", "floor", "round", "sign"]
    },
    **{n: lambda xp, a, b, n=n: getattr(xp, n)(a, b) for n in ("maximum", "minimum", "pow")},
    **{f"**{p}": lambda xp, a, b, p=p: a**p for p in (2, 3, 0.5, 1.7, -1, -2.5)},
    "clip": lambda xp, a, b: xp.clip(a, -0.5, b),
    "cumulative_sum": lambda xp, a, b: xp.cumulative_sum(a),
    "std": lambda xp, a, b: xp.std(xp.stack([a, b, a * b]), axis=0),
    "min": lambda xp, a, b: xp.min(xp.stack([a, b]), axis=0),
    "where": lambda xp, a, b: xp.where((a > b) ^ (a < 0), a * 3, b - 1),
    "counts": lambda xp, a, b: a * (abs(xp.astype(a * 3, xp.int32)) == xp.astype(b > 0, xp.int32)),
}


@pytest.mark.parametrize("name", CARRIERS)
@np.errstate(all="ignore")
def test_a_bound_covers_any_operands_within_theirs(name):
    rng, xp = np.random.default_rng(0), Bounds("float32", STRICT)
    values, errors = rng.normal(size=(2, 4000)), 10 ** rng.uniform(-5, -0.5, (2, 4000))
    result = CARRIERS[name](xp, *(Tracked(xp, *each) for each in zip(values, errors, strict=True)))
    # Nothing bounds a result whose operand may reach a pole.
    pole = -1 if name == "log1p" else 0 if name in ("pow", "**-1", "**-2.5") else np.inf
    for _ in range(20):
        moved = values + errors * rng.choice([-1, -0.5, 0.5, 1], errors.shape)
        miss = np.abs(CARRIERS[name](np, *moved) - result.value)
        assert not np.any((miss > result.error + 1e-14) & (np.abs(values[0] - pole) > errors[0]))
