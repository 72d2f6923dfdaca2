"""Arrays whose operators follow the Array API, on a framework whose own do not.

TensorFlow has no `>>` and promotes nothing; Paddle rounds a Python scalar to float32. References
on such frameworks run on `Operand`s. So does validation, for a size that a graph does not know.
"""

import functools
from collections.abc import Callable, Iterable
from types import SimpleNamespace
from typing import Any, NoReturn

import numpy as np

from opspec._adapters.framework import Framework
from opspec._base.trees import Array, is_array, map_leaves


class SizeUnknown(Exception):
    """Python code has asked for a value that the graph learns only when it runs."""


def _operator(name: str, reflected: bool = False) -> Callable[..., Any]:
    def method(self: "Operand", *others: Any) -> "Operand":
        operands = [self.array, *map(unwrapped, others)]
        function = getattr(self.framework.namespace(), name)
        return Operand(self.framework, function(*(operands[::-1] if reflected else operands)))

    return method


def _both_ways(name: str) -> tuple[Callable[..., Any], Callable[..., Any]]:
    return _operator(name), _operator(name, reflected=True)


class Operand:
    def __init__(self, framework: Framework, array: Array) -> None:
        self.framework = framework
        self.array = array

    @functools.cached_property
    def shape(self) -> tuple[Any, ...]:
        return wrapped(self.framework, self.framework.shape(self.array))

    @property
    def ndim(self) -> int:
        return len(self.array.shape)

    @property
    def dtype(self) -> Any:
        return self.array.dtype

    @property
    def device(self) -> str:
        return self.framework.describe(self.array).device

    @property
    def mT(self) -> "Operand":
        return Operand(self.framework, self.framework.namespace().matrix_transpose(self.array))

    T = mT  # The standard defines it only for matrices.

    def __pos__(self) -> "Operand":
        return self

    def __getitem__(self, key: Any) -> "Operand":
        key = unwrapped(key)
        shape = _shape_if_all_taken(self.shape, key if isinstance(key, tuple) else (key,))
        if shape is None:
            return Operand(self.framework, self.array[key])
        return Operand(self.framework, self.framework.namespace().reshape(self.array, shape))

    def __repr__(self) -> str:
        return "?"  # Only unknown sizes appear in messages.

    def __bool__(self) -> NoReturn:
        raise SizeUnknown

    def __index__(self) -> NoReturn:
        raise SizeUnknown

    __add__, __radd__ = _both_ways("add")
    __sub__, __rsub__ = _both_ways("subtract")
    __mul__, __rmul__ = _both_ways("multiply")
    __truediv__, __rtruediv__ = _both_ways("divide")
    __floordiv__, __rfloordiv__ = _both_ways("floor_divide")
    __mod__, __rmod__ = _both_ways("remainder")
    __pow__, __rpow__ = _both_ways("pow")
    __and__, __rand__ = _both_ways("bitwise_and")
    __or__, __ror__ = _both_ways("bitwise_or")
    __xor__, __rxor__ = _both_ways("bitwise_xor")
    __lt__, __le__ = _operator("less"), _operator("less_equal")
    __gt__, __ge__ = _operator("greater"), _operator("greater_equal")
    __eq__, __ne__ = _operator("equal"), _operator("not_equal")
    __neg__, __invert__ = _operator("negative"), _operator("logical_not")
    __matmul__, __rmatmul__ = _both_ways("matmul")
    __rshift__, __abs__ = _operator("bitwise_right_shift"), _operator("abs")


def _shape_if_all_taken(shape: tuple[Any, ...], key: tuple[Any, ...]) -> tuple[int, ...] | None:
    """The shape of `x[key]` if it keeps every element, so that a cheaper reshape can do it."""
    parts = [part for part in key if part is not None and part is not ...]
    if not all(type(size) is int for size in shape) or not all(map(_is_plain_index, parts)):
        return None
    whole = np.broadcast_to(False, shape)
    taken = whole[key]
    return taken.shape if taken.size == whole.size else None


def _is_plain_index(part: Any) -> bool:
    if isinstance(part, slice):
        return part.step is None and not is_array(part.start) and not is_array(part.stop)
    return type(part) is int


def wrapped(framework: Framework, tree: Any) -> Any:
    return map_leaves(lambda _, leaf: Operand(framework, leaf) if is_array(leaf) else leaf, tree)


def unwrapped(tree: Any) -> Any:
    if type(tree) is Operand:
        return tree.array
    if isinstance(tree, dict):
        return {name: unwrapped(item) for name, item in tree.items()}
    if isinstance(tree, slice):
        return slice(*unwrapped((tree.start, tree.stop, tree.step)))
    is_branch = isinstance(tree, (tuple, list))
    return map_leaves(lambda _, leaf: unwrapped(leaf), tree) if is_branch else tree


class OnOperands:
    """The adapter methods that references use, taking and returning `Operand`s."""

    def __init__(self, framework: Framework, names: Iterable[str]) -> None:
        self._framework = framework
        members = {name: getattr(framework.namespace(), name) for name in names}
        self._xp = SimpleNamespace(
            **{name: self._lifted(m) if callable(m) else m for name, m in members.items()}
        )
        self.cast, self.erf = self._lifted(framework.cast), self._lifted(framework.erf)
        self.stop_gradient = self._lifted(framework.stop_gradient)
        self.scan = self._lifted(framework.scan)
        self.take_rows, self.in_graph = self._lifted(framework.take_rows), framework.in_graph

    def namespace(self) -> Any:
        return self._xp

    def shape(self, x: Operand) -> tuple[Any, ...]:
        return x.shape

    def peek(self, x: Operand) -> Any:
        return self._framework.peek(x.array)

    def opaque(self, name: str, function: Any, results: Any) -> Any:
        return function

    def run(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Call `function`, which works on `Operand`s, with the framework's own arrays."""
        kwargs = {name: wrapped(self._framework, tree) for name, tree in kwargs.items()}
        return unwrapped(function(*wrapped(self._framework, args), **kwargs))

    def _lifted(self, function: Callable[..., Any]) -> Callable[..., Any]:
        def lifted(*args: Any, **kwargs: Any) -> Any:
            return wrapped(self._framework, function(*unwrapped(args), **unwrapped(kwargs)))

        return lifted
