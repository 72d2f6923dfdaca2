"""What is installed. Each part loads when first needed, and a plugin's failure stops no other."""

import importlib
import importlib.util
import os
import sys
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from opspec._adapters.framework import Framework
from opspec._base.suggestions import nearest
from opspec._base.tracer_marks import frame_fallback, runs_while_tracing, unconverted
from opspec._base.trees import Array
from opspec._contracts.contract import Contract
from opspec._kernels.bound import BoundKernel
from opspec._kernels.kernel import Backend, Kernel

if TYPE_CHECKING:
    from opspec._dispatch.hooks import FrameworkLoader

_BUILT_IN = "opspec._backends.builtin"  # Loaded by name like any plugin, but before the others.
_PLUGIN_FOR = {
    "torch": "opspec-torch",
    **dict.fromkeys(["tf", "tensorflow", "keras"], "opspec-tf"),
    "paddle": "opspec-paddle",
}


class Unavailable(Exception):
    """Raise this while loading kernels, to say what this machine lacks. It is not a fault."""


class _State:
    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.discovered = False
        self.contracts: dict[str, Contract] = {}
        self.backends: dict[str, Backend] = {}
        self.loaders: dict[str, FrameworkLoader] = {}
        self.frameworks: dict[str, Framework] = {}
        self.adapters: tuple[Framework, ...] = ()  # The same, in a form that never changes.
        self.kernels: dict[str, tuple[BoundKernel, ...]] = {}
        self.failures: dict[str, BaseException] = {}


_state = _State()
if hasattr(os, "register_at_fork"):  # The thread that held the lock does not exist in the child.
    os.register_at_fork(after_in_child=lambda: setattr(_state, "lock", threading.RLock()))


@contextmanager
def _charged_to(name: str) -> Iterator[None]:
    try:
        yield
    except (Exception, SystemExit) as error:  # A vendor's library can do either on import.
        _state.failures[name] = error
        if not isinstance(error, Unavailable):
            import logging

            logging.getLogger("opspec").warning("opspec: %s", explain_failure(name))


def explain_failure(name: str) -> str:
    error = _state.failures[name]
    if isinstance(error, Unavailable):
        return f"{name} is unavailable: {error}"
    return f"{name} failed to load: {type(error).__name__}: {error}"


def _discover() -> _State:
    if not _state.discovered:
        with _state.lock:
            # With contracts already there, a plugin is calling opspec as it is imported.
            if not _state.contracts:
                try:
                    _load_plugins()
                except KeyboardInterrupt:  # So that the next call starts again.
                    for table in (_state.contracts, _state.backends, _state.loaders):
                        table.clear()
                    raise
                _state.discovered = True
    return _state


def _load_plugins() -> None:
    from importlib.metadata import entry_points

    from opspec._dispatch import hooks

    def register(offered: list[Any]) -> None:
        tables: dict[type, dict[str, Any]] = {
            Contract: _state.contracts,
            Backend: _state.backends,
            hooks.FrameworkLoader: _state.loaders,
        }
        for item in offered:
            if item.name in tables[type(item)]:
                raise ValueError(f"the name {item.name!r} is already taken. Choose another.")
        for item in offered:
            tables[type(item)][item.name] = item

    register(hooks.offered_by(importlib.import_module(_BUILT_IN)))
    for entry in sorted(entry_points(group="opspec"), key=lambda entry: entry.name):
        with _charged_to(entry.name):
            register(hooks.offered_by(entry.load()))


def contracts() -> Mapping[str, Contract]:
    return _discover().contracts


def contract(name: str) -> Contract:
    if not isinstance(name, str) or name not in contracts():
        raise ValueError(nearest("operator", name, contracts()))
    return contracts()[name]


def backends() -> Mapping[str, Backend]:
    return _discover().backends


def loaders() -> Mapping[str, "FrameworkLoader"]:
    return _discover().loaders


def failures() -> Mapping[str, BaseException]:
    """Why each plugin or backend that has been tried so far could not be loaded."""
    return _discover().failures


def framework(name: str) -> Framework:
    """The adapter called `name`. This imports its framework."""
    state = _discover()
    if name not in state.loaders:
        raise ValueError(nearest("framework", name, state.loaders) + _advice(name))
    with state.lock:
        if name not in state.frameworks:
            state.frameworks[name] = _load_adapter(state.loaders[name])
            state.adapters = tuple(state.frameworks.values())
    return state.frameworks[name]


def _load_adapter(loader: "FrameworkLoader") -> Framework:
    try:
        return loader.load()
    except ModuleNotFoundError:
        if importlib.util.find_spec(loader.module) is not None:
            raise
        package = loader.package or loader.module
        raise Unavailable(
            f"{loader.module} is not installed. Run `pip install {package}`."
        ) from None


def _advice(module: str) -> str:
    if module in _state.failures:
        return f" The plugin {explain_failure(module)}"
    return f" Install the plugin {_PLUGIN_FOR[module]}." if module in _PLUGIN_FOR else ""


def kernels(backend: str) -> tuple[BoundKernel, ...]:
    """The backend's kernels; none if it failed to load. This imports what they need."""
    state = _discover()
    with state.lock:
        if backend not in state.kernels:
            loaded: tuple[BoundKernel, ...] = ()
            with _charged_to(backend):
                loaded = _load_kernels(state.backends[backend])
            state.kernels[backend] = loaded
    return state.kernels[backend]


def _load_kernels(backend: Backend) -> tuple[BoundKernel, ...]:
    if backend.framework in _state.loaders:
        framework(backend.framework)  # If it is missing, this says what to install.
    bound: dict[tuple[str, str], BoundKernel] = {}
    for kernel in backend.kernels() if callable(backend.kernels) else backend.kernels:
        if not isinstance(kernel, Kernel):
            raise TypeError(f"a backend holds opspec.Kernel objects, got {kernel!r}.")
        if (kernel.op, kernel.name) in bound:
            raise ValueError(
                f"two {kernel.op} kernels are called {kernel.name!r}. Give each its own `name`."
            )
        bound[kernel.op, kernel.name] = bind(kernel, backend.name)
    return tuple(bound.values())


def bind(kernel: Kernel, backend: str) -> BoundKernel:
    return BoundKernel(kernel, contract(kernel.op), framework(kernel.framework), backend)


def require_backend(name: str) -> tuple[BoundKernel, ...]:
    """The kernels of a backend that the user has asked for by name."""
    found = kernels(name) if name in backends() else ()
    if not found and name in failures():
        raise RuntimeError(f"The backend {explain_failure(name)}") from failures()[name]
    if name not in backends():
        raise ValueError(nearest("backend", name, backends()) + _advice(name))
    return found


@runs_while_tracing
def imported_frameworks() -> tuple[Framework, ...]:
    """The adapters of the frameworks that the program has imported."""
    state = _discover()
    for name, loader in state.loaders.items():
        waiting = name not in state.frameworks and name not in state.failures
        if waiting and loader.module in sys.modules:
            with _charged_to(name):
                framework(name)
    return state.adapters


def framework_of(op: str, arrays: Mapping[str, Array]) -> Framework:
    """The one framework that owns all of `arrays`."""
    known = imported_frameworks()
    owner, first = None, ""
    for path, array in arrays.items():
        if owner is not None and owner.owns(array):
            continue
        owners = [candidate for candidate in known if candidate.owns(array)]
        if not owners:
            module = type(array).__module__.partition(".")[0]
            raise TypeError(
                f"{op}: no backend handles {path}, a {module}.{type(array).__name__}. "
                f"Pass arrays of: {', '.join(_state.loaders)}.{_advice(module)}"
            )
        if owner is not None:
            raise TypeError(
                f"{op}: {first} is a {owner.name} array, but {path} is a {owners[0].name} array. "
                "Convert them to one framework."
            )
        owner, first = owners[0], path
    return owner or known[0]  # With no array at all, validation says which is missing.


@unconverted
def namespace(array: Array) -> Any:
    """Return the Array-API namespace for `array`, for the glue between operators."""
    frame_fallback()(recursive=True)
    return framework_of("namespace", {"its argument": array}).namespace()
