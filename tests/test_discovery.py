"""Plugins are found lazily, and one that is broken stops no other."""

import pytest

import opspec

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


OWN_OPERATOR = """
def {0}(xp, x):
    return x + 1

@hookimpl
def opspec_contracts():
    results = lambda call: {{"y": opspec.ArrayInfo(call["x"].shape, call.dtype)}}
    return [opspec.Contract({0}, validate=lambda call: None, results=results)]
"""


def test_a_plugin_keeps_an_operator_whose_name_opspec_took_later(run_python):
    script = """
        import numpy as np, opspec
        print(*(opspec.get(op)(np.zeros(1)) for op in ("glu", "paged_attention", "gelu")))
    """
    names = {"a": "glu", "b": "paged_attention", "c": "gelu", "d": "glu"}
    done = run_python(script, {plugin: OWN_OPERATOR.format(op) for plugin, op in names.items()})
    assert done.stdout.strip() == "[1.] [1.] [0.]"
    assert done.stderr.count("the operator glu of the plugin a hides opspec's own") == 1
    assert "c failed to load: ValueError: the name 'gelu' is already taken" in done.stderr
    assert "d failed to load: ValueError: the name 'glu' is already taken" in done.stderr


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


ADAPTER = """
class Box:
    def __init__(self, values):
        self.values, self.shape = values, values.shape

class Boxes(opspec.Framework):
    name = "boxes"
    def owns(self, value): return isinstance(value, Box)
    def to_numpy(self, array): return array.values
    def from_numpy(self, array): return Box(array)
    def namespace(self): return np
    {}

@hookimpl
def opspec_frameworks():
    return [FrameworkLoader("boxes", module="plugin_vendor", load=Boxes)]
"""


@pytest.mark.parametrize(
    ("member", "gap"),
    [
        ("def devices(self): return ['npu']", "`devices` but not `to_device`, so the suite"),
        ("plain_types = (Box,)", "`plain_types` but not `modes`, so every repeated call"),
    ],
)
def test_an_incomplete_adapter_works_with_a_warning(run_python, member, gap):
    script = """
        import numpy as np, opspec, plugin_vendor
        print(opspec.namespace(plugin_vendor.Box(np.ones(3))).__name__)
    """
    done = run_python(script, {"vendor": ADAPTER.format(member)})
    assert done.stdout.strip() == "numpy"
    assert done.stderr.count(f"the boxes adapter of the plugin vendor defines {gap}") == 1


OWN_OPERATORS = """
def jitter(xp, x, *, seed=None): return x + (seed is not None)
def sample(xp, x, *, key=None): return x + (key is not None)
def thin(xp, x, *, rate, seed=None): return x + (seed is not None)
def gram(xp, x): return xp.matmul(x, x)
def undeclared_gram(xp, x): return xp.matmul(x, x)
def autocast_gram(xp, x): return xp.matmul(x, x)

def contract(reference, **declared):
    results = lambda call: {"y": opspec.ArrayInfo(call["x"].shape, call.dtype)}
    return opspec.Contract(reference, validate=lambda call: None, results=results, **declared)

@hookimpl
def opspec_contracts():
    declared = [contract(sample, seed="key"), contract(gram, multiplies_matrices=True)]
    declared.append(contract(autocast_gram, autocast=["x"]))
    return [*declared, *map(contract, (jitter, thin, undeclared_gram))]
"""


def test_a_seed_is_drawn_only_for_a_random_call(run_python):
    script = """
        import numpy as np, opspec
        calls = ("jitter", {}), ("sample", {}), ("thin", {"rate": 0.5}), ("thin", {"rate": 0})
        print(*[opspec.get(op)(np.zeros(1), **options)[0] for op, options in calls])
    """
    assert run_python(script, {"own": OWN_OPERATORS}).stdout.strip() == "0.0 1.0 1.0 0.0"


@pytest.mark.parametrize(
    ("declared", "message"),
    [
        ({"seed": "sead"}, "seed: unknown parameter 'sead'. Did you mean 'seed'"),
        ({"seed": "seed", "dropout_rate": "p"}, "dropout_rate: unknown parameter 'p'"),
        ({"dropout_rate": "rate"}, "seed: unknown parameter None"),
    ],
)
def test_a_contract_names_its_own_parameters_as_random(declared, message):
    def thin(xp, x, *, rate, seed=None):
        return x

    with pytest.raises(ValueError, match=message):
        opspec.Contract(thin, validate=print, results=dict, **declared)


def test_the_tf32_caveat_is_for_contracts_that_multiply_matrices(run_python):
    rounding = ADAPTER.format("def rounds_products(self, device): return 'call exact()'")
    rounding += """
@hookimpl
def opspec_backends():
    return [opspec.Backend("boxes", lambda: fallback_kernels("boxes"), api_version=1, audit=True)]
"""
    script = """
        import numpy as np, opspec, plugin_vendor
        x = plugin_vendor.Box(np.ones((2, 2), np.float32))
        for op in ("gram", "autocast_gram", "undeclared_gram"):
            print(opspec.explain(op, x, backend="boxes").caveat)
    """
    done = run_python(script, {"own": OWN_OPERATORS, "vendor": rounding})
    declared, implied, undeclared = done.stdout.splitlines()
    assert declared.endswith("or call exact().")
    assert (implied, undeclared) == (declared, "None")


def test_an_operator_that_takes_integers_first_runs_through_get(run_python):
    plugin = """
        def embed(xp, ids, table):
            return xp.take(table, ids, axis=0) ** 2

        @hookimpl
        def opspec_contracts():
            results = lambda call: {"y": opspec.ArrayInfo((3,), call.dtype)}
            rules = {"validate": lambda call: None, "results": results, "dtype_from": "table"}
            return [opspec.Contract(embed, **rules)]
    """
    script = """
        import numpy as np, opspec, torch
        ids, table = np.array([2, 0, 2]), np.array([1, 2, 3], np.float16)
        for convert in (np.asarray, torch.from_numpy):
            for _ in range(2):  # The second call is cached.
                y = opspec.get("embed")(convert(ids), convert(table))
                assert y.tolist() == [9, 1, 9] and y.dtype == convert(table).dtype
        print("ran")
    """
    assert "ran" in run_python(script, {"embedding": plugin}).stdout
