"""A call as validation and decline rules see it: metadata, and no values."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from opspec._base.trees import arrays_of, root


@dataclass(frozen=True)
class ArrayInfo:
    """What can be known of an array without reading it."""

    shape: tuple[Any, ...]
    """Integers, or a symbol for a size that a graph does not know yet. A kernel whose `declines`
    branches on such a symbol declines the call."""
    dtype: str
    device: str = "cpu"
    """Such as "cpu" or "cuda:1"."""
    strides: tuple[int, ...] | None = None
    """In elements; `None` where the framework has no strides."""
    needs_gradient: bool = False
    is_plain: bool = True
    """False if its values are not simply its memory, as for a sharded or a quantised tensor. Only
    the framework's own operations can read such an array."""

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        size = 1
        for length in self.shape:
            size = size * length
        return size


class Call:
    """One call of an operator, with an `ArrayInfo` for each array and every default filled in.

    `call["q"].shape` and `call["causal"]` read the arguments by the contract's names.
    """

    def __init__(self, op: str, arguments: Mapping[str, Any]) -> None:
        self.op = op
        self.arguments = arguments
        self.arrays: Mapping[str, ArrayInfo] = arrays_of(arguments)
        """Every array by its path, such as "x" or "weights.query"."""

    def __getitem__(self, name: str) -> Any:
        return self.arguments[name]

    def __repr__(self) -> str:
        return f"Call({self.op!r}, {self.arguments!r})"

    @property
    def options(self) -> dict[str, Any]:
        """The arguments that hold no array."""
        with_arrays = [root(path) for path in self.arrays]
        return {name: value for name, value in self.arguments.items() if name not in with_arrays}

    @property
    def dtype(self) -> str:
        """The first array's dtype, or the option "dtype" if a contract's `dtype_from` is that."""
        if next(iter(self.arguments)) == "dtype":
            return self.arguments["dtype"]
        return next(iter(self.arrays.values())).dtype

    @property
    def device(self) -> str:
        """The kind of device that the arrays are on, such as "cuda"."""
        return next(iter(self.arrays.values())).device.partition(":")[0]

    @property
    def needs_gradient(self) -> tuple[str, ...]:
        """The paths of the arrays that need a gradient."""
        return tuple(path for path, info in self.arrays.items() if info.needs_gradient)
