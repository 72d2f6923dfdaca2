"""One row of the table."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Pair:
    name: str
    reference: Callable[..., Any]
    kernel: Callable[..., Any]
    args: Sequence[Any]
    keywords: Mapping[str, Any] = field(default_factory=dict)
    """For `check_against`."""
