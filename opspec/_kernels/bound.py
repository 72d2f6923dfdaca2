"""A kernel joined to its contract and its framework: the form in which it is run."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

from opspec._adapters.framework import Arrays, Framework
from opspec._adapters.operands import SizeUnknown, unwrapped
from opspec._adapters.symbolic_sizes import describe
from opspec._base.call import Call
from opspec._base.signals import uninterrupted
from opspec._base.trees import Arguments, Array, arrays_of, map_arrays, with_arrays
from opspec._contracts.contract import Contract, name_results, pack_results
from opspec._contracts.dropout import with_seed
from opspec._contracts.reference import Reference
from opspec._kernels.binding import Binding
from opspec._kernels.kernel import Kernel, Objection


class BoundKernel:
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
            self.backward = Binding(contract, kernel.backward, leading=2, extras=("needs",))
        self.joins_autograd = self.backward is not None and framework.provides("custom_gradient")

    def declines(self, call: Call) -> str | None:
        """The reason why the kernel cannot run `call`, if there is one."""
        kernel = self.kernel
        if call.dtype not in kernel.dtypes:
            return f"it does not take {call.dtype}"
        if not self.runs_on(call.device):
            return f"it does not run on {call.device}"
        return self.forward.objection(call.arguments) or _ask(kernel.declines, call)

    def defers(self, call: Call) -> str | None:
        """The reason why another kernel should run `call`, if there is one."""
        return _ask(self.kernel.defers, call)

    def runs_on(self, device: str) -> bool:
        return self.kernel.devices is None or device.partition(":")[0] in self.kernel.devices

    def is_unproven(self, device: str) -> bool:
        """Whether the kernel would run on `device`, but never has on such hardware."""
        has_run_on = self.kernel.has_run_on
        return has_run_on is not None and self.runs_on(device) and not has_run_on(device)

    def run(self, arguments: Arguments, call: Call | None = None) -> Any:
        """Run a call that the kernel accepts. Passing its `call` saves describing it again."""
        if self.joins_autograd:
            call = call or describe(self.contract.name, self.framework, arguments)
            if self._is_differentiated(call):
                return run_with_gradient(self, arguments, call)
        if self.contract.in_place:
            return uninterrupted(self.forward, arguments)
        return self.forward(arguments)

    def runner(self, call: Call) -> Callable[[Arguments], Any]:
        """`run` for many calls like `call`, with all that they share worked out now."""
        if self.joins_autograd and self._is_differentiated(call):
            return lambda arguments: run_with_gradient(self, arguments, call)
        run = self.forward.for_calls_like(call.arguments)
        return functools.partial(uninterrupted, run) if self.contract.in_place else run

    def _is_differentiated(self, call: Call) -> bool:
        return any(self.contract.has_gradient(path) for path in call.needs_gradient)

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


def _ask(rule: Objection | None, call: Call) -> str | None:
    try:
        return None if rule is None else rule(call) or None
    except SizeUnknown:
        return "it needs a size that the graph does not know yet"


_F = TypeVar("_F", bound=Callable[..., Any])


def shares_reference_bits(backward: _F) -> _F:
    """Mark the `backward` of a kernel whose dropout is that of `opspec._contracts.dropout`."""
    backward.shares_reference_bits = True  # type: ignore[attr-defined]
    return backward


def changed_since_forward(op: str, problem: str) -> RuntimeError:
    return RuntimeError(
        f"{op}: an array has been given another shape or dtype since the forward pass. {problem} "
        "Change it after the backward pass, or pass a clone."
    )


def run_with_gradient(bound: BoundKernel, arguments: Arguments, call: Call) -> Any:
    """Run the kernel so that autograd calls its `backward`."""
    contract, framework = bound.contract, bound.framework
    saving = bound.for_backward(arguments)
    arrays = tuple(
        array if contract.has_gradient(path) else framework.stop_gradient(array)
        for path, array in arrays_of(saving).items()
    )
    passes = _Passes(bound, saving, call)
    outputs = framework.custom_gradient(
        passes.forward, passes.backward, arrays, bound.kernel.reads_result
    )
    results = passes.results(outputs)
    return pack_results({name: results[name] for name in contract.results(call)})


class _Passes:
    """Both directions of one call, as functions of flat tuples of arrays.

    It holds no array itself: the framework decides what stays in memory until the backward pass.
    """

    def __init__(self, bound: BoundKernel, saving: Arguments, call: Call) -> None:
        self.bound = bound
        self.device, self.infos = call.device, call.arrays
        self.paths = tuple(arrays_of(saving))
        self.blank_arguments = map_arrays(lambda path, _: _BLANK, saving)
        saves = {name: saving[name] for name in bound.contract.saves}
        self.result_infos = bound.contract.results(Call(call.op, {**call.arguments, **saves}))
        self.result_paths = tuple(arrays_of(self.result_infos))

    def arguments(self, arrays: Arrays) -> Arguments:
        return with_arrays(self.blank_arguments, dict(zip(self.paths, arrays, strict=True)))

    def results(self, outputs: Arrays) -> Arguments:
        return with_arrays(self.result_infos, dict(zip(self.result_paths, outputs, strict=True)))

    def forward(self, arrays: Arrays) -> Arrays:
        returned = self.bound.forward(self.arguments(arrays))
        return tuple(arrays_of(name_results(tuple(self.result_infos), returned)).values())

    def backward(
        self,
        arrays: Arrays,
        outputs: Arrays,
        cotangents: Arrays,
        wanted: Sequence[bool],
        differentiable: bool,
    ) -> Arrays:
        bound, framework = self.bound, self.bound.framework
        if not framework.in_graph():
            self._check_unchanged(arrays)
        if cotangents[0] is None:  # Kernels need expect `None` only for the lesser results.
            xp, first = framework.namespace(), arrays_of(self.result_infos)[self.result_paths[0]]
            device = framework.describe(arrays[0]).device
            zeros = xp.zeros(unwrapped(first.shape), dtype=getattr(xp, first.dtype), device=device)
            cotangents = (zeros, *cotangents[1:])
        cotangent = pack_results(self.results(cotangents))
        result = pack_results(self.results(outputs)) if bound.kernel.reads_result else None
        asked = [path for index, path in enumerate(self.paths) if wanted[index]]
        needs = [path for path in asked if bound.contract.has_gradient(path)]
        run = self._reference_gradients if differentiable else bound.gradients
        with framework.plain_arithmetic(self.device):
            gradients = run(cotangent, result, self.arguments(arrays), needs)
        return tuple(gradients[path] if path in needs else None for path in self.paths)

    def _check_unchanged(self, arrays: Arrays) -> None:
        """Autograd notices a write, but not an assignment to `.data`."""
        for path, array in zip(self.paths, arrays, strict=True):
            was, now = self.infos.get(path), self.bound.framework.describe(array)
            if was is not None and (was.shape, was.dtype) != (now.shape, now.dtype):
                problem = f"{path} was {was.dtype} {was.shape}, and is {now.dtype} {now.shape}."
                raise changed_since_forward(self.bound.contract.name, problem)

    def _reference_gradients(
        self, cotangent: Any, result: Any, arguments: Arguments, needs: Sequence[str]
    ) -> Mapping[str, Array]:
        """The gradients in the framework's own operations, which it can differentiate again."""
        bound = self.bound
        is_reproducible = hasattr(bound.kernel.backward, "shares_reference_bits")
        if bound.contract.is_random(arguments) and not is_reproducible:
            raise NotImplementedError(
                f"{bound.contract.name}: the gradient of {bound.label} cannot be differentiated "
                "again with dropout, because only that kernel knows which elements it dropped. "
                "Turn dropout off, or choose another backend."
            )
        reference = Reference(bound.contract, bound.framework)
        return reference.backward(cotangent, result, needs=needs, **arguments)


class _Blank:
    """Marks the place of an array in a tree."""

    shape = ()


_BLANK = _Blank()
