"""The bridge: kernels that take NumPy arrays, run on a framework's own memory."""

import inspect
import threading
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from opspec._adapters.framework import Arrays, Framework
from opspec._adapters.symbolic_sizes import describe
from opspec._base.call import ArrayInfo, Call
from opspec._base.trees import Arguments, Array, arrays_of, map_arrays
from opspec._contracts.contract import name_results, pack_outputs
from opspec._contracts.dropout import signed, with_seed
from opspec._dispatch import registry
from opspec._kernels.bound import BoundKernel
from opspec._kernels.direct import direct_of
from opspec._kernels.kernel import Kernel
from opspec._kernels.passes import changed_since_forward

_local = threading.local()


def thread_limit() -> int | None:
    """How many threads the framework behind this call allows, or `None` for a NumPy caller."""
    return getattr(_local, "limit", None)


def bridge_backend(backend: str, framework: str) -> list[Kernel]:
    """The kernels of `backend` that can be bridged to `framework`, if it is installed."""
    if backend not in registry.backends():
        return []
    adapter = registry.framework(framework)
    return [
        bridge(source, adapter)
        for source in registry.kernels(backend)
        if source.backward is not None or source.contract.gradient is None
        if adapter.provides("mark_written") or not source.contract.in_place
    ]


def bridge(source: BoundKernel, framework: Framework) -> Kernel:
    """`source`, which takes NumPy arrays, as a kernel that takes those of `framework`."""
    contract, on_views = source.contract, _OnViews(source, framework)
    name = f"{source.kernel.name}_{contract.name}"
    run_forward = framework.opaque(name, on_views.forward, on_views.result_infos)
    run_backward = framework.opaque(f"{name}_backward", on_views.backward, on_views.gradient_infos)
    runs_in_graphs = framework.provides("opaque") and not contract.in_place

    def bind(args: Sequence[Any], kwargs: Arguments) -> Arguments:
        arguments = contract.bind(args, kwargs)
        if contract.seed:  # An integer in a graph must fit int64.
            arguments[contract.seed] = signed(arguments[contract.seed])
        return arguments

    def forward(*args: Any, **kwargs: Any) -> Any:
        arguments = with_seed(contract, framework, bind(args, kwargs))
        if contract.in_place:
            return on_views.update(arguments)
        outputs = run_forward(arguments)
        if len(outputs) == 1:
            return outputs[0]
        results = contract.results(describe(contract.name, framework, arguments))
        return pack_outputs(results, outputs)

    def declines(call: Call) -> str | None:
        if not runs_in_graphs and framework.in_graph():
            return "it reads memory, which a graph's arrays do not have"
        for path, info in call.arrays.items():
            if not info.is_plain:
                return f"it reads memory, and {path} is not a plain array"
            if info.device != "cpu" and path != contract.seed:
                return f"{path} is on {info.device}"
        return source.kernel.declines(call) if source.kernel.declines else None

    def backward(
        cotangent: Any, result: Any, *args: Any, needs: tuple[str, ...], **kwargs: Any
    ) -> dict[str, Array]:
        extras = {"cotangent": cotangent, "result": result, "needs": needs}
        gradients = run_backward({**bind(args, kwargs), **extras})
        return {path: gradients[index] for index, path in enumerate(needs)}

    vars(forward).update(is_bridged=True, direct=direct_of(source.kernel.function))
    vars(backward).update(is_bridged=True, direct=direct_of(source.kernel.backward))
    # The bridged kernel takes the options that the source takes, and no others.
    forward.__signature__ = inspect.signature(source.kernel.function)  # type: ignore[attr-defined]
    return replace(
        source.kernel,
        function=forward,
        backward=None if source.backward is None else backward,
        framework=framework.name,
        declines=declines,
        devices=("cpu",),
    )


class _OnViews:
    """The bodies of a bridged kernel's opaque operations, which run it on NumPy views.

    A tracer cannot look inside them, so `result_infos` and `gradient_infos` predict their outputs.
    """

    def __init__(self, source: BoundKernel, framework: Framework) -> None:
        self.source, self.contract, self.framework = source, source.contract, framework

    def forward(self, arguments: Arguments) -> Arrays:
        forward = self.source.forward
        return self._run(lambda views: arrays_of({"results": forward(views)}).values(), arguments)

    def update(self, arguments: Arguments) -> None:
        self._run(lambda views: self.source.forward(views) or (), arguments)
        updated = self.contract.results(Call(self.contract.name, arguments))
        self.framework.mark_written(list(arrays_of(updated).values()))

    def result_infos(self, arguments: Arguments) -> Sequence[ArrayInfo]:
        call = describe(self.contract.name, self.framework, arguments)
        return tuple(arrays_of(self.contract.results(call)).values())

    def backward(self, arguments: Arguments) -> Arrays:
        def run(views: Arguments) -> Iterable[NDArray[Any]]:
            cotangent, result, needs = (views.pop(key) for key in ("cotangent", "result", "needs"))
            self._check_saved(views, cotangent, result)
            gradients = self.source.gradients(cotangent, result, views, needs)
            return [gradients[path] for path in needs]

        return self._run(run, arguments)

    def _check_saved(self, views: Arguments, cotangent: Any, result: Any) -> None:
        """Kernels index raw memory, and a saved array's `.data` may have been reassigned."""
        call = describe(self.contract.name, self.source.framework, views)
        try:
            self.contract.validate(call)
        except (TypeError, ValueError) as error:
            raise changed_since_forward(call.op, str(error)) from None
        expected = self.contract.results(call)
        infos = arrays_of(expected)
        for saved in (cotangent, result) if result is not None else (cotangent,):
            for path, array in arrays_of(name_results(list(expected), saved)).items():
                was, now = self.source.framework.describe(array), infos[path]
                if (was.shape, was.dtype) != (now.shape, now.dtype):
                    problem = f"{path} was {was.dtype} {was.shape}, not {now.dtype} {now.shape}."
                    raise changed_since_forward(call.op, problem)

    def gradient_infos(self, arguments: Arguments) -> Sequence[ArrayInfo]:
        arrays = arrays_of(arguments)
        return [self.framework.describe(arrays[path]) for path in arguments["needs"]]

    def _run(
        self, run: Callable[[Arguments], Iterable[NDArray[Any]]], arguments: Arguments
    ) -> Arrays:
        framework = self.framework
        views = map_arrays(lambda _, array: framework.to_numpy(array), arguments)
        taken = list(arrays_of(views).values()) if self.contract.gradient else []
        outer_limit, _local.limit = thread_limit(), framework.thread_count()
        try:
            results = run(views)
        finally:
            _local.limit = outer_limit
        adopted = []
        for result in results:
            # One array may be two gradients, and the framework may later add to either in place.
            if any(np.may_share_memory(result, other) for other in taken):
                result = result.copy()
            if taken:
                taken.append(result)
            adopted.append(framework.from_numpy(result))
        return tuple(adopted)
