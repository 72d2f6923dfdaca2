"""Running the user's function or module on a `Call`. A kernel's own process needs no more."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any, Protocol

import numpy as np

from opspec import Framework
from opspec_conformance._against.buffers import Arrays, Buffers, differentiate
from opspec_conformance._against.call import STATE, Call, Matches, is_float
from opspec_conformance._declaration import Declaration, declaration_of
from opspec_conformance._judge.errors import (
    Declined,
    InputRefused,
    KernelError,
    Unaffordable,
    blamed_on_kernel,
    synchronize,
    watching_device,
)
from opspec_conformance._judge.memory import same_bits
from opspec_conformance._oracles.inputs import gradient_name
from opspec_conformance._results import Finding, Rule
from opspec_conformance._tolerances.formats import Values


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
    stopped: str | None = None
    """Why the suite could not afford to let it finish."""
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
    declaration: Declaration = field(default_factory=Declaration)
    """The part of the kernel's that does not need a contract."""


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
        own = declaration_of(self.function)
        declaration = Declaration(
            dtypes=own.dtypes,
            gradients=own.gradients,
            precision=own.precision,
            overwrites=own.overwrites,
        )
        return Interface(
            name, self.framework.name, self.device, has_autograd, shapes, integers, declaration
        )

    def buffers(self, call: Call, names: Matches) -> Buffers:
        return Buffers(self.function, self.framework, self.device, self.state, call, names)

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
                    with suppress(InputRefused, Declined, Unaffordable):  # The next call shows why.
                        self._call_twice(self.buffers(call, names), response)
                response.fresh = self._call_once(self.buffers(call, names), response)
                if call.needs:
                    buffers = self.buffers(call, names)
                    response.differentiated = self._call_once(buffers, response, gradients=True)
                if call.needs and call.interleaves and response.decoy:
                    response.interleaved = self._call_interleaved(call, names)
        except Declined as reason:
            response.declined = str(reason)
        except Unaffordable as reason:
            response.stopped = str(reason)
        except KernelError as error:
            response.error = error.with_its_traceback()
        return response

    def repeater(self, call: Call, names: Matches) -> Callable[[int], None]:
        """A function that makes so many forward passes, and waits for them."""
        buffers = self.buffers(self._in_own_layouts(call, names), names)
        nudge = buffers.nudging()

        def repeat(count: int) -> None:
            with self.settings(), buffers.calling() as forward:
                nudge()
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
        self, buffers: Buffers, response: Response, gradients: bool = False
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
        _note_illegal_writes(buffers, response)
        return found

    def _call_interleaved(self, call: Call, names: Matches) -> dict[str, Values]:
        buffers = self.buffers(call, names)
        other = self.buffers(replace(call, inputs=call.inputs | call.decoy), names)
        with _blamed("with a call between its two passes, it "), buffers.calling() as forward:

            def then_another(arrays: Arrays) -> Arrays:
                outputs = forward(arrays)
                with other.calling() as other_forward:
                    other_forward(other.arrays)
                return outputs

            outputs = differentiate(self.framework, call, then_another, buffers.arrays)
            return self._read({name: y for name, y in outputs.items() if y is not None})

    def _call_twice(self, buffers: Buffers, response: Response) -> None:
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
        except Unaffordable:
            raise
        except NotImplementedError as error:
            raise Declined(str(error) or "it raised NotImplementedError") from error


def _note_illegal_writes(buffers: Buffers, response: Response) -> None:
    known = {*buffers.call.written, *response.changed}
    response.changed += [name for name in buffers.changed() if name not in known]
    for name in buffers.overrun():
        finding = Finding(Rule.STRAY_WRITE, f"the kernel wrote to memory beside {name}")
        response.findings += [] if finding in response.findings else [finding]
