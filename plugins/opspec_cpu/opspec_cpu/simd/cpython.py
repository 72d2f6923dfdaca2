"""Python's C API and DLPack's, for compiled code. Objects and pointers are `int`s, and 0 is NULL.

With these, compiled code is itself a built-in function, and reads its arguments where they lie.
"""

import ctypes
from collections.abc import Callable
from typing import Any

from llvmlite import ir

from opspec_cpu.simd.compiler import INT8, INT32, INT64, builder, call, primitive

_POINTER, _VOID = INT8.as_pointer(), ir.VoidType()
_TAKES_A_TUPLE = 1  # METH_VARARGS


class _MethodDefinition(ctypes.Structure):
    _fields_ = (
        ("name", ctypes.c_char_p),
        ("function", ctypes.c_void_p),
        ("flags", ctypes.c_int),
        ("doc", ctypes.c_char_p),
    )


def _from_python(name: str, result: Any, *parameters: Any) -> Any:
    return ctypes.PYFUNCTYPE(result, *parameters)((name, ctypes.pythonapi))


_definitions: list[_MethodDefinition] = []  # A built-in function does not own its definition.


def builtin(address: int, bound_to: object) -> Callable[..., Any]:
    """Return the compiled `function(bound_to, arguments)` at `address` as a built-in function."""
    _definitions.append(_MethodDefinition(b"launch", address, _TAKES_A_TUPLE, None))
    pointer, anything = ctypes.c_void_p, ctypes.py_object
    new = _from_python("PyCFunction_NewEx", anything, pointer, anything, pointer)
    return new(ctypes.addressof(_definitions[-1]), bound_to, None)


def dlpack_reader(kind: type) -> int | None:
    """Return the address of the function that describes such an array as a DLTensor, if any."""
    capsule = getattr(kind, "__dlpack_c_exchange_api__", None)
    if capsule is None:
        return None
    unwrap = _from_python(
        "PyCapsule_GetPointer", ctypes.c_size_t, ctypes.py_object, ctypes.c_char_p
    )
    table = unwrap(capsule, b"dlpack_exchange_api")
    major_version = ctypes.c_uint32.from_address(table).value
    # After a header of two words, `dltensor_from_py_object_no_sync` is the fourth entry.
    return ctypes.c_size_t.from_address(table + 8 * 5).value or None if major_version == 1 else None


def _pointer(address: Any) -> Any:
    return builder().inttoptr(address, _POINTER)


def _address_from(name: str, *arguments: Any) -> Any:
    return builder().ptrtoint(call(name, _POINTER, *arguments), INT64)


@primitive
def describe_with(reader: int, array: int, tensor: int) -> bool:
    """Have a `dlpack_reader` fill in `tensor`. Return false if it has raised."""
    b, signature = builder(), ir.FunctionType(INT32, [_POINTER, _POINTER])
    status = b.call(b.inttoptr(reader, signature.as_pointer()), [_pointer(array), _pointer(tensor)])
    return b.icmp_signed("==", status, INT32(0))


@primitive
def tuple_item(items: int, index: int) -> int:
    """Return a borrowed reference."""
    return _address_from("PyTuple_GetItem", _pointer(items), index)


@primitive
def tuple_size(items: int) -> int:
    return call("PyTuple_Size", INT64, _pointer(items))


@primitive
def item(mapping: int, key: int) -> int:
    """Return a new reference to `mapping[key]`."""
    return _address_from("PyObject_GetItem", _pointer(mapping), _pointer(key))


@primitive
def call_function(function: int) -> int:
    """Return a new reference to `function()`."""
    return _address_from("PyObject_CallNoArgs", _pointer(function))


@primitive
def bytes_start(value: int) -> int:
    return _address_from("PyBytes_AsString", _pointer(value))


@primitive
def new_integer(value: int) -> int:
    return _address_from("PyLong_FromLongLong", value)


@primitive
def as_integer(value: int) -> int:
    """Return -1 if it has raised."""
    return call("PyLong_AsLongLong", INT64, _pointer(value))


@primitive
def as_float64_bits(value: int) -> int:
    return builder().bitcast(call("PyFloat_AsDouble", ir.DoubleType(), _pointer(value)), INT64)


@primitive
def release(value: int) -> None:
    """Give up a reference, which may be NULL."""
    call("Py_DecRef", _VOID, _pointer(value))


@primitive
def has_raised() -> bool:
    return builder().icmp_signed("!=", _address_from("PyErr_Occurred"), INT64(0))


@primitive
def raise_error(kind: int, message: int) -> None:
    call("PyErr_SetObject", _VOID, _pointer(kind), _pointer(message))


@primitive
def raise_no_memory() -> None:
    _address_from("PyErr_NoMemory")


@primitive
def allocate(size: int) -> int:
    return _address_from("PyMem_RawMalloc", size)


@primitive
def free(address: int) -> None:
    call("PyMem_RawFree", _VOID, _pointer(address))


@primitive
def drop_gil() -> int:
    return _address_from("PyEval_SaveThread")


@primitive
def take_gil(thread_state: int) -> None:
    call("PyEval_RestoreThread", _VOID, _pointer(thread_state))
