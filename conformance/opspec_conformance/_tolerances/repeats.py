"""Huge inputs made of a few rows, repeated, so that every element is judged cheaply."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from opspec_conformance._tolerances.formats import Values


@dataclass(frozen=True)
class Repeats:
    """Any axis of size `period` stands for one of `size`, which cycles through its rows.

    The period is a prime, so that an offset which wraps at a power of two lands on another row.
    """

    period: int
    size: int

    def full_size(self, size: int) -> int:
        return self.size if size == self.period else size

    def counts(self, shape: tuple[int, ...], axis: int) -> Any:
        """How often each row along `axis` occurs, shaped to broadcast."""
        if shape[axis] != self.period:
            return 1
        counts = np.bincount(np.arange(self.size) % self.period)
        return counts.reshape(-1, *(1,) * (len(shape) - axis % len(shape) - 1))

    def expand(self, small: Values) -> Values:
        if self.period not in small.shape:
            return small.copy()
        return np.take(small, np.arange(self.size) % self.period, small.shape.index(self.period))

    def tiles(self, full: Values, shape: tuple[int, ...]) -> Iterator[tuple[Values, Values]]:
        """Cut `full` into arrays of `shape`, each with the index of its corner.

        A short last tile is completed from the one before it.
        """
        corner = np.zeros(len(shape), int)
        if self.period not in shape:
            yield corner, full
            return
        axis = shape.index(self.period)
        for start in range(0, self.size, self.period):
            rows = np.arange(start, start + self.period)
            rows[rows >= self.size] -= self.period
            yield corner + start * (np.arange(len(shape)) == axis), np.take(full, rows, axis)
