"""A launch: its arguments, its errors, and how much work it may be.

Work is counted and never timed, so that every machine stops the same launches.
"""

import inspect
import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import triton.language as tl
from triton.runtime import interpreter
from triton.runtime.errors import InterpreterError
from triton.runtime.interpreter import GridExecutor, InterpreterBuilder, TensorHandle
from triton.runtime.jit import _normalize_ty

from opspec_conformance._interpreter.handles import Method, handle_of, tensor_of, wrap
from opspec_conformance._judge.errors import Unaffordable

MOST_STEPS = 100_000
"""A step makes one array, and takes 20 to 40 microseconds."""

_ELEMENTS_A_STEP = 4096
_SCALARS = {"fp16", "bf16", "fp32", "fp64", "i8", "i16", "i32", "i64", "u8", "u16", "u32", "u64"}


@dataclass
class _Work:
    kernel: str = ""
    programs: int = 0
    started: int = 0
    steps: float = 0

    def spend(self, steps: float) -> None:
        self.steps += steps
        if self.programs and self.steps > MOST_STEPS:
            raise self._too_large()

    def start_program(self) -> None:
        """A sample of the programs may already show that all of them are far too much."""
        is_sample = self.steps > MOST_STEPS / 20 and self.started >= 8
        if is_sample and self.steps / self.started * self.programs > 4 * MOST_STEPS:
            raise self._too_large()
        self.started += 1
        self.spend(1)

    def _too_large(self) -> Unaffordable:
        return Unaffordable(
            f"the launch of {self.kernel} is too large to interpret: it has over "
            f"{MOST_STEPS:,} operations, or never ends"
        )


_work = _Work()


def mend() -> None:
    wrap(GridExecutor, "__call__", _launching)
    wrap(interpreter, "_implicit_cvt", _with_float32_scalars)
    wrap(InterpreterBuilder, "set_grid_idx", _counting_programs)
    wrap(TensorHandle, "__post_init__", _counting_steps)


def _launching(launch: Method) -> Method:
    def mended(executor: Any, *args: Any, **keywords: Any) -> None:
        global _work
        signature = inspect.signature(executor.fn)
        call = signature.bind(
            *args, **{k: keywords[k] for k in keywords.keys() & executor.arg_names}
        )
        call.apply_defaults()
        # The interpreter would give a grid's function tensors in place of the host's numbers.
        grid = executor.grid(dict(call.arguments)) if callable(executor.grid) else executor.grid
        executor.grid = tuple(map(int, grid))
        for name, value in call.arguments.items():
            call.arguments[name] = _as_annotated(value, signature.parameters[name].annotation)
        _work = _Work(executor.fn.__name__, math.prod(executor.grid))
        try:
            with np.errstate(all="ignore"):  # Lanes that are masked off compute on anything.
                launch(executor, *call.args, **call.kwargs)
        except InterpreterError as wrapped:  # The original has the kernel's line, and its type.
            error: BaseException = wrapped
            while isinstance(error, InterpreterError) and error.__cause__:
                error = error.__cause__
            raise error from None
        finally:
            _work = _Work()

    return mended


def _as_annotated(value: Any, annotation: Any) -> Any:
    name = _normalize_ty(annotation)
    if name in _SCALARS and isinstance(value, int | float):
        return _scalar(value, tl.str_to_ty(name, None))
    return value


def _with_float32_scalars(convert: Method) -> Method:
    return lambda x: _scalar(x, tl.float32) if isinstance(x, float) else convert(x)


def _scalar(value: float, dtype: Any) -> Any:
    return tensor_of(handle_of(np.array([value]), dtype), is_scalar=True)


def _counting_programs(start: Method) -> Method:
    def mended(builder: Any, *index: int) -> None:
        _work.start_program()
        start(builder, *index)

    return mended


def _counting_steps(check: Method) -> Method:
    def mended(handle: Any) -> None:
        _work.spend(1 + handle.data.size / _ELEMENTS_A_STEP)
        check(handle)

    return mended
