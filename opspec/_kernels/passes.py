"""A kernel's forward and backward passes, and how they join a framework's autograd."""

from collections.abc import Mapping, Sequence
from typing import Any

from opspec._adapters.framework import Arrays, Framework
from opspec._adapters.operands import unwrapped
from opspec._base.call import ArrayInfo, Call
from opspec._base.trees import Arguments, Array, arrays_of, map_arrays, with_arrays
from opspec._contracts.contract import Contract, name_results, pack_results
from opspec._contracts.dropout import with_seed
from opspec._contracts.reference import Reference
from opspec._kernels.binding import Binding
from opspec._kernels.kernel import Kernel

_PLACEHOLDER = ArrayInfo((), "")  # Marks the place of an array in a tree.


class KernelPasses:
    """A kernel's `function` and `backward`, callable with its contract's arguments."""

    def __init__(
        self, kernel: Kernel, contract: Contract, framework: Framework, backend: str
    ) -> None:
        self.kernel = kernel
        self.contract = contract
        self.framework = framework
        self.backend = backend
        self.label = f"{backend}/{kernel.name}"
        self.forward = Binding(contract, kernel.function)
        self.backward = None
        if kernel.backward is not None:
            self.backward = Binding(
                contract, kernel.backward, leading=2, extras=("needs",), knows=self.forward.takes
            )
        self.joins_autograd = self.backward is not None and framework.provides("custom_gradient")
        self.is_bridged = hasattr(kernel.backward or kernel.function, "is_bridged")
        """A bridged kernel checks its own saved arrays, and has the reference's dropout mask."""

    def for_backward(self, arguments: Arguments) -> Arguments:
        """The arguments for a forward pass that the kernel's own `backward` will follow."""
        saves = {name: on for name, on in self.contract.saves.items() if name in self.forward.takes}
        return {**with_seed(self.contract, self.framework, arguments), **saves}

    def gradients(
        self, cotangent: Any, result: Any, arguments: Arguments, needs: Sequence[str]
    ) -> Mapping[str, Array]:
        """Run the kernel's own `backward`, on the arguments that `for_backward` gave."""
        assert self.backward is not None
        result = result if self.kernel.reads_result else None
        gradients = self.backward({**arguments, "needs": tuple(needs)}, cotangent, result)
        if not isinstance(gradients, dict) or not all(path in gradients for path in needs):
            got = list(gradients) if isinstance(gradients, dict) else type(gradients).__name__
            raise TypeError(
                f"The backward of {self.label} must return a dict with the keys {list(needs)}, "
                f"got {got}."
            )
        return gradients

    def run_with_gradient(self, arguments: Arguments, call: Call) -> Any:
        """Run the kernel so that autograd calls its `backward`."""
        contract, framework, saving = self.contract, self.framework, self.for_backward(arguments)
        arrays = tuple(
            array if contract.has_gradient(path) else framework.stop_gradient(array)
            for path, array in arrays_of(saving).items()
        )
        node, keeps_outputs = AutogradNode(self, saving, call), self.kernel.reads_result
        outputs = framework.custom_gradient(node.forward, node.backward, arrays, keeps_outputs)
        results = node.named(outputs)
        return pack_results({name: results[name] for name in contract.results(call)})


def changed_since_forward(op: str, problem: str) -> RuntimeError:
    return RuntimeError(
        f"{op}: an array has been given another shape or dtype since the forward pass. {problem} "
        "Change it after the backward pass, or pass a clone."
    )


class AutogradNode:
    """Both passes of one call, as functions of flat tuples of arrays.

    It holds no array: the framework decides what stays in memory until the backward pass.
    """

    def __init__(self, passes: KernelPasses, saving: Arguments, call: Call) -> None:
        self.passes, self.call = passes, call
        self.paths = tuple(arrays_of(saving))
        self.template = map_arrays(lambda path, _: _PLACEHOLDER, saving)
        saves = {name: saving[name] for name in passes.contract.saves}
        self.results = passes.contract.results(Call(call.op, {**call.arguments, **saves}))
        self.result_paths = tuple(arrays_of(self.results))

    def _arguments(self, arrays: Arrays) -> Arguments:
        return with_arrays(self.template, dict(zip(self.paths, arrays, strict=True)))

    def named(self, outputs: Arrays) -> Arguments:
        return with_arrays(self.results, dict(zip(self.result_paths, outputs, strict=True)))

    def forward(self, arrays: Arrays) -> Arrays:
        returned = self.passes.forward(self._arguments(arrays))
        return tuple(arrays_of(name_results(tuple(self.results), returned)).values())

    def backward(
        self,
        arrays: Arrays,
        outputs: Arrays,
        cotangents: Arrays,
        wanted: Sequence[bool],
        differentiable: bool,
    ) -> Arrays:
        passes, framework = self.passes, self.passes.framework
        takes_reference = differentiable or self._cannot_read(cotangents)
        checks_itself = passes.is_bridged and not takes_reference
        if not checks_itself and not framework.in_graph():
            self._check_unchanged(arrays)
        if cotangents[0] is None:  # A kernel gets `None` only for a result after the first.
            xp, first = framework.namespace(), arrays_of(self.results)[self.result_paths[0]]
            device = framework.describe(arrays[0]).device
            zeros = xp.zeros(unwrapped(first.shape), dtype=getattr(xp, first.dtype), device=device)
            cotangents = (zeros, *cotangents[1:])
        cotangent = pack_results(self.named(cotangents))
        result = pack_results(self.named(outputs)) if passes.kernel.reads_result else None
        asked = [path for index, path in enumerate(self.paths) if wanted[index]]
        needs = [path for path in asked if passes.contract.has_gradient(path)]
        run = self._reference_gradients if takes_reference else passes.gradients
        with framework.plain_arithmetic(self.call.device):
            gradients = run(cotangent, result, self._arguments(arrays), needs)
        return tuple(gradients[path] if path in needs else None for path in self.paths)

    def _cannot_read(self, cotangents: Arrays) -> bool:
        """A bridged kernel reads memory, which a batch of cotangents does not have."""
        framework = self.passes.framework
        if not self.passes.is_bridged or framework.in_graph():
            return False
        return any(c is not None and not framework.describe(c).is_plain for c in cotangents)

    def _check_unchanged(self, arrays: Arrays) -> None:
        """Autograd notices a write to a saved array, but not an assignment to its `.data`."""
        for path, array in zip(self.paths, arrays, strict=True):
            was, now = self.call.arrays.get(path), self.passes.framework.describe(array)
            if was is not None and (was.shape, was.dtype) != (now.shape, now.dtype):
                problem = f"{path} was {was.dtype} {was.shape}, and is {now.dtype} {now.shape}."
                raise changed_since_forward(self.call.op, problem)

    def _reference_gradients(
        self, cotangent: Any, result: Any, arguments: Arguments, needs: Sequence[str]
    ) -> Mapping[str, Array]:
        """The gradients in the framework's own operations, which it can differentiate again."""
        passes = self.passes
        if passes.contract.is_random(arguments) and not passes.is_bridged:
            raise NotImplementedError(
                f"{self.call.op}: the gradient of {passes.label} cannot be differentiated "
                "again with dropout, because only that kernel knows which elements it dropped. "
                "Turn dropout off, or choose another backend."
            )
        reference = Reference(passes.contract, passes.framework)
        return reference.backward(cotangent, result, needs=needs, **arguments)
