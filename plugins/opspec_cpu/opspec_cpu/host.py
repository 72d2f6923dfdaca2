"""Whose arrays a forward pass works on. Compiled code reads them, so it needs only their shapes."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from opspec import Framework
from opspec_cpu.arrays import empty, result_like
from opspec_cpu.simd.arguments import can_read
from opspec_cpu.simd.threads import most_threads

Tensor = Any  # An array of the host's.


class Host(NamedTuple):
    empty: Callable[[Tensor, tuple[int, ...]], Tensor]
    """`empty(like, shape)` has the dtype of `like`, and is C-contiguous."""
    empty_like: Callable[[Tensor], Tensor]
    """Its axes lie in memory as the argument's do."""
    float32: Tensor
    """Something to pass as `like`."""
    threads: int


def numpy_host() -> Host:
    """NumPy, with results that any framework can adopt, and whose memory is reused if large."""
    return _numpy_host(most_threads())


@functools.cache
def _numpy_host(threads: int) -> Host:
    return Host(lambda x, shape: empty(shape, x.dtype), result_like, np.empty(0, "f4"), threads)


@functools.cache
def host_of(framework: Framework, threads: int | None) -> Host | None:
    """`framework` itself, if compiled code can read its arrays."""
    if not (framework.provides("empty") and all(map(can_read, framework.plain_types))):
        return None
    float32 = framework.from_numpy(np.empty(0, np.float32))
    return Host(framework.empty, framework.namespace().empty_like, float32, most_threads(threads))
