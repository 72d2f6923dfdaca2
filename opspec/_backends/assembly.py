"""The kernels of a framework's main backend."""

from collections.abc import Iterable
from dataclasses import replace

from opspec._backends.composition import compose
from opspec._backends.fallback import fallback_kernels
from opspec._backends.presets import bridged_kernels
from opspec._contracts.contract import Composite
from opspec._dispatch import registry
from opspec._kernels.kernel import DeclineRule, Kernel


def framework_kernels(
    framework: str, native: Iterable[Kernel], *, defers: DeclineRule | None = None
) -> list[Kernel]:
    """The bridged kernels, the `native` ones, composite operators made of both, and the references.

    Args:
        native: The framework's own kernels. A composite operator gets a kernel for each kernel
            of its main part, and runs its other parts on the first of these that each has.
        defers: Says when a bridged kernel would be slower than the others.
    """
    composites = {op: c for op, c in registry.contracts().items() if isinstance(c, Composite)}
    bridged = [k for k in bridged_kernels(framework) if k.op not in composites]
    own, references = list(native), fallback_kernels(framework)
    tuned, composed = [*(_deferring(kernel, defers) for kernel in bridged), *own], []
    for op, composite in composites.items():
        *others, main = composite.parts
        helpers = [next(k for k in (*own, *references) if k.op == part) for part in others]
        composed += [compose(op, *helpers, kernel) for kernel in tuned if kernel.op == main]
    return [*tuned, *composed, *references]


def _deferring(kernel: Kernel, defers: DeclineRule | None) -> Kernel:
    own = kernel.defers
    if own is None or defers is None:
        return replace(kernel, defers=own or defers)
    # The framework's rule comes first, so that in a graph it can answer before any size is tested.
    return replace(kernel, defers=lambda call: defers(call) or own(call))
