"""Lets models patched and pickled by version 0.1.0 load: their attention names `_forward`."""

from typing import Any

from torch import nn


def _forward(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
    return type(module).forward(module, *args, **kwargs)
