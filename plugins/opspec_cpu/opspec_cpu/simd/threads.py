"""Runs a kernel's tasks on Numba's thread pool, or serially where the pool is unsafe.

Threads take tasks from a shared counter. A task's result never depends on which thread
ran it, so a call gives the same bits in parallel and in series.
"""

import ctypes
import functools
import itertools
import os
import sys
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any, Generic, TypeVar

import numba
import numpy as np
from llvmlite import ir

from opspec.plugin import thread_limit
from opspec_cpu.arrays import data_address, empty
from opspec_cpu.simd.compiler import INT64, builder, cached, compile_to_address, inline, primitive
from opspec_cpu.simd.record import pack
from opspec_cpu.simd.vector import Floats

Job = TypeVar("Job", bound=tuple[Any, ...])

_POOL_SIZE: int = numba.config.NUMBA_NUM_THREADS
_CYCLES_PER_THREAD = 50_000  # Less work than this does not repay waking a thread.
_CLAIMS = 64  # The most batches of tasks that a thread claims, on average.
_LINE = 16  # Floats in a cache line.


def thread_count(cycles: int) -> int:
    """Return how many threads to give work that takes one core about `cycles`."""
    return max(1, min(thread_limit() or _POOL_SIZE, _POOL_SIZE, cycles // _CYCLES_PER_THREAD))


def pieces(units: int, threads: int) -> int:
    """Return how many pieces to cut each of `units` equal jobs into, to keep the threads busy."""
    count = 1
    while -(units * count) % threads > 0.15 * units * count:  # Slots idle in the last round.
        count += 1
    return count


@inline
def subrange(count: int, piece: int, total: int) -> tuple[int, int]:
    """Return the range that is one of `total` nearly equal pieces of `range(count)`."""
    return count * piece // total, count * (piece + 1) // total


def offsets(*sizes: int) -> list[int]:
    """Return the cache-line-aligned start of each scratch buffer, and then the total size."""
    return [0, *itertools.accumulate(map(_whole_lines, sizes))]


def _whole_lines(floats: int) -> int:
    return (floats + _LINE - 1) & -_LINE


class Tasks(Generic[Job]):
    """A kernel body, `body(job, task, scratch)`, compiled when it is first run."""

    def __init__(self, body: Callable[[Job, int, Floats], None]) -> None:
        self._address = functools.cache(lambda: compile_to_address(body))

    def run(self, job: Job, *, tasks: int, threads: int, scratch: int = 0) -> None:
        """Run tasks 0 to `tasks - 1`, each with `scratch` uninitialised floats of its own."""
        threads = min(threads, tasks)
        # The task counter, the job and each thread's scratch all start lines of their own.
        header = bytes(4 * _LINE) + pack(job)
        start, stride = 4 * _whole_lines(len(header) // 4), 4 * _whole_lines(scratch)
        memory = empty((start + threads * stride,), np.uint8)
        memory.data[: len(header)] = header
        counter = data_address(memory)
        work = self._address(), counter + 4 * _LINE, counter, tasks, counter + start
        # Some of Numba's threading layers abort if two callers enter at once.
        if threads > 1 and _pool_is_safe() and _pool_lock.acquire(blocking=False):
            try:
                _parallel()(*work, stride, threads)
            finally:
                _pool_lock.release()
        else:
            _serial()(*work)


@primitive
def _take_tasks(counter: int, count: int) -> int:
    pointer = builder().inttoptr(counter, INT64.as_pointer())
    return builder().atomic_rmw("add", pointer, count, "monotonic")


@primitive
def _run_task(body: int, job: int, task: int, scratch: int) -> None:
    b, words = builder(), INT64.as_pointer()
    signature = ir.FunctionType(ir.VoidType(), [words, INT64, Floats.llvm_type])
    arguments = b.inttoptr(job, words), task, b.inttoptr(scratch, Floats.llvm_type)
    b.call(b.inttoptr(body, signature.as_pointer()), arguments)


def _run_serial(body: int, job: int, counter: int, tasks: int, scratch: int) -> None:
    for task in range(tasks):
        _run_task(body, job, task, scratch)


def _run_parallel(
    body: int, job: int, counter: int, tasks: int, scratch: int, stride: int, threads: int
) -> None:
    # Taken singly, many small tasks would fight over the counter and their neighbours' lines.
    count = 1 + tasks // (_CLAIMS * threads)
    for thread in numba.prange(threads):
        first = _take_tasks(counter, count)
        while first < tasks:
            for task in range(first, min(first + count, tasks)):
                _run_task(body, job, task, scratch + numba.int64(thread) * stride)
            first = _take_tasks(counter, count)


@functools.cache
def _serial() -> Any:
    # ctypes releases the GIL for the call.
    return ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * 5)(compile_to_address(_run_serial))


@functools.cache
def _parallel() -> Any:
    _start_pool()
    return cached(numba.njit, _run_parallel, parallel=True, nogil=True)


def _start_pool() -> None:
    torch = sys.modules.get("torch")
    torch_threads = torch.get_num_threads() if torch else None
    # Spinning OpenMP threads starve NumPy's BLAS, which has a pool of its own.
    be_passive = thread_limit() is None and "OMP_WAIT_POLICY" not in os.environ
    if be_passive:
        os.environ["OMP_WAIT_POLICY"] = "passive"
    try:
        numba.get_num_threads()
    finally:
        if be_passive:
            del os.environ["OMP_WAIT_POLICY"]
        if torch:  # Numba's start-up resets the OpenMP thread count that PyTorch shares.
            torch.set_num_threads(torch_threads)


def _pool_is_safe() -> bool:
    """GNU OpenMP hangs or aborts in a forked child if anything in the parent has used it."""
    return os.getpid() == _IMPORTED_BY and not _INHERITED_OPENMP


def _may_have_inherited_openmp() -> bool:
    """Whether this process was forked before it imported this module, and holds OpenMP."""
    try:
        flags = Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()[6]
        forked = int(flags) & 0x40  # PF_FORKNOEXEC
        return bool(forked) and b"libgomp" in Path("/proc/self/maps").read_bytes()
    except OSError:  # Not Linux.
        return False


_pool_lock = threading.Lock()
_IMPORTED_BY = os.getpid()
_INHERITED_OPENMP = _may_have_inherited_openmp()
