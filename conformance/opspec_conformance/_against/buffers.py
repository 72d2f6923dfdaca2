"""The arrays of one call in a framework, and the two passes over them."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from itertools import cycle
from typing import Any

import numpy as np

from opspec import Framework
from opspec._base.trees import Array
from opspec_conformance._against.call import (
    COTANGENT,
    RESULT,
    STATE,
    Call,
    Matches,
    Slot,
    is_float,
    leaves_of,
    map_nested,
)
from opspec_conformance._judge.errors import KernelError
from opspec_conformance._judge.memory import GuardedCopy, same_bits
from opspec_conformance._judge.step import with_autograd
from opspec_conformance._results import Rule
from opspec_conformance._tolerances.formats import Values

Arrays = dict[str, Array]

_NUDGES = 1024


class Buffers:
    """Fresh copies of a call's arrays, on `device`. `state` is what `function` holds itself."""

    def __init__(
        self,
        function: Callable[..., Any],
        framework: Framework,
        device: str,
        state: Mapping[str, Values],
        call: Call,
        names: Matches,
    ) -> None:
        self.call, self._function, self._framework, self._device = call, function, framework, device
        self._names = {name: match.name for name, match in names.items()}
        self._copied: Arrays = {}
        self._values = {
            name: values
            for name, values in call.arrays.items()
            if name in names or name not in call.state
        }
        self._guarded = {name: GuardedCopy(values) for name, values in self._values.items()}
        self.arrays = {name: self._placed(name, copy.array) for name, copy in self._guarded.items()}
        self._own_state = {
            name: self._placed(name, self._cast(values))
            for name, values in state.items()
            if name not in self._names.values()
        }

    def _placed(self, name: str, values: Values) -> Array:
        array = self._framework.from_numpy(values)
        if name in self.call.on_host:
            return array
        return self._framework.to_device(array, self._device)

    def _cast(self, values: Values) -> Values:
        old, new = self.call.cast or (None, None)
        return values.astype(new) if values.dtype.name == old else values.copy()

    def fill(self, values: Mapping[str, Values]) -> None:
        """Overwrite the arrays that can be, and replace the others."""
        for name in values.keys() & self.arrays.keys():
            new = self._placed(name, GuardedCopy(values[name]).array)
            if self._can_assign(name):
                self._framework.assign(self.arrays[name], new)
            else:
                self.arrays[name] = new

    def _can_assign(self, name: str) -> bool:
        framework, is_broadcast = self._framework, 0 in self._values[name].strides
        has_assign = framework.name == "numpy" or framework.provides("assign")
        return has_assign and framework.is_writable(self.arrays[name]) and not is_broadcast

    def nudging(self) -> Callable[[], None]:
        """A function that changes one element of an input, so that no result can be reused."""
        for name in (name for name in self.call.decoy if self._can_assign(name)):
            if (values := self.call.decoy[name]).ndim and is_float(values):
                corner = self.arrays[name][(slice(1),) * values.ndim]
                some = values.flat[:_NUDGES].reshape(-1, *[1] * values.ndim)
                others = cycle([self._placed(name, x.copy()) for x in some])
                return lambda: self._framework.assign(corner, next(others))
        return lambda: None

    @contextmanager
    def calling(self) -> Iterator[Callable[[Arrays], Arrays]]:
        """Gives the forward pass, as a function from named arrays to named outputs."""
        with self._framework.swapping_state(self._function) as swap_in:

            def forward(arrays: Arrays) -> Arrays:
                state = self._own_state | {own: arrays[name] for name, own in self._names.items()}
                swap_in({name.removeprefix(STATE): array for name, array in state.items()})
                args, kwargs = self.arguments(arrays)
                return self._outputs(self._function(*args, **kwargs), arrays)

            yield forward

    def arguments(self, arrays: Arrays) -> tuple[Any, Any]:
        def filled(_: str, leaf: Any) -> Any:
            return arrays[leaf.name] if isinstance(leaf, Slot) else leaf

        return map_nested(filled, (self.call.args, self.call.kwargs), "")

    def _outputs(self, returned: Any, arrays: Arrays) -> Arrays:
        call, framework = self.call, self._framework
        outputs = leaves_of(returned, RESULT)
        if call.results and outputs.keys() != set(call.results):
            got, wanted = (", ".join(names) or "nothing" for names in (outputs, call.results))
            raise KernelError(Rule.TYPE, f"it returns {got}, where the reference returns {wanted}")
        for name, y in outputs.items():
            outputs[name] = y = np.asarray(y) if isinstance(y, np.generic) else y
            if not framework.owns(y):
                message = f"expected a {framework.name} array, got a {type(y).__name__}"
                raise KernelError(Rule.TYPE, message, name)
        return outputs | self._written(arrays)

    def _written(self, arrays: Arrays) -> Arrays:
        """What the arrays that the reference overwrites now hold."""
        framework, written = self._framework, self.call.written
        # A module cannot write to an immutable array, so it has a copy, perhaps a wider one.
        copied = [name for name in self._names if not framework.is_writable(arrays[name])]
        state = framework.state(self._function) if written or copied else {}
        now = {  # A module may put a new buffer in place of the old one.
            name: state.get(self._names.get(name, "").removeprefix(STATE), array)
            for name, array in arrays.items()
        }
        self._copied = {n: framework.cast(now[n], self._values[n].dtype.name) for n in copied}
        return {name: self._copied.get(name, now[name]) for name in written if name in arrays}

    def changed(self) -> list[str]:
        arrays = self.arrays | self._copied
        now = {name: self._framework.to_numpy(array) for name, array in arrays.items()}
        return [name for name in now if not same_bits(now[name], self._values[name])]

    def overrun(self) -> list[str]:
        """The arrays beside which memory was written."""
        return [name for name, guarded in self._guarded.items() if not guarded.is_intact()]


def differentiate(
    framework: Framework, call: Call, forward: Callable[[Arrays], Arrays], arrays: Arrays
) -> dict[str, Array | None]:
    """The outputs that have cotangents, and the gradients."""

    def differentiable(arrays: Arrays) -> tuple[Array, ...]:
        # Autograd forbids writing to the array that a gradient is taken with respect to.
        copies = {name: arrays[name] * 1 for name in call.written if name in call.needs}
        outputs = forward(arrays | copies)
        return tuple(outputs[name] for name in call.cotangents)

    cotangents = {name: arrays[COTANGENT + name] for name in call.cotangents}
    return with_autograd(framework, differentiable, arrays, cotangents, call.needs)
