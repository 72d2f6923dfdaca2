"""`FILE.py:NAME`: a function in a file, as a backend of its own."""

import ast
import functools
import importlib.util
import sys
from pathlib import Path
from types import ModuleType
from typing import NamedTuple

from opspec import Kernel
from opspec._base.suggestions import nearest
from opspec._dispatch import registry
from opspec._kernels.bound import BoundKernel
from opspec_conformance._tolerances.formats import FORMATS


class FileOptions(NamedTuple):
    """--op and --framework, which a plain function cannot declare as a `Kernel` does."""

    ops: tuple[str, ...] = ()
    framework: str | None = None


def names_a_file(backend: str) -> bool:
    return backend.endswith(".py") or ".py:" in backend


def check_source(source: str) -> None:
    path, _, name = source.rpartition(":")
    if not (path.endswith(".py") and name.isidentifier()):
        file = source.partition(".py")[0]
        raise ValueError(f"{source} names no function. Write {file}.py:NAME.")
    if not Path(path).is_file():
        raise ValueError(f"{source}: there is no file {path}. Check the path.")


@functools.cache
def kernels_in(source: str, options: FileOptions) -> tuple[BoundKernel, ...]:
    """NAME is a function, a `Kernel` or a list of them. This runs the file."""
    path, _, name = source.rpartition(":")
    module = _imported(Path(path).resolve())
    if not hasattr(module, name):
        own = [key for key, value in vars(module).items() if is_own(value, module)]
        raise ValueError(nearest("function", name, own))
    found = getattr(module, name)
    kernels = found if isinstance(found, list | tuple) else [found]
    if not all(isinstance(kernel, Kernel) for kernel in kernels):
        op, framework = _operator(name, options), options.framework or framework_of(module, "numpy")
        kernel = Kernel(op, found, framework=framework, devices=None, dtypes=[*FORMATS], name=name)
        kernels = [kernel]
    return tuple(registry.bind(kernel, source) for kernel in kernels)


@functools.cache
def _imported(path: Path) -> ModuleType:
    return executed(path, parsed(path))


def parsed(path: Path) -> ast.Module:
    return ast.parse(path.read_bytes(), str(path))


def executed(path: Path, tree: ast.Module) -> ModuleType:
    """The module that `tree` makes, as if it had been imported from `path`."""
    if str(path.parent) not in sys.path:  # As for a script, so that it finds its neighbours.
        sys.path.insert(0, str(path.parent))
    name = f"{path.stem}_under_test" if path.stem in sys.modules else path.stem
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    exec(compile(tree, path, "exec"), vars(module))
    return module


def is_own(value: object, module: ModuleType) -> bool:
    return isinstance(value, Kernel) or getattr(value, "__module__", None) == module.__name__


def _operator(name: str, options: FileOptions) -> str:
    if len(options.ops) > 1:
        raise ValueError(f"one function computes one operator, got {', '.join(options.ops)}.")
    mentioned = [op for op in registry.contracts() if op in name.lower()]
    if not (options.ops or mentioned):
        raise ValueError(f"the name {name} does not say which operator it is. Add --op NAME.")
    return options.ops[0] if options.ops else max(mentioned, key=len)


def framework_of(module: ModuleType, default: str) -> str:
    """The framework that the file imports. NumPy counts only if it is alone."""
    sources = (
        value.__name__ if isinstance(value, ModuleType) else getattr(value, "__module__", "")
        for value in vars(module).values()
    )
    packages = {str(source).partition(".")[0] for source in sources}
    packages |= {"tensorflow"} if "keras" in packages else set()
    found = [name for name, loader in registry.loaders().items() if loader.module in packages]
    if "jax" in packages and set(found) <= {"numpy"}:
        return "jax"  # Asking for its adapter says how to install that.
    found = [name for name in found if name != "numpy"] or found
    if len(found) > 1:
        raise ValueError(f"the file imports {' and '.join(found)}. Add --framework NAME.")
    return found[0] if found else default
