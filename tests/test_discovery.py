"""Plugins are found lazily, and one that is broken stops no other."""

import pytest

CALL = """
import numpy as np, opspec
print(opspec.explain("softmax", np.ones(3, np.float32)).chosen)
try:
    opspec.get("softmax", backend="broken")
except RuntimeError as error:
    print(error)
"""
KERNEL = '[opspec.Kernel({}, framework="numpy", devices=["cpu"], dtypes=["float32"])]'


def backend(kernels="[]", name="broken", api_version=1):
    return f"""
@hookimpl
def opspec_backends():
    return [opspec.Backend({name!r}, {kernels}, api_version={api_version})]
"""


def test_importing_opspec_loads_nothing_heavy(run_python):
    loaded = run_python("import sys, opspec; print(*sys.modules)").stdout.split()
    heavy = {"torch", "numba", "pluggy", "ml_dtypes", "opspec_conformance", "opspec.ops"}
    assert heavy.isdisjoint(loaded)


def test_a_numpy_call_imports_no_framework(run_python):
    script = "import sys, numpy, opspec; opspec.get('gelu')(numpy.ones(3)); print(*sys.modules)"
    assert "torch" not in run_python(script).stdout.split()


def test_with_no_plugin_everything_runs_on_the_reference(run_python):
    script = """
        import importlib.metadata, numpy as np, opspec
        importlib.metadata.entry_points = lambda group: []
        x = np.log(np.array([1, 3], np.float32))
        print(opspec.explain("softmax", x).chosen, opspec.get("softmax")(x).round(6))
    """
    assert run_python(script).stdout.strip() == "reference/reference [0.25 0.75]"


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("raise OSError('libvendor.so is missing')", "OSError: libvendor.so is missing"),
        ("raise SystemExit('no licence')", "SystemExit: no licence"),
        ("def opspec_backends(): return []", "it has no hooks"),
        ("@hookimpl\ndef opspec_backend(): return []", "unknown hook 'opspec_backend'"),
        ("@hookimpl\ndef opspec_backends(): return 3", "must return a list of Backend"),
        (backend(api_version=2), "needs plugin API 2"),
        (backend(name="reference"), "'reference' is already taken"),
        (backend("lambda: 1 / 0"), "ZeroDivisionError"),
        (backend(KERNEL.format("'sofmax', abs")), "Did you mean 'softmax'"),
        (backend(KERNEL.format("'softmax', lambda x, dim: x")), "needs dim"),
    ],
)
def test_a_broken_plugin_is_reported_with_its_cause(run_python, source, cause):
    done = run_python(CALL, {"broken": source})
    chosen, refusal = done.stdout.splitlines()
    assert chosen == "cpu/simd"
    assert "broken failed to load" in refusal
    assert cause in refusal
    assert done.stderr.count(cause) == 1


def test_a_third_party_contract_runs_on_every_framework(run_python):
    plugin = """
        def square(xp, x, *, times=1.0):
            "Square each element."
            return x * x * times

        @hookimpl
        def opspec_contracts():
            results = lambda call: {"y": opspec.ArrayInfo(call["x"].shape, call.dtype)}
            return [opspec.Contract(square, validate=lambda call: None, results=results)]
    """
    script = """
        import numpy as np, opspec, torch
        square = opspec.get("square")
        print(square(np.array([3.0]), times=2), square(torch.tensor([3.0])))
    """
    assert run_python(script, {"square": plugin}).stdout.strip() == "[18.] tensor([9.])"


def test_discovery_starts_again_after_ctrl_c(run_python):
    plugin = """
        import os
        if os.environ.pop("INTERRUPT", None):
            raise KeyboardInterrupt
    """
    script = """
        import contextlib, numpy as np, opspec
        with contextlib.suppress(KeyboardInterrupt):
            opspec.get("softmax")
        print(opspec.explain("softmax", np.ones(3, np.float32)).chosen)
    """
    assert run_python(script, {"a": plugin}, INTERRUPT="1").stdout.strip() == "cpu/simd"
