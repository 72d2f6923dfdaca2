"""Whose arrays a kernel works on. Compiled code reads them, so it needs only their shapes."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from opspec import Framework
from opspec_cpu.arrays import Array, empty, result_like
from opspec_cpu.simd.arguments import can_read
from opspec_cpu.simd.threads import most_threads

Tensor = Any  # An array of the host's.

_LIKE: tuple[Array, Array] = np.empty(0, np.float32), np.empty(0, np.int64)


def _ignore(arrays: Sequence[Tensor]) -> None:
    """NumPy has no autograd to tell of a write."""


class Host(NamedTuple):
    empty: Callable[[Tensor, tuple[int, ...]], Tensor]
    """`empty(like, shape)` has the dtype of `like`, and is C-contiguous."""
    empty_like: Callable[[Tensor], Tensor]
    """Its axes lie in memory as the argument's do."""
    float32: Tensor
    int64: Tensor
    """Two arrays to pass as `like`."""
    threads: int
    checks_values: bool = False
    """Whether to raise `ValueError` for an index out of range, which nothing else has checked."""
    to_numpy: Callable[[Tensor], Array] = np.asarray
    """A view, which may be written to."""
    detach: Callable[[Tensor], Tensor] = np.asarray
    """For a result that is a view, which autograd would not let its user treat as any other."""
    mark_written: Callable[[Sequence[Tensor]], None] = _ignore


def numpy_host() -> Host:
    """NumPy, with results that any framework can adopt, and whose memory is reused if large."""
    return _numpy_host(most_threads())


@functools.cache
def _numpy_host(threads: int) -> Host:
    float32, int64 = _LIKE
    return Host(lambda x, shape: empty(shape, x.dtype), result_like, float32, int64, threads)


@functools.cache
def host_of(framework: Framework, threads: int | None) -> Host | None:
    """`framework` itself, if compiled code can read its arrays."""
    if not (framework.provides("empty") and all(map(can_read, framework.plain_types))):
        return None
    float32, int64 = map(framework.from_numpy, _LIKE)
    return Host(
        framework.empty,
        getattr(framework.namespace(), "empty_like", lambda x: framework.empty(x, x.shape)),
        float32,
        int64,
        most_threads(threads),
        checks_values=True,
        to_numpy=framework.to_numpy,
        detach=framework.stop_gradient,
        mark_written=framework.mark_written if framework.provides("mark_written") else _ignore,
    )
