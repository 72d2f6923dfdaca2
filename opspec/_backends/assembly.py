"""The kernels of a framework's main backend."""

from collections.abc import Iterable
from dataclasses import replace

from opspec._backends.bridge import bridged_kernels
from opspec._backends.composition import compose_mha
from opspec._backends.fallback import fallback_kernels
from opspec._kernels.kernel import Kernel, Objection


def framework_kernels(
    framework: str, native: Iterable[Kernel], *, defers: Objection | None = None
) -> list[Kernel]:
    """The bridged SIMD kernels, the `native` ones, an `mha` for each attention, and the references.

    Args:
        native: The framework's own kernels. Its first `linear` runs the projections of `mha`.
        defers: Says when a bridged kernel would be slower than the others.
    """
    bridged = [replace(k, defers=defers) for k in bridged_kernels(framework) if k.op != "mha"]
    tuned, references = [*bridged, *native], fallback_kernels(framework)
    linear = next(kernel for kernel in (*tuned, *references) if kernel.op == "linear")
    mha = [compose_mha(kernel, linear) for kernel in tuned if kernel.op == "attention"]
    return [*tuned, *mha, *references]
