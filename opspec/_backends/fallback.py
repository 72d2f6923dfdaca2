"""References as kernels, for the calls that no other kernel takes."""

from opspec._adapters.array_api import has_function
from opspec._backends import ragged
from opspec._backends.loops import without_unrolling
from opspec._base.formats import FORMATS
from opspec._contracts.primitives import SUBSET
from opspec._contracts.reference import Reference
from opspec._dispatch import registry
from opspec._kernels.kernel import Kernel

FALLBACK = "reference"
"""The name of every fallback kernel."""
_PRIORITY = -1000


def is_fallback(kernel: Kernel) -> bool:
    """A user's own function may have the name too."""
    return (kernel.name, kernel.priority) == (FALLBACK, _PRIORITY)


def fallback_kernels(framework: str) -> list[Kernel]:
    """Every contract's reference as a kernel of the lowest priority on `framework`'s arrays.

    Built-in operators from after the first release are left out, unless the adapter's namespace has
    every function that references may now use.
    """
    adapter, contracts = registry.framework(framework), list(registry.contracts().values())
    xp = adapter.namespace()
    if not all(has_function(xp, name) for name in SUBSET):
        contracts = [each for each in contracts if not registry.is_later_operator(each.name)]
    return [as_kernel(Reference(contract, adapter)) for contract in contracts]


def as_kernel(reference: Reference) -> Kernel:
    contract, framework = reference.contract, reference.framework
    uses_autograd = contract.autograd and framework.provides("vjp")
    kernel = Kernel(
        contract.name,
        reference.forward,
        framework=framework.name,
        devices=None,
        dtypes=tuple(FORMATS),
        priority=_PRIORITY,
        backward=reference.backward if contract.gradient and not uses_autograd else None,
        reads_result=False,
        name=FALLBACK,
        has_run_on=lambda device: device == "cpu",
    )
    if contract.reference.__module__ in ragged.QUERIES:
        return ragged.with_little_padding(kernel, reference)
    return without_unrolling(kernel, reference) if contract.loops else kernel
