"""The two public helpers that name a particular backend or operator."""

from opspec._backends.bridge import bridge_backend
from opspec._backends.composition import compose
from opspec._kernels.kernel import Kernel


def bridged_kernels(framework: str) -> list[Kernel]:
    """The `cpu` backend's kernels, on `framework`'s CPU arrays; none if that backend is missing.

    They keep their names, priorities and rules. Nothing is copied, provided that the adapter's
    `to_numpy` and `from_numpy` share memory. Gradients need its `custom_gradient`, and
    operators that work in place its `mark_written`.
    """
    return bridge_backend("cpu", framework)


def compose_mha(attention: Kernel, linear: Kernel) -> Kernel:
    """An `mha` kernel that runs `attention` between four calls of `linear`.

    It has the name and priority of `attention`, and takes the calls that both accept. Its
    gradients come from the framework's autograd.
    """
    return compose("mha", linear, attention)
