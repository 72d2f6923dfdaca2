"""The rotary embedding, which transformers applies through a function of each model's module.

Replacing that function would change every model of the kind. So a patched layer runs its own
`forward` with other globals.
"""

import functools
import inspect
from collections.abc import Callable
from types import CellType, FunctionType
from typing import Any

import torch
from torch import Tensor, nn

import opspec
from opspec_torch.transformers.probing import agree, sample

_NAME = "apply_rotary_pos_emb"
_rotary = opspec.get("rotary")
_forwards: dict[type, Callable[..., Any] | None] = {}


def replacement(module: nn.Module) -> Callable[..., Any] | None:
    # With a section for each axis of an image, the halves of a table may differ.
    has_sections = "section" in str(getattr(getattr(module, "config", None), "rope_parameters", ""))
    if has_sections or _forward_of(type(module)) is None:
        return None
    return functools.partial(_forward, module)


def _forward(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
    """A function with a name, so that a patched model can be pickled."""
    return _forward_of(type(module))(module, *args, **kwargs)  # type: ignore[misc]


def _forward_of(kind: type[nn.Module]) -> Callable[..., Any] | None:
    if kind not in _forwards:
        inner = inspect.unwrap(kind.forward)
        names = inner.__code__.co_names if isinstance(inner, FunctionType) else ()
        ours = (
            _matching(inner.__globals__[_NAME])
            if _NAME in names and _NAME in inner.__globals__
            else None
        )
        _forwards[kind] = ours and _with_global(kind.forward, ours)
    return _forwards[kind]


def _matching(theirs: Callable[..., Any]) -> Callable[..., Any] | None:
    q, k = sample(2, 3, 5, 8), sample(2, 1, 5, 8, seed=1)

    def gives_the_same(interleaved: bool, pairs: int) -> bool:
        angles = sample(2, 5, pairs, seed=2).repeat(1, 1, 2)  # Their tables hold each angle twice.
        return agree(
            theirs, functools.partial(_rotate, interleaved), q, k, angles.cos(), angles.sin()
        )

    for interleaved in (False, True):
        if gives_the_same(interleaved, 4):
            return functools.partial(_apply, theirs, interleaved, gives_the_same(interleaved, 3))
    return None


def _apply(
    theirs: Callable[..., Any], interleaved: bool, may_be_partial: bool, *args: Any, **kwargs: Any
) -> Any:
    """Ours for the kind of call that was tried, and theirs for any other."""
    if len(args) == 4 and not kwargs and [x.ndim for x in args] == [4, 4, 3, 3]:
        q, k, cos, _ = args
        fits = q.shape[2] == k.shape[2] == cos.shape[1] and q.dtype == k.dtype == cos.dtype
        if fits and not cos.requires_grad and (may_be_partial or cos.shape[2] == q.shape[3]):
            return _rotate(interleaved, *args)
    return theirs(*args, **kwargs)


def _rotate(
    interleaved: bool, q: Tensor, k: Tensor, cos: Tensor, sin: Tensor
) -> tuple[Tensor, ...]:
    cos, sin = (torch.chunk(table, 2, -1)[0] for table in (cos, sin))
    return tuple(_rotary(x, cos, sin, interleaved=interleaved) for x in (q, k))


def _with_global(function: Any, ours: Callable[..., Any]) -> Callable[..., Any]:
    """A copy of `function`, inside copies of its decorators, that calls `ours`."""
    scope, cells = function.__globals__, function.__closure__
    if wrapped := getattr(function, "__wrapped__", None):
        inner = CellType(_with_global(wrapped, ours))
        cells = tuple(inner if cell.cell_contents is wrapped else cell for cell in cells)
    else:
        scope = {**scope, _NAME: ours, "__name__": f"{scope['__name__']}_on_opspec"}
    copied = FunctionType(function.__code__, scope, function.__name__, function.__defaults__, cells)
    copied.__kwdefaults__ = function.__kwdefaults__
    return copied
