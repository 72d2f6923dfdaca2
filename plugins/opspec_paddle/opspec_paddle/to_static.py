"""`paddle.jit.to_static` for the suite: as one full graph, and in its default mode."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import paddle
from paddle.static import InputSpec

from opspec_paddle.autograd import Tensors

_SERIAL = itertools.count()


def traced(
    function: Callable[..., Tensors], open_axes: Sequence[Sequence[int]]
) -> Callable[..., Tensors]:
    @functools.cache
    def graph(kinds: tuple[Any, ...]) -> Callable[..., Tensors]:
        specs = [InputSpec(list(shape), dtype, None, stops) for shape, dtype, stops in kinds]
        return paddle.jit.to_static(_taking_a_list(function), [specs], full_graph=True)

    def kind(tensor: paddle.Tensor, axes: Sequence[int]) -> tuple[Any, ...]:
        if tensor.dtype == paddle.float8_e5m2:
            raise NotImplementedError("Paddle's graphs take no float8_e5m2 input")
        shape = tuple(None if axis in axes else size for axis, size in enumerate(tensor.shape))
        return shape, tensor.dtype, tensor.stop_gradient

    return lambda *tensors: graph(tuple(map(kind, tensors, open_axes)))(list(tensors))


def compiled(function: Callable[..., Tensors]) -> Callable[..., Tensors]:
    graph = paddle.jit.to_static(_taking_a_list(function))
    return lambda *tensors: graph(list(tensors))


def _taking_a_list(function: Callable[..., Tensors]) -> Callable[[list[Any]], Tensors]:
    """`to_static` refuses `*args`, and converts the outermost function despite its marks."""

    def outermost(tensors: list[Any]) -> Tensors:
        return function(*tensors)

    # Graphs are cached by code object, without a check on which function the code calls.
    outermost.__code__ = outermost.__code__.replace(co_name=f"outermost_{next(_SERIAL)}")
    return outermost
