"""Reading and writing the caller's arrays, whatever their dtype, strides and alignment.

An array reaches compiled code as a `View`: an address, strides and a storage code. Dtype
and stride are tested at run time, once a vector, by branches that always go the same way.
That costs little beside the memory traffic, and one compilation serves every input.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np
from llvmlite import ir
from numba.core import cgutils

from opspec_cpu.arrays import Array
from opspec_cpu.simd import formats
from opspec_cpu.simd.compiler import (
    INT8,
    INT16,
    INT32,
    INT64,
    Value,
    builder,
    call,
    inline,
    primitive,
)
from opspec_cpu.simd.record import record
from opspec_cpu.simd.target import AVX512, LANES
from opspec_cpu.simd.vector import Floats, Vector, lanes_of, splat, sum_across

# The low three bits of a storage code are its size in bytes.
BOOL, FLOAT16, FLOAT32, BFLOAT16 = 1, 2, 4, 8 + 2
STORAGE = {
    np.dtype(np.bool_): BOOL,
    np.dtype(np.float16): FLOAT16,
    np.dtype(np.float32): FLOAT32,
    np.dtype(ml_dtypes.bfloat16): BFLOAT16,
    np.dtype(np.uint32): FLOAT32,  # Read as it is: recover it with `to_bits`.
    np.dtype(np.int64): -1,  # Only for `integer_at`.
}


@record
class View(NamedTuple):
    """An array with four axes, whose rows lie along the last. Strides are in bytes."""

    storage: int = 0  # Zero stands for an argument that was not given.
    address: int = 0
    length: int = 0
    stride0: int = 0
    stride1: int = 0
    stride2: int = 0
    step: int = 0


ABSENT = View()


def view(array: Array | None, length: int | None = None) -> View:
    """Describe an array of up to four axes, which the caller must keep alive.

    Missing axes and axes of size one broadcast; the last does so to `length`.
    """
    if array is None:
        return ABSENT
    shape = (1,) * (4 - array.ndim) + array.shape
    strides = (0,) * (4 - array.ndim) + array.strides
    length = shape[3] if length is None else length
    steps = (0 if size == 1 else stride for size, stride in zip(shape, strides, strict=True))
    return View(STORAGE[array.dtype], array.ctypes.data, length, *steps)


class Row(Value):
    """One row of a `View`: its storage code, address, length and step."""

    llvm_type = ir.LiteralStructType([INT64] * 4)

    def fields(self) -> list[Any]:
        """Return the four fields as LLVM values."""
        return [builder().extract_value(self.llvm, i) for i in range(4)]


@primitive
def address_of(array: View, i: int, j: int, k: int) -> int:
    """Return the address of `array[i, j, k, 0]`."""
    address: int = _field(array, "address")
    for axis, index in enumerate((i, j, k)):
        address = builder().add(address, builder().mul(index, _field(array, f"stride{axis}")))
    return address


@primitive
def row_of(array: View, i: int, j: int, k: int) -> Row:
    """Return `array[i, j, k, :]`."""
    storage, length, step = (_field(array, name) for name in ("storage", "length", "step"))
    fields = storage, address_of(array, i, j, k), length, step
    return Row(cgutils.make_anonymous_struct(builder(), fields))


@primitive
def moved(row: Row, offset: int) -> Row:
    """Return the row `offset` bytes on."""
    return Row(builder().insert_value(row.llvm, builder().add(row.fields()[1], offset), 1))


@primitive
def read(row: Row, start: int) -> Vector:
    """Return the vector from `start` on, which must lie inside the row.

    Lanes past the end are zero. Booleans come as an additive mask: 0 if true, else -inf.
    """
    b, place = builder(), _Place(row, start)
    source = cgutils.alloca_once_value(b, place.pointer)
    with b.if_then(b.not_(place.direct), likely=False):
        b.store(lanes_of(INT32)(None), b.bitcast(place.buffer, lanes_of(INT32).as_pointer()))
        place.copy(place.buffer, place.size, place.pointer, place.step)
        b.store(place.buffer, source)
    result = cgutils.alloca_once(b, Vector.llvm_type)

    def load(element: Any, widen: Callable[[Any], Vector]) -> Callable[[], None]:
        def emit() -> None:
            pointer = b.bitcast(b.load(source), lanes_of(element).as_pointer())
            b.store(widen(b.load(pointer, align=1)).llvm, result)

        return emit

    place.switch(
        {
            FLOAT32: load(ir.FloatType(), Vector),
            BFLOAT16: load(INT16, formats.from_bfloat16),
            FLOAT16: load(INT16, formats.from_float16),
            BOOL: load(INT8, formats.from_bool),
        }
    )
    return Vector(b.load(result))


@primitive
def write(row: Row, start: int, value: Vector) -> None:
    """Round `value` to the row's dtype and store the lanes that fit, from `start` on."""
    b, place = builder(), _Place(row, start)
    target = b.select(place.direct, place.pointer, place.buffer)

    def store(narrow: Callable[[Vector], Any]) -> Callable[[], None]:
        def emit() -> None:
            bits = narrow(value)
            b.store(bits, b.bitcast(target, bits.type.as_pointer()), align=1)

        return emit

    place.switch(
        {
            FLOAT32: store(lambda x: x.llvm),
            BFLOAT16: store(formats.to_bfloat16),
            FLOAT16: store(formats.to_float16),
        }
    )
    with b.if_then(b.not_(place.direct), likely=False):
        place.copy(place.pointer, place.step, place.buffer, place.size)


@primitive
def prefetch(row: Row, start: int) -> None:
    """Ask for the cache line at `start`. This never faults, wherever it points."""
    _, address, _, step = row.fields()
    pointer = _bytes_at(builder().add(address, builder().mul(start, step)))
    call("llvm.prefetch.p0", ir.VoidType(), pointer, INT32(0), INT32(3), INT32(1))


@primitive
def integer_at(address: int) -> int:
    """Return the int64 at `address`."""
    return builder().load(builder().inttoptr(address, INT64.as_pointer()), align=1)


@primitive
def float_at(address: int) -> float:
    """Return the float32 at `address`."""
    return builder().load(builder().inttoptr(address, Floats.llvm_type), align=1)


@primitive
def set_float_at(address: int, value: float) -> None:
    """Store a float32 at `address`."""
    builder().store(value, builder().inttoptr(address, Floats.llvm_type), align=1)


@inline
def add_to_row(array: View, row: Row, source: Floats, begin: int, end: int) -> None:
    """Add `source` to `row[begin:end]`, or its sum if the row is one broadcast element.

    `end` is a whole number of vectors from `begin` or the row's end, where `source` is zero.
    """
    if array.step != 0:
        for j in range(begin, end, LANES):
            write(row, j, read(row, j) + source[j - begin])
        return
    total = splat(0.0)
    for j in range(0, end - begin, LANES):
        total += source[j]
    write(row, 0, read(row, 0) + sum_across(total))


def _field(array: Any, name: str) -> Any:
    word = builder().load(builder().gep(array, [INT64(View._fields.index(name))]), align=1)
    word.set_metadata("invariant.load", builder().module.add_metadata([]))
    return word


def _bytes_at(address: Any) -> Any:
    return builder().inttoptr(address, INT8.as_pointer())


class _Place:
    """Where one vector of a row lies. Tails and strided rows pass through a buffer."""

    def __init__(self, row: Row, start: int) -> None:
        b = builder()
        self.storage, address, length, self.step = row.fields()
        self.size = b.and_(self.storage, INT64(7))
        self.pointer = _bytes_at(b.add(address, b.mul(start, self.step)))
        self.remaining = b.sub(length, start)
        dense = b.icmp_signed("==", self.step, self.size)
        last_direct = b.select(dense, b.sub(length, INT64(LANES)), INT64(-1))
        self.direct = b.icmp_signed("<=", start, last_direct)
        self.buffer = b.bitcast(cgutils.alloca_once(b, Vector.llvm_type), INT8.as_pointer())

    def copy(self, target: Any, target_step: Any, source: Any, source_step: Any) -> None:
        """Copy the elements that lie inside the row, and touch no other byte."""
        b = builder()
        count = call("llvm.smin.i64", INT64, self.remaining, INT64(LANES))
        arguments = target, target_step, source, source_step, self.size, count
        if not AVX512:
            b.call(_strided_copy(b.module), arguments)
            return
        with b.if_else(b.icmp_signed("==", self.step, self.size), likely=True) as (tail, strided):
            with tail:
                _masked_copy(target, source, b.mul(count, self.size), target is self.buffer)
            with strided:
                b.call(_strided_copy(b.module), arguments)

    def switch(self, cases: dict[int, Callable[[], None]]) -> None:
        """Emit each case under a test of the storage code. The last needs no test."""
        (code, emit), *others = cases.items()
        if not others:
            emit()
            return
        matches = builder().icmp_signed("==", self.storage, INT64(code))
        with builder().if_else(matches) as (then, otherwise):
            with then:
                emit()
            with otherwise:
                self.switch(dict(others))


def _masked_copy(target: Any, source: Any, count: Any, whole_target: bool) -> None:
    """Copy fewer than 64 bytes with AVX-512, which skips masked bytes without faulting."""
    b, line = builder(), ir.VectorType(INT8, 64)
    mask = b.bitcast(b.sub(b.shl(INT64(1), count), INT64(1)), ir.VectorType(ir.IntType(1), 64))
    source, target = (b.bitcast(pointer, line.as_pointer()) for pointer in (source, target))
    data = call("llvm.masked.load.v64i8.p0", line, source, INT32(1), mask, line(None))
    if whole_target:  # The load that follows would stall behind a masked store.
        b.store(data, target, align=1)
    else:
        call("llvm.masked.store.v64i8.p0", ir.VoidType(), data, target, INT32(1), mask)


def _strided_copy(module: Any) -> Any:
    """Return a function that copies element by element, kept out of line to keep loops small."""
    pointer = INT8.as_pointer()
    signature = ir.FunctionType(ir.VoidType(), [pointer, INT64, pointer, INT64, INT64, INT64])
    function = cgutils.get_or_insert_function(module, signature, "opspec_strided_copy")
    if not function.is_declaration:
        return function
    function.linkage = "linkonce_odr"
    function.attributes.add("noinline")
    function.attributes.add("optsize")
    b = ir.IRBuilder(function.append_basic_block())
    target, target_step, source, source_step, size, count = function.args
    for element in (INT32, INT16, INT8):
        matches = b.icmp_signed("==", size, INT64(element.width // 8))
        with b.if_then(matches), cgutils.for_range(b, count) as loop:
            to, origin = (
                b.bitcast(b.gep(base, [b.mul(loop.index, step)]), element.as_pointer())
                for base, step in ((target, target_step), (source, source_step))
            )
            b.store(b.load(origin, align=1), to, align=1)
    b.ret_void()
    return function
