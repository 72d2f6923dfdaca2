"""A kernel's own `backward`, joined to its framework's autograd."""

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypeVar

from opspec._call import Call
from opspec._contract import name_results, pack_results
from opspec._dropout import drops
from opspec._framework import Arrays
from opspec._operands import unwrapped
from opspec._trees import Arguments, Array, arrays_of, map_arrays, with_arrays

if TYPE_CHECKING:
    from opspec._bound import BoundKernel

_F = TypeVar("_F", bound=Callable[..., Any])


def shares_reference_bits(backward: _F) -> _F:
    """Mark the `backward` of a kernel whose dropout is that of `opspec._dropout`."""
    backward.shares_reference_bits = True  # type: ignore[attr-defined]
    return backward


def changed_since_forward(op: str, problem: str) -> RuntimeError:
    return RuntimeError(
        f"{op}: an array has been given another shape or dtype since the forward pass. {problem} "
        "Change it after the backward pass, or pass a clone."
    )


def run_with_gradient(bound: "BoundKernel", arguments: Arguments, call: Call) -> Any:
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

    def __init__(self, bound: "BoundKernel", saving: Arguments, call: Call) -> None:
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
        from opspec._fallback import Fallback  # It imports the registry, which imports this.

        bound = self.bound
        if drops(arguments) and not hasattr(bound.kernel.backward, "shares_reference_bits"):
            raise NotImplementedError(
                f"{bound.contract.name}: the gradient of {bound.label} cannot be differentiated "
                "again with dropout, because only that kernel knows which elements it dropped. "
                "Turn dropout off, or choose another backend."
            )
        fallback = Fallback(bound.contract, bound.framework)
        return fallback.backward(cotangent, result, needs=needs, **arguments)


class _Blank:
    """Marks the place of an array in a tree."""

    shape = ()


_BLANK = _Blank()
