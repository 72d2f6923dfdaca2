"""The suite's `Recorder` and `Recording`, for PyTorch."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial

from torch import Tensor

from opspec.plugin import Change, Recording, Roundings, Unrecordable
from opspec_torch.recording import changes, simulation, ties
from opspec_torch.recording.capture import Capture, uncompiled
from opspec_torch.recording.meter import Meter
from opspec_torch.recording.playback import Diverged, Outputs, Unplayable, in_float64
from opspec_torch.recording.tape import Step, Tape

_Function = Callable[[dict[str, Tensor]], Mapping[str, Tensor]]


class TorchRecorder:
    def requires_gradient(self, array: Tensor) -> bool:
        return array.requires_grad

    def measure(
        self, function: Callable[[], object], arrays: Mapping[str, Tensor], most_elements: int
    ) -> tuple[int, set[str]]:
        with uncompiled(), Meter(most_elements) as meter:
            function()
        written = {name for name, x in arrays.items() if x.untyped_storage() in meter.written}
        return meter.computed, written

    def record(
        self, function: _Function, make_arrays: Callable[[], dict[str, Tensor]]
    ) -> Recording:
        return _TorchRecording(lambda: partial(function, make_arrays()))


class _TorchRecording:
    def __init__(self, fresh_call: Callable[[], Callable[[], Mapping[str, Tensor]]]) -> None:
        self._fresh_call = fresh_call
        self._tape = Capture(expands=True).run(fresh_call())

    def simulate(
        self, roundings: Roundings, seed: int
    ) -> tuple[Outputs, list[tuple[Outputs, Outputs]]]:
        with self._playing():
            return simulation.simulate(self._tape, roundings, seed)

    def break_ties(self, seed: int, in_comparisons: bool) -> list[tuple[Outputs, Outputs]]:
        with self._playing():
            return ties.break_ties(self._tape, seed, in_comparisons)

    def changes(self, output: str) -> Iterator[Change]:
        tape = Capture(expands=False).run(self._fresh_call())  # In the steps that the user wrote.
        return changes.changes(tape, output, partial(self._line, tape, expands=False))

    @contextmanager
    def _playing(self) -> Iterator[None]:
        try:
            with in_float64():
                yield
        except Diverged as diverged:
            raise self._refusal(diverged) from diverged.__cause__

    def _refusal(self, diverged: Diverged) -> Unrecordable:
        step = diverged.step
        line = self._line(self._tape, step, expands=True)
        if isinstance(diverged, Unplayable):
            return Unrecordable(
                f"The reference calls {step.name}{line}, which has no float64 kernel on this "
                "device. Write that part with other operators, or use the CPU."
            )
        if any(isinstance(number, float | complex) for number in step.returned):
            return Unrecordable(
                f"The reference turns a rounded value into a Python number{line}, after which its "
                "error cannot be followed. Keep it as a tensor."
            )
        if cause := diverged.__cause__:
            what = f"make {step.name}{line} raise: {cause}"
        else:
            what = f"change {'a shape' if step.results else 'what Python reads'}{line}"
        return Unrecordable(
            f"Rounding could {what}. Use torch.where, or other inputs.", "undecided"
        )

    def _line(self, tape: Tape, step: Step, expands: bool) -> str:
        """PyTorch's own backward steps have no line, so they get that of their forward step."""

        def line_of(step: Step) -> str:
            return Capture(expands, tape.steps.index(step)).line_reached(self._fresh_call())

        forward = (s for s in tape.steps if s.node == step.node and not s.is_backward)
        return line_of(step) or (line_of(next(forward, step)) if step.is_backward else "")
