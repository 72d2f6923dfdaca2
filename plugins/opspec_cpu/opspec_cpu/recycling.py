"""Reuse of the memory of large results.

The C library reuses freed blocks of up to 32 MiB, and returns larger ones to the system, which
zeroes every page before its next use. That takes a third of a large softmax's time.
"""

import os
import weakref
from collections import deque
from contextlib import suppress

import numpy as np
from numpy.typing import NDArray

Bytes = NDArray[np.uint8]

_SMALLEST = 32 << 20
_MOST_KEPT = int(os.environ.get("OPSPEC_CPU_SPARE_MIB", "512")) << 20

# Single operations on a deque are atomic. A lock would be unsafe, since any line may free a block.
_spare: deque[Bytes] = deque()


def allocate(size: int) -> Bytes:
    """Return `size` bytes with any content."""
    if not _SMALLEST <= size <= _MOST_KEPT:
        return np.empty(size, np.uint8)
    owner = _BlockOwner(_take(size))
    weakref.finalize(owner, _keep, owner.block).atexit = False
    return np.asarray(owner)


class _BlockOwner:
    """The `base` of every view of a block, so it is collected only after the last of them."""

    def __init__(self, block: Bytes) -> None:
        self.block = block
        self.__array_interface__ = block.__array_interface__


def _take(size: int) -> Bytes:
    """A spare block or a new one. If none fits, all are freed, so as not to add to the peak."""
    others = []
    try:
        while (block := _spare.pop()).size != size:
            others.append(block)
    except IndexError:
        return np.empty(size, np.uint8)
    for other in reversed(others):
        _keep(other)
    return block


def _keep(block: Bytes) -> None:
    _spare.append(block)
    with suppress(IndexError):
        while sum(spare.size for spare in _spare.copy()) > _MOST_KEPT:
            _spare.popleft()
