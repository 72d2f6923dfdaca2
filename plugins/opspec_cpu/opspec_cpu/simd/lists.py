"""Lists of dense arrays, laid end to end so that one launch serves them all."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from opspec_cpu.arrays import Array, data_address
from opspec_cpu.host import Host
from opspec_cpu.simd.compiler import INT64, builder, inline, primitive
from opspec_cpu.simd.launch import Tasks
from opspec_cpu.simd.memory import integer_at
from opspec_cpu.simd.record import record
from opspec_cpu.simd.storage import STORAGE, Row
from opspec_cpu.simd.threads import thread_count
from opspec_cpu.simd.tiling import CUT, task_count


@record
class Lists(NamedTuple):
    """Lists of equal length. Members at the same index have the same size."""

    table: int  # Lines of `members` words: starts, sizes, then each list's codes and addresses.
    members: int
    chunk: int  # Task `t` takes the elements from `t * chunk` on.


class Table:
    """The memory behind a `Lists`. The caller keeps the arrays alive."""

    def __init__(self, host: Host, lists: Sequence[Sequence[Array]], cycles: float) -> None:
        """Plan work of about `cycles` an element."""
        count = len(lists[0])
        self._words = words = np.empty((2 + 2 * len(lists), count), np.int64)
        words[1] = [array.size for array in lists[0]]
        words[2::2] = [[STORAGE[array.dtype] for array in arrays] for arrays in lists]
        words[3::2] = [list(map(data_address, arrays)) for arrays in lists]
        spans = words[1] + (CUT - 1) & -CUT
        words[0] = spans.cumsum() - spans
        self.size = int(words[0, -1] + spans[-1])
        self._threads = thread_count(int(self.size * cycles), host.threads)
        self.tasks = task_count(self._threads)
        self.lists = Lists(data_address(words), count, -(-self.size // (self.tasks * CUT)) * CUT)

    def run(self, kernel: Tasks[Any], job: tuple[Any, ...]) -> None:
        kernel.run(job, tasks=self.tasks, threads=self._threads)


@inline
def piece(lists: Lists, task: int, index: int) -> tuple[int, int]:
    """Return the range of a member's elements that a task takes. Most are empty."""
    size = integer_at(lists.table + 8 * (lists.members + index))
    begin = task * lists.chunk - integer_at(lists.table + 8 * index)
    end = begin + lists.chunk
    return begin if begin > 0 else 0, end if end < size else size


@inline
def member(lists: Lists, which: int, index: int) -> Row:
    """Return a member of the list numbered `which`."""
    column, line = lists.table + 8 * index, 8 * lists.members
    entry = column + line * (2 + 2 * which)
    return _dense_row(integer_at(entry), integer_at(entry + line), integer_at(column + line))


@primitive
def _dense_row(storage: int, start: int, length: int) -> Row:
    return Row.of(storage, start, length, builder().and_(storage, INT64(7)))
