"""Kernels as built-in functions: each copies its arguments into a job, and runs the job's tasks."""

import functools
import inspect
from collections.abc import Callable, Iterable
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np
from llvmlite import ir

from opspec_cpu.arrays import data_address
from opspec_cpu.simd import cpython, threads
from opspec_cpu.simd.arguments import INTEGER, Objects, Step, copy_arguments, steps_for
from opspec_cpu.simd.compiler import (
    INT64,
    NUMBA_TYPES,
    builder,
    compile_to_address,
    inline,
    primitive,
)
from opspec_cpu.simd.memory import STACK_WORDS, exchange, integer_at, set_integer_at, stack_words
from opspec_cpu.simd.record import RecordType, record
from opspec_cpu.simd.storage import View
from opspec_cpu.simd.threads import (
    BODY,
    ENTRY,
    FINISHED,
    IS_TAKEN,
    JOB,
    POOL,
    RESULT,
    SCRATCH,
    STRIDE,
    TAKEN,
    TASKS,
    THREADS,
)
from opspec_cpu.simd.tiling import Rule, plan_tiles
from opspec_cpu.simd.vector import Floats

Job = TypeVar("Job", bound=tuple[Any, ...])
_Body = Callable[[Job, int, Floats], None]
_Planner = Callable[[Any, int], None]

_MOST_KEPT = 8 << 20  # Bytes of scratch memory that wait for the next launch.
_spare = np.zeros(1, np.int64)  # The address of those bytes, or 0.


class Tasks(Generic[Job]):
    """A kernel body, `body(job, task, scratch)`, compiled when it is first run.

    Where the job has a `View`, it may be given an array of up to four axes, or `None`.
    """

    def __init__(self, body: _Body[Job]) -> None:
        self._body = body

    def run(self, job: Job, *, tasks: int, threads: int, scratch: int = 0) -> int:
        """Run tasks 0 to `tasks - 1`, each with `scratch` uninitialised floats of its own.

        Return the frame's `RESULT`, which a task may set.
        """
        return self._launch(tasks, threads, scratch, *job)

    @functools.cached_property
    def _launch(self) -> Callable[..., int]:
        header = [_to_header(index, word) for index, word in enumerate((TASKS, THREADS, STRIDE))]
        return _builtin(self._body, [*header, *steps_for(_job_of(self._body), 3)], Rule(), None)


class Planned:
    """A kernel whose tasks are planned in compiled code, which saves a small call microseconds.

    Its job begins with a record of the plan. `run(threads, *fields)` takes the most threads that it
    may use, and the job's other fields. It returns the frame's `RESULT`.
    """

    def __init__(self, body: _Body[Any], rule: Rule, planner: _Planner | None) -> None:
        self._body, self._rule, self._planner = body, rule, planner

    @functools.cached_property
    def run(self) -> Callable[..., int]:
        layout = _job_of(self._body)
        _, plan = next(iter(layout.fields.values()))
        steps = [step for step in steps_for(layout, 0) if step.target >= plan.words]
        return _builtin(self._body, [_to_header(0, THREADS), *steps], self._rule, self._planner)


def planned(planner: _Planner) -> Callable[[_Body[Any]], Planned]:
    """Make a kernel for which `planner(job, frame)` calls `set_plan`. It may not read the plan."""
    return lambda body: Planned(body, Rule(), planner)


def tiled(
    cycles: float,
    *,
    whole_rows: bool = False,
    any_order: bool = False,
    scratch_rows: int = 0,
    planner: _Planner | None = None,
) -> Callable[[_Body[Any]], Planned]:
    """Make a kernel that takes about `cycles` an element. `Rule` explains the options.

    Its job begins with a `Tiling` and then `View`s, of which the first is a result. `run` returns
    the number of tasks, unless a `planner`, which runs after the tiling, sets another `RESULT`.
    """

    def make(body: _Body[Any]) -> Planned:
        views = [field for _, field in _job_of(body).fields.values()].count(NUMBA_TYPES[View])
        rule = Rule(round(16 * cycles), whole_rows, any_order, scratch_rows, views)
        return Planned(body, rule, planner)

    return make


def _job_of(body: _Body[Any]) -> RecordType:
    layout: RecordType = NUMBA_TYPES[inspect.get_annotations(body, eval_str=True)["job"]]
    assert JOB // 8 + layout.words <= STACK_WORDS
    return layout


def _to_header(index: int, offset: int) -> Step:
    return Step(INTEGER, 0, index, (offset - JOB) // 8)


@record
class _Program(NamedTuple):
    """What one kernel's built-in function is bound to. Its steps follow it in memory."""

    objects: Objects
    rule: Rule
    body: int
    planner: int
    start_pool: int
    pool: int
    spare: int
    steps: int


_PROGRAM_SIZE = 8 * NUMBA_TYPES[_Program].words


def _builtin(
    body: _Body[Any], steps: Iterable[Step], rule: Rule, planner: _Planner | None
) -> Callable[..., int]:
    table = np.array(list(steps), np.int64)
    code = compile_to_address(body), compile_to_address(planner) if planner else 0
    addresses = *code, id(threads.start_pool), *map(data_address, (POOL, _spare))
    program = np.array([*Objects(), *rule, *addresses, len(table)], np.int64)
    return cpython.builtin(_launch_address(), program.tobytes() + table.tobytes())


@primitive
def _program_at(address: int) -> _Program:
    return builder().inttoptr(address, INT64.as_pointer())


@primitive
def _call_at(address: int, argument: int) -> None:
    signature = ir.FunctionType(ir.VoidType(), [INT64])
    builder().call(builder().inttoptr(address, signature.as_pointer()), [argument])


@primitive
def _run_planner(address: int, job: int, frame: int) -> None:
    b, words = builder(), INT64.as_pointer()
    signature = ir.FunctionType(ir.VoidType(), [words, INT64])
    b.call(b.inttoptr(address, signature.as_pointer()), [b.inttoptr(job, words), frame])


@inline
def _take_block(spare: int, size: int) -> int:
    """Return memory whose first word holds its size. Fresh pages would cost a small call dearly."""
    block = exchange(spare, 0)
    if block and integer_at(block) >= size:
        return block
    cpython.free(block)
    block = cpython.allocate(size)
    if block:
        set_integer_at(block, size)
    return block


@inline
def _run(program: _Program, frame: int) -> bool:
    """Return false if it has raised."""
    is_taken, entry = program.pool + 8 * IS_TAKEN, program.pool + 8 * ENTRY
    has_pool = integer_at(frame + THREADS) > 1 and not exchange(is_taken, 1)
    if has_pool and not integer_at(entry):
        cpython.release(cpython.call_function(program.start_pool))
        if cpython.has_raised():
            exchange(is_taken, 0)
            return False
    state = cpython.drop_gil()
    if has_pool:
        _call_at(integer_at(entry), frame)
        exchange(is_taken, 0)
    else:
        threads.run_tasks(frame, 0, 0, integer_at(frame + TASKS))
    cpython.take_gil(state)
    return True


def _launch(bound: int, arguments: int) -> int:
    start, frame = cpython.bytes_start(bound), stack_words()
    program, steps = _program_at(start), start + _PROGRAM_SIZE
    if not copy_arguments(program.objects, steps, program.steps, arguments, frame + JOB):
        return 0
    set_integer_at(frame + RESULT, 0)
    if program.rule.views:
        plan_tiles(program.rule, frame)
    if program.planner:
        _run_planner(program.planner, frame + JOB, frame)
    tasks = integer_at(frame + TASKS)
    count = min(integer_at(frame + THREADS), tasks)
    stride = (4 * integer_at(frame + STRIDE) + 63) & -64
    block = _take_block(program.spare, 128 + count * stride)
    if not block:
        cpython.raise_no_memory()
        return 0
    set_integer_at(frame + TAKEN, 0)
    set_integer_at(frame + FINISHED, 0)
    set_integer_at(frame + BODY, program.body)
    set_integer_at(frame + THREADS, count)
    set_integer_at(frame + STRIDE, stride)
    set_integer_at(frame + SCRATCH, (block + 128) & -64)
    has_run = _run(program, frame)
    cpython.free(exchange(program.spare, block) if integer_at(block) <= _MOST_KEPT else block)
    return cpython.new_integer(integer_at(frame + RESULT)) if has_run else 0


_launch_address = functools.cache(lambda: compile_to_address(_launch))
