"""Copies a kernel's arguments from Python objects into its job, in compiled code.

An array is read from NumPy's own struct, or through DLPack's C interface, with no call of Python.
So a PyTorch tensor needs no NumPy view, and new sizes cost no more than repeated ones.
"""

import functools
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from opspec_cpu.private_api import ARRAY_FIELDS
from opspec_cpu.simd import cpython
from opspec_cpu.simd.compiler import (
    INT64,
    NUMBA_TYPES,
    builder,
    compile_to_address,
    inline,
    primitive,
    routine,
)
from opspec_cpu.simd.memory import int32_at, integer_at, set_integer_at, stack_words
from opspec_cpu.simd.record import RecordType, record
from opspec_cpu.simd.storage import (
    BFLOAT16,
    BOOL,
    BYTES,
    FLOAT16,
    FLOAT32,
    INTEGERS,
    INTEGERS_32,
    SIZES,
    STORAGE,
    STRIDES,
    View,
)

INTEGER, _FLOAT, _VIEW, _RECORD = range(4)
_IS_A_VIEW, _IS_NUMPYS = range(2)
_DLPACK_FLOAT, _DLPACK_BFLOAT, _DLPACK_BOOL = 2, 4, 6
_VIEW_WORDS = len(View._fields)
_DATA, _RANK, _SHAPE, _STRIDES, _DTYPE = ARRAY_FIELDS
_TYPE = object.__basicsize__ - 8  # An object's header ends with its type.

# Storage (-1 if it has raised), address, elements, rank, where the sizes and the strides lie, and
# the bytes in a stride of 1.
_Layout = tuple[int, int, int, int, int, int, int]


class Step(NamedTuple):
    """Copy an `item` of the tuple that is open at `depth` to the word `target` of the job."""

    kind: int
    depth: int
    item: int
    target: int


def steps_for(layout: RecordType, first: int, depth: int = 0, start: int = 0) -> Iterator[Step]:
    """How to fill a record from a tuple, in which its fields begin at the index `first`."""
    for index, (offset, field) in enumerate(layout.fields.values(), first):
        if field == NUMBA_TYPES[View]:
            yield Step(_VIEW, depth, index, start + offset)
        elif isinstance(field, RecordType):
            yield Step(_RECORD, depth, index, start + offset)
            yield from steps_for(field, 0, depth + 1, start + offset)
        else:
            kind = _FLOAT if field == NUMBA_TYPES[float] else INTEGER
            yield Step(kind, depth, index, start + offset)


class _Readers(dict[type, int]):
    """How to read each type that may stand for a `View`. Other values are DLPack's functions."""

    def __missing__(self, kind: type) -> int:
        reader = _IS_NUMPYS if issubclass(kind, np.ndarray) else cpython.dlpack_reader(kind)
        if reader is None:
            raise TypeError(f"expected an array, got {kind.__name__}")
        return self.setdefault(kind, reader)


_READERS = _Readers({View: _IS_A_VIEW})
_FREED = "A tensor has had its memory freed. Restore its storage before it is used."
_TOO_MANY_AXES = "A kernel's arrays have at most four axes."


@record
class Objects(NamedTuple):
    """The Python objects that compiled code uses, by address. It cannot hold them: it is cached."""

    none: int = id(None)
    readers: int = id(_READERS)
    numpy_storage: int = id(STORAGE)
    error: int = id(RuntimeError)
    freed: int = id(_FREED)
    too_many_axes: int = id(_TOO_MANY_AXES)


def can_read(kind: type) -> bool:
    """Whether an array of this type may stand for a `View`."""
    return issubclass(kind, np.ndarray) or cpython.dlpack_reader(kind) is not None


@inline
def _look_up(table: int, key: int) -> int:
    """Return an integer from a dict, or -1 if that has raised."""
    found = cpython.item(table, key)
    if not found:
        return -1
    value = cpython.as_integer(found)
    cpython.release(found)
    return value


@inline
def _dlpack_storage(dtype: int) -> int:
    """Of a DLDataType, which begins with its kind and bits.

    The catalogue lets no other dtype through: not float64, int16 or fp8.
    """
    kind, bits = dtype & 255, dtype >> 8 & 255
    if kind == _DLPACK_FLOAT:
        return FLOAT32 if bits == 32 else FLOAT16
    if kind == _DLPACK_BFLOAT:
        return BFLOAT16
    if bits == 8:
        return BOOL if kind == _DLPACK_BOOL else BYTES
    return INTEGERS if bits == 64 else INTEGERS_32


@inline
def _describe(objects: Objects, reader: int, value: int, tensor: int) -> _Layout:
    """`tensor` has room for a DLTensor: data, device, ndim, dtype, shape, strides, byte_offset."""
    if reader == _IS_NUMPYS:
        storage, unit = _look_up(objects.numpy_storage, integer_at(value + _DTYPE)), 1
        address, rank = integer_at(value + _DATA), int32_at(value + _RANK)
        shape, strides = integer_at(value + _SHAPE), integer_at(value + _STRIDES)
    elif reader != -1 and cpython.describe_with(reader, value, tensor):
        dtype = int32_at(tensor + 20)
        storage, unit = _dlpack_storage(dtype), (dtype >> 8 & 255) >> 3
        address, rank = integer_at(tensor) + integer_at(tensor + 40), int32_at(tensor + 16)
        shape, strides = integer_at(tensor + 24), integer_at(tensor + 32)
    else:
        return -1, 0, 0, 0, 0, 0, 0
    count = 1
    for axis in range(rank):
        count *= integer_at(shape + 8 * axis)
    if count and not address:
        cpython.raise_error(objects.error, objects.freed)
        storage = -1
    return storage, address, count, rank, shape, strides, unit


@routine
def _copy_view(objects: Objects, value: int, view: int) -> int:
    """Return 0 if it has raised."""
    if value == objects.none:
        for index in range(_VIEW_WORDS):
            set_integer_at(view + 8 * index, 0)
        return 1
    reader = _look_up(objects.readers, integer_at(value + _TYPE))
    if reader == _IS_A_VIEW:
        for index in range(_VIEW_WORDS):
            set_integer_at(view + 8 * index, cpython.as_integer(cpython.tuple_item(value, index)))
        return 1

    layout = _describe(objects, reader, value, stack_words())
    storage, address, _, rank, shape, strides, unit = layout
    if storage == -1:
        return 0
    if rank > 4:
        cpython.raise_error(objects.error, objects.too_many_axes)
        return 0
    set_integer_at(view, storage)
    set_integer_at(view + 8, address)
    for axis in range(4):  # As `storage.view` does.
        own = 8 * (axis + rank - 4)
        size = integer_at(shape + own) if own >= 0 else 1
        stride = integer_at(strides + own) * unit if size > 1 else 0
        set_integer_at(view + SIZES + 8 * axis, size)
        set_integer_at(view + STRIDES + 8 * axis, stride)
    return 1


@routine
def copy_arguments(objects: Objects, steps: int, count: int, arguments: int, job: int) -> int:
    """Follow the `count` steps that lie at the address `steps`. Return 0 if one has raised."""
    open_tuples = stack_words()
    set_integer_at(open_tuples, arguments)
    for step in range(steps, steps + 32 * count, 32):
        kind, parent = integer_at(step), open_tuples + 8 * integer_at(step + 8)
        value = cpython.tuple_item(integer_at(parent), integer_at(step + 16))
        target = job + 8 * integer_at(step + 24)
        if not value:
            return 0
        if kind == _VIEW:
            if not _copy_view(objects, value, target):
                return 0
        elif kind == _RECORD:
            set_integer_at(parent + 8, value)
        elif kind == _FLOAT:
            set_integer_at(target, cpython.as_float64_bits(value))
        else:
            set_integer_at(target, cpython.as_integer(value))
    return 0 if cpython.has_raised() else 1


@primitive
def _objects_at(address: int) -> Objects:
    return builder().inttoptr(address, INT64.as_pointer())


def _describe_each(bound: int, arguments: int) -> int:
    objects, tensor = _objects_at(cpython.bytes_start(bound)), stack_words()
    entry, length = (
        cpython.as_integer(cpython.tuple_item(arguments, 0)),
        cpython.tuple_size(arguments),
    )
    for index in range(1, length):
        value = cpython.tuple_item(arguments, index)
        reader = _look_up(objects.readers, integer_at(value + _TYPE))
        storage, address, count, rank, shape, strides, unit = _describe(
            objects, reader, value, tensor
        )
        if storage == -1:
            return 0
        dense, has_gaps = storage & 7, False
        for axis in range(8 * rank - 8, -8, -8):
            size = integer_at(shape + axis)
            has_gaps |= size > 1 and integer_at(strides + axis) * unit != dense
            dense *= size
        for place, word in enumerate((storage, address, count, int(has_gaps))):
            set_integer_at(entry + 8 * place, word)
        entry += 32
    return cpython.new_integer(length - 1)


@functools.cache
def describer() -> Callable[..., int]:
    """Return `describe(address, *arrays)`, which leaves four words there for each array of floats.

    They are its storage, address and size, and 1 unless it is C-contiguous.
    """
    objects = np.array(Objects(), np.int64).tobytes()
    return cpython.builtin(compile_to_address(_describe_each), objects)
