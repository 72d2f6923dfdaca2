"""Lets `torch.compile` pass through discovery, which it cannot trace, without importing it."""

from collections.abc import Callable
from typing import Any, TypeVar, cast

_F = TypeVar("_F", bound=Callable[..., Any])


class _Results:
    """Attributes, because the tracer reads each afresh but remembers a dict as it first saw it."""


_results = _Results()


def runs_while_tracing(function: _F) -> _F:
    """Have `torch.compile` run `function` for real, and go on tracing with its result.

    Arguments must be constants, passed by position. Results are kept for good, so `function`
    should give the same few objects again and again.
    """

    # The tracer can take a string as a constant, but follows an object only from a named place.
    def publish(*args: Any) -> str:
        result = function(*args)
        name = f"result_{id(result)}"
        setattr(_results, name, result)
        return name

    publish._dynamo_marked_constant = True  # type: ignore[attr-defined]

    def fetch(*args: Any) -> Any:
        return getattr(_results, publish(*args))

    fetch.__doc__ = function.__doc__
    return cast(_F, fetch)
