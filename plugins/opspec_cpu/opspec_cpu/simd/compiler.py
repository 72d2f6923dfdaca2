"""Four ways to turn a Python function into machine code.

`primitive`  runs while Numba compiles its caller, and emits LLVM instructions in place.
             Its Python loops unroll, and it costs almost no compile time.
`inline`     is ordinary Numba code, inlined into each caller.
`shared`     is inlined too, and Python can also call it.
`routine`    is ordinary Numba code, compiled once, cached on disk and called by name.

Primitives and routines take their one signature from their annotations, so no input can
cause a second compilation. `int` means int64 and `float` means float32.
"""

import hashlib
import inspect
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, ClassVar, Self, TypeVar

import numba
from llvmlite import binding, ir
from numba import types
from numba.extending import lower_builtin, models, register_jitable, register_model, type_callable

from opspec_cpu import private_api
from opspec_cpu.simd import target

Function = TypeVar("Function", bound=Callable[..., Any])

INT8, INT16, INT32, INT64 = map(ir.IntType, (8, 16, 32, 64))

# What each annotation means to Numba.
NUMBA_TYPES: dict[Any, Any] = {
    None: types.void,
    bool: types.boolean,
    int: types.int64,
    float: types.float32,
}

_OPTIONS = {"error_model": "numpy", **private_api.NO_RUNTIME}  # Kernels neither raise nor allocate.
_builders: list[Any] = []  # Numba compiles under one global lock.


def builder() -> Any:
    """Return the LLVM builder that the running primitive writes to."""
    return _builders[-1]


class Value:
    """An LLVM value with Python operators. Each subclass is also a type in Numba code."""

    llvm_type: ClassVar[Any]

    def __init__(self, llvm: Any) -> None:
        self.llvm = llvm

    def __init_subclass__(cls) -> None:
        NUMBA_TYPES[cls] = ValueType(cls)

    @classmethod
    def of(cls, *fields: Any) -> Self:
        """Make a value whose LLVM type is a struct."""
        return cls(private_api.make_struct(builder(), fields))

    def fields(self) -> list[Any]:
        """Take apart a value whose LLVM type is a struct."""
        return [builder().extract_value(self.llvm, i) for i in range(len(self.llvm_type.elements))]


class ValueType(types.Type):
    """Numba's name for a subclass of `Value`."""

    def __init__(self, wrapper: type[Value]) -> None:
        self.wrapper = wrapper
        super().__init__(wrapper.__name__)


@register_model(ValueType)
class _ValueModel(models.PrimitiveModel):
    def __init__(self, manager: Any, numba_type: ValueType) -> None:
        super().__init__(manager, numba_type, numba_type.wrapper.llvm_type)


def primitive(function: Function) -> Function:
    """Let Numba code call `function`, which gets `Value`s, and scalars as bare LLVM values."""
    _declare(function, function)
    return function


def inline(function: Function) -> Function:
    """Compile `function` as a part of each function that calls it."""
    return numba.njit(forceinline=True, **private_api.NO_WRAPPERS, **_OPTIONS)(function)


def shared(function: Function) -> Function:
    """`inline`, for a function that also runs as Python."""
    return register_jitable(forceinline=True, **_OPTIONS)(function)


def routine(function: Function) -> Function:
    """Compile `function` now, so that its callers hold only a call and compile quickly.

    It returns an `int` or nothing, and all that it calls must already be defined.
    """
    name = f"{function.__module__}.{function.__name__}"
    binding.add_symbol(name, compile_to_address(function))
    void = _signature(function).return_type == types.void

    def emit(*arguments: Any) -> Any:
        return call(name, ir.VoidType() if void else INT64, *map(_unwrap, arguments))

    _declare(function, emit)
    return function


_compiled: list[Any] = []  # An address is valid for as long as its owner lives.


def compile_to_address(function: Callable[..., Any], **options: Any) -> int:
    """Compile `function` with the C calling convention, or load it from the cache."""
    _compiled.append(_cached(function, **(options or _OPTIONS)))
    return int(_compiled[-1].address)


def _cached(function: Callable[..., Any], **options: Any) -> Any:
    """Apply `numba.cfunc`, with a disk cache that is safe to share."""
    # Numba's own key misses an edit to another file, and processes that compile for
    # different targets at once can swap their numbered data files.
    private_api.set_cache_key(function, _DIGEST)
    compile_cached = numba.cfunc(_signature(function), cache=True, **options)
    try:
        try:
            return compile_cached(function)
        except Exception:  # A damaged file can raise anything. A real error recurs below.
            private_api.clear_cache(function)
            return compile_cached(function)
    except (RuntimeError, OSError):  # Nowhere to write.
        return numba.cfunc(_signature(function), **options)(function)


def call(name: str, result: Any, *arguments: Any) -> Any:
    """Emit a call to an LLVM intrinsic or another external function."""
    signature = ir.FunctionType(result, [argument.type for argument in arguments])
    function = private_api.declare_function(builder().module, signature, name)
    return builder().call(function, arguments)


def switch(value: Any, case: int, *others: int) -> Iterator[int]:
    """Yield each case that `value` may be, with the builder in the branch that handles it."""
    if not others:
        yield case
        return
    with builder().if_else(builder().icmp_signed("==", value, INT64(case))) as (then, otherwise):
        with then:
            yield case
        with otherwise:
            yield from switch(value, *others)


def integer(value: Any) -> Any:
    """Return a Python or LLVM integer as an LLVM one."""
    return INT64(value) if isinstance(value, int) else value


def lower(key: Any, signature: Any, emit: Callable[..., Any]) -> None:
    """Implement a call to `key` with the given signature by running `emit`."""

    @lower_builtin(key, *signature.args)
    def _(context: Any, llvm_builder: Any, _: Any, values: Any) -> Any:
        _builders.append(llvm_builder)
        try:
            result = emit(*map(_wrap, signature.args, values))
        finally:
            _builders.pop()
        void = signature.return_type == types.void
        return context.get_dummy_value() if void else _unwrap(result)


def _declare(function: Callable[..., Any], emit: Callable[..., Any]) -> None:
    signature = _signature(function)

    def typer(*_: Any) -> Any:
        return signature  # Numba casts the arguments to fit.

    typer.__signature__ = inspect.signature(function)  # type: ignore[attr-defined]
    type_callable(function)(lambda _: typer)
    lower(function, signature, emit)


def _signature(function: Callable[..., Any]) -> Any:
    hints = inspect.get_annotations(function, eval_str=True)
    *parameters, result = (NUMBA_TYPES[hint] for hint in hints.values())
    return result(*parameters)


def _wrap(numba_type: Any, llvm: Any) -> Any:
    return numba_type.wrapper(llvm) if isinstance(numba_type, ValueType) else llvm


def _unwrap(value: Any) -> Any:
    return value.llvm if isinstance(value, Value) else value


def _digest() -> str:
    digest = hashlib.sha256(target.NAME.encode())
    for source in sorted(Path(__file__).parents[1].rglob("*.py")):
        digest.update(source.read_bytes())
    return digest.hexdigest()[:16]


_DIGEST = _digest()
