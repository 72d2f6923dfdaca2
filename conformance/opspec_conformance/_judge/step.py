"""One forward and backward pass, for the judge and for the benchmarks."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from opspec._adapters.framework import Arrays, Framework
from opspec._adapters.symbolic_sizes import describe
from opspec._base.trees import Arguments, Array
from opspec._contracts.contract import name_results, pack_results
from opspec._kernels.bound import BoundKernel
from opspec_conformance._oracles.inputs import gradient_name


def with_own_backward(
    kernel: BoundKernel,
    arguments: Arguments,
    cotangents: Mapping[str, Array],
    needs: Sequence[str],
    after_forward: Callable[[list[str], Any], dict[str, Array]] = name_results,
    earlier: Mapping[str, Array] | None = None,
) -> dict[str, Array]:
    """The results, as `after_forward` names them, and the gradients from `kernel.backward`.

    With `earlier`, a backward pass on those cotangents comes first.
    """
    contract, arguments = kernel.contract, kernel.for_backward(arguments)
    names = list(contract.results(describe(contract.name, kernel.framework, arguments)))
    returned = kernel.forward(arguments)
    results = after_forward(names, returned)
    for given in [cotangents] if earlier is None else [earlier, cotangents]:
        cotangent = pack_results({name: given.get(name) for name in names})
        gradients = kernel.gradients(cotangent, returned, arguments, needs)
    return results | {gradient_name(path): gradients[path] for path in needs}


def with_autograd(
    framework: Framework,
    forward: Callable[[dict[str, Array]], Arrays],
    arrays: dict[str, Array],
    cotangents: Mapping[str, Array | None],
    needs: Sequence[str],
    earlier: Mapping[str, Array] | None = None,
) -> dict[str, Array]:
    """The results of `forward(arrays)`, which `cotangents` names, and the gradients at `needs`."""

    def of_needed(*needed: Array) -> Arrays:
        return forward(arrays | dict(zip(needs, needed, strict=True)))

    needed = tuple(arrays[path] for path in needs)
    if earlier is not None and framework.provides("pullback"):
        results, pull = framework.pullback(of_needed, needed)
        pull(tuple(map(earlier.get, cotangents)))
        gradients = pull(tuple(cotangents.values()))
    else:
        results, gradients = framework.vjp(of_needed, needed, tuple(cotangents.values()))
    names = (*cotangents, *map(gradient_name, needs))
    return dict(zip(names, (*results, *gradients), strict=True))
