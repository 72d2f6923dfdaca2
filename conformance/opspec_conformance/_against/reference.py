"""The reference: what it does on a call, and its recording."""

import random
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from opspec._adapters.recording import Recording, Unrecordable
from opspec._base.trees import Array
from opspec_conformance._against.buffers import Arrays, Buffers, differentiate
from opspec_conformance._against.call import STATE, Call, Match
from opspec_conformance._against.callee import Callee, Response
from opspec_conformance._judge.errors import KernelError, blamed_on_kernel
from opspec_conformance._judge.memory import same_bits
from opspec_conformance._oracles.inputs import gradient_name
from opspec_conformance._results import Rule
from opspec_conformance._tolerances.formats import Values


class ReferenceFailed(ValueError):
    """The reference raised, or returned something other than arrays."""


class Trial(NamedTuple):
    """One forward pass."""

    results: dict[str, Values]
    written: dict[str, Values]
    """The arrays that it overwrote, as it left them."""
    work: int
    """Its cost, counted in elements."""
    has_other_parameters: bool
    """Whether it used some that are not in its state, as a closure may."""


class Reference:
    def __init__(self, callee: Callee, max_elements: int) -> None:
        self.callee, self._max_elements = callee, max_elements
        self._framework, self._recorder = callee.framework, callee.framework.recorder()
        self._names = {name: Match(name) for name in callee.state}

    def buffers(self, call: Call) -> Buffers:
        return self.callee.buffers(call, self._names)

    def try_forward(self, call: Call) -> Trial:
        buffers, outputs = self.buffers(replace(call, results=(), written=(*call.state,))), {}
        with self._running(), buffers.calling() as forward:
            work, written = self._recorder.measure(
                lambda: outputs.update(forward(buffers.arrays)), buffers.arrays, self._max_elements
            )
        values = {name: self._framework.to_numpy(y) for name, y in outputs.items()}
        state = {name: values.pop(name) for name in call.state}
        written |= {name for name, x in state.items() if not same_bits(x, call.state[name])}
        written |= set(buffers.changed())
        if name := next((name for name, y in values.items() if y.dtype.kind == "c"), None):
            raise Unrecordable(f"The reference's {name} is complex. Return its view_as_real.")
        after = {n: self._framework.to_numpy(buffers.arrays[n]) for n in written} | state
        after = {name: after[name] for name in call.arrays if name in written}
        has_others = any(map(self._recorder.requires_gradient, outputs.values()))
        return Trial(values, after, work, has_others)

    def try_backward(self, call: Call) -> None:
        buffers, found = self.buffers(call), {}
        with self._running(), buffers.calling() as forward:
            self._recorder.measure(
                lambda: found.update(differentiate(self._framework, call, forward, buffers.arrays)),
                {},
                self._max_elements,
            )
        if all(found[gradient_name(name)] is None for name in call.needs):
            raise ReferenceFailed("has none, as under no_grad or inference_mode.")

    def respond(self, call: Call) -> Response:
        return self.callee.respond(call, self._names)

    def repeater(self, call: Call) -> Callable[[int], None]:
        return self.callee.repeater(call, self._names)

    def record(self, call: Call) -> Recording:
        buffers = self.buffers(call)

        def step(arrays: Arrays) -> Arrays:
            with self.callee.settings():
                return self._step(buffers, arrays)

        return self._recorder.record(step, lambda: self.buffers(call).arrays)

    def _step(self, buffers: Buffers, arrays: Arrays) -> Arrays:
        """Every output and gradient."""
        call, outputs = buffers.call, {}
        with buffers.calling() as forward:

            def keeping_outputs(arrays: Arrays) -> Arrays:
                outputs.update(forward(arrays))
                return outputs

            if not call.needs:
                return forward(arrays)
            found = differentiate(self._framework, call, keeping_outputs, arrays)
        for name in call.needs:
            gradient = found[gradient_name(name)]
            outputs[gradient_name(name)] = self._zeros(call, name) if gradient is None else gradient
        return outputs

    def _zeros(self, call: Call, name: str) -> Array:
        return self._framework.from_numpy(np.zeros_like(call.arrays[name], order="C"))

    def trainable(self) -> list[str]:
        state = self._framework.state(self.callee.function)
        return [STATE + name for name, x in state.items() if self._recorder.requires_gradient(x)]

    @contextmanager
    def _running(self) -> Iterator[None]:
        before = _generator_states()
        try:
            with blamed_on_kernel(), self.callee.settings():
                yield
        except KernelError as error:
            if isinstance(error.__cause__, Unrecordable):
                raise error.__cause__ from None
            if error.finding.rule is Rule.TYPE:
                raise ReferenceFailed(
                    f"must return only arrays. {error.finding.output}: {error}"
                ) from None
            raise ReferenceFailed(str(error)) from error.__cause__
        if _generator_states() != before:
            raise Unrecordable(
                "The reference draws random numbers from Python's or NumPy's generator. Pass them "
                "in as an argument.",
                "random",
            )


def _generator_states() -> tuple[object, ...]:
    _, key, position, *_ = np.random.get_state()
    return random.getstate(), np.asarray(key).tobytes(), position
