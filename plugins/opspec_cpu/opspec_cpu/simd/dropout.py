"""Dropout's bits, equal to those of opspec's reference: a hash of row key + column key."""

import math
from typing import Any, NamedTuple

import numpy as np

from opspec_cpu.arrays import Array
from opspec_cpu.simd.compiler import primitive
from opspec_cpu.simd.vector import Flags, Vector, to_bits


class Dropout(NamedTuple):
    """What decides the fate of each element of an array."""

    row_keys: Array
    column_keys: Array
    threshold: int  # An element is dropped if its 24 bits are below this.
    gain: float  # What the others are multiplied by.


def draw(rate: float, seed: int | Array | None, shape: tuple[int, ...]) -> Dropout:
    """Prepare dropout for an array of `shape`. No seed means one from NumPy's generator."""
    seed = int(np.random.randint(2**63, dtype=np.int64) if seed is None else seed)
    low, high = np.array([[seed % 2**32], [(seed >> 32) % 2**32]], np.uint32)
    key = _mix(low + _mix(high))
    rows = np.arange(math.prod(shape[:-1]), dtype=np.uint32).reshape(*shape[:-1], 1)
    columns = np.arange(shape[-1], dtype=np.uint32)
    return Dropout(
        row_keys=_mix(rows + key),
        column_keys=_mix(columns + _mix(key ^ 0x5BD1E995)),
        threshold=math.ceil(float(np.float32(rate)) * 2**24),
        gain=1 / (1 - rate) if rate < 1 else 0.0,
    )


@primitive
def dropped(row_key: Vector, column_keys: Vector, threshold: int) -> Flags:
    """Flag the elements to drop. The keys come as `read` gives them, in float clothing."""
    return _mix(to_bits(row_key) + to_bits(column_keys)) >> 8 < threshold


def _mix(bits: Any) -> Any:
    """Hash 32-bit words, in a NumPy array or in a register."""
    bits = (bits ^ (bits >> 16)) * 0x7FEB352D
    bits = (bits ^ (bits >> 15)) * 0x846CA68B
    return bits ^ (bits >> 16)
