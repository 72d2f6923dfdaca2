"""`FILE.py:NAME`: a function in a file, as a backend of its own."""

import functools
from collections.abc import Sequence
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

from opspec import Framework, Kernel
from opspec._base.suggestions import nearest
from opspec._dispatch import registry
from opspec._kernels.bound import BoundKernel
from opspec_conformance import _declared
from opspec_conformance._judge.errors import cut, outside_frames
from opspec_conformance._runner import modules


class FileOptions(NamedTuple):
    """The flags that say more of a function in a file, and win over its declaration."""

    ops: tuple[str, ...] = ()
    framework: str | None = None
    dtypes: tuple[str, ...] = ()
    precision: str | None = None
    no_gradients: bool = False
    overwrites: tuple[str, ...] = ()
    overrides_op: bool = False
    """Whether `ops` wins over a declared operator. Otherwise it only selects."""

    def flags(self) -> list[str]:
        """What a replay must repeat. Its case says the rest."""
        given = [("--framework", self.framework), ("--precision", self.precision)]
        given += [("--overwrites", name) for name in self.overwrites]
        words = [word for flag, value in given if value for word in (flag, value)]
        return words + ["--no-gradients"] * self.no_gradients


def names_a_file(backend: str) -> bool:
    return backend.endswith(".py") or ".py:" in backend


def file_of(backend: str) -> Path | None:
    return Path(backend.rpartition(":")[0]).resolve() if names_a_file(backend) else None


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
    bound = tuple(_bound(kernel, source, module, options, kernel is found) for kernel in kernels)
    _check_distinct(bound)
    return bound


def _bound(
    target: Any, source: str, module: ModuleType, options: FileOptions, is_alone: bool
) -> BoundKernel:
    declaration = _declared.declared_by(target).updated(
        precision=options.precision,
        gradients=False if options.no_gradients else None,
        overwrites=options.overwrites or None,
    )
    declaration = declaration.also_in(options.dtypes)
    name = source.rpartition(":")[2] if is_alone else getattr(target, "__name__", "")
    if isinstance(target, Kernel):
        adapter = registry.framework(target.framework)
    else:
        # In a list, --op selects. For one function it says what that computes.
        says_op = is_alone and (options.overrides_op or declaration.op is None)
        op = _operator(name, options.ops if says_op else (), declaration.op)
        framework = options.framework or declaration.framework or framework_of(module, "numpy")
        adapter = framework if isinstance(framework, Framework) else registry.framework(framework)
        declaration = declaration.updated(op=op, framework=framework)
    kernel = _declared.as_kernel(target, declaration, name)
    return _declared.bind(kernel, registry.contract(kernel.op), adapter, source)


def _check_distinct(kernels: Sequence[BoundKernel]) -> None:
    names = [(bound.kernel.op, bound.kernel.name) for bound in kernels]
    for op, name in names:
        if names.count((op, name)) > 1:
            raise ValueError(f"it has two kernels of {op} called {name}. Give each its own name.")


@functools.cache
def _imported(path: Path) -> ModuleType:
    try:
        return modules.imported(path)
    except KeyboardInterrupt:
        raise
    except BaseException as error:  # Such as an exit, or pytest's skip.
        frames = outside_frames(error)
        own = [frame for frame in frames if frame.filename == str(path)]
        places = [(frame.filename, frame.lineno) for frame in (*own[-1:], *frames[-1:])]
        said = cut(repr(error))
        if isinstance(error, SyntaxError) and error.filename:
            places[1:], said = [(error.filename, error.lineno)], f"SyntaxError({error.msg!r})"
        where = ", and then ".join(f'"{file}", line {n}' for file, n in dict.fromkeys(places))
        raise ValueError(f"it raised {said} in {where or path}") from None


def is_own(value: object, module: ModuleType) -> bool:
    return isinstance(value, Kernel) or getattr(value, "__module__", None) == module.__name__


def _operator(name: str, flags: Sequence[str], declared: str | None) -> str:
    if declared and (not flags or declared in flags):
        return declared
    if len(flags) > 1:
        raise ValueError(f"one function computes one operator, got {', '.join(flags)}.")
    mentioned = [op for op in registry.contracts() if op in name.lower()]
    if not (flags or mentioned):
        raise ValueError(f"the name {name} does not say which operator it is. Add --op NAME.")
    return flags[0] if flags else max(mentioned, key=len)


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
