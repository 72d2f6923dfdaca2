"""`FILE.py:NAME`: a function in a file, as a backend of its own."""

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


class Hints(NamedTuple):
    """What the command line says of a plain function."""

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
def kernels_in(source: str, hints: Hints) -> tuple[BoundKernel, ...]:
    """NAME is a function, a `Kernel` or a list of them. This runs the file."""
    path, _, name = source.rpartition(":")
    module = _imported(Path(path).resolve())
    if not hasattr(module, name):
        own = [key for key, value in vars(module).items() if _is_own(value, module)]
        raise ValueError(nearest("function", name, own))
    found = getattr(module, name)
    kernels = found if isinstance(found, list | tuple) else [found]
    if not all(isinstance(kernel, Kernel) for kernel in kernels):
        op, framework = _operator(name, hints), hints.framework or _framework(module)
        kernels = [
            Kernel(op, found, framework=framework, devices=None, dtypes=list(FORMATS), name=name)
        ]
    return tuple(registry.bind(kernel, source) for kernel in kernels)


@functools.cache
def _imported(path: Path) -> ModuleType:
    sys.path.insert(0, str(path.parent))  # As for a script, so that it finds its neighbours.
    name = f"{path.stem}_under_test" if path.stem in sys.modules else path.stem
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec is not None
    assert spec.loader is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _is_own(value: object, module: ModuleType) -> bool:
    return isinstance(value, Kernel) or getattr(value, "__module__", None) == module.__name__


def _operator(name: str, hints: Hints) -> str:
    if len(hints.ops) > 1:
        raise ValueError(f"one function computes one operator, got {', '.join(hints.ops)}.")
    mentioned = [op for op in registry.contracts() if op in name.lower()]
    if not (hints.ops or mentioned):
        raise ValueError(f"the name {name} does not say which operator it is. Add --op NAME.")
    return hints.ops[0] if hints.ops else max(mentioned, key=len)


def _framework(module: ModuleType) -> str:
    """The one that the file imports, or else NumPy."""
    packages = {
        str(
            value.__name__ if isinstance(value, ModuleType) else getattr(value, "__module__", "")
        ).partition(".")[0]
        for value in vars(module).values()
    }
    found = [n for n, loader in registry.loaders().items() if loader.module in packages - {"numpy"}]
    if len(found) > 1:
        raise ValueError(f"the file imports {' and '.join(found)}. Add --framework NAME.")
    return found[0] if found else "numpy"
