"""Functions that launch Triton kernels, as opspec's kernels."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from opspec import ArrayInfo, Call, Kernel
from opspec_torch.crossover import defers_custom_op
from opspec_torch.cuda import is_hopper, needs_capability
from opspec_torch.custom_ops import Results, as_custom_op
from opspec_torch.triton.casts import INTERPRETED


def info_of(tensor: Tensor, shape: Sequence[int] | None = None) -> ArrayInfo:
    dtype = str(tensor.dtype).removeprefix("torch.")
    return ArrayInfo(tuple(tensor.shape if shape is None else shape), dtype)


def new_like(tensor: Tensor, wanted: bool = True) -> Any:
    """A contiguous result, or `None` if it is not wanted."""
    return tensor.new_empty(tensor.shape) if wanted else None


def _like_input(arguments: dict[str, Any]) -> list[ArrayInfo]:
    return [info_of(next(iter(arguments.values())))]


def _declines(call: Call) -> str | None:
    for path, info in call.arrays.items():
        if not info.is_plain:
            return f"it reads memory, and {path} is not a plain tensor"
    return needs_capability(call, 80)


def triton_kernel(
    op: str,
    forward: Callable[..., Any],
    backward: Callable[..., dict[str, Tensor]] | None = None,
    results: Results = _like_input,
) -> Kernel:
    """Each direction becomes a custom operator, so that `torch.compile` can call it.

    `forward` names its parameters as the contract does. `backward` takes them by those names,
    with `cotangent`, `result` and `needs`.
    """
    names = tuple(inspect.signature(forward).parameters)

    def launch_forward(arguments: dict[str, Any]) -> tuple[Tensor, ...]:
        outputs = forward(**arguments)
        return outputs if isinstance(outputs, tuple) else (outputs,)

    run_forward = as_custom_op(f"triton_{op}", launch_forward, results)

    def function(*arrays: Any, **options: Any) -> Any:
        with torch.no_grad():  # A non-differentiable argument may still require grad.
            outputs = run_forward(dict(zip(names, arrays, strict=False)) | options)
        return outputs[0] if len(outputs) == 1 else outputs

    function.__signature__ = inspect.signature(forward)  # type: ignore[attr-defined]
    return Kernel(
        op,
        function,
        framework="torch",
        devices=["cpu", "cuda"] if INTERPRETED else ["cuda"],
        dtypes=["float32", "bfloat16", "float16"],
        priority=20,
        declines=_declines,
        backward=None if backward is None else _as_operator(op, backward, names),
        reads_result=op == "softmax",
        defers=defers_custom_op,
        name="triton",
        has_run_on=is_hopper,
    )


def _as_operator(
    op: str, backward: Callable[..., dict[str, Tensor]], names: tuple[str, ...]
) -> Callable[..., dict[str, Tensor]]:
    def launch(arguments: dict[str, Any]) -> tuple[Tensor, ...]:
        found = backward(**arguments)
        return tuple(found[path] for path in arguments["needs"])

    def results(arguments: dict[str, Any]) -> list[ArrayInfo]:
        return [info_of(arguments[path]) for path in arguments["needs"]]

    run = as_custom_op(f"triton_{op}_backward", launch, results)

    def gradients(cotangent: Tensor, result: Tensor, *arrays: Any, **options: Any) -> Any:
        named = dict(zip(names, arrays, strict=False))
        found = run({"cotangent": cotangent, "result": result, **named, **options})
        return {path: found[index] for index, path in enumerate(options["needs"])}

    return gradients
