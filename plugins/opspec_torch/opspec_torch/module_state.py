"""Running a module on other parameters and buffers, without copying it.

A deep copy would leave its lambdas and hooks bound to the original.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

from torch import Tensor, nn

from opspec_torch.private_api import own_buffers, own_parameters

_TABLES = (own_parameters, own_buffers, vars)


def tensors_of(function: object) -> dict[str, Tensor]:
    """Parameters, buffers, then other tensor attributes. A tied one has only its first name."""
    return {name: table[key] for name, ((table, key), *_) in _places(function).items()}


@contextmanager
def swapping(function: object) -> Iterator[Callable[[Mapping[str, Tensor]], None]]:
    places = _places(function)
    tables = [table_of(module) for _, module in _modules(function) for table_of in _TABLES]
    saved = [dict(table.items()) for table in tables]

    def swap_in(state: Mapping[str, Tensor]) -> None:
        for name, tensor in state.items():
            for table, key in places[name]:
                table[key] = tensor

    try:
        yield swap_in
    finally:
        for table, before in zip(tables, saved, strict=True):
            for key in set(table.keys()) - before.keys():
                del table[key]
            for key, value in before.items():
                if isinstance(table, dict) or isinstance(value, Tensor):  # Or TorchScript's.
                    table[key] = value


def _modules(function: object) -> list[tuple[str, nn.Module]]:
    while isinstance(function, partial):
        function = function.func
    owner = getattr(function, "__self__", function)  # As for `model.forward`.
    return list(owner.named_modules()) if isinstance(owner, nn.Module) else []


def _places(function: object) -> dict[str, list[tuple[Any, str]]]:
    """For each distinct tensor, every table and key that holds it."""
    names: dict[int, str] = {}
    places: dict[str, list[tuple[Any, str]]] = {}
    modules = _modules(function)
    for table_of in _TABLES:
        for prefix, module in modules:
            table = table_of(module)
            for key, value in table.items():
                if isinstance(value, Tensor):
                    name = names.setdefault(id(value), f"{prefix}.{key}" if prefix else key)
                    places.setdefault(name, []).append((table, key))
    return places
