"""The size of the error that float32 arithmetic makes inside one step."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from opspec_torch.recording import operators
from opspec_torch.recording.operators import Kind, is_inexact
from opspec_torch.recording.tape import Arguments, Step, leaves, mapped

_ROUNDOFF = 2.0**-24
_LONGEST_LOOP = 1024  # Of equal terms. A longer sum is split, by tiles or by threads.
_MEASUREMENTS = 2


def deviations(
    step: Step, arguments: Arguments, results: list[Tensor], draw: torch.Generator
) -> list[Tensor | None]:
    """The standard deviation of each element's error, in units of the roundoff.

    `results` are the step's exact ones, on `arguments` as they were before it ran.
    """
    if step.kind is Kind.SUM:
        return _of_sum(step, arguments, results)
    if step.kind is Kind.OTHER:
        return _measured(step, arguments, results, draw)
    rule = _of_basic if step.kind is Kind.BASIC else _of_pointwise
    return [rule(step, arguments, y) if _is_sized(y) else None for y in results]


def _is_sized(y: Tensor) -> bool:
    return is_inexact(y.dtype) and y.numel() > 0


def _of_basic(step: Step, arguments: Arguments, y: Tensor) -> Tensor:
    deviation = y.abs().mul_(0.5)
    if step.name in operators.ADDITIONS and arguments.get("alpha", 1) == 1:
        for x in (arguments["self"], arguments["other"]):  # At worst, the smaller term is lost.
            if not isinstance(x, Tensor) or is_inexact(x.dtype):
                deviation.clamp_(max=abs(x) / _ROUNDOFF)
    return deviation


def _of_pointwise(step: Step, arguments: Arguments, y: Tensor) -> Tensor:
    deviation, operands = y.abs(), list(leaves(arguments, Tensor))
    if step.name in operators.EXPONENTIALS and arguments.get("exponent") not in (2, 3):
        deviation *= deviation.log().abs_().mul_(0.5).add_(1)
    if step.name in operators.ERRS_LIKE_ONE:
        deviation += 1
    elif step.name in operators.ERRS_LIKE_X:
        deviation += operands[0].abs()
    elif step.name in operators.ERRS_LIKE_COTANGENT:
        deviation += operands[0].abs().mul_(2)
    return deviation


def _of_sum(step: Step, arguments: Arguments, results: list[Tensor]) -> list[Tensor | None]:
    magnitudes = _results_on(torch.abs, step, arguments)
    counts = _results_on(lambda x: (x != 0).to(x.dtype), step, arguments)
    first = next(leaves(arguments, Tensor))

    def deviation(y: Tensor, magnitude: Tensor, count: Tensor) -> Tensor:
        size, magnitude, terms = y.abs(), magnitude.abs(), count.abs()
        if "mean" in step.name or "avg" in step.name:
            terms = terms * max(first.numel() / y.numel(), 1)
        # In a plain loop the roundings add up as a random walk, or in step if terms are alike.
        in_step = terms.clamp(max=_LONGEST_LOOP) / 48 * (size / magnitude).nan_to_num_(0)
        drift = size * torch.maximum((terms / 16).sqrt(), in_step)
        is_counting = (magnitude == magnitude.round()) & (size == size.round()) & (size < 2**12)
        return drift.add_(magnitude, alpha=0.5).masked_fill_(is_counting, 0)

    return [
        deviation(*parts) if _is_sized(parts[0]) else None
        for parts in zip(results, magnitudes, counts, strict=True)
    ]


def _measured(
    step: Step, arguments: Arguments, results: list[Tensor], draw: torch.Generator
) -> list[Tensor | None]:
    """For an operator with no rule: run it in float32, on operands moved by a rounding."""

    def shaken(x: Tensor) -> Tensor:
        noise = torch.randn(x.shape, generator=draw, device="cpu").to(x.device)
        return (x * (1 + _ROUNDOFF * noise)).to(_narrowed(x.dtype))

    narrow = mapped(lambda x: _narrowed(x) if isinstance(x, torch.dtype) else x, arguments)
    try:
        runs = [_results_on(shaken, step, narrow) for _ in range(_MEASUREMENTS)]
    except RuntimeError:  # A matrix that is barely definite, for one. Its operands' errors count.
        runs = []

    def deviation(y: Tensor, *tries: Tensor) -> Tensor:
        errors = [(tried - y).abs().square() for tried in tries if tried.shape == y.shape]
        variance = sum(errors, torch.zeros_like(y.real)) / _MEASUREMENTS
        return y.abs() + variance.sqrt() / _ROUNDOFF

    return [
        deviation(*parts) if _is_sized(parts[0]) else None
        for parts in zip(results, *runs, strict=True)
    ]


def _narrowed(dtype: torch.dtype) -> torch.dtype:
    return {torch.float64: torch.float32, torch.complex128: torch.complex64}.get(dtype, dtype)


def _results_on(
    change: Callable[[Tensor], Tensor], step: Step, arguments: Arguments
) -> list[Tensor]:
    """The step's results, in their order, when `change` makes new floating-point operands."""

    def changed(x: Any) -> Any:
        if not isinstance(x, Tensor):
            return x
        if not is_inexact(x.dtype):
            return x.clone() if step.written else x
        new = change(x)
        return new.to(x.dtype) if x.is_complex() and not new.is_complex() else new

    arguments = mapped(changed, arguments)
    found = dict(zip(step.returned, step.call(arguments), strict=True))
    for name in step.written:
        found |= zip(
            leaves(step.arguments[name], object), leaves(arguments[name], object), strict=True
        )
    return [found[view] for view in step.results]
