"""Running a tape in float64."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor

from opspec_torch import memory, private_api
from opspec_torch.recording.operators import is_inexact
from opspec_torch.recording.tape import Arguments, Step, Tape, View, mapped

Outputs = dict[str, NDArray[Any]]


class Diverged(Exception):
    """A step gave Python a number or a shape other than the recorded one."""

    def __init__(self, step: Step) -> None:
        self.step = step


class Unplayable(Diverged):
    """A step has no float64 kernel."""


class Playback:
    """One run of a tape. It holds only the storages that are still to be read."""

    def __init__(self, tape: Tape) -> None:
        self.tape = tape
        self.storages = {n: x.to(_widened(x.dtype), copy=True) for n, x in tape.given.items()}

    def read(self, view: View) -> Tensor:
        flat, dtype = self.storages[view.storage], _widened(view.dtype)
        flat = flat if flat.dtype == dtype else flat.view(dtype)
        tensor = flat.as_strided(view.shape, view.strides, view.offset)
        tensor = tensor.conj() if view.is_conj else tensor
        return private_api.negated_view(tensor) if view.is_neg else tensor

    def arguments(self, step: Step) -> Arguments:
        def played(x: Any) -> Any:
            if isinstance(x, View):
                return self.read(x)
            return _widened(x) if isinstance(x, torch.dtype) else x

        return mapped(played, step.arguments)

    def execute(self, step: Step, arguments: Arguments) -> None:
        try:
            returned = step.call(arguments)
        except NotImplementedError as error:
            raise Unplayable(step) from error
        except (RuntimeError, IndexError) as error:  # As when a matrix is no longer definite.
            if "allocate" in str(error) or isinstance(error, torch.OutOfMemoryError):
                raise
            raise Diverged(step) from error
        self.store(step, returned)

    def store(self, step: Step, returned: Sequence[Any]) -> None:
        for recorded, y in zip(step.returned, returned, strict=True):
            if not isinstance(recorded, View):
                if recorded is not None and y != recorded and (y == y or recorded == recorded):
                    raise Diverged(step)
            elif y.shape != recorded.shape:
                raise Diverged(step)
            elif recorded.storage not in self.storages:
                self._adopt(recorded, y)

    def _adopt(self, view: View, y: Tensor) -> None:
        held, size = self.tape.storages[view.storage]
        if held.is_floating_point and held.itemsize == 1:  # A cast to fp8 is the point, not noise.
            y = y.to(held).to(y.dtype)
        is_alike = (y.dtype, y.stride(), y.storage_offset(), y.untyped_storage().nbytes()) == (
            _widened(held),
            view.strides,
            view.offset,
            size * y.itemsize,
        )
        if is_alike:
            self.storages[view.storage] = y.as_strided((size,), (1,), 0)
        else:  # A float64 kernel may choose other strides than the recorded one did.
            self.storages[view.storage] = y.new_zeros(size, dtype=_widened(held))
            self.read(view).copy_(y)

    def release(self, step: Step) -> None:
        for storage in self.tape.last_used_by.get(step, ()):
            del self.storages[storage]

    def outputs(self, names: Sequence[str] = ()) -> Outputs:
        views = self.tape.outputs
        return {name: memory.to_numpy(self.read(views[name])) for name in names or views}


def _widened(dtype: torch.dtype) -> torch.dtype:
    if not is_inexact(dtype):
        return dtype
    return torch.complex128 if dtype.is_complex else torch.float64


@contextmanager
def in_float64() -> Iterator[None]:
    """Operators that name no dtype, such as a division of integers, must be wide too."""
    before = torch.get_default_dtype()
    torch.set_default_dtype(torch.float64)
    try:
        with torch.no_grad():
            yield
    finally:
        torch.set_default_dtype(before)
