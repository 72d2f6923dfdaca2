"""Every use that this plugin makes of Numba's and NumPy's private interfaces."""

import ctypes
from collections.abc import Callable
from typing import Any

import numpy as np
from numba.core import caching, cgutils, codegen
from numba.core.typeconv import Conversion
from numba.core.typing import templates
from numpy.typing import NDArray

# Helpers that emit LLVM code. `numba.extending` has no equivalents.
alloca, alloca_value = cgutils.alloca_once, cgutils.alloca_once_value
for_range, for_range_slice = cgutils.for_range, cgutils.for_range_slice
make_struct, declare_function = cgutils.make_anonymous_struct, cgutils.get_or_insert_function

AttributeTemplate = templates.AttributeTemplate  # The base that `infer_getattr` requires.
SAFE_CONVERSION = Conversion.safe  # What a type's `can_convert_to` returns.
host_cpu_features = codegen.get_host_cpu_features

# Undocumented compile options: no reference counting, and no entry points for Python or C.
NO_RUNTIME = {"_nrt": False}
NO_WRAPPERS = {"no_cpython_wrapper": True, "no_cfunc_wrapper": True}

# Where NumPy's C macros find an array's data, rank, shape, strides and dtype, in bytes.
ARRAY_FIELDS = tuple(object.__basicsize__ + 8 * word for word in (0, 1, 2, 3, 5))


def type_operator(operator: Callable[..., Any], resolve: Callable[[Any], Any]) -> None:
    """Type calls of `operator` by `resolve(argument_types)`, which gives a signature or `None`."""
    members = {"generic": lambda _, arguments, keywords: resolve(arguments)}
    templates.infer_global(operator)(type("Operator", (templates.AbstractTemplate,), members))


def set_cache_key(function: Callable[..., Any], key: str) -> None:
    """Give `function` separate cache files for each `key`. Numba names them by `__qualname__`."""
    function.__qualname__ = f"{function.__name__}_{key}"


def clear_cache(function: Callable[..., Any]) -> None:
    caching.FunctionCache(function).flush()


def data_address(array: NDArray[Any]) -> int:
    """Return `array.ctypes.data` in a fifth of the time, from where NumPy's C macros read it."""
    if not isinstance(array, np.ndarray):
        raise TypeError(f"expected a NumPy array, got {type(array).__name__}")
    return ctypes.c_size_t.from_address(id(array) + ARRAY_FIELDS[0]).value
