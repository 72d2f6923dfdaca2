"""Where `pickle` finds what `opspec.get` returns. Pickles hold this module's name, so it stays."""

from collections.abc import Callable
from typing import Any
from urllib.parse import unquote

from opspec._dispatch.operators import get
from opspec._dispatch.registry import contracts


def __getattr__(label: str) -> Callable[..., Any]:
    name, backend, precision = label.split(":") if label.count(":") == 2 else (label, "", "strict")
    if name not in contracts():
        raise AttributeError(f"opspec has no operator {name!r}. Install the plugin that adds it.")
    return get(name, backend=unquote(backend) or None, precision=precision)  # type: ignore[arg-type]
