"""What a model that version 0.1.0 patched and pickled names as its attention's `forward`."""

from typing import Any

from torch import nn


def _forward(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
    return type(module).forward(module, *args, **kwargs)
