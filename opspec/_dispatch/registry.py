"""What is installed. Each part loads when first needed, and a plugin's failure stops no other."""

import importlib
import importlib.util
import os
import sys
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from types import ModuleType
from typing import TYPE_CHECKING, Any

from opspec._adapters.framework import Framework, gaps
from opspec._base.suggestions import nearest
from opspec._base.tracer_marks import frame_fallback, runs_while_tracing, unconverted
from opspec._base.trees import Array
from opspec._contracts.contract import Contract
from opspec._kernels.bound import BoundKernel
from opspec._kernels.kernel import Backend, Kernel

if TYPE_CHECKING:
    from opspec._dispatch.hooks import FrameworkLoader

_BUILT_IN = "opspec._backends.builtin"  # Loaded by name like any plugin, but before the others.
_INSTALL_HINTS = {  # By the name of an adapter, a backend or an array's module.
    "torch": "opspec-torch",
    **dict.fromkeys(["tf", "tensorflow", "keras"], "opspec-tf"),
    "paddle": "opspec-paddle",
    "jax": "opspec-jax, with `pip install ./examples/opspec_jax` in opspec's repository",
}
_FIRST_OPERATORS = frozenset(
    {
        *("adamw", "attention", "compositional_attention", "cross_entropy", "dropout"),
        *("fp8_linear", "gelu", "layer_norm", "linear", "linear_cross_entropy", "mha"),
        *("quantize_fp8", "rms_norm", "rotary", "softmax", "swiglu", "unscale_gradients"),
        *("update_fp8_scale", "update_loss_scale"),
    }
)
"""Those of the first release. A plugin may know of no other, so never add to them."""


class Unavailable(Exception):
    """Raise this while loading kernels, to say what this machine lacks. It is not a fault."""


class _State:
    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.discovered = False
        self.contracts: dict[str, Contract] = {}
        self.backends: dict[str, Backend] = {}
        self.loaders: dict[str, FrameworkLoader] = {}
        self.plugin_of: dict[tuple[str, str], str] = {}  # By table and name.
        self.frameworks: dict[str, Framework] = {}
        self.adapters: tuple[Framework, ...] = ()  # `frameworks`, as one object for tracers.
        self.kernels: dict[str, tuple[BoundKernel, ...]] = {}
        self.failures: dict[str, BaseException] = {}


_state = _State()
if hasattr(os, "register_at_fork"):  # The thread that held the lock does not exist in the child.
    os.register_at_fork(after_in_child=lambda: setattr(_state, "lock", threading.RLock()))


@contextmanager
def _recording_failure(name: str) -> Iterator[None]:
    try:
        yield
    except (Exception, SystemExit) as error:  # Importing a vendor's library may even exit.
        _state.failures[name] = error
        if not isinstance(error, Unavailable):
            _log(explain_failure(name))


def _log(warning: str) -> None:
    import logging

    logging.getLogger("opspec").warning("opspec: %s", warning)


def explain_failure(name: str) -> str:
    error = _state.failures[name]
    if isinstance(error, Unavailable):
        return f"{name} is unavailable: {error}"
    return f"{name} failed to load: {type(error).__name__}: {error}"


def _discover() -> _State:
    if not _state.discovered:
        with _state.lock:
            # If there are contracts already, a plugin is calling opspec while being imported.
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

    _register("opspec", importlib.import_module(_BUILT_IN))
    for entry in sorted(entry_points(group="opspec"), key=lambda entry: entry.name):
        with _recording_failure(entry.name):
            _register(entry.name, entry.load())


def _register(name: str, plugin: ModuleType) -> None:
    """Add all that a plugin offers, or none of it if a name is taken."""
    from opspec._dispatch.hooks import offered_by  # Importing opspec must not load pluggy.

    offered = offered_by(plugin)
    for table, item in offered:
        may_replace = table == "contracts" and is_later_operator(item.name)
        if item.name in getattr(_state, table) and not may_replace:
            raise ValueError(f"the name {item.name!r} is already taken. Choose another.")
    for table, item in offered:
        if table == "contracts" and is_later_operator(item.name):
            _log(
                f"the operator {item.name} of the plugin {name} hides opspec's own, which is "
                "newer. To use both, rename the plugin's."
            )
        getattr(_state, table)[item.name] = item
        _state.plugin_of[table, item.name] = name


def is_later_operator(name: str) -> bool:
    """Whether it is built in, and was added after the first release."""
    is_built_in = name in _state.contracts and _state.plugin_of["contracts", name] == "opspec"
    return is_built_in and name not in _FIRST_OPERATORS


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


def check_framework(name: str) -> None:
    if name not in loaders():
        raise ValueError(nearest("framework", name, loaders()) + _advice(name))


def framework(name: str) -> Framework:
    """The adapter called `name`. This imports its framework."""
    state = _discover()
    check_framework(name)
    with state.lock:
        if name not in state.frameworks:
            state.frameworks[name] = _load_adapter(state.loaders[name])
            state.adapters = tuple(state.frameworks.values())
    return state.frameworks[name]


def _load_adapter(loader: "FrameworkLoader") -> Framework:
    try:
        adapter = loader.load()
    except ModuleNotFoundError:
        if importlib.util.find_spec(loader.module) is not None:
            raise
        remedy = f"Run `pip install {loader.package or loader.module}`."
        raise Unavailable(f"{loader.module} is not installed. {remedy}") from None
    plugin = _state.plugin_of["loaders", loader.name]
    for gap in gaps(adapter):  # Never an error: a released adapter must keep working.
        _log(f"the {loader.name} adapter of the plugin {plugin} {gap}")
    return adapter


def _advice(module: str) -> str:
    if module in _state.failures:
        return f" The plugin {explain_failure(module)}"
    return f" Install the plugin {_INSTALL_HINTS[module]}." if module in _INSTALL_HINTS else ""


def kernels(backend: str) -> tuple[BoundKernel, ...]:
    """The backend's kernels; none if it failed to load. This imports what they need."""
    state = _discover()
    with state.lock:
        if backend not in state.kernels:
            loaded: tuple[BoundKernel, ...] = ()
            with _recording_failure(backend):
                loaded = _load_kernels(state.backends[backend])
            state.kernels[backend] = loaded
    return state.kernels[backend]


def _load_kernels(backend: Backend) -> tuple[BoundKernel, ...]:
    if backend.framework in _state.loaders:
        framework(backend.framework)  # A missing framework raises, saying what to install.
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
            with _recording_failure(name):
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
