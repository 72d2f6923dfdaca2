"""Counting what a function computes, and stopping it before it grows too large."""

import math
import weakref
from typing import Any

import torch
from torch import Tensor

from opspec.plugin import Unrecordable
from opspec_torch import private_api
from opspec_torch.recording.tape import by_name, leaves, written_by

_STEP = 2000  # Playing any step costs as much as this many elements do.


class Meter(private_api.DispatchMode):
    def __init__(self, most_elements: int) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.computed = 0
        self.written: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()
        self._seen: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()
        self._most, self._held = most_elements, 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func.is_view:
            return func(*args, **kwargs)
        arguments = by_name(func, args, kwargs)
        for x in _dense(arguments):
            self._hold(x)
        if "size" in arguments and "self" not in arguments:  # A factory, which is told its size.
            self._check(math.prod(leaves(arguments["size"], int)))
        result = func(*args, **kwargs)
        if torch.Tag.inplace_view not in func.tags:
            for x in _dense([arguments.get(name) for name in written_by(func)]):
                self.written.add(x.untyped_storage())
        self.computed += _STEP
        for y in _dense(result):
            self.computed += y.numel()
            self._hold(y)
        return result

    def _hold(self, x: Tensor) -> None:
        if (storage := x.untyped_storage()) not in self._seen:
            size = storage.nbytes() // x.itemsize
            self._check(size)
            self._seen.add(storage)
            self._held += size
            weakref.finalize(storage, self._free, size)

    def _free(self, size: int) -> None:
        self._held -= size

    def _check(self, more: int) -> None:
        if self._held + more > self._most:
            raise Unrecordable(
                f"The reference needs at least {self._held + more:,} elements at once, and the "
                f"limit is {self._most:,}.",
                "large",
            )


def _dense(tree: Any) -> list[Tensor]:
    return [x for x in leaves(tree, Tensor) if x.layout == torch.strided and not x.is_nested]
