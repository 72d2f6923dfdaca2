"""Normalisation by the root mean square."""

from collections.abc import Collection

from opspec_cpu.arrays import Array
from opspec_cpu.ops import _norms


def rms_norm(x: Array, weight: Array | None, *, eps: float, offset: float) -> Array:
    """Return the rows of `x` with a root mean square of 1, times `offset + weight`."""
    return _norms.forward(x, weight, None, eps=eps, centred=False, offset=offset)


def rms_norm_backward(
    dy: Array,
    y: Array,
    x: Array,
    weight: Array | None,
    *,
    needs: Collection[str],
    eps: float,
    offset: float,
) -> dict[str, Array]:
    """Return the gradients named in `needs`."""
    return _norms.backward(dy, x, weight, None, needs, eps=eps, centred=False, offset=offset)
