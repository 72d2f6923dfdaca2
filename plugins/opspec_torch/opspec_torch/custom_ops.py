"""Functions that read tensors' memory, as operators that PyTorch can trace and transform.

Every such operator has one schema. Its arguments travel as three flat lists, and `layout` names
the tree that they came from. Numbers stay out of the layout, so that a compiled graph serves
every seed and every scale.
"""

import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor

from opspec import ArrayInfo
from opspec_torch import modes

HostFunction: TypeAlias = Callable[[dict[str, Any]], tuple[Tensor, ...]]
Results: TypeAlias = Callable[[dict[str, Any]], Sequence[ArrayInfo]]

_SCHEMA = "(str layout, Tensor[] tensors, SymInt[] integers, Tensor[] reals) -> Tensor[]"
_TENSOR, _INTEGER, _REAL = "<tensor>", "<integer>", "<real>"

_uses: Counter[str] = Counter()
_layouts: dict[str, tuple[tuple[str, Any], ...]] = {}


def as_custom_op(name: str, function: HostFunction, results: Results) -> HostFunction:
    """Register `function` as `torch.ops.opspec.<name>`, and return a way to call it."""

    def run(
        layout: str, tensors: list[Tensor], integers: list[int], reals: list[Tensor]
    ) -> list[Tensor]:
        outputs = function(_unflatten(layout, tensors, integers, [real.item() for real in reals]))
        return [output.contiguous() for output in outputs]  # As `fake` reports.

    def fake(
        layout: str, tensors: list[Tensor], integers: list[int], reals: list[Tensor]
    ) -> list[Tensor]:
        infos = results(_unflatten(layout, tensors, integers, [math.nan] * len(reals)))
        return [tensors[0].new_empty(i.shape, dtype=getattr(torch, i.dtype)) for i in infos]

    def vmap_rule(
        info: Any, axes: Any, layout: str, tensors: list[Tensor], *numbers: Any
    ) -> tuple[list[Tensor], list[int]]:
        def item(index: int) -> list[Tensor]:
            pairs = zip(tensors, axes[1], strict=True)
            return [x if axis is None else x.select(axis, index) for x, axis in pairs]

        items = [operator(layout, item(index), *numbers) for index in range(info.batch_size)]
        outputs = [torch.stack(parts) for parts in zip(*items, strict=True)]
        return outputs, [0] * len(outputs)

    # Defining a name again frees the first operator under the graphs that still call it.
    _uses[name] += 1
    name = name if _uses[name] == 1 else f"{name}_{_uses[name]}"
    operator = torch.library.custom_op(f"opspec::{name}", run, mutates_args=(), schema=_SCHEMA)
    operator.register_fake(fake)
    operator.register_vmap(vmap_rule)

    def call(arguments: dict[str, Any]) -> tuple[Tensor, ...]:
        if not modes.is_traced() and modes.all_have_storage(arguments.values()):
            return function(arguments)  # The dispatcher would add 50 microseconds.
        return tuple(operator(*_flatten(arguments)))

    return call


def _flatten(arguments: dict[str, Any]) -> tuple[str, list[Tensor], list[int], list[Tensor]]:
    tensors: list[Tensor] = []
    integers: list[int] = []
    reals: list[Tensor] = []

    def take(leaf: Any) -> Any:
        if isinstance(leaf, Tensor):
            tensors.append(leaf)
            return _TENSOR
        if isinstance(leaf, int) and not isinstance(leaf, bool):
            integers.append(leaf)
            return _INTEGER
        if isinstance(leaf, float):
            # A float stays symbolic only as an operand of tensor arithmetic.
            reals.append(torch.ones((), dtype=torch.float64, device="cpu") * leaf)
            return _REAL
        return leaf

    layout = tuple((name, _map(take, tree)) for name, tree in arguments.items())
    return _name_layout(layout), tensors, integers, reals


@modes.constant_when_traced
def _name_layout(layout: tuple[tuple[str, Any], ...]) -> str:
    name = repr(layout)
    _layouts[name] = layout
    return name


def _unflatten(
    layout: str, tensors: list[Tensor], integers: list[int], reals: list[float]
) -> dict[str, Any]:
    supplies: dict[Any, Iterator[Any]] = {
        _TENSOR: iter(tensors),
        _INTEGER: iter(integers),
        _REAL: iter(reals),
    }

    def fill(leaf: Any) -> Any:
        return next(supplies[leaf]) if leaf in supplies else leaf

    return {name: _map(fill, tree) for name, tree in _layouts[layout]}


def _map(function: Callable[[Any], Any], tree: Any) -> Any:
    if not isinstance(tree, tuple):
        return function(tree)
    items = [_map(function, item) for item in tree]
    return type(tree)(*items) if hasattr(tree, "_fields") else tuple(items)
