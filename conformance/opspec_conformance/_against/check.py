"""`check_against`, which judges a kernel in the caller's process."""

import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from opspec import Framework
from opspec._adapters.recording import Unrecordable
from opspec._dispatch import registry
from opspec_conformance._against.callee import Callee, name_of
from opspec_conformance._against.options import MAX_ELEMENTS, Options
from opspec_conformance._against.run import Example, Run
from opspec_conformance._declaration import declaration_of
from opspec_conformance._report.report import Report
from opspec_conformance._results import FROM_PYTHON


def check_against(
    reference: Callable[..., Any],
    kernel: Callable[..., Any],
    args: Sequence[Any] | Callable[[], Sequence[Any]],
    kwargs: Mapping[str, Any] | None = None,
    *,
    framework: str | Framework = "torch",
    dtypes: Sequence[str] | None = None,
    gradients: bool | None = None,
    level: str = "standard",
    seed: int = 0,
    precision: str | None = None,
    keep: Sequence[str] = (),
    ranges: Mapping[str, tuple[float, float]] | None = None,
    overwrites: Sequence[str] = (),
    repeatable: bool = True,
    device: str | None = None,
    max_elements: int = MAX_ELEMENTS,
    cases: Sequence[str] | None = None,
    search: float | None = None,
    found: str | os.PathLike[str] | None = None,
) -> Report:
    """Judge `kernel` against `reference`, a PyTorch function or module, forward and backward.

    Tolerances are derived from a recording of the reference. The cases are the example, and
    others with new values, strides and shapes. Two modules get the same parameters and buffers,
    and both are left as they were. Of a kernel's `declare`, this reads `dtypes`, `gradients`,
    `precision` and `overwrites`.

    Args:
        args: The example's arguments, or a function that returns them. If some arrays require
            gradients, only theirs are judged, and those of the parameters.
        kwargs: Its keyword arguments.
        framework: Whose arrays the kernel takes: a name, or an adapter.
        dtypes: By default the example's own.
        gradients: False for a kernel that has only a forward pass. By default True.
        level: "quick", "standard" or "full", which adds NaN and infinity.
        seed: Changes the data of every case.
        precision: "strict", the default, lets the kernel round wherever the reference does.
            "fused" lets it round only outputs and the operands of products. "relaxed" allows
            TF32, or 16-bit inputs' dtype at every step. "float16" and "bfloat16" allow that
            dtype at every step.
        keep: What stays as in the example: "values", "shapes", "strides", an array by its
            parameter's name, or one axis, as in "x:1".
        ranges: By an input's name, the lowest and highest values that it may take.
        overwrites: The inputs that the kernel may destroy, and "cotangent".
        repeatable: False if its results' last bits may vary, as with atomic sums.
        device: By default the example's.
        max_elements: The most that the reference may hold at once. Each takes about 100 bytes.
        cases: Ids of cases to run, in place of the level's.
        search: Seconds in which to look for failing inputs beyond the cases. It shrinks every
            failure, and finds the size at which it begins.
        found: A file that keeps the ids of what a search finds. Those in it are run first.

    Raises:
        ValueError: If the reference is random or too large, or computes outside PyTorch.
    """
    for name, function in (("reference", reference), ("kernel", kernel)):
        if not callable(function) or isinstance(function, type):
            raise TypeError(f"{name} must be a function or a module's instance, got {function!r}.")
    options = Options(
        dtypes=[str(dtype).removeprefix("torch.") for dtype in _listed(dtypes)],
        gradients=gradients,
        level=level,
        seed=seed,
        precision=precision or "strict",
        is_precision_given=precision is not None,
        keep=_listed(keep),
        ranges=ranges or {},
        overwrites=_listed(overwrites),
        repeatable=repeatable,
        device=device,
        max_elements=max_elements,
        cases=_listed(cases),
        search=search or 0,
        found=None if found is None else Path(found),
    )
    adapter = framework if isinstance(framework, Framework) else registry.framework(framework)
    try:
        example = example_of(reference, args, kwargs or {}, options)
        place = kernel_device(adapter, options.device, example.reference.callee.device)
        callee = Callee(kernel, adapter, place, options.under(declaration_of(kernel)).is_strict)
        run = Run(example, callee, options, name_of(reference), FROM_PYTHON)
        run.judge_all()
    except Unrecordable as error:
        if error.kind != "large":
            raise
        remedy = "Use a smaller example (the command has --set for that), or raise max_elements."
        raise Unrecordable(f"{error} {remedy}", "large") from None
    return Report(
        run.results,
        causes=run.causes,
        replay=lambda result: f'the same call of check_against, with cases=["{result.case}"]',
        settings=options.under(declaration_of(kernel)).settings,
        untested=run.untested,
        notes=run.notes,
        devices={} if place == "cpu" else {place: adapter.device_name(place)},
    )


def recording_framework() -> Framework:
    return registry.framework("torch")


def example_of(
    reference: Callable[..., Any],
    args: Sequence[Any] | Callable[[], Sequence[Any]],
    kwargs: Mapping[str, Any],
    options: Options,
) -> Example:
    framework = recording_framework()
    given: Any = built(args, options) if callable(args) else args
    if not isinstance(given, tuple | list):
        raise TypeError(
            f"args must be a tuple of arguments, or a function that returns one, got a "
            f"{type(given).__name__}. For one argument, write (x,)."
        )
    return Example(reference, given, kwargs, framework, options)


def built(build: Callable[[], Any], options: Options) -> Any:
    """Call it with the generator seeded, and stop it before it allocates too much."""
    framework, made = recording_framework(), []
    with framework.seeded(options.seed):
        framework.recorder().measure(lambda: made.append(build()), {}, options.max_elements)
    return made[0]


def kernel_device(framework: Framework, asked: str | None, of_reference: str) -> str:
    for device in filter(None, (asked, of_reference)):
        if device.partition(":")[0] in framework.devices():
            return device
        if device == asked != of_reference:
            have = ", ".join(framework.devices())
            raise ValueError(f"{framework.name} has no device {asked!r} here. It has: {have}.")
    return "cpu"


def _listed(given: Any) -> list[Any]:
    return (
        [] if given is None else list(given) if isinstance(given, tuple | list | set) else [given]
    )
