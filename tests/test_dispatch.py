"""Which kernel runs a call."""

import inspect
import pickle
import sys
import tracemalloc

import numpy as np
import pytest
import torch

import opspec
from opspec._dispatch import operators

# Each kernel returns its own number.
PLUGIN = """
def kernel(number, name, **options):
    def function(x, *, axis=-1):
        return np.full_like(x, number)

    return opspec.Kernel(
        "softmax", function, framework="numpy", devices=["cpu"], dtypes=["float32"], name=name,
        **options,
    )

def size_is(size, reason):
    return lambda call: reason if call["x"].shape == (size,) else None

@hookimpl
def opspec_backends():
    kernels = [
        kernel(2, "second", priority=50, declines=size_is(3, "not 3")),
        kernel(1, "first", priority=60, declines=size_is(2, "not 2"), defers=size_is(3, "small")),
        kernel(3, "sloppy", priority=70, precision="relaxed"),
    ]
    return [
        opspec.Backend("mine", kernels, api_version=1),
        opspec.Backend("stock", [kernel(4, "stock", priority=99)], api_version=1, audit=True),
    ]
"""
PRELUDE = """
import numpy as np, opspec

def ran(size=1, options={}, **how):
    print(opspec.get("softmax", **how)(np.zeros(size, np.float32), **options)[0].round(2), end=" ")
"""


@pytest.fixture
def run(run_python):
    return lambda script, **env: run_python(
        PRELUDE + script, {"mine": PLUGIN}, **env
    ).stdout.strip()


def test_the_highest_priority_that_accepts_wins(run):
    assert run("ran(); ran(2); ran(3); ran(4, {'scale': 2.0})") == "1.0 2.0 0.33 0.25"


def test_relaxed_and_audit_kernels_run_only_when_asked_for(run):
    assert run("ran(precision='relaxed'); ran(backend='stock')") == "3.0 4.0"


def test_a_kernel_that_defers_still_runs_when_no_other_accepts(run):
    assert run("ran(3, backend='mine')") == "1.0"


def test_the_environment_limits_and_orders_backends(run):
    assert run("ran(4); ran(4, backend='mine')", OPSPEC_BACKENDS="reference, mine") == "0.25 1.0"


def test_explain_gives_every_reason(run):
    lines = run("print(opspec.explain('softmax', np.zeros(2, np.float32)))").splitlines()
    assert lines[:3] == [
        "softmax on numpy runs mine/second",
        '  mine/sloppy: it is relaxed; ask for precision="relaxed" to admit it',
        "  mine/first: not 2",
    ]
    assert lines[-1] == "  reference/reference: it ranks lower"


def test_a_named_backend_runs_the_call_or_says_why_not():
    with pytest.raises(NotImplementedError, match="cpu/simd: it does not take float64"):
        opspec.get("softmax", backend="cpu")(np.ones(3))
    with pytest.raises(NotImplementedError, match="no kernel accepts this call on torch arrays"):
        opspec.get("softmax", backend="cpu")(torch.ones(3))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: opspec.get("atention"), "Did you mean 'attention'"),
        (lambda: opspec.get("mha", backend="pytorch"), "Did you mean 'torch'"),
        (lambda: opspec.get("mha", precision="stric"), "Did you mean 'strict'"),
        (lambda: opspec.get("softmax")(np.ones(3), dim=0), "unknown argument 'dim'"),
        (lambda: opspec.get("softmax")(np.ones(3), 0), "Pass the others by name"),
        (lambda: opspec.get("softmax")(np.ones(3), bias=torch.ones(3)), "bias is a torch array"),
        (lambda: opspec.get("softmax")(memoryview(b"abc")), "no backend handles x"),
        (lambda: opspec.namespace([1.0]), "no backend handles"),
    ],
)
def test_a_mistake_is_explained(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()


def test_an_unknown_backend_in_the_environment_is_named(monkeypatch):
    monkeypatch.setenv("OPSPEC_BACKENDS", "cpu,refrence")
    with pytest.raises(ValueError, match=r"OPSPEC_BACKENDS.*Did you mean 'reference'"):
        opspec.get("softmax")(np.ones(3))


def test_an_operator_is_a_plain_function_with_its_contracts_signature():
    linear = opspec.get("linear")
    assert inspect.isfunction(linear)
    assert list(inspect.signature(linear).parameters) == ["x", "weight", "bias"]
    assert "y = x @ weight + bias" in linear.__doc__


def test_namespace_follows_the_array():
    for x in (np.ones((2, 3)), torch.ones(2, 3)):
        turned = opspec.namespace(x).permute_dims(x, (1, 0))
        assert (type(turned), tuple(turned.shape)) == (type(x), (3, 2))


def test_a_transposed_weight_is_not_copied():
    linear, x, weight = opspec.get("linear"), np.ones((2, 1024)), np.ones((1024, 1024)).T
    linear(x, weight)
    tracemalloc.start()
    linear(x, weight)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < weight.nbytes / 10


@pytest.mark.parametrize("heads", [1, 2])
def test_from_packed_splits_both_layouts(heads):
    packed = np.arange(24.0).reshape(2, 12)
    weights = opspec.MhaWeights.from_packed(packed, np.eye(4), packed[0], interleaved_heads=heads)
    assert weights.key_bias.tolist() == {1: [4, 5, 6, 7], 2: [2, 3, 8, 9]}[heads]
    assert weights.value[1].tolist() == {1: [20, 21, 22, 23], 2: [16, 17, 22, 23]}[heads]
    assert np.shares_memory(weights.query, packed) == (heads == 1)


def test_a_repeated_call_uses_its_own_values_and_is_still_checked():
    softmax, cross_entropy = (
        opspec.get(n, backend="reference") for n in ("softmax", "cross_entropy")
    )
    for x in np.arange(12.0).reshape(3, 2, 2) ** 2:
        for axis in (0, 1):
            powers = np.exp(x)
            np.testing.assert_allclose(
                softmax(x, axis=axis), powers / powers.sum(axis, keepdims=True)
            )
    with pytest.raises(TypeError, match="axis must be an integer, got True"):
        softmax(x, axis=True)
    cross_entropy(x, np.array([0, 1]))
    with pytest.raises(ValueError, match="got 2"):
        cross_entropy(x, np.array([0, 2]))


def test_a_repeated_update_still_refuses_shared_and_read_only_arrays():
    adamw, step = opspec.get("adamw", backend="reference"), np.array(0)
    p, g, m, v = np.ones((4, 3), np.float32)
    adamw([p], [g], [m], [v], step)
    with pytest.raises(ValueError, match="are one array"):
        adamw([p], [g], [m], [m], step)
    v.flags.writeable = False
    with pytest.raises(ValueError, match="read-only"):
        adamw([p], [g], [m], [v], step)
    assert step == 1


UNPROVEN = """
def kernel(number, name, **options):
    def function(x):
        return np.full_like(x, number)

    return opspec.Kernel(
        "softmax", function, framework="numpy", devices=["cpu"], dtypes=["float32"], name=name,
        **options,
    )

@hookimpl
def opspec_backends():
    new = kernel(1, "new", priority=90, has_run_on=lambda device: device != "cpu")
    old = kernel(2, "old", priority=80, caveat=lambda call: "the moon is full")
    return [
        opspec.Backend("newer", [new], api_version=1),
        opspec.Backend("older", [old], api_version=1),
    ]
"""


def test_a_kernel_that_has_never_run_on_the_hardware_runs_only_when_asked_for(run_python):
    script = """
import os
x = np.zeros(1, np.float32)
ran(); ran(backend="newer")
print(opspec.explain("softmax", x).passed_over["newer/new"])
os.environ["OPSPEC_BACKENDS"] = "newer,older"
print(str(opspec.explain("softmax", x)).splitlines()[0])
"""
    assert run_python(PRELUDE + script, {"mine": UNPROVEN}).stdout.splitlines() == [
        "2.0 1.0 it has never run on this hardware",
        "softmax on numpy runs newer/new, which has never run on this hardware",
    ]


def test_a_kernels_caveat_is_given_once_and_only_under_strict(run_python):
    script = """
import warnings
warnings.simplefilter("always")
for precision in ("relaxed", "strict", "strict"):
    ran(precision=precision)
    print(opspec.explain("softmax", np.zeros(1, np.float32), precision=precision).caveat)
"""
    done = run_python(PRELUDE + script, {"mine": UNPROVEN})
    assert done.stdout.splitlines() == ["2.0 None", *["2.0 the moon is full"] * 2]
    assert done.stderr.count("RuntimeWarning: opspec: the moon is full") == 1


@pytest.mark.parametrize("how", [{}, {"backend": "torch"}, {"precision": "relaxed"}])
def test_an_operator_is_pickled_by_name(how, run_python):
    operator = opspec.get("gelu", **how)
    script = f"import pickle; print(pickle.loads({pickle.dumps(operator)!r}).__qualname__)"
    assert pickle.loads(pickle.dumps(operator)) is operator
    assert not hasattr(sys.modules[operator.__module__], "pytestmark")
    assert run_python(script).stdout.strip() == operator.__qualname__


def test_a_scheduled_rate_does_not_fill_the_memory():
    lists, step = [[np.ones(4, "f4") for _ in range(2000)] for _ in range(4)], np.array(0)
    for index in range(10):
        opspec.get("adamw")(*lists, step, lr=1e-3 / (index + 1))
    assert 0 < len(operators._cache("adamw", None, "strict")._known) <= 5
