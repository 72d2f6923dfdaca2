"""Where `pickle` finds what `opspec.get` returns. Pickles hold this module's name, so it stays."""

from collections.abc import Callable
from typing import Any
from urllib.parse import unquote

from opspec._dispatch import get


def __getattr__(label: str) -> Callable[..., Any]:
    if label.startswith("__"):
        raise AttributeError(label)
    name, backend, precision = label.split(":") if ":" in label else (label, "", "strict")
    return get(name, backend=unquote(backend) or None, precision=precision)  # type: ignore[arg-type]
