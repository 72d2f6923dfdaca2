"""Running a layer on other parameters and buffers, under PyTorch's names and in its layouts."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

from paddle import Tensor, nn

from opspec_paddle import private_api
from opspec_paddle.private_api import STATISTICS, own_buffers, own_parameters


class _Held(NamedTuple):
    tensor: Tensor
    is_transposed: bool
    is_buffer: bool

    def swapped(self, tensor: Tensor) -> Tensor:
        """From either framework's layout to the other's."""
        return tensor.t().contiguous() if self.is_transposed else tensor


def tensors_of(function: object) -> dict[str, Tensor]:
    """Parameters, then buffers. A tied one has only its first name."""
    return {name: held.swapped(held.tensor) for name, held in _held(function).items()}


@contextmanager
def swapping(function: object) -> Iterator[Callable[[Mapping[str, Tensor]], None]]:
    held, layers = _held(function), [layer for _, layer in _layers(function)]
    tables = [table(layer) for layer in layers for table in (own_parameters, own_buffers, vars)]
    # A recurrent layer also keeps its parameters in a list.
    lists = [value for layer in layers for value in vars(layer).values() if type(value) is list]
    saved = [(table, dict(table)) for table in tables]
    saved_lists = [(items, list(items)) for items in lists]

    def swap_in(state: Mapping[str, Tensor]) -> None:
        new = {id(held[name].tensor): held[name].swapped(x) for name, x in state.items()}
        for table, before in saved:
            table.update({key: new[id(x)] for key, x in before.items() if id(x) in new})
        for items, old in saved_lists:
            items[:] = [new.get(id(x), x) for x in old]

    try:
        with private_api.as_plain_python(bool(held)):
            yield swap_in
    finally:
        for table, before in saved:
            table.clear()
            table.update(before)
        for items, old in saved_lists:
            items[:] = old


def _layers(function: Any) -> list[tuple[str, nn.Layer]]:
    while isinstance(function, partial):
        function = function.func
    owner = getattr(function, "__self__", function)  # As for `layer.forward`.
    return list(owner.named_sublayers(include_self=True)) if isinstance(owner, nn.Layer) else []


def _held(function: object) -> dict[str, _Held]:
    found: dict[int, tuple[str, _Held]] = {}
    for prefix, layer in _layers(function):
        for key, tensor in (*own_parameters(layer).items(), *own_buffers(layer).items()):
            if tensor is not None and private_api.has_memory(tensor):
                name = ".".join(filter(None, (prefix, STATISTICS.get(key, key))))
                is_transposed = isinstance(layer, nn.Linear) and key == "weight"
                is_buffer = key in STATISTICS or key in own_buffers(layer)
                found.setdefault(id(tensor), (name, _Held(tensor, is_transposed, is_buffer)))
    return dict(sorted(found.values(), key=lambda item: item[1].is_buffer))
