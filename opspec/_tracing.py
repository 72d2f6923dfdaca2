"""Marks that lead the frameworks' tracers through opspec, set without importing any of them."""

from collections.abc import Callable
from typing import Any, TypeVar, cast

_F = TypeVar("_F", bound=Callable[..., Any])


class _NoTransform:
    """What `paddle.jit.marker.unified` attaches to a function."""

    def need_transform(self, mode: object) -> bool:
        return False

    def need_capture_control_flow(self) -> bool:
        return False


def unconverted(function: _F) -> _F:
    """Have AutoGraph and `to_static` call `function` as it is, and not rewrite its source.

    opspec branches only on what is known while tracing, so they would gain nothing.
    """
    vars(function).update(autograph_info__=None, ___jit_transform_options___=_NoTransform())
    return function


def runs_eagerly() -> bool:
    """False where `torch.compile` reads this call, and true wherever it is run."""
    return True


runs_eagerly._torchdynamo_inline = lambda: False  # type: ignore[attr-defined]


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
