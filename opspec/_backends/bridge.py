"""The `cpu` backend's NumPy kernels, run on a framework's own memory."""

import inspect
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from opspec._adapters.framework import Arrays, Framework
from opspec._adapters.symbolic_sizes import describe
from opspec._backends.threads import limit_threads
from opspec._base.call import ArrayInfo, Call
from opspec._base.trees import Arguments, Array, arrays_of, map_arrays
from opspec._contracts.contract import name_results, pack_outputs
from opspec._contracts.dropout import signed, with_seed
from opspec._dispatch import registry
from opspec._kernels.bound import BoundKernel, changed_since_forward, shares_reference_bits
from opspec._kernels.kernel import Kernel

_SOURCE = "cpu"


def bridged_kernels(framework: str) -> list[Kernel]:
    """The `cpu` backend's kernels, on `framework`'s CPU arrays; none if that backend is missing.

    They keep their names, priorities and rules. Nothing is copied, provided that the adapter's
    `to_numpy` and `from_numpy` share memory. Gradients need its `custom_gradient`, and
    operators that work in place its `mark_written`.
    """
    if _SOURCE not in registry.backends():
        return []
    adapter = registry.framework(framework)
    return [
        bridge(source, adapter)
        for source in registry.kernels(_SOURCE)
        if source.backward is not None or source.contract.gradient is None
        if adapter.provides("mark_written") or not source.contract.in_place
    ]


def bridge(source: BoundKernel, framework: Framework) -> Kernel:
    """`source`, which takes NumPy arrays, as a kernel that takes those of `framework`."""
    contract, host = source.contract, _Host(source, framework)
    name = f"{source.kernel.name}_{contract.name}"
    run_forward = framework.opaque(name, host.forward, host.forward_results)
    run_backward = framework.opaque(f"{name}_backward", host.backward, host.backward_results)
    runs_in_graphs = framework.provides("opaque") and not contract.in_place

    def forward(*args: Any, **kwargs: Any) -> Any:
        arguments = _signed_seed(with_seed(contract, framework, contract.bind(args, kwargs)))
        if contract.in_place:
            return host.update(arguments)
        return host.packed(run_forward(arguments), arguments)

    def declines(call: Call) -> str | None:
        if not runs_in_graphs and framework.in_graph():
            return "it reads memory, which a graph's arrays do not have"
        for path, info in call.arrays.items():
            if not info.is_plain:
                return f"it reads memory, and {path} is not a plain array"
            if info.device != "cpu" and path != "seed":
                return f"{path} is on {info.device}"
        return source.kernel.declines(call) if source.kernel.declines else None

    @shares_reference_bits
    def backward(
        cotangent: Any, result: Any, *args: Any, needs: tuple[str, ...], **kwargs: Any
    ) -> dict[str, Array]:
        arguments = _signed_seed(contract.bind(args, kwargs))
        extras = {"cotangent": cotangent, "result": result, "needs": needs}
        gradients = run_backward({**arguments, **extras})
        return {path: gradients[index] for index, path in enumerate(needs)}

    # It takes the options that the source takes, and no others.
    forward.__signature__ = inspect.signature(source.kernel.function)  # type: ignore[attr-defined]
    return replace(
        source.kernel,
        function=forward,
        backward=None if source.backward is None else backward,
        framework=framework.name,
        declines=declines,
        devices=("cpu",),
    )


def _signed_seed(arguments: Arguments) -> Arguments:
    """An integer in a graph must fit int64."""
    return {**arguments, "seed": signed(arguments["seed"])} if "seed" in arguments else arguments


class _Host:
    """What happens out of the framework's sight, and what it is told to expect from that."""

    def __init__(self, source: BoundKernel, framework: Framework) -> None:
        self.source = source
        self.contract = source.contract
        self.framework = framework

    def forward(self, arguments: Arguments) -> Arrays:
        def run(views: Arguments) -> Iterable[NDArray[Any]]:
            return arrays_of({"results": self.source.forward(views)}).values()

        return self._on_views(run, arguments)

    def packed(self, outputs: Arrays, arguments: Arguments) -> Any:
        """What `forward` gave, in the form that the operator returns."""
        if len(outputs) == 1:
            return outputs[0]
        results = self.contract.results(describe(self.contract.name, self.framework, arguments))
        return pack_outputs(results, outputs)

    def update(self, arguments: Arguments) -> None:
        self._on_views(lambda views: self.source.forward(views) or (), arguments)
        updated = self.contract.results(Call(self.contract.name, arguments))
        self.framework.mark_written(list(arrays_of(updated).values()))

    def forward_results(self, arguments: Arguments) -> Sequence[ArrayInfo]:
        call = describe(self.contract.name, self.framework, arguments)
        return tuple(arrays_of(self.contract.results(call)).values())

    def backward(self, arguments: Arguments) -> Arrays:
        def run(views: Arguments) -> Iterable[NDArray[Any]]:
            cotangent, result, needs = (views.pop(key) for key in ("cotangent", "result", "needs"))
            self._check_saved(views, cotangent, result)
            gradients = self.source.gradients(cotangent, result, views, needs)
            return [gradients[path] for path in needs]

        return self._on_views(run, arguments)

    def _check_saved(self, views: Arguments, cotangent: Any, result: Any) -> None:
        """The kernels index raw memory, and the arrays may have been given other data since."""
        call = describe(self.contract.name, self.source.framework, views)
        try:
            self.contract.validate(call)
        except (TypeError, ValueError) as error:
            raise changed_since_forward(call.op, str(error)) from None
        expected = self.contract.results(call)
        infos = arrays_of(expected)
        for saved in (cotangent, result) if result is not None else (cotangent,):
            for path, array in arrays_of(name_results(list(expected), saved)).items():
                if array.shape != infos[path].shape:
                    problem = f"{path} had shape {array.shape}, and would have {infos[path].shape}."
                    raise changed_since_forward(call.op, problem)

    def backward_results(self, arguments: Arguments) -> Sequence[ArrayInfo]:
        arrays = arrays_of(arguments)
        return [self.framework.describe(arrays[path]) for path in arguments["needs"]]

    def _on_views(
        self, run: Callable[[Arguments], Iterable[NDArray[Any]]], arguments: Arguments
    ) -> Arrays:
        framework = self.framework
        views = map_arrays(lambda _, array: framework.to_numpy(array), arguments)
        taken = list(arrays_of(views).values()) if self.contract.gradient else []
        with limit_threads(framework.thread_count()):
            results = run(views)
        adopted = []
        for result in results:
            # One array may be two gradients, and the framework may later add to either in place.
            if any(np.may_share_memory(result, other) for other in taken):
                result = result.copy()
            if taken:
                taken.append(result)
            adopted.append(framework.from_numpy(result))
        return tuple(adopted)
