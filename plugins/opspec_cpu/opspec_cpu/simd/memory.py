"""Single numbers in memory, at any alignment."""

from typing import Any

from llvmlite import ir

from opspec_cpu.private_api import alloca
from opspec_cpu.simd.compiler import INT32, INT64, builder, primitive

_FLOAT = ir.FloatType()
STACK_WORDS = 512


def _at(address: Any, element: Any) -> Any:
    return builder().inttoptr(address, element.as_pointer())


@primitive
def integer_at(address: int) -> int:
    """Return the int64 at `address`."""
    return builder().load(_at(address, INT64), align=1)


@primitive
def set_integer_at(address: int, value: int) -> None:
    """Store an int64 at `address`."""
    builder().store(value, _at(address, INT64), align=1)


@primitive
def int32_at(address: int) -> int:
    """Return the int32 at `address`."""
    return builder().sext(builder().load(_at(address, INT32), align=1), INT64)


@primitive
def float_at(address: int) -> float:
    """Return the float32 at `address`."""
    return builder().load(_at(address, _FLOAT), align=1)


@primitive
def set_float_at(address: int, value: float) -> None:
    """Store a float32 at `address`."""
    builder().store(value, _at(address, _FLOAT), align=1)


@primitive
def fetch_and_add(address: int, count: int) -> int:
    """Add to an aligned int64 that threads share, and return what it was."""
    return builder().atomic_rmw("add", _at(address, INT64), count, "acq_rel")


@primitive
def exchange(address: int, value: int) -> int:
    """Replace an aligned int64 that threads share, and return what it was."""
    return builder().atomic_rmw("xchg", _at(address, INT64), value, "acq_rel")


@primitive
def stack_words() -> int:
    """Return the address of `STACK_WORDS` words, from the start of a cache line on.

    They last until the compiled function returns, so call this in no `inline` function.
    """
    words = alloca(builder(), ir.ArrayType(INT64, STACK_WORDS))
    words.align = 64
    return builder().ptrtoint(words, INT64)
