"""The hooks that a plugin implements, and the checks on what they return."""

from collections.abc import Callable, Iterable
from dataclasses import KW_ONLY, dataclass
from types import ModuleType, SimpleNamespace
from typing import Any

import pluggy

from opspec._adapters.framework import Framework
from opspec._contracts.contract import Contract
from opspec._kernels.kernel import API_VERSION, Backend

hookspec = pluggy.HookspecMarker("opspec")
hookimpl = pluggy.HookimplMarker("opspec")


@dataclass(frozen=True)
class FrameworkLoader:
    """Announces an adapter without importing its framework.

    Args:
        name: The adapter's name.
        module: The framework's import name. Dispatch loads the adapter only once the program
            has imported this.
        load: Imports and returns the adapter.
        package: What to tell a user to install, if that is not `module`.
    """

    name: str
    _: KW_ONLY
    module: str
    load: Callable[[], Framework]
    package: str | None = None


# A plugin is a module with any of these hooks, none of which may import a framework.
_HOOKS = {  # The type of the items that each returns, and the registry's table for them.
    "opspec_backends": (Backend, "backends"),
    "opspec_frameworks": (FrameworkLoader, "loaders"),
    "opspec_contracts": (Contract, "contracts"),
}


def offered_by(plugin: ModuleType) -> list[tuple[str, Any]]:
    """Each item with its table. Every plugin gets its own manager, so that it fails alone."""
    manager = pluggy.PluginManager("opspec")
    specs: Any = SimpleNamespace(**{hook: hookspec(lambda: None) for hook in _HOOKS})
    manager.add_hookspecs(specs)
    manager.register(plugin)
    manager.check_pending()
    if not manager.get_hookcallers(plugin):
        raise TypeError("it has no hooks. Mark opspec_backends with @opspec.plugin.hookimpl.")
    offered = []
    for hook, (kind, table) in _HOOKS.items():
        for returned in getattr(manager.hook, hook)():
            items = list(returned) if isinstance(returned, Iterable) else None
            if items is None or not all(isinstance(item, kind) for item in items):
                raise TypeError(f"{hook} must return a list of {kind.__name__}, got {returned!r}.")
            offered += [(table, item) for item in items]
    for _, backend in offered:
        if isinstance(backend, Backend) and backend.api_version > API_VERSION:
            raise ValueError(
                f"the backend {backend.name!r} needs plugin API {backend.api_version}, but this "
                f"opspec has {API_VERSION}. Upgrade opspec."
            )
    return offered
