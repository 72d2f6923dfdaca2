"""Pickling a call for a worker, with the code that the worker could not import."""

import functools
import io
import sys
from collections.abc import Callable
from types import FunctionType
from typing import Any

import cloudpickle


def shipped(function: Callable[..., Any], *args: Any) -> bytes:
    with io.BytesIO() as file:
        _Pickler(file).dump((function, args))
        return file.getvalue()


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, FunctionType | type):
            _copy_unless_importable(value.__module__)
        return super().reducer_override(value)


@functools.cache
def _copy_unless_importable(name: str) -> None:
    """cloudpickle trusts `sys.modules`, but pytest and others also load files by their paths."""
    module = sys.modules.get(name)
    if module and module.__name__ == name and str(vars(module).get("__file__")).endswith(".py"):
        finders = (finder for finder in sys.meta_path if hasattr(finder, "find_spec"))
        if not any(finder.find_spec(name.partition(".")[0], None) for finder in finders):
            cloudpickle.register_pickle_by_value(module)
