"""Layer normalisation."""

from collections.abc import Collection

from opspec_cpu.arrays import Array
from opspec_cpu.ops import _norms


def layer_norm(x: Array, weight: Array | None, bias: Array | None, *, eps: float) -> Array:
    """Return the rows of `x` with mean 0 and variance 1, scaled and shifted."""
    return _norms.forward(x, weight, bias, eps=eps, centred=True)


def layer_norm_backward(
    dy: Array,
    y: Array,
    x: Array,
    weight: Array | None,
    bias: Array | None,
    *,
    needs: Collection[str],
    eps: float,
) -> dict[str, Array]:
    """Return the gradients named in `needs`."""
    return _norms.backward(dy, x, weight, bias, needs, eps=eps, centred=True)
