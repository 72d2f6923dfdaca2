"""What is kept of one report."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from opspec_conformance import assert_conforms

Function = Callable[..., Any]


@dataclass(frozen=True)
class Reported:
    build: Callable[[bool], Function]
    """Gives the faulty PyTorch kernel, or with `False` its correct twin."""
    op: str
    source: str
    dtypes: Sequence[str]
    shows: Callable[[Function], bool]
    """Whether a kernel goes wrong on the report's own input."""

    @property
    def name(self) -> str:
        return self.build.__name__


def reported(
    op: str, source: str, dtypes: Sequence[str], shows: Callable[[Function], bool]
) -> Callable[[Callable[[bool], Function]], Reported]:
    return lambda build: Reported(build, op, source, dtypes, shows)


def wrong_on(op: str, call: Callable[[], dict[str, Any]]) -> Callable[[Function], bool]:
    """For a fault that one call shows. `call` gives its arguments by name."""

    def shows(kernel: Function) -> bool:
        try:
            assert_conforms(op, kernel, **call())
        except AssertionError:
            return True
        return False

    return shows
