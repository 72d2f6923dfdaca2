"""The mistakes that one step of a tape invites, to compare with what a failing kernel returned."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from opspec_torch import private_api
from opspec_torch.recording import operators
from opspec_torch.recording.operators import is_inexact
from opspec_torch.recording.playback import Diverged, Outputs, Playback, in_float64
from opspec_torch.recording.tape import Arguments, Step, Tape, View, leaves

_CONFUSED = (
    ("add", "sub"),
    ("mul", "div"),
    ("sum", "mean"),
    ("amax", "amin"),
    ("max", "min"),
    ("maximum", "minimum"),
    ("tril", "triu"),
    ("sin", "cos"),
    ("sqrt", "rsqrt"),
    ("exp", "exp2"),
    ("floor", "ceil", "round", "trunc"),
    ("gt", "ge", "lt", "le"),
    ("relu", "gelu", "silu", "sigmoid", "tanh"),
    ("_softmax", "_log_softmax"),
)
_SIZES = ("size", "N", "C", "HxW", "group", "groups", "k", "normalized_shape", "input_sizes")

Make = Callable[[Arguments, float], list[Any]]
"""What a mistaken step returns, from its arguments and the mistaken number."""


@dataclass(frozen=True)
class _Mistake:
    words: str
    """What follows the step's name. It may hold `{number}`."""
    make: Make
    original: float | None = None


@dataclass(frozen=True)
class StepChange:
    tape: Tape
    steps: list[Step] = field(repr=False)
    """Those that the output needs."""
    output: str
    step: Step
    mistake: _Mistake
    locate: Callable[[Step], str]

    @property
    def original(self) -> float | None:
        return self.mistake.original

    def play(self, number: float | None = None) -> Outputs | None:
        run = Playback(self.tape)
        try:
            with in_float64():
                for step in self.steps:
                    if step is self.step:
                        self._make_mistake(run, number or 0.0)
                    else:
                        run.execute(step, run.arguments(step))
                    run.release(step)
        except (Diverged, RuntimeError, IndexError, ValueError, TypeError):
            return None
        return run.outputs([self.output])

    def _make_mistake(self, run: Playback, number: float) -> None:
        step, arguments = self.step, run.arguments(self.step)
        returned = self.mistake.make(arguments, number)
        if "self" in step.written:
            arguments["self"].copy_(returned[0])
        run.store(step, returned)

    def describe(self, number: float | None = None) -> str:
        name = self.step.name.lstrip("_").removeprefix("native_")
        where = "In the backward pass, the" if self.step.is_backward else "The"
        words = self.mistake.words.format(number=number)
        return f"{where} `{name}`{self.locate(self.step)} {words}."


def changes(tape: Tape, output: str, locate: Callable[[Step], str]) -> Iterator[StepChange]:
    steps = _leading_to(tape, tape.outputs[output])
    suspects = [step for step in steps if step.is_backward] or steps
    suspects = [
        s for s in suspects if s.dtype and s.results and s.name not in operators.ALLOCATIONS
    ]
    for mistakes_of in (_omissions, _options, _confusions, _constants, _factor):
        for step in suspects:
            for mistake in mistakes_of(step):
                yield StepChange(tape, steps, output, step, mistake, locate)


def _leading_to(tape: Tape, output: View) -> list[Step]:
    needed, steps = {output.storage}, []
    for step in reversed(tape.steps):
        if any(view.storage in needed for view in step.results):
            needed.update(view.storage for view in step.operands)
            steps.append(step)
    return steps[::-1]


def _with(step: Step, name: str, value: Callable[[Any, float], Any]) -> Make:
    return lambda arguments, n: step.call(arguments | {name: value(arguments.get(name), n)})


def _omissions(step: Step) -> Iterator[_Mistake]:
    def passing_on(name: str) -> Make:
        def make(arguments: Arguments, _: float) -> list[Any]:
            kept = arguments[name].clone()
            return [kept, *step.call(arguments)[1:]]

        return make

    def without_last(x: Tensor, _: float) -> Tensor:
        axes = step.arguments.get("dim") or [-1]
        return x.index_fill(axes[-1], torch.tensor([-1], device=x.device), 0)

    result = step.results[0]
    for name, x in step.arguments.items():
        if not (isinstance(x, View) and is_inexact(x.dtype)):
            continue
        if name == "bias" or (name == "self" and step.name in ("addmm", "baddbmm")):
            yield _Mistake("leaves out its bias", _with(step, name, lambda x, _: x * 0))
        elif name == "weight" and "norm" in step.name:
            yield _Mistake("leaves out its weight", _with(step, name, lambda x, _: x * 0 + 1))
        elif x.shape == result.shape and step.name not in {"clone", *operators.CASTS}:
            yield _Mistake("is left out", passing_on(name))
    if step.name in ("sum", "mean", "mm", "bmm", "addmm"):
        terms = "mat1" if step.name == "addmm" else "self"
        yield _Mistake("leaves out its last term", _with(step, terms, without_last))


def _options(step: Step) -> Iterator[_Mistake]:
    rank = len(step.operands[0].shape) if step.operands else 0
    for parameter in private_api.schema(step.operator).arguments:
        name, value = parameter.name, step.arguments.get(parameter.name, parameter.default_value)
        others: list[Any] = []
        if name == "dim" and rank and len(axes := list(leaves(value, int))) == 1:
            others = [a if type(value) is int else [a] for a in range(rank) if a != axes[0] % rank]
        elif name == "approximate":
            others = ["tanh" if value == "none" else "none"]
        elif name == "correction":
            others = [1 if value == 0 else 0]
        elif type(value) is bool:
            others = [not value]
        elif str(parameter.type) == "int" and type(value) is int and name not in _SIZES:
            others = [value - 1, value + 1]
        for other in others:
            make = _with(step, name, lambda *_, other=other: other)
            yield _Mistake(f"has {name}={other!r} in place of {value!r}", make)


def _confusions(step: Step) -> Iterator[_Mistake]:
    def calling(other: str) -> Make:
        operator = getattr(torch.ops.aten, other)
        return lambda arguments, _: list(leaves(operator(**arguments), object))

    for group in _CONFUSED:
        for other in group if step.name in group else ():
            if other != step.name:
                yield _Mistake(f"is computed as `{other.lstrip('_')}`", calling(other))


def _constants(step: Step) -> Iterator[_Mistake]:
    for parameter in private_api.schema(step.operator).arguments:
        name, value = parameter.name, step.arguments.get(parameter.name, parameter.default_value)
        is_number = type(value) is float or (
            type(value) is int and "int" not in str(parameter.type)
        )
        if is_number and (name in step.arguments or name not in ("alpha", "beta")):
            what = "" if name in ("self", "other") else f"{name}="
            words = f"has about {what}{{number:.3g}} in place of {value:.6g}"
            yield _Mistake(words, _with(step, name, lambda _, number: number), float(value))


def _factor(step: Step) -> Iterator[_Mistake]:
    def scaled(arguments: Arguments, factor: float) -> list[Any]:
        first, *rest = step.call(arguments)
        return [first * factor, *rest]

    if step.returned and step.returned[0] and is_inexact(step.results[0].dtype):
        yield _Mistake("comes out about {number:.4g} times as large", scaled, 1.0)
