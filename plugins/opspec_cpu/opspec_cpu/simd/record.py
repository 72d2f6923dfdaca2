"""Named tuples that compiled code reads from memory: how a kernel gets its arguments.

Passing a pointer, whatever the fields, lets every kernel share one thread launcher.
"""

from typing import Any, TypeVar

from llvmlite import ir
from numba import types
from numba.extending import infer_getattr, lower_cast, lower_getattr_generic, models, register_model

from opspec_cpu.private_api import SAFE_CONVERSION, AttributeTemplate
from opspec_cpu.simd.compiler import INT64, NUMBA_TYPES, Value, builder, primitive

Class = TypeVar("Class", bound=type)


class AnyRecord(Value):
    """A parameter that takes a record of any class."""

    llvm_type = INT64.as_pointer()


class RecordType(types.Type):
    """A pointer to the fields of a named tuple, eight bytes each, with nested ones in place."""

    def __init__(self, cls: type) -> None:
        self.fields: dict[str, tuple[int, Any]] = {}
        self.words = 0
        for name, hint in cls.__annotations__.items():
            field = NUMBA_TYPES[hint]
            self.fields[name] = self.words, field
            self.words += field.words if isinstance(field, RecordType) else 1
        super().__init__(f"{cls.__module__}.{cls.__name__}")

    def can_convert_to(self, context: Any, other: Any) -> Any:
        return SAFE_CONVERSION if other == NUMBA_TYPES[AnyRecord] else None


def record(cls: Class) -> Class:
    """Register a `NamedTuple` of `int`, `float`, `bool` and other records."""
    NUMBA_TYPES[cls] = RecordType(cls)
    return cls


@primitive
def first_word(fields: AnyRecord) -> int:
    """Return the address at which a record begins."""
    return builder().ptrtoint(fields.llvm, INT64)


@lower_cast(RecordType, NUMBA_TYPES[AnyRecord])
def _forget_class(context: Any, builder: Any, old: Any, new: Any, pointer: Any) -> Any:
    return pointer


@register_model(RecordType)
class _RecordModel(models.PrimitiveModel):
    def __init__(self, manager: Any, numba_type: RecordType) -> None:
        super().__init__(manager, numba_type, INT64.as_pointer())

    def from_argument(self, builder: Any, value: Any) -> Any:
        # Or LLVM would leave in a loop each read that follows a branch, and all that depends on it.
        if isinstance(value, ir.Argument):
            value.attributes.dereferenceable = 8 * self.fe_type.words
        return value


@infer_getattr
class _FieldTypes(AttributeTemplate):
    key = RecordType

    def generic_resolve(self, numba_type: RecordType, name: str) -> Any:
        return numba_type.fields[name][1] if name in numba_type.fields else None


@lower_getattr_generic(RecordType)
def _load_field(context: Any, builder: Any, numba_type: RecordType, base: Any, name: str) -> Any:
    offset, field = numba_type.fields[name]
    pointer = builder.gep(base, [INT64(offset)])
    if isinstance(field, RecordType):
        return pointer
    word = builder.load(pointer, align=1)
    # No store changes a record, so LLVM may lift this load out of any loop.
    word.set_metadata("invariant.load", builder.module.add_metadata([]))
    if field == types.float32:
        return builder.fptrunc(builder.bitcast(word, ir.DoubleType()), ir.FloatType())
    return context.cast(builder, word, types.int64, field)
