"""NVIDIA's library of mathematical functions, computed in float64 and rounded once."""

import functools
import math
import re
import statistics
from dataclasses import dataclass
from typing import Any

import numpy as np
import triton.language as tl
from triton.language.extra import libdevice
from triton.language.extra.cuda import libdevice as nvidia
from triton.language.extra.hip import libdevice as amd
from triton.runtime.interpreter import InterpreterBuilder, TensorHandle, interpreter_semantic

from opspec_conformance._interpreter.handles import Method, handle_of


def _each(function: Method, at_pole: float = math.nan) -> Method:
    def total(x: float) -> float:
        try:
            return function(x)
        except OverflowError:
            return math.inf
        except ValueError:
            return at_pole

    return np.vectorize(total, otypes=[np.float64])


def _quantile(p: float) -> float:
    return math.copysign(math.inf, p - 0.5) if p in (0, 1) else statistics.NormalDist().inv_cdf(p)


def _erfinv(x: Any) -> Any:
    """Near 0, where `1 - x` loses the digits of `x`, it takes the series."""
    near = math.sqrt(math.pi) / 2 * (x + math.pi / 12 * x**3)
    return np.where(abs(x) < 1e-4, near, np.copysign(_erfcinv(1 - abs(x)), x))


def _erfcinv(x: Any) -> Any:
    return -_each(_quantile)(x / 2) / math.sqrt(2)


def _round(x: Any) -> Any:
    """Halves go away from zero."""
    return np.where(abs(x - np.trunc(x)) == 0.5, np.trunc(x) + np.sign(x), np.rint(x))


def _on_bits(function: Method) -> Method:
    def of_integers(x: Any) -> Any:
        return np.vectorize(lambda n: function(np.binary_repr(n, 8 * x.itemsize)))(x)

    return of_integers


_AS_IN_NUMPY = (
    "abs fabs floor ceil trunc rint sqrt cbrt exp exp2 expm1 log log2 log10 log1p sin cos tan sinh "
    "cosh tanh asin acos atan atan2 asinh acosh atanh hypot pow fmod copysign signbit isnan isinf "
    "ldexp"
)
_FUNCTIONS: dict[str, Method] = {
    **{name: getattr(np, name) for name in _AS_IN_NUMPY.split()},
    **dict.fromkeys(("nearbyint", "llrint", "float2int", "float2ll", "double2int"), np.rint),
    **dict.fromkeys(("int2float", "uint2float", "ll2float", "double2float"), np.positive),
    **dict.fromkeys(("finite", "isfinite"), np.isfinite),
    **dict.fromkeys(("round", "llround"), _round),
    **dict.fromkeys(("div", "fdivide"), np.divide),
    **dict.fromkeys(("clz", "clzll"), _on_bits(lambda bits: len(bits) - len(bits.lstrip("0")))),
    **dict.fromkeys(("popc", "popcll"), _on_bits(lambda bits: bits.count("1"))),
    **dict.fromkeys(("ffs", "ffsll"), _on_bits(lambda bits: bits[::-1].find("1") + 1)),
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "fma": lambda x, y, z: x * y + z,
    "rcp": np.reciprocal,
    "llabs": np.abs,
    "powi": np.pow,
    "scalbn": np.ldexp,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "rcbrt": lambda x: 1 / np.cbrt(x),
    "rhypot": lambda x, y: 1 / np.hypot(x, y),
    "exp10": lambda x: 10**x,
    "sinpi": lambda x: np.sin(np.pi * np.fmod(x, 2)),
    "cospi": lambda x: np.cos(np.pi * np.fmod(x, 2)),
    "saturate": lambda x: np.fmin(np.fmax(x, 0), 1),
    "fdim": lambda x, y: np.where(x <= y, 0, x - y),
    "erf": _each(math.erf),
    "erfc": _each(math.erfc),
    "erfinv": _erfinv,
    "erfcinv": _erfcinv,
    "normcdf": _each(lambda x: math.erfc(-x / math.sqrt(2)) / 2),
    "normcdfinv": _each(_quantile),
    "lgamma": _each(math.lgamma, at_pole=math.inf),
    "tgamma": _each(math.gamma),
    "cyl_bessel_i0": np.i0,
}
_INSTRUCTIONS: dict[str, Method] = {
    **{name: _FUNCTIONS[name] for name in ("tanh", "sin", "cos", "rcp", "sqrt", "rsqrt")},
    "ex2": np.exp2,
    "lg2": np.log2,
    "mov": np.positive,
}


def mend() -> None:
    """NVIDIA's module checks dtypes and broadcasts, as when compiling. The others become it."""
    InterpreterBuilder.create_extern_elementwise = _call
    InterpreterBuilder.create_inline_asm = _assembly
    for name, function in list(vars(nvidia).items()):
        if tl.core.is_builtin(function):
            for module in (libdevice, nvidia, amd):
                setattr(module, name, functools.partial(function, _semantic=interpreter_semantic))
    libdevice.fast_tanhf = amd.fast_tanhf = nvidia.tanh


def _call(builder: Any, library: str, path: str, symbol: str, args: Any, to: Any, _: bool) -> Any:
    arrays = [arg.data for arg in args]
    if "_as_" in symbol:
        return builder.create_bitcast(args[0], to)
    if symbol.startswith("__nv_nextafter"):
        return TensorHandle(np.nextafter(*arrays), to.scalar)
    wide = (x.astype(np.float64) if x.dtype.kind == "f" else x for x in arrays)
    return handle_of(_function(symbol)(*wide), to)


def _assembly(builder: Any, text: str, constraints: str, args: Any, *_: Any) -> Any:
    """One instruction on one float32, the usual way to reach the approximate functions."""
    match = re.fullmatch(r"[\s{]*(\w+)(?:\.approx|\.ftz|\.rn)*\.f32\s+\$0,\s*\$1;[\s}]*", text)
    if not (match and match[1] in _INSTRUCTIONS and args[0].dtype.scalar == tl.float32):
        raise NotImplementedError("the interpreter cannot run this inline assembly")
    return _Results(handle_of(_INSTRUCTIONS[match[1]](args[0].data), tl.float32))


@dataclass
class _Results:
    only: Any

    def get_result(self, index: int) -> Any:
        return self.only


@functools.cache
def _function(symbol: str) -> Method:
    """A symbol may mark its dtype with an "f" or a "d" at either end."""
    name = symbol.removeprefix("__nv_").removeprefix("fast_").removesuffix("_rn")
    plain = [name, *([name[:-1]] * (name[-1] in "fd")), *([name[1:]] * (name[0] in "fd"))]
    for found in filter(_FUNCTIONS.__contains__, plain):
        return _FUNCTIONS[found]
    raise NotImplementedError(f"the interpreter lacks the external function {symbol}")
