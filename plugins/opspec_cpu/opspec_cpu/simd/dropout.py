"""Dropout's bits, equal to those of opspec's reference: a hash of row key + column key."""

import math
from typing import Any, NamedTuple

import numpy as np

from opspec_cpu.arrays import Array
from opspec_cpu.simd.compiler import primitive
from opspec_cpu.simd.record import record
from opspec_cpu.simd.vector import Flags, Vector, from_bits, lane_numbers, splat_word, to_bits


class Dropout(NamedTuple):
    """The hash keys and the threshold that give an array's dropout mask."""

    row_keys: Array
    column_keys: Array
    threshold: int  # An element is dropped if its 24 bits are below this.
    gain: float  # What the others are multiplied by.


def draw(rate: float, seed: int | Array | None, shape: tuple[int, ...]) -> Dropout:
    """Prepare dropout for an array of `shape`. No seed means one from NumPy's generator."""
    low, high, threshold, gain = settings(rate, seed)
    key = _key(*np.array([[low], [high]], np.uint32))
    rows = np.arange(math.prod(shape[:-1]), dtype=np.uint32).reshape(*shape[:-1], 1)
    columns = np.arange(shape[-1], dtype=np.uint32)
    return Dropout(_row_keys(key, rows), _column_keys(key, columns), threshold, gain)


@record
class Settings(NamedTuple):
    """The seed and rate, for a kernel that computes its hash keys as it goes."""

    seed_low: int
    seed_high: int
    threshold: int
    gain: float


def settings(rate: float, seed: int | Array | None) -> Settings:
    """Return the settings for a call's options."""
    seed = int(np.random.randint(2**63, dtype=np.int64) if seed is None else seed)
    threshold = math.ceil(float(np.float32(rate)) * 2**24)
    return Settings(
        seed % 2**32, (seed >> 32) % 2**32, threshold, 1 / (1 - rate) if rate < 1 else 0
    )


@primitive
def dropped_at(seed_low: int, seed_high: int, threshold: int, row: int, column: int) -> Flags:
    """Flag the elements to drop in the vector that starts at `row` and `column`."""
    key = _key(splat_word(seed_low), splat_word(seed_high))
    row_key, column_keys = (
        _row_keys(key, splat_word(row)),
        _column_keys(key, lane_numbers() + column),
    )
    return dropped(from_bits(row_key), from_bits(column_keys), threshold)


@primitive
def dropped(row_key: Vector, column_keys: Vector, threshold: int) -> Flags:
    """Flag the elements to drop. The keys are uint32 bits in float32 vectors, from `read`."""
    return _mix(to_bits(row_key) + to_bits(column_keys)) >> 8 < threshold


def _key(low: Any, high: Any) -> Any:
    return _mix(low + _mix(high))


def _row_keys(key: Any, rows: Any) -> Any:
    return _mix(rows + key)


def _column_keys(key: Any, columns: Any) -> Any:
    return _mix(columns + _mix(key ^ 0x5BD1E995))


def _mix(bits: Any) -> Any:
    """Hash 32-bit words, in a NumPy array or in a register."""
    bits = (bits ^ (bits >> 16)) * 0x7FEB352D
    bits = (bits ^ (bits >> 15)) * 0x846CA68B
    return bits ^ (bits >> 16)
