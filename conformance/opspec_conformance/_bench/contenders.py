"""A kernel and its peers, each as a function that takes one step of a workload."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from types import SimpleNamespace
from typing import Any

import numpy as np

from opspec import Backend, Call, Framework
from opspec._adapters.framework import Arrays
from opspec._backends.fallback import FALLBACK
from opspec._base.tracer_marks import unconverted
from opspec._base.trees import Array, arrays_of, map_arrays, root, with_arrays
from opspec._contracts.contract import name_results
from opspec._dispatch import registry
from opspec._dispatch.arguments import resolved
from opspec._kernels.bound import BoundKernel
from opspec_conformance._bench.workloads import Data, Workload
from opspec_conformance._judge.step import with_autograd, with_own_backward
from opspec_conformance._oracles.inputs import Inputs, numpy_call


def inputs_of(workload: Workload, dtype: str, gradients: bool) -> Inputs:
    contract, data = registry.contract(workload.op), Data(dtype)
    arguments = contract.bind((), workload.build(SimpleNamespace(**workload.sizes), data))
    arguments = map_arrays(lambda _, array: array, arguments)  # Lists become tuples.
    call = numpy_call(contract, arguments)
    contract.validate(call)
    needs = tuple(filter(contract.has_gradient, call.arrays)) if gradients else ()
    results = arrays_of(contract.results(call)) if needs else {}
    cotangents = {name: data.normal(*r.shape, dtype=r.dtype) for name, r in results.items()}
    return Inputs(contract, arguments, needs, cotangents)


class Problem:
    """A workload's inputs on a device."""

    def __init__(self, inputs: Inputs, framework: Framework, device: str) -> None:
        self.inputs, self.framework, self.device = inputs, framework, device
        self.arguments = map_arrays(self._moved, inputs.arguments)
        self.cotangents = {name: self._moved(name, dy) for name, dy in inputs.cotangents.items()}

    def _moved(self, path: str, values: Any) -> Array:
        is_updated = self.inputs.contract.in_place and root(path) in self.inputs.results
        array = self.framework.from_numpy(_aligned_copy(values))
        array = self.framework.to_device(array, self.device)
        return self.framework.variable(array) if is_updated else array

    def call(self) -> Call:
        """As a kernel sees it during a step."""

        def describe(path: str, array: Array) -> Any:
            return replace(self.framework.describe(array), needs_gradient=path in self.inputs.needs)

        return Call(self.inputs.contract.name, map_arrays(describe, self.arguments))

    def through(self, function: Callable[..., Any], compiled: bool = False) -> "Step":
        """A step of `function`, which takes the operator's arguments by name."""
        inputs, names = self.inputs, tuple(self.inputs.results)
        template, paths = inputs.call.arguments, tuple(inputs.call.arrays)

        @unconverted
        def forward(*arrays: Array) -> Arrays:
            returned = function(**with_arrays(template, dict(zip(paths, arrays, strict=True))))
            return (
                () if returned is None else tuple(arrays_of(name_results(names, returned)).values())
            )

        run = self.framework.compile(forward) if compiled else forward
        arrays, results = arrays_of(self.arguments), list(arrays_of(inputs.results))

        def with_gradients() -> Mapping[str, Array]:
            return with_autograd(
                self.framework, lambda x: run(*x.values()), arrays, self.cotangents, inputs.needs
            )

        def directly() -> Any:
            return function(**self.arguments)

        if inputs.needs:
            return Step(self, with_gradients, lambda outputs: outputs)
        if compiled:
            return Step(
                self, lambda: run(*arrays.values()), lambda y: dict(zip(results, y, strict=False))
            )
        return Step(
            self, directly, lambda y: {} if y is None else arrays_of(name_results(names, y))
        )

    def on_kernel(self, kernel: BoundKernel, compiled: bool = False) -> "Step":
        if self.inputs.needs and not self.framework.provides("vjp"):
            given = kernel, self.arguments, self.cotangents, self.inputs.needs
            return Step(self, lambda: with_own_backward(*given), lambda outputs: outputs)
        contract, call = kernel.contract, self.call()
        run = kernel.runner(call)

        def function(**arguments: Any) -> Any:
            return run(resolved(contract, self.framework, arguments, call))

        return self.through(function, compiled)


class Step:
    def __init__(
        self, problem: Problem, run: Callable[[], Any], name: Callable[[Any], Mapping[str, Array]]
    ) -> None:
        self.problem, self.run, self._name = problem, run, name

    def __call__(self, repeats: int = 1) -> None:
        for _ in range(repeats):
            self.run()
        self.problem.framework.synchronize(self.problem.device)

    def outputs(self) -> dict[str, Any]:
        """The results and the gradients of one step, as NumPy arrays."""
        problem = self.problem
        found = {**arrays_of(problem.arguments), **self._name(self.run())}
        return {name: problem.framework.to_numpy(found[name]) for name in problem.inputs.outputs}


def is_stock(backend: Backend) -> bool:
    """Whether it holds a framework's own operators."""
    return backend.name == f"{backend.framework}-stock"


def peers_of(ours: BoundKernel, call: Call) -> list[BoundKernel]:
    """The framework's own kernels for `call`, or else the reference in its operations."""
    serving = [b for b in registry.backends().values() if b.framework == ours.kernel.framework]

    def able(backends: Iterable[Backend]) -> list[BoundKernel]:
        return [
            kernel
            for backend in backends
            for kernel in registry.kernels(backend.name)
            if kernel.kernel.op == call.op and kernel is not ours
            if not (kernel.declines(call) or kernel.defers(call))
        ]

    stock = able(filter(is_stock, serving))
    return stock or [kernel for kernel in able(serving) if kernel.kernel.name == FALLBACK][:1]


def _aligned_copy(values: Any) -> Any:
    """As a framework would allocate it. A transposed view stays one."""
    memory = np.empty(values.nbytes + 64, np.uint8)
    copy = np.ndarray(values.shape, values.dtype, memory, -memory.ctypes.data % 64, values.strides)
    copy[...] = values
    return copy
