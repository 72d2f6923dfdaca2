"""Playing a tape with its exact ties broken, as at relu(0) or between equal maxima.

A kernel may break them as it likes. Moving each input by far less than a rounding does so here.
"""

import torch
from torch import Tensor

from opspec_torch.recording import operators
from opspec_torch.recording.operators import is_inexact
from opspec_torch.recording.playback import Outputs, Playback
from opspec_torch.recording.simulation import PAIRS
from opspec_torch.recording.tape import Arguments, Step, Tape

_JITTER = 2.0**-44
_UNMOVED = 2.0**-32  # A value that has moved less than this has felt only the jitter.


def break_ties(tape: Tape, seed: int, in_comparisons: bool) -> list[tuple[Outputs, Outputs]]:
    draw = torch.Generator().manual_seed(seed)
    exact, runs = Playback(tape), [Playback(tape) for _ in range(2 * PAIRS)]
    pairs = list(zip(runs[::2], runs[1::2], strict=True))
    for number, x in exact.storages.items():
        for plus, minus in pairs if x.is_floating_point() else ():
            jitter = _jitter(x, draw)
            plus.storages[number] += jitter
            minus.storages[number] -= jitter
    for step in tape.steps:
        is_held = _is_read_by_python(step) or (not in_comparisons and _compares(step))
        unmoved = exact.arguments(step)
        for run in runs:
            arguments = run.arguments(step)
            if step.name in operators.RANKINGS and step.dtype:  # Saturation undoes the inputs'.
                arguments["self"] = arguments["self"] + _jitter(unmoved["self"], draw)
            run.execute(step, _without_jitter(step, arguments, unmoved) if is_held else arguments)
            run.release(step)
        exact.execute(step, unmoved)
        exact.release(step)
    return [(plus.outputs(), minus.outputs()) for plus, minus in pairs]


def _jitter(x: Tensor, draw: torch.Generator) -> Tensor:
    return _JITTER * _scale(x) * torch.randn(x.shape, generator=draw, device="cpu").to(x.device)


def _scale(x: Tensor) -> Tensor:
    size = x.abs().nan_to_num(0, 0, 0)
    return size.where(size > 0, size.mean())


def _is_read_by_python(step: Step) -> bool:
    return not step.results


def _compares(step: Step) -> bool:
    if step.is_backward or step.name in operators.RANKINGS:
        return False
    is_discrete = not any(is_inexact(view.dtype) for view in step.results)
    return is_discrete or step.name in {*operators.STAIRCASES, "remainder", "fmod", "threshold"}


def _without_jitter(step: Step, arguments: Arguments, exact: Arguments) -> Arguments:
    for name, x in arguments.items():
        if isinstance(x, Tensor) and x.is_floating_point():
            is_unmoved = (x - exact[name]).abs() <= _UNMOVED * _scale(exact[name])
            restored = exact[name].where(is_unmoved, x)
            arguments[name] = x.copy_(restored) if name in step.written else restored
    return arguments
