"""Playing a tape with the rounding errors of a correct kernel.

The exact run and the inexact ones advance together, so no step's errors need to be kept. Each
inexact run makes its own decisions, in relu, max and top-k alike, so no operator needs a rule for
its kinks.
"""

import math
import random
from typing import Any

import torch
from torch import Tensor

from opspec.plugin import Roundings
from opspec_torch import private_api
from opspec_torch.recording import noise, operators
from opspec_torch.recording.operators import Kind, is_inexact
from opspec_torch.recording.playback import Outputs, Playback
from opspec_torch.recording.tape import Arguments, Step, Tape, View, mapped

PAIRS = 2
_GOLDEN_RATIO = 0.618034
_TF32_MASK = -(2**13)


def simulate(
    tape: Tape, roundings: Roundings, seed: int
) -> tuple[Outputs, list[tuple[Outputs, Outputs]]]:
    simulation = _Simulation(tape, roundings, seed)
    simulation.round_inputs()
    for step in tape.steps:
        simulation.advance(step)
    simulation.round_outputs()
    pairs = [(pair.plus.outputs(), pair.minus.outputs()) for pair in simulation.pairs]
    return simulation.exact.outputs(), pairs


class _Pair:
    """Two runs, which make the same errors with opposite signs."""

    def __init__(self, tape: Tape, amplification: float, number: int) -> None:
        self.plus, self.minus = Playback(tape), Playback(tape)
        self.amplification = amplification
        # One grid for a whole run, or `x == x.amax()` would break. The first is the real one.
        self._grid = 2 ** -(number * _GOLDEN_RATIO % 1)
        self._multiplier = random.Random(number).randrange(2**29, 2**30) * 2 + 1

    def add(self, view: View, error: Tensor) -> None:
        _real(self.plus.read(view)).add_(error, alpha=self.amplification)
        _real(self.minus.read(view)).sub_(error, alpha=self.amplification)

    def hashed(self, bits: Tensor) -> Tensor:
        """Uniform up to 2**31. It depends on the value alone, so equal values err alike."""
        return bits * self._multiplier

    def rounding(self, view: View, exact: Tensor, dtype: torch.dtype | None) -> Tensor:
        """The error of storing what a run with unamplified errors holds. `None` means TF32."""
        held = _real(self.plus.read(view)) - _real(self.minus.read(view))
        held = torch.add(exact, held, alpha=0.5 / self.amplification, out=held).mul_(self._grid)
        if dtype is None:  # Tensor cores truncate.
            stored = held.float().view(torch.int32).bitwise_and_(_TF32_MASK).view(torch.float32)
        else:
            stored = held.to(dtype)
        return held.sub_(stored).div_(-self._grid).nan_to_num_(0, 0, 0)

    def constant_error(self, number: float, dtype: torch.dtype) -> float:
        if not math.isfinite(number) or _nearest(number, dtype) == number:
            return 0.0
        return self.amplification * (_nearest(number * self._grid, dtype) / self._grid - number)


class _Simulation:
    def __init__(self, tape: Tape, roundings: Roundings, seed: int) -> None:
        self.tape, self.exact = tape, Playback(tape)
        numbers = range(seed * PAIRS, (seed + 1) * PAIRS)
        self.pairs = [_Pair(tape, roundings.amplification, number) for number in numbers]
        self._draw = torch.Generator().manual_seed(seed)
        self._results = getattr(torch, roundings.results) if roundings.results else None
        self._operands = getattr(torch, roundings.operands, None)

    def round_inputs(self) -> None:
        for number, given in self.tape.given.items():
            if given.is_floating_point() and self._stored(given.dtype).itemsize < given.itemsize:
                whole = View(number, given.dtype, (len(given),), (1,), 0, False, False)
                self._round(whole, self._stored(given.dtype))

    def round_outputs(self) -> None:
        for view in self.tape.outputs.values():
            is_spread = any(s == 0 and n > 1 for s, n in zip(view.strides, view.shape, strict=True))
            if view.dtype.itemsize < self._stored(view.dtype).itemsize and not is_spread:
                self._round(view, view.dtype)

    def advance(self, step: Step) -> None:
        arguments = self.exact.arguments(step)
        errs = step.kind is not Kind.EXACT
        before = arguments
        if errs and step.written:
            before = arguments | mapped(torch.clone, {key: arguments[key] for key in step.written})
        for pair in self.pairs:  # First, as they read the exact operands.
            plus, minus = self._perturbed_arguments(step, pair)
            pair.plus.execute(step, plus)
            pair.minus.execute(step, minus)
            del plus, minus
        self.exact.execute(step, arguments)
        if errs:
            self._add_errors(step, before)
        for run in (self.exact, *(run for pair in self.pairs for run in (pair.plus, pair.minus))):
            run.release(step)

    def _stored(self, recorded: torch.dtype) -> torch.dtype:
        is_ordinary = recorded.is_floating_point and recorded.itemsize in (2, 4)
        return self._results if self._results and is_ordinary else recorded.to_real()

    def _perturbed_arguments(self, step: Step, pair: _Pair) -> tuple[Arguments, Arguments]:
        plus, minus = pair.plus.arguments(step), pair.minus.arguments(step)
        for name, recorded in step.arguments.items():
            error: Any = None
            if type(recorded) is float and step.dtype and _is_operand(step, name):
                error = pair.constant_error(recorded, self._stored(step.dtype))
            elif step.name in operators.ROUND_OPERANDS and self._narrows(recorded):
                exact = self.exact.read(recorded)
                error = pair.rounding(recorded, exact, self._operands).mul_(pair.amplification)
                error *= exact.to(self._operands or torch.bfloat16) != exact
            if error is not None:
                plus[name], minus[name] = plus[name] + error, minus[name] - error
        return plus, minus

    def _narrows(self, operand: Any) -> bool:
        """Whether a matrix unit would round this operand."""
        if not (isinstance(operand, View) and operand.dtype.is_floating_point):
            return False
        return self._stored(operand.dtype).itemsize > (self._operands or torch.float16).itemsize

    def _add_errors(self, step: Step, arguments: Arguments) -> None:
        assert step.dtype is not None
        if step.kind is not Kind.BASIC or self._stored(step.dtype).itemsize > 2:
            results = [self.exact.read(view) for view in step.results]
            deviations = noise.deviations(step, arguments, results, self._draw)
            for view, y, deviation in zip(step.results, results, deviations, strict=True):
                if deviation is not None and view.dtype.itemsize > 1:
                    self._add_noise(step, view, y, deviation)
        for view in step.results:
            if is_inexact(view.dtype) and self._stored(view.dtype).itemsize == 2:
                self._round(view, self._stored(view.dtype))

    def _add_noise(self, step: Step, view: View, exact: Tensor, deviation: Tensor) -> None:
        is_double = view.dtype.to_real() == torch.float64
        deviation = deviation.unsqueeze(-1) if exact.is_complex() else deviation
        exact, narrow = _real(exact), _real(exact).float()
        if step.kind is not Kind.SUM and not is_double:
            deviation = deviation * (narrow != exact)
        roundoff = 2.0**-53 if is_double else 2.0**-24
        deviation = deviation.nan_to_num_(0, 0, 0).mul_(roundoff * math.sqrt(3) / 2**31)
        for pair in self.pairs:
            pair.add(view, deviation * pair.hashed(narrow.view(torch.int32)))

    def _round(self, view: View, dtype: torch.dtype) -> None:
        exact = _real(self.exact.read(view))
        is_inexact_there = exact.to(dtype) != exact
        for pair in self.pairs:
            pair.add(view, pair.rounding(view, exact, dtype).mul_(is_inexact_there))


def _is_operand(step: Step, name: str) -> bool:
    """Whether a Python float is computed with, unlike the scale that sets an output's shape."""
    parameter = next(p for p in private_api.schema(step.operator).arguments if p.name == name)
    return "float" not in str(parameter.type) and step.name not in ("arange", "eq", "ne")


def _real(x: Tensor) -> Tensor:
    return torch.view_as_real(x) if x.is_complex() else x


def _nearest(number: float, dtype: torch.dtype) -> float:
    fraction, exponent = math.frexp(number)
    spacing = torch.finfo(dtype).eps / 2
    return math.ldexp(round(fraction / spacing) * spacing, exponent)
