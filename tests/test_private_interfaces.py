"""A plugin reaches its framework's private interfaces only from its `private_api.py`."""

import ast
import importlib
import re
from pathlib import Path

import pytest

PLUGINS = Path(__file__).parent.parent / "plugins"
each_plugin = pytest.mark.parametrize("plugin", sorted(p.name for p in PLUGINS.glob("opspec_*")))

FRAMEWORKS = (
    "habana_frameworks",
    "keras",
    "numba",
    "paddle",
    "tensorflow",
    "torch",
    "transformers",
)
# Private, though no underscore says so.
INTERNAL_MODULES = (
    "habana_frameworks.torch.utils.internal",
    *("keras.src", "numba.core", "tensorflow.python"),
    *("paddle.base", "paddle.framework", "paddle.jit.dy2static", "paddle.jit.sot"),
    *("paddle.pir.core", "paddle.pir_utils", "paddle.static.amp.amp_nn"),
)


def is_private(name):
    is_named_tuples = name in ("_asdict", "_fields", "_replace")
    return not is_named_tuples and bool(re.fullmatch(r"_+[A-Za-z]\w*(?<!__)|__internal__", name))


def modules(plugin):
    """The syntax tree of each module, by its dotted name."""
    root = PLUGINS / plugin
    return {
        ".".join(path.relative_to(root).with_suffix("").parts): ast.parse(path.read_text())
        for path in sorted((root / plugin).rglob("*.py"))
    }


def defined_names(tree):
    """The functions, classes, variables and attributes that a module defines."""
    for node in ast.walk(tree):
        match node:
            case ast.FunctionDef(name) | ast.ClassDef(name) | ast.Name(name, ast.Store()):
                yield name
            case ast.Attribute(ast.Name("self"), name, ast.Store()):
                yield name
            case ast.Call(ast.Attribute(_, "__setattr__"), [_, ast.Constant(name), _]):
                yield name
            case ast.Subscript(ast.Call(ast.Name("vars")), ast.Constant(name), ast.Store()):
                yield name
            case ast.Dict(keys):  # The namespace of a class made by `type`.
                yield from (key.value for key in keys if isinstance(key, ast.Constant))


def imports(tree):
    """Each name that an import binds, with the dotted path of what it stands for."""
    for node in ast.walk(tree):
        match node:
            case ast.Import(aliases):
                yield from ((alias.asname or alias.name, alias.name) for alias in aliases)
            case ast.ImportFrom(module, aliases):
                yield from ((a.asname or a.name, f"{module}.{a.name}") for a in aliases)


def private_uses(tree, own_names):
    imported = dict(imports(tree))
    paths, names = set(imported.values()), set()
    f_strings = [node for node in ast.walk(tree) if isinstance(node, ast.JoinedStr)]
    fragments = {part for node in f_strings for part in node.values}
    for node in ast.walk(tree):
        match node:
            case ast.Attribute(_, name):
                root, _, rest = ast.unparse(node).partition(".")
                paths.add(f"{imported.get(root)}.{rest}")
                names.add(name)
            case ast.Constant(str(name)) if node not in fragments:  # For `getattr` or `vars`.
                names.add(name)
    found = {name for name in names - own_names if is_private(name)}
    for path in paths:
        parts = path.split(".")
        is_internal = any(f"{path}.".startswith(f"{module}.") for module in INTERNAL_MODULES)
        if is_internal or (parts[0] in FRAMEWORKS and any(map(is_private, parts))):
            found.add(path)
    return found


def private_overrides(module, tree):
    """The private methods of the module's classes that replace a method of another library's."""
    for node in tree.body:
        if not (isinstance(node, ast.ClassDef) and node.bases):
            continue
        methods = {member.name for member in node.body if isinstance(member, ast.FunctionDef)}
        if private := set(filter(is_private, methods)):  # Gaudi's modules cannot be imported.
            for base in getattr(importlib.import_module(module), node.name).__mro__:
                if not getattr(base, "__module__", "").startswith("opspec"):
                    yield from private & vars(base).keys()


@each_plugin
def test_no_other_module_reaches_a_private_interface(plugin):
    trees = modules(plugin)
    private_api = trees.pop(f"{plugin}.private_api")
    wrappers = {node.name for node in ast.walk(private_api) if isinstance(node, ast.FunctionDef)}
    wrappers -= set(private_overrides(f"{plugin}.private_api", private_api))
    own_names = wrappers.union(*map(defined_names, trees.values()))
    found = {
        module: private_uses(tree, own_names) | set(private_overrides(module, tree))
        for module, tree in trees.items()
    }
    assert {module: uses for module, uses in found.items() if uses} == {}


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("from paddle import _C_ops", "paddle._C_ops"),
        ("from tensorflow.python.eager import record", "tensorflow.python.eager.record"),
        ("from numba.core import cgutils", "numba.core.cgutils"),
        ("import paddle\npaddle.base.core.globals()", "paddle.base.core"),
        ("import tensorflow as tf\ntf.__internal__.monitoring", "tensorflow.__internal__"),
        ("tensor._bump_inplace_version()", "_bump_inplace_version"),
        ("getattr(x, '_keras_mask', None)", "_keras_mask"),
    ],
)
def test_each_kind_of_private_use_is_found(source, expected):
    assert expected in private_uses(ast.parse(source), own_names=set())
