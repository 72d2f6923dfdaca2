"""A recorded call, as data.

A tape numbers storages, not tensors. So views take no steps, and a write through one view shows
in all the others, as it did when it was recorded.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor

from opspec_torch import private_api
from opspec_torch.recording import operators
from opspec_torch.recording.operators import Kind, is_inexact


@dataclass(frozen=True)
class View:
    """A tensor, as a place in a storage."""

    storage: int
    dtype: torch.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int
    is_conj: bool
    is_neg: bool


class Storage(NamedTuple):
    dtype: torch.dtype
    """For complex numbers, that of their parts."""
    size: int


Arguments = dict[str, Any]


@dataclass(frozen=True, eq=False)
class Step:
    """One call of an operator."""

    operator: Any
    arguments: Arguments
    """By name, with a `View` for each tensor."""
    returned: list[Any]
    """A `View`, a Python number or `None` for each thing that it returned."""
    written: tuple[str, ...]
    """The arguments that it wrote to."""
    node: int
    """The autograd node that ties a step of the backward pass to those of the forward pass."""
    is_backward: bool

    @cached_property
    def name(self) -> str:
        return operators.name_of(self.operator)

    @cached_property
    def operands(self) -> list[View]:
        return list(leaves(self.arguments, View))

    @cached_property
    def results(self) -> list[View]:
        written = [self.arguments[name] for name in self.written]
        return list(dict.fromkeys(leaves([self.returned, written], View)))

    @cached_property
    def dtype(self) -> torch.dtype | None:
        """The floating-point dtype that it works in, if any."""
        dtypes = (view.dtype for view in (*self.results, *self.operands))
        return next((dtype.to_real() for dtype in dtypes if is_inexact(dtype)), None)

    @cached_property
    def kind(self) -> Kind:
        if not any(is_inexact(view.dtype) for view in self.results):
            return Kind.EXACT
        if self.name in operators.CASTS:
            source, target = self.operands[-1].dtype, self.results[0].dtype
            widens = is_inexact(source) and (source == target or source.itemsize < target.itemsize)
            return Kind.EXACT if widens else Kind.BASIC
        if "index_put" in self.name and not self.arguments.get("accumulate"):
            return Kind.EXACT
        return operators.kind_of(self.name)

    def call(self, arguments: Arguments) -> list[Any]:
        return list(leaves(self.operator(**arguments), object))


@dataclass
class Tape:
    storages: list[Storage] = field(default_factory=list)
    given: dict[int, Tensor] = field(default_factory=dict)
    """What the storages that no step allocated held when they were first read."""
    steps: list[Step] = field(default_factory=list)
    outputs: dict[str, View] = field(default_factory=dict)

    @cached_property
    def last_used_by(self) -> Mapping[Step, list[int]]:
        """The storages that can be freed after each step."""
        last = {v.storage: step for step in self.steps for v in (*step.operands, *step.results)}
        kept = {view.storage for view in self.outputs.values()}
        freed = defaultdict(list)
        for storage in last.keys() - kept:
            freed[last[storage]].append(storage)
        return freed


def by_name(operator: Any, args: tuple[Any, ...], kwargs: Arguments) -> Arguments:
    parameters = private_api.schema(operator).arguments
    return {parameter.name: arg for parameter, arg in zip(parameters, args, strict=False)} | kwargs


def written_by(operator: Any) -> tuple[str, ...]:
    parameters = private_api.schema(operator).arguments
    return tuple(p.name for p in parameters if p.alias_info and p.alias_info.is_write)


# An operator's arguments nest only in lists, and these two are several times quicker than pytree.


def leaves(tree: Any, kind: type) -> Iterator[Any]:
    if isinstance(tree, dict | list | tuple):
        for item in tree.values() if isinstance(tree, dict) else tree:
            yield from leaves(item, kind)
    elif isinstance(tree, kind):
        yield tree


def mapped(function: Callable[[Any], Any], arguments: Arguments) -> Arguments:
    return {
        name: list(map(function, value)) if isinstance(value, list | tuple) else function(value)
        for name, value in arguments.items()
    }
