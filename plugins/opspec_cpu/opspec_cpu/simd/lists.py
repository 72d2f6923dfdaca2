"""Lists of dense arrays, laid end to end so that one launch serves them all."""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from opspec_cpu.arrays import data_address
from opspec_cpu.host import Host, Tensor
from opspec_cpu.simd.arguments import describer
from opspec_cpu.simd.compiler import INT64, builder, inline, primitive
from opspec_cpu.simd.launch import Tasks
from opspec_cpu.simd.memory import integer_at
from opspec_cpu.simd.record import record
from opspec_cpu.simd.storage import Row
from opspec_cpu.simd.threads import thread_count
from opspec_cpu.simd.tiling import CUT, task_count


@record
class Lists(NamedTuple):
    """Lists of equal length. Members at the same index have the same size."""

    entries: int  # The address of what `describer` gives for each list in turn,
    starts: int  # and of each member's first element's number.
    members: int
    chunk: int  # Task `t` takes the elements from `t * chunk` on.


class Table:
    """The memory behind a `Lists`. The caller keeps the arrays alive."""

    def __init__(self, host: Host, lists: Sequence[Sequence[Tensor]], cycles: float) -> None:
        """Plan work of about `cycles` an element."""
        count = len(lists[0])
        self._entries = entries = np.empty((len(lists), count, 4), np.int64)
        describer()(data_address(entries), *itertools.chain(*lists))
        self.uneven: list[int] = np.flatnonzero(entries[..., 3].any(0)).tolist()
        """The indices at which a member is not dense. Replace those before running."""
        spans = entries[0, :, 2] + (CUT - 1) & -CUT
        self._starts = spans.cumsum() - spans
        self.size = int(self._starts[-1] + spans[-1])
        self._threads = thread_count(int(self.size * cycles), host.threads)
        self.tasks = task_count(self._threads)
        chunk = -(-self.size // (self.tasks * CUT)) * CUT
        self.lists = Lists(data_address(entries), data_address(self._starts), count, chunk)

    def run(self, kernel: Tasks[Any], job: tuple[Any, ...]) -> None:
        kernel.run(job, tasks=self.tasks, threads=self._threads)


@inline
def piece(lists: Lists, task: int, index: int) -> tuple[int, int]:
    """Return the range of a member's elements that a task takes. Most are empty."""
    size = integer_at(lists.entries + 32 * index + 16)
    begin = task * lists.chunk - integer_at(lists.starts + 8 * index)
    end = begin + lists.chunk
    return begin if begin > 0 else 0, end if end < size else size


@inline
def member(lists: Lists, which: int, index: int) -> Row:
    """Return a member of the list numbered `which`."""
    entry = lists.entries + 32 * (which * lists.members + index)
    return _dense_row(integer_at(entry), integer_at(entry + 8), integer_at(entry + 16))


@primitive
def _dense_row(storage: int, start: int, length: int) -> Row:
    return Row.of(storage, start, length, builder().and_(storage, INT64(7)))
