"""The operators that have a SIMD kernel, and how each is called. Nothing here imports Numba.

An operator's module defines `NAME(host, ...)`, and `NAME_backward` if it has gradients.
"""

import functools
import importlib
import math
from collections.abc import Callable
from typing import Any, NamedTuple

from opspec import Call, Framework, Kernel

_Function = Callable[..., Any]

_LARGE = 1 << 20  # A result of so many elements gains from huge pages, and from reuse.
_FLOATS = "float32", "bfloat16", "float16"
_READABLE = *_FLOATS, "int32", "int64"
SMALL_SOFTMAX = 1 << 20  # Below this, the order of the rows does not matter.


def _is_small(call: Call) -> bool:
    x = next(iter(call.arrays.values()))
    return x.ndim <= 4 and x.size < _LARGE


def _is_a_small_product(call: Call) -> bool:
    x, weight, *_ = call.arrays.values()
    return x.ndim <= 4 and math.prod(x.shape[:-1]) * weight.shape[1] < _LARGE


def _is_a_small_quantized_product(call: Call) -> bool:
    is_narrow = all(info.dtype != "float64" for info in call.arrays.values())
    return is_narrow and _is_a_small_product(call)


def _is_a_small_grouped_product(call: Call) -> bool:
    return call["x"].shape[0] * call["weight"].shape[2] < _LARGE


def _is_a_small_loss(call: Call) -> bool:
    return call["labels"].dtype == "int64" and _is_small(call)


def _is_a_small_softmax(call: Call) -> bool:
    x = call["x"]
    return x.ndim <= 4 and call["axis"] in (-1, x.ndim - 1) and x.size < SMALL_SOFTMAX


def _is_plain_attention(call: Call) -> bool:
    """Whether it needs no table of keys, no dropout and no `lse`, which NumPy works out."""
    has_tables = call["key_lengths"] is not None or call["segments"] is not None
    return not (has_tables or call["return_lse"] or call["dropout"] > 0) and _is_small(call)


def _is_plain_decoding(call: Call) -> bool:
    """Whether it has one query for each sequence and no `lse`, and Python need read no array."""
    if call["query_starts"] is not None or call["return_lse"] or not _is_small(call):
        return False
    has_scales = "k_scale" in call.arrays or "v_scale" in call.arrays
    return not has_scales and all(info.dtype in _READABLE for info in call.arrays.values())


class _Operator(NamedTuple):
    module: str
    is_direct: Callable[[Call], bool] | None = None
    """Whether a call's forward pass can take another framework's own arrays,"""
    has_direct_backward: bool = False
    """and whether its backward pass then can."""
    has_backward: bool = True
    takes_any_rank: bool = False


OPERATORS = {
    "adamw": _Operator("adamw", lambda call: True, has_backward=False, takes_any_rank=True),
    "add_rms_norm": _Operator("norms", _is_small, has_direct_backward=True),
    "attention": _Operator("attention", _is_plain_attention),
    "causal_conv1d": _Operator("causal_conv1d", _is_small),
    "cross_entropy": _Operator(
        "cross_entropy", _is_a_small_loss, has_direct_backward=True, takes_any_rank=True
    ),
    "dropout": _Operator("dropout", takes_any_rank=True),
    "gated_delta_rule": _Operator("recurrences", _is_small),
    "gated_rms_norm": _Operator("gated_rms_norm", _is_small, has_direct_backward=True),
    "gelu": _Operator("gates", _is_small, has_direct_backward=True),
    "glu": _Operator("gates", _is_small, has_direct_backward=True),
    "grouped_linear": _Operator("products", _is_a_small_grouped_product),
    "layer_norm": _Operator("norms", _is_small, has_direct_backward=True),
    "linear": _Operator("products", _is_a_small_product),
    "paged_attention": _Operator("attention.paged", _is_plain_decoding, has_backward=False),
    "quantize_fp8": _Operator("quantize_fp8", has_backward=False),
    "quantized_linear": _Operator("products", _is_a_small_quantized_product),
    "rms_norm": _Operator("norms", _is_small, has_direct_backward=True),
    "rotary": _Operator("rotary", _is_small, has_direct_backward=True),
    "route": _Operator("route", _is_small),
    "selective_scan": _Operator("recurrences", _is_small),
    "softmax": _Operator("softmax", _is_a_small_softmax, takes_any_rank=True),
    "swiglu": _Operator("gates", _is_small, has_direct_backward=True),
    "unscale_gradients": _Operator("unscale_gradients", has_backward=False, takes_any_rank=True),
}


def simd_kernel(op: str) -> Kernel:
    operator = OPERATORS[op]
    forward, backward = _on_numpy(op, operator), _on_numpy(f"{op}_backward", operator)

    def with_sinks(*arrays: Any, sinks: Any = None, **options: Any) -> Any:
        return forward(*arrays, sinks=sinks, **options)

    def direct(name: str, call: Call, framework: Framework) -> _Function | None:
        if operator.is_direct is None or not operator.is_direct(call):
            return None
        return _on_host(operator.module, name, framework, framework.thread_count())

    function = with_sinks if op == "attention" else forward  # `**options` takes no later option.
    vars(function)["direct"] = functools.partial(direct, op)
    if operator.has_direct_backward:
        vars(backward)["direct"] = functools.partial(direct, f"{op}_backward")
    return Kernel(
        op,
        function,
        backward=backward if operator.has_backward else None,
        reads_result=op in ("attention", "softmax"),
        framework="numpy",
        devices=["cpu"],
        dtypes=_FLOATS,
        defers=_leaves_to_blas if op == "linear" else None,
        priority=10,
        name="simd",
    )


def _leaves_to_blas(call: Call) -> str | None:
    is_float32 = call.dtype == call["weight"].dtype == "float32"
    if is_float32 and (call.needs_gradient or math.prod(call["x"].shape[:-1]) > 64):
        return "BLAS is as quick, but for a few rows without gradients"
    return None


@functools.cache
def _load(module: str, name: str) -> Any:
    return getattr(importlib.import_module(f"opspec_cpu.{module}"), name)


@functools.cache
def _on_host(module: str, name: str, framework: Framework, threads: int | None) -> _Function | None:
    host = _load("host", "host_of")(framework, threads)
    return host and functools.partial(_load(f"ops.{module}", name), host)


def _on_numpy(name: str, operator: _Operator) -> _Function:
    def function(*arrays: Any, **options: Any) -> Any:
        run, host = _load(f"ops.{operator.module}", name), _load("host", "numpy_host")()
        first = arrays[0][0] if isinstance(arrays[0], tuple | list) else arrays[0]
        if operator.takes_any_rank or first.ndim <= 4:
            return run(host, *arrays, **options)
        outer, merged = first.shape[:-3], (math.prod(first.shape[:-3]),)
        return _reshaped(run(host, *_reshaped(arrays, outer, merged), **options), merged, outer)

    return function


def _reshaped(tree: Any, old: tuple[int, ...], new: tuple[int, ...]) -> Any:
    """Change the axes before the last three, in each array that has any. A `View` has only one."""
    if isinstance(tree, dict):
        return {name: _reshaped(item, old, new) for name, item in tree.items()}
    if isinstance(tree, tuple):
        return tuple(_reshaped(item, old, new) for item in tree)
    has_them = getattr(tree, "ndim", 0) == len(old) + 3
    return tree.reshape(*new, *tree.shape[-3:]) if has_them else tree
