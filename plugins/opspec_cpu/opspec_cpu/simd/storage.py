"""Reading and writing the caller's arrays, whatever their dtype, strides and alignment.

An array reaches compiled code as a `View`: an address, strides and a storage code. Dtype
and stride are tested at run time, once a vector, by branches that always go the same way.
That costs little beside the memory traffic, and one compilation serves every input.
"""

from collections.abc import Callable, Iterator
from typing import Annotated, Any, NamedTuple

import numpy as np
from llvmlite import ir

from opspec_cpu.arrays import Array, data_address
from opspec_cpu.private_api import alloca, for_range
from opspec_cpu.simd import formats
from opspec_cpu.simd.compiler import (
    INT8,
    INT16,
    INT32,
    INT64,
    NUMBA_TYPES,
    Value,
    builder,
    call,
    primitive,
    switch,
)
from opspec_cpu.simd.record import record
from opspec_cpu.simd.target import AVX512, LANES
from opspec_cpu.simd.vector import FLOAT, Floats, Vector, Words, first, lanes_of, splat, splat_word

# The low three bits of a storage code are its size in bytes.
BOOL, FLOAT16, FLOAT32, BFLOAT16 = 1, 2, 4, 8 + 2
# `read` and `write` do not take these. See `read_bytes`, `write_bytes` and `index_at`.
BYTES, FLOAT8_E4M3, FLOAT8_E5M2, INTEGERS, INTEGERS_32 = 8 + 1, 16 + 1, 24 + 1, 8, 8 + 4
_EXTENSIONS = {"bfloat16": BFLOAT16, "float8_e4m3fn": FLOAT8_E4M3, "float8_e5m2": FLOAT8_E5M2}


class _Codes(dict[Any, int]):
    """Storage codes by dtype. Those of `ml_dtypes` are added on first use: it is slow to import."""

    def __missing__(self, dtype: Any) -> int:
        return self.setdefault(dtype, _EXTENSIONS[dtype.name])


STORAGE = _Codes(
    {
        np.dtype(np.bool_): BOOL,
        np.dtype(np.float16): FLOAT16,
        np.dtype(np.float32): FLOAT32,
        np.dtype(np.uint32): FLOAT32,  # Read as it is: recover it with `to_bits`.
        np.dtype(np.uint8): BYTES,
        np.dtype(np.int32): INTEGERS_32,
        np.dtype(np.int64): INTEGERS,
    }
)
_WIDEN: dict[int, tuple[Any, Callable[[Any], Vector]]] = {
    BOOL: (INT8, formats.from_bool),
    FLOAT16: (INT16, formats.from_float16),
    FLOAT32: (FLOAT, Vector),
    BFLOAT16: (INT16, formats.from_bfloat16),
}
_NARROW: dict[int, Callable[[Vector], Any]] = {
    FLOAT16: formats.to_float16,
    FLOAT32: lambda x: x.llvm,
    BFLOAT16: formats.to_bfloat16,
}
_LINE = ir.VectorType(INT8, 64)


@record
class View(NamedTuple):
    """An array with four axes, whose rows lie along the last. Strides are in bytes."""

    storage: int = 0  # Zero stands for an argument that was not given.
    address: int = 0
    size0: int = 0
    size1: int = 0
    size2: int = 0
    length: int = 0
    stride0: int = 0
    stride1: int = 0
    stride2: int = 0
    step: int = 0


Given = Annotated[Any, View]
"""A field that compiled code sees as a `View`, and Python fills with an array or `None`."""
NUMBA_TYPES[Given] = NUMBA_TYPES[View]

ABSENT = View()
SIZES, STRIDES = (8 * View._fields.index(name) for name in ("size0", "stride0"))  # In bytes.


def view(array: Array | None, length: int | None = None) -> View:
    """Describe an array of up to four axes, which the caller must keep alive.

    Missing axes and axes of size one broadcast; the last does so to `length`.
    """
    if array is None:
        return ABSENT
    size0, size1, size2, size3 = (1, 1, 1, 1, *array.shape)[-4:]
    stride0, stride1, stride2, step = (0, 0, 0, 0, *array.strides)[-4:]
    return View(
        STORAGE[array.dtype],
        data_address(array),
        size0,
        size1,
        size2,
        size3 if length is None else length,
        0 if size0 == 1 else stride0,
        0 if size1 == 1 else stride1,
        0 if size2 == 1 else stride2,
        0 if size3 == 1 else step,
    )


class Row(Value):
    """One row of a `View`: its storage code, address, length and step."""

    llvm_type = ir.LiteralStructType([INT64] * 4)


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
    return Row.of(storage, address_of(array, i, j, k), length, step)


@primitive
def column_of(array: View, i: int, j: int, index: int) -> Row:
    """Return `array[i, j, :, index]`."""
    start = builder().mul(index, _field(array, "step"))
    address = builder().add(address_of(array, i, j, INT64(0)), start)
    return Row.of(
        _field(array, "storage"), address, _field(array, "size2"), _field(array, "stride2")
    )


@primitive
def start_of(row: Row) -> int:
    """Return the address of a row."""
    return row.fields()[1]


@primitive
def moved(row: Row, offset: int) -> Row:
    """Return `row` with `offset` bytes added to its address."""
    return Row(builder().insert_value(row.llvm, builder().add(row.fields()[1], offset), 1))


@primitive
def part(row: Row, begin: int, end: int) -> Row:
    """Return `row[begin:end]`."""
    b, (storage, start, _, step) = builder(), row.fields()
    return Row.of(storage, b.add(start, b.mul(begin, step)), b.sub(end, begin), step)


@primitive
def floats_of(row: Row) -> Floats:
    """Return a pointer to a row that is known to be dense float32. Nothing guards its end."""
    return Floats(builder().inttoptr(row.fields()[1], Floats.llvm_type))


@primitive
def read(row: Row, start: int) -> Vector:
    """Return the vector from `start` on, which must lie inside the row.

    Lanes past the end are zero. Booleans come as an additive mask: 0 if true, else -inf.
    """
    b = builder()
    result = alloca(b, Vector.llvm_type)
    is_float32, floats = _dense(row, start, FLOAT)
    with b.if_else(is_float32, likely=True) as (fast, other):
        with fast:
            b.store(_load(floats, FLOAT), result)
        with other:
            for code, pointer in _slow_paths(row, start, reading=True):
                element, widen = _WIDEN[code]
                b.store(widen(_load(pointer, element)).llvm, result)
    return Vector(b.load(result))


@primitive
def read_bytes(row: Row, start: int) -> Words:
    """Return the bytes from `start` on, one to a lane. Lanes past the end are zero."""
    b, slot = builder(), _VectorSlot(row, start)
    with b.if_then(slot.is_staged, likely=False):
        slot.gather()
    return Words(b.zext(_load(slot.vector, INT8), Words.llvm_type))


@primitive
def read_one(row: Row, index: int) -> Vector:
    """Return one element in every lane."""
    return splat(first(read(part(row, index, builder().add(index, INT64(1))), INT64(0))))


def load_dense(address: Any, storage: int) -> Vector:
    """Return the whole vector of a float format at `address`, for use inside primitives."""
    element, widen = _WIDEN[storage]
    return widen(_load(_bytes_at(address), element))


def load_dense_bytes(address: Any) -> Words:
    """Return the whole vector of bytes at `address`, for use inside primitives."""
    return Words(builder().zext(_load(_bytes_at(address), INT8), Words.llvm_type))


@primitive
def write(row: Row, start: int, value: Vector) -> None:
    """Round `value` to the row's dtype and store the lanes that fit, from `start` on."""
    b = builder()
    is_float32, floats = _dense(row, start, FLOAT)
    with b.if_else(is_float32, likely=True) as (fast, other):
        with fast:
            _store(value.llvm, floats)
        with other:
            for code, pointer in _slow_paths(row, start, reading=False):
                _store(_NARROW[code](value), pointer)


@primitive
def write_one(row: Row, index: int, value: Vector) -> None:
    """Store the first lane as one element."""
    write(part(row, index, builder().add(index, INT64(1))), INT64(0), value)


@primitive
def write_result(row: Row, start: int, value: Vector, streaming: bool) -> None:
    """`write`, with a non-temporal store if `streaming`, which needs a line-aligned row.

    The task must then end with `store_fence`.
    """
    is_float32, _ = _dense(row, start, FLOAT)
    with builder().if_else(builder().and_(streaming, is_float32)) as (streamed, cached):
        with streamed:
            stream(row, start, value)
        with cached:
            write(row, start, value)


@primitive
def write_bytes(row: Row, start: int, value: Words) -> None:
    """Store the low byte of each lane that fits, from `start` on."""
    b, slot = builder(), _VectorSlot(row, start)
    _store(b.trunc(value.llvm, lanes_of(INT8)), slot.vector)
    with b.if_then(slot.is_staged, likely=False):
        slot.scatter()


@primitive
def write_lanes(row: Row, start: int, count: int, value: Vector) -> None:
    """Store `count` lanes in a dense float32 row singly: a vector would touch the next line."""
    b, (_, target) = builder(), _dense(row, start, FLOAT)
    with for_range(b, count) as loop:
        b.store(b.extract_element(value.llvm, loop.index), b.gep(target, [loop.index]), align=4)


@primitive
def first_streamable(row: Row) -> int:
    """Return the first index of a dense, aligned float32 row that starts a cache line."""
    b, address = builder(), row.fields()[1]
    return b.lshr(b.and_(b.neg(address), INT64(63)), INT64(2))


@primitive
def stream(row: Row, start: int, value: Vector) -> None:
    """Store an aligned float32 vector non-temporally, without first reading its cache line."""
    b, (_, floats) = builder(), _dense(row, start, FLOAT)
    store = b.store(value.llvm, b.bitcast(floats, Vector.llvm_type.as_pointer()), align=4 * LANES)
    store.set_metadata("nontemporal", b.module.add_metadata([INT32(1)]))


@primitive
def store_fence() -> None:
    """Make what this thread has streamed visible to the others."""
    builder().fence("seq_cst")


@primitive
def prefetch(row: Row, start: int) -> None:
    """Ask for the cache line at `start`. This never faults, wherever it points."""
    _prefetch(row, start, locality=3)


@primitive
def prefetch_far(row: Row, start: int) -> None:
    """Like `prefetch`, into the second-level cache, which can wait for many more lines at once."""
    _prefetch(row, start, locality=2)


def prefetch_at(address: Any, is_fleeting: int) -> None:
    """`prefetch_far` of an address, for use inside primitives. A fleeting line is non-temporal."""
    _emit_prefetch(address, locality=0 if is_fleeting else 2)


def _field(array: Any, name: str) -> Any:
    word = builder().load(builder().gep(array, [INT64(View._fields.index(name))]), align=1)
    word.set_metadata("invariant.load", builder().module.add_metadata([]))
    return word


def _prefetch(row: Row, start: int, locality: int) -> None:
    _, address, _, step = row.fields()
    _emit_prefetch(builder().add(address, builder().mul(start, step)), locality)


def _emit_prefetch(address: Any, locality: int) -> None:
    pointer = _bytes_at(address)
    call("llvm.prefetch.p0", ir.VoidType(), pointer, INT32(0), INT32(locality), INT32(1))


def _bytes_at(address: Any) -> Any:
    return builder().inttoptr(address, INT8.as_pointer())


def _load(pointer: Any, element: Any) -> Any:
    return builder().load(builder().bitcast(pointer, lanes_of(element).as_pointer()), align=1)


def _store(value: Any, pointer: Any) -> None:
    builder().store(value, builder().bitcast(pointer, value.type.as_pointer()), align=1)


def _dense(row: Row, start: int, element: Any) -> tuple[Any, Any]:
    """Return whether a whole, dense vector of `element` lies at `start`, and where it would be."""
    b, (storage, address, length, step) = builder(), row.fields()
    size = INT64(4 if element is FLOAT else 2)
    dense = b.and_(*(b.icmp_signed("==", x, size) for x in (b.and_(storage, INT64(7)), step)))
    # This limit does not change along the row, which leaves a loop one comparison.
    last = b.select(dense, b.sub(length, INT64(LANES)), INT64(-1))
    pointer = b.gep(b.inttoptr(address, element.as_pointer()), [start])
    return b.icmp_signed("<=", start, last), pointer


def _slow_paths(row: Row, start: int, *, reading: bool) -> Iterator[tuple[int, Any]]:
    """Emit a branch for each layout but dense float32, and yield its storage code and pointer."""
    b, storage = builder(), row.fields()[0]
    is_dense, halves = _dense(row, start, INT16)
    with b.if_else(is_dense, likely=True) as (dense, other):
        with dense:
            yield from ((code, halves) for code in switch(storage, BFLOAT16, FLOAT16))
        with other:
            slot, codes = _VectorSlot(row, start), [BFLOAT16, FLOAT16, FLOAT32]
            if reading:
                codes.insert(0, BOOL)
                with b.if_then(slot.is_staged, likely=False):
                    slot.gather()
            yield from ((code, slot.vector) for code in switch(storage, *codes))
            if not reading:
                slot.scatter()


def _opaque(value: Any) -> Any:
    """An optimisation barrier: LLVM cannot see where the result comes from."""
    return builder().asm(ir.FunctionType(INT64, [INT64]), "", "=r,0", [value], side_effect=False)


class _VectorSlot:
    """Where one vector of a row lies. Tails and strided rows are staged in a buffer."""

    def __init__(self, row: Row, start: int) -> None:
        b = builder()
        # LLVM would give each of the values below a loop counter, and spill the fast path's.
        start = _opaque(start)
        storage, address, length, self.step = row.fields()
        self.size = b.and_(storage, INT64(7))
        self.pointer = _bytes_at(b.add(address, b.mul(start, self.step)))
        self.buffer = b.bitcast(alloca(b, Vector.llvm_type), INT8.as_pointer())
        self.count = call("llvm.smin.i64", INT64, b.sub(length, start), INT64(LANES))
        self.is_dense = b.icmp_signed("==", self.step, self.size)
        last_direct = b.select(self.is_dense, b.sub(length, INT64(LANES)), INT64(-1))
        self.is_staged = b.icmp_signed(">", start, last_direct)
        self.vector = b.select(self.is_staged, self.buffer, self.pointer)

    def gather(self) -> None:
        """Fill the buffer with the elements that lie inside the row, and then zeros."""
        for masked in self._copy_paths():
            if masked:
                data = call("llvm.masked.load.v64i8.p0", _LINE, *self._masked_line(), _LINE(None))
                _store(data, self.buffer)
                continue
            with builder().if_else(self._is_broadcast(), likely=True) as (repeated, other):
                with repeated:
                    self._splat()
                with other:
                    _store(Vector.llvm_type(None), self.buffer)
                    self._copy(self.buffer, self.size, self.pointer, self.step)

    def scatter(self) -> None:
        """Store the elements of the buffer that lie inside the row."""
        for masked in self._copy_paths():
            if masked:
                data = builder().bitcast(_load(self.buffer, FLOAT), _LINE)
                call("llvm.masked.store.v64i8.p0", ir.VoidType(), data, *self._masked_line())
            else:
                self._copy(self.pointer, self.step, self.buffer, self.size)

    def _is_broadcast(self) -> Any:
        """Whether a whole vector is one broadcast number, as the cotangent of a sum is."""
        b = builder()
        is_broadcast = b.icmp_signed("==", self.step, INT64(0))
        is_whole = b.icmp_signed("==", self.count, INT64(LANES))
        return b.and_(b.and_(is_broadcast, is_whole), b.icmp_signed(">", self.size, INT64(1)))

    def _splat(self) -> None:
        """Fill the buffer with the element's first and last two bytes, which may be the same."""
        b = builder()
        low, high = (
            b.zext(b.load(b.bitcast(half, INT16.as_pointer()), align=1), INT32)
            for half in (self.pointer, b.gep(self.pointer, [b.sub(self.size, INT64(2))]))
        )
        _store(splat_word(b.or_(low, b.shl(high, INT32(16)))).llvm, self.buffer)

    def _copy_paths(self) -> Iterator[bool]:
        """Yield whether to use AVX-512's byte masks, which never fault, in each branch."""
        if not AVX512:
            yield False
            return
        with builder().if_else(self.is_dense, likely=True) as (tail, strided):
            with tail:
                yield True
            with strided:
                yield False

    def _masked_line(self) -> tuple[Any, Any, Any]:
        b = builder()
        bits = b.sub(b.shl(INT64(1), b.mul(self.count, self.size)), INT64(1))
        mask = b.bitcast(bits, ir.VectorType(ir.IntType(1), _LINE.count))
        return b.bitcast(self.pointer, _LINE.as_pointer()), INT32(1), mask

    def _copy(self, target: Any, target_step: Any, source: Any, source_step: Any) -> None:
        """Copy element by element. A call instead would make the loop around spill its vectors."""
        b = builder()
        with for_range(b, self.count) as loop:
            index = _opaque(loop.index)  # So that LLVM neither unrolls nor vectorises.
            ends = (
                b.gep(target, [b.mul(index, target_step)]),
                b.gep(source, [b.mul(index, source_step)]),
            )
            for size in switch(self.size, 4, 2, 1):
                to, origin = (b.bitcast(end, ir.IntType(8 * size).as_pointer()) for end in ends)
                b.store(b.load(origin, align=1), to, align=1)
