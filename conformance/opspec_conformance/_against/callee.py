"""Running the user's function or module on a `Call`. A kernel's own process needs no more."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from itertools import cycle
from typing import Any, Protocol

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
from opspec_conformance._judge.errors import (
    Declined,
    InputRefused,
    KernelError,
    blamed_on_kernel,
    synchronize,
    watching_device,
)
from opspec_conformance._judge.memory import GuardedCopy, same_bits
from opspec_conformance._judge.step import with_autograd
from opspec_conformance._oracles.inputs import gradient_name
from opspec_conformance._results import Finding, Rule
from opspec_conformance._tolerances.formats import Values

Arrays = dict[str, Array]

_NUDGES = 1024


@dataclass
class Response:
    """What came of one `Call`. A part is empty if the calls stopped before it."""

    decoy: dict[str, Values] = field(default_factory=dict)
    refilled: dict[str, Values] = field(default_factory=dict)
    """From the decoy's buffers, once they held the real values."""
    fresh: dict[str, Values] = field(default_factory=dict)
    differentiated: dict[str, Values] = field(default_factory=dict)
    """From a call that takes gradients, with those. Zeros stand for one that is `unreached`."""
    interleaved: dict[str, Values] = field(default_factory=dict)
    """The same, with a call on the decoy between the two passes."""
    unreached: list[str] = field(default_factory=list)
    changed: list[str] = field(default_factory=list)
    """The arrays that it changed and the reference does not."""
    findings: list[Finding] = field(default_factory=list)
    error: Finding | None = None
    declined: str | None = None
    printed: str = ""
    interface: "Interface | None" = None
    """The new one, if the call made it create its weights, as a Keras layer's first does."""

    @property
    def outputs(self) -> tuple[dict[str, Values], ...]:
        return self.decoy, self.refilled, self.fresh, self.differentiated, self.interleaved


@dataclass(frozen=True)
class Interface:
    """What the suite needs to know of a kernel before it makes cases."""

    name: str
    framework: str
    device: str
    has_autograd: bool
    state: dict[str, tuple[int, ...]]
    """The shapes of its parameters and buffers."""
    integers: frozenset[str] = frozenset()
    """Those of them that are not floating-point."""


class Responder(Protocol):
    """A kernel, in this process or in another."""

    @property
    def interface(self) -> Interface: ...

    def respond(self, call: Call, names: Matches) -> Response: ...


def name_of(function: object) -> str:
    while isinstance(function, partial):
        function = function.func
    return getattr(function, "__name__", type(function).__name__)


class Callee:
    def __init__(
        self, function: Callable[..., Any], framework: Framework, device: str, is_strict: bool
    ) -> None:
        self.function, self.framework, self.device = function, framework, device
        self._is_strict = is_strict

    @cached_property
    def state(self) -> dict[str, Values]:
        arrays = self.framework.state(self.function)
        return {STATE + name: self.framework.to_numpy(x).copy() for name, x in arrays.items()}

    @property
    def interface(self) -> Interface:
        shapes = {name: values.shape for name, values in self.state.items()}
        integers = frozenset(name for name, values in self.state.items() if not is_float(values))
        name, has_autograd = name_of(self.function), self.framework.provides("vjp")
        return Interface(name, self.framework.name, self.device, has_autograd, shapes, integers)

    def respond(self, call: Call, names: Matches) -> Response:
        if any(match.name not in self.state for match in names.values()):
            self.respond(call, {})  # In a new process, it must build itself again.
        response = self._respond(self._in_own_layouts(call, names), names)
        for name, match in names.items():
            shape = call.state[name].shape
            if match.is_transposed or shape != self.state[match.name].shape:
                for outputs in response.outputs:
                    for key in outputs.keys() & {name, gradient_name(name)}:
                        outputs[key] = match.to_reference(outputs[key], shape)
        if not names and len(self.framework.state(self.function)) > len(self.state):
            del self.state
            response.interface = self.interface
        return response

    def _in_own_layouts(self, call: Call, names: Matches) -> Call:
        own = {
            name: match.to_kernel(call.state[name], self.state[match.name].shape)
            for name, match in names.items()
        }
        return replace(call, state=call.state | own)

    def _respond(self, call: Call, names: Matches) -> Response:
        response = Response()
        try:
            with watching_device(self.framework, self.device), self.settings():
                if call.decoy:
                    with suppress(InputRefused, Declined):  # The call itself will show why.
                        self._call_twice(Buffers(self, call, names), response)
                response.fresh = self._call_once(Buffers(self, call, names), response)
                if call.needs:
                    buffers = Buffers(self, call, names)
                    response.differentiated = self._call_once(buffers, response, gradients=True)
                if call.needs and call.interleaves and response.decoy:
                    response.interleaved = self._call_interleaved(call, names)
        except Declined as reason:
            response.declined = str(reason)
        except KernelError as error:
            response.error = error.finding
        return response

    def repeater(self, call: Call, names: Matches) -> Callable[[int], None]:
        """A function that makes so many forward passes, and waits for them."""
        buffers = Buffers(self, self._in_own_layouts(call, names), names)
        nudge = buffers.nudging()

        def repeat(count: int) -> None:
            with self.settings(), buffers.calling() as forward:
                forward(buffers.arrays)  # It swaps the state in, and is the same for any count.
                args, kwargs = buffers.arguments(buffers.arrays)
                for _ in range(count):
                    nudge()
                    self.function(*args, **kwargs)
                synchronize(self.framework, self.device)

        return repeat

    @contextmanager
    def settings(self) -> Iterator[None]:
        framework, kind = self.framework, self.device.partition(":")[0]
        products = framework.exact_products() if self._is_strict else nullcontext()
        with framework.placed_on(self.device), framework.plain_arithmetic(kind), products:
            yield

    def _call_once(
        self, buffers: "Buffers", response: Response, gradients: bool = False
    ) -> dict[str, Values]:
        call = buffers.call
        with _blamed("with gradients, it " if gradients else ""), buffers.calling() as forward:
            if gradients:
                outputs = differentiate(self.framework, call, forward, buffers.arrays)
            else:
                outputs = forward(buffers.arrays)
            found = self._read({name: y for name, y in outputs.items() if y is not None})
        for name in call.needs if gradients else ():
            if gradient_name(name) not in found:
                response.unreached.append(gradient_name(name))
                found[gradient_name(name)] = np.zeros_like(call.arrays[name], order="C")
        buffers.note_illegal_writes(response)
        return found

    def _call_interleaved(self, call: Call, names: Matches) -> dict[str, Values]:
        buffers = Buffers(self, call, names)
        other = Buffers(self, replace(call, inputs=call.inputs | call.decoy), names)
        with _blamed("with a call between its two passes, it "), buffers.calling() as forward:

            def then_another(arrays: Arrays) -> Arrays:
                outputs = forward(arrays)
                with other.calling() as other_forward:
                    other_forward(other.arrays)
                return outputs

            outputs = differentiate(self.framework, call, then_another, buffers.arrays)
            return self._read({name: y for name, y in outputs.items() if y is not None})

    def _call_twice(self, buffers: "Buffers", response: Response) -> None:
        """On the decoy, and then on the same buffers refilled."""
        call = buffers.call
        with _blamed(), buffers.calling() as forward:
            buffers.fill(call.decoy)
            first = forward(buffers.arrays)
            response.decoy = self._read(first)
            buffers.fill({name: call.arrays[name] for name in (*call.inputs, *call.written)})
            kept = {} if call.written else self._read(first)  # A result may be a view of an input.
            response.refilled = self._read(forward(buffers.arrays))
            for name, now in self._read({name: first[name] for name in kept}).items():
                if not (same_bits(now, kept[name]) or buffers.changed()):
                    message = "a second call overwrites what the first returned"
                    response.findings.append(Finding(Rule.SHARED_BUFFER, message, name))

    def _read(self, outputs: Arrays) -> dict[str, Values]:
        synchronize(self.framework, self.device)
        for name, array in outputs.items():
            kind = self.framework.describe(array).device.partition(":")[0]
            if kind not in ("cpu", self.device.partition(":")[0]):
                raise KernelError(Rule.DEVICE, f"it is on {kind}, expected {self.device}", name)
        return {name: self.framework.to_numpy(array).copy() for name, array in outputs.items()}


@contextmanager
def _blamed(part: str = "") -> Iterator[None]:
    with blamed_on_kernel(part):
        try:
            yield
        except NotImplementedError as error:
            raise Declined(str(error) or "it raised NotImplementedError") from error


class Buffers:
    """Fresh copies of a call's arrays, on the callee's device."""

    def __init__(self, callee: Callee, call: Call, names: Matches) -> None:
        self.call, self._callee, self._framework = call, callee, callee.framework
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
            for name, values in callee.state.items()
            if name not in self._names.values()
        }

    def _placed(self, name: str, values: Values) -> Array:
        array = self._framework.from_numpy(values)
        if name in self.call.on_host:
            return array
        return self._framework.to_device(array, self._callee.device)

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
        with self._framework.swapping_state(self._callee.function) as swap_in:

            def forward(arrays: Arrays) -> Arrays:
                state = self._own_state | {own: arrays[name] for name, own in self._names.items()}
                swap_in({name.removeprefix(STATE): array for name, array in state.items()})
                args, kwargs = self.arguments(arrays)
                return self._outputs(self._callee.function(*args, **kwargs), arrays)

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
        state = framework.state(self._callee.function) if written or copied else {}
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

    def note_illegal_writes(self, response: Response) -> None:
        changed = [name for name in self.changed() if name not in self.call.written]
        response.changed += [name for name in changed if name not in response.changed]
        for name, guarded in self._guarded.items():
            finding = Finding(Rule.STRAY_WRITE, f"the kernel wrote to memory beside {name}")
            if not guarded.is_intact() and finding not in response.findings:
                response.findings.append(finding)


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
