"""Marks that lead the frameworks' tracers through opspec, set without importing any framework.

They belong to the plugins, but must be here: a program's first call of opspec may already be
traced, before any plugin has been found. No other module of the core uses a tracer's internals.
"""

import sys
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

    opspec branches only on what is known while tracing, so rewriting would gain nothing.
    """
    vars(function).update(autograph_info__=None, ___jit_transform_options___=_NoTransform())
    return function


@unconverted
def frame_fallback() -> Callable[..., None]:
    """What an entry point calls, as `frame_fallback()(recursive=True)`, before anything else.

    When Paddle's `to_static` gives up on a function, it translates the bytecode of every callee,
    ignoring marks. This call makes it stop translating and run the rest as Python. It skips a
    function that has a `try` or a `with`, and would miss the call, so an entry point has neither.
    """
    return getattr(sys.modules.get("paddle.jit.sot.psdb"), "fallback", _do_nothing)


def _do_nothing(recursive: bool) -> None:
    return


frame_fallback._torchdynamo_inline = lambda: _do_nothing  # type: ignore[attr-defined]


def runs_eagerly() -> bool:
    """False while `torch.compile` traces the caller, and true otherwise."""
    return True


runs_eagerly._torchdynamo_inline = lambda: False  # type: ignore[attr-defined]


class _Results:
    """Holds results as attributes: the tracer rereads those, but keeps its first view of a dict."""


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
