"""The software that a verdict holds for."""

import platform
import re
import sys
from collections.abc import Iterable, Mapping
from contextlib import suppress
from importlib import metadata
from typing import Any


def imported_packages() -> dict[str, str]:
    """The version of each distribution that this process has imported."""
    owners = metadata.packages_distributions()
    return _versions(name for module in sys.modules.keys() & owners for name in owners[module])


def environment(imported: Mapping[str, str] | None = None) -> dict[str, Any]:
    """With the plugins and what they require, beside the packages that kernels `imported`."""
    plugins = [entry.dist for entry in metadata.entry_points(group="opspec") if entry.dist]
    requirements = [line for plugin in plugins for line in plugin.requires or ()]
    required = [re.split(r"[^\w.-]", line)[0] for line in requirements]
    own = _versions(["opspec", "numpy", *(plugin.name for plugin in plugins), *required])
    return {
        "python": platform.python_version(),
        "platform": platform.platform(),
        "machine": platform.machine(),
        "packages": dict(sorted({**own, **(imported or {})}.items())),
        **({} if imported is None else {"imported": sorted(imported)}),
    }


def _versions(names: Iterable[str]) -> dict[str, str]:
    versions = {}
    for name in set(names):
        with suppress(metadata.PackageNotFoundError):
            versions[re.sub(r"[_.]+", "-", name.lower())] = metadata.version(name)
    return versions
