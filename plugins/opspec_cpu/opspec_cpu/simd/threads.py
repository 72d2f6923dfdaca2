"""Runs a kernel's tasks on Numba's thread pool, or serially where the pool is unsafe.

Threads take tasks from a shared counter. A task's result never depends on which thread
ran it, so a call gives the same bits in parallel and in series.
"""

import itertools
import os
import sys
from pathlib import Path
from typing import Any

import numba
import numpy as np
from llvmlite import ir

from opspec.plugin import thread_limit
from opspec_cpu.simd.compiler import INT64, builder, compile_to_address, inline, primitive, shared
from opspec_cpu.simd.memory import fetch_and_add, integer_at, set_integer_at
from opspec_cpu.simd.record import first_word
from opspec_cpu.simd.vector import Floats, floats_at

# A launch's frame, in bytes. The counts of tasks have the first cache line to themselves. STRIDE is
# from one thread's scratch memory to the next's: asked for in floats, and then set in bytes.
# RESULT is a word for the kernel's own use, which the launch returns to Python.
TAKEN, FINISHED = 0, 8
BODY, TASKS, THREADS, SCRATCH, STRIDE, RESULT, JOB = 64, 72, 80, 88, 96, 104, 128
REFUSED = -1  # The result of a kernel that has found an index out of range.

# Some of Numba's threading layers abort if two callers enter at once, so one at a time takes it.
POOL, (IS_TAKEN, ENTRY) = np.zeros(2, np.int64), range(2)

CYCLES_PER_THREAD = 50_000  # Less work than this does not repay waking a thread.
_POOL_SIZE: int = numba.config.NUMBA_NUM_THREADS
_CLAIMS = 64  # The most batches of tasks that a thread claims, on average.
_LINE = 16  # Floats in a cache line.


def most_threads(limit: int | None = None) -> int:
    """Return how many threads a call may use, under `limit` or else its framework's."""
    return min(limit or thread_limit() or _POOL_SIZE, _POOL_SIZE)


@shared
def thread_count(cycles: int, most: int) -> int:
    """Return how many threads to give work that takes one core about `cycles`."""
    if cycles < 2 * CYCLES_PER_THREAD:
        return 1
    return min(most, cycles // CYCLES_PER_THREAD)


@shared
def pieces(units: int, threads: int, fewest: int = 1) -> int:
    """Return how many pieces to cut each of `units` equal jobs into, to keep the threads busy."""
    count = fewest
    while -(units * count) % threads > 0.15 * units * count:  # Slots idle in the last round.
        count += 1
    return count


@inline
def subrange(count: int, piece: int, total: int) -> tuple[int, int]:
    """Return the range that is one of `total` nearly equal pieces of `range(count)`."""
    return count * piece // total, count * (piece + 1) // total


def offsets(*sizes: int) -> list[int]:
    """Return the cache-line-aligned start of each scratch buffer, and then the total size."""
    return [0, *itertools.accumulate(map(whole_lines, sizes))]


@shared
def whole_lines(floats: int) -> int:
    return (floats + _LINE - 1) & -_LINE


@primitive
def _run_task(body: int, job: int, task: int, scratch: Floats) -> None:
    b, words = builder(), INT64.as_pointer()
    signature = ir.FunctionType(ir.VoidType(), [words, INT64, Floats.llvm_type])
    arguments = b.inttoptr(job, words), task, scratch.llvm
    b.call(b.inttoptr(body, signature.as_pointer()), arguments)


@inline
def frame_of(job: Any) -> int:
    return first_word(job) - JOB


@inline
def set_plan(frame: int, tasks: int, threads: int, scratch: int, plan: tuple[int, ...]) -> None:
    """`plan` has the words of the record with which the job begins."""
    set_integer_at(frame + TASKS, tasks)
    set_integer_at(frame + THREADS, threads)
    set_integer_at(frame + STRIDE, scratch)
    for index, word in enumerate(plan):
        set_integer_at(frame + JOB + 8 * index, word)


@inline
def threads_for(frame: int, cycles: int) -> int:
    """`thread_count`, under the limit that a `Planned` kernel was launched with."""
    return thread_count(cycles, integer_at(frame + THREADS))


@inline
def scratch_of(frame: int, thread: int) -> Floats:
    """With no more tasks than threads, task `n` may leave a result in that of thread `n`."""
    return floats_at(integer_at(frame + SCRATCH) + thread * integer_at(frame + STRIDE))


@inline
def finishes_last(frame: int) -> bool:
    """Each task asks once, as it ends. The last may then read what the others have written."""
    return fetch_and_add(frame + FINISHED, 1) == integer_at(frame + TASKS) - 1


@inline
def run_tasks(frame: int, thread: int, first: int, last: int) -> None:
    for task in range(first, last):
        _run_task(integer_at(frame + BODY), frame + JOB, task, scratch_of(frame, thread))


def _run_parallel(frame: int) -> None:
    tasks, threads = integer_at(frame + TASKS), integer_at(frame + THREADS)
    # Taken singly, many small tasks would fight over the counter and their neighbours' lines.
    count = 1 + tasks // (_CLAIMS * threads)
    for thread in numba.prange(threads):
        first = fetch_and_add(frame + TAKEN, count)
        while first < tasks:
            run_tasks(frame, numba.int64(thread), first, min(first + count, tasks))
            first = fetch_and_add(frame + TAKEN, count)


def start_pool() -> None:
    """Fill in `POOL`. Compiled code calls this once, while it holds the pool."""
    _start_threads()
    POOL[ENTRY] = compile_to_address(_run_parallel, parallel=True)


def _start_threads() -> None:
    torch = sys.modules.get("torch")
    torch_threads = torch.get_num_threads() if torch else None
    # Spinning OpenMP threads starve NumPy's BLAS, which has a pool of its own.
    be_passive = not torch and thread_limit() is None and "OMP_WAIT_POLICY" not in os.environ
    if be_passive:
        os.environ["OMP_WAIT_POLICY"] = "passive"
    try:
        numba.get_num_threads()
    finally:
        if be_passive:
            del os.environ["OMP_WAIT_POLICY"]
        if torch:  # Numba's start-up resets the OpenMP thread count that PyTorch shares.
            torch.set_num_threads(torch_threads)


def _may_have_inherited_openmp() -> bool:
    """Whether this process was forked before it imported this module, and holds OpenMP."""
    try:
        flags = Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()[6]
        forked = int(flags) & 0x40  # PF_FORKNOEXEC
        return bool(forked) and b"libgomp" in Path("/proc/self/maps").read_bytes()
    except OSError:  # Not Linux.
        return False


def _give_up_pool() -> None:
    """GNU OpenMP hangs or aborts in a forked child if anything in the parent has used it."""
    POOL[IS_TAKEN] = 1


if _may_have_inherited_openmp():
    _give_up_pool()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_give_up_pool)
