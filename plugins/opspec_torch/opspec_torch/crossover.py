"""When a bridged kernel should leave a call to PyTorch's own operators."""

import math
from typing import NamedTuple

import torch

from opspec import Call
from opspec_torch import modes
from opspec_torch.ops import adamw
from opspec_torch.private_api import cpu_has_products_of


class _Crossover(NamedTuple):
    """The elements per thread from which the bridged kernel beats PyTorch's operators."""

    elements: int
    with_gradients: int
    narrowest: int = 0  # Each row has a cost of its own.


_CROSSOVERS = {
    "add_rms_norm": _Crossover(2**14, 2**15, narrowest=16),
    "cross_entropy": _Crossover(2**18, 2**19, narrowest=128),
    "dropout": _Crossover(2**13, 2**15, narrowest=16),
    "gated_rms_norm": _Crossover(2**12, 2**12, narrowest=16),
    "gelu": _Crossover(2**19, 2**19),
    "glu": _Crossover(2**13, 2**13),
    "layer_norm": _Crossover(2**20, 2**22, narrowest=32),
    "quantize_fp8": _Crossover(2**17, 2**17),
    "rms_norm": _Crossover(2**18, 2**16, narrowest=16),
    "rotary": _Crossover(2**14, 2**17, narrowest=32),
    "swiglu": _Crossover(2**18, 2**18),
}
_BY_ELEMENTS = "gelu", "glu", "swiglu"
_BY_ROWS = "add_rms_norm", "gated_rms_norm", "layer_norm", "rms_norm", "rotary", "softmax"
_COMPILED = 2**22  # The compiler fuses PyTorch's operators, and cannot ask for the thread count.
_ALWAYS = 2**23  # From here on, PyTorch pays for fresh pages and the bridged kernels reuse theirs.
_TOO_SMALL = "the input is too small to repay the cost of the call"


def defers_custom_op(call: Call) -> str | None:
    """Why a kernel that PyTorch sees only as a custom operator should leave the call."""
    if modes.in_forward_mode():
        return "it has no forward-mode derivative"
    if modes.in_functionalize():
        return "functionalize has no rule for it"
    return "an exported graph should run without opspec" if modes.is_exporting() else None


def defers(call: Call) -> str | None:
    if reason := defers_custom_op(call):
        return reason
    if call.op == "linear":
        return _linear(call)
    if _goes_directly(call):
        return None
    if call.op == "softmax":
        return _softmax(call)
    if call.op == "attention":
        return _attention(call)
    if call.op in ("adamw", "unscale_gradients"):
        return _lists(call)
    return _rows(call) if call.op in _CROSSOVERS else None


def _goes_directly(call: Call) -> bool:
    """Whether the kernel reads the tensors themselves, which costs less than PyTorch's own call."""
    if call.needs_gradient or modes.is_traced():
        return False
    if call.op == "attention":
        return call["dropout"] == 0 and call["key_lengths"] is None and call["segments"] is None
    x = next(iter(call.arrays.values()))
    if call.op == "softmax" and call["axis"] not in (-1, x.ndim - 1):
        return False
    if x.ndim > 4 or call.op not in _BY_ROWS:
        return x.ndim <= 4 and call.op in _BY_ELEMENTS
    return x.shape[-1] >= 32 or x.size < 2**10


def _linear(call: Call) -> str | None:
    if modes.is_traced():
        return "a compiler or a transform does better with PyTorch's own product"
    is_large = math.prod(call["x"].shape[:-1]) > 8 or call.needs_gradient
    if call.dtype != "float32" and is_large and cpu_has_products_of(call.dtype):
        return "PyTorch has this processor's 16-bit instructions"
    return None


def _rows(call: Call) -> str | None:
    x, crossover = next(iter(call.arrays.values())), _CROSSOVERS[call.op]
    work = x.size
    if call.op == "gelu" and call["approximate"]:
        work = work * 16  # PyTorch's tanh is slow.
    if call.op in ("layer_norm", "cross_entropy") and call.dtype != "float32":
        work = work * 4  # The native kernel makes float32 copies.
    if call.op == "dropout" and call["seed"] is not None:
        work = work * 8  # Only the reference takes a seed.
    each = crossover.with_gradients if call.needs_gradient else crossover.elements
    is_compiling = torch.compiler.is_compiling()
    if work < (_COMPILED if is_compiling else min(each * torch.get_num_threads(), _ALWAYS)):
        return _TOO_SMALL
    return "the rows are too narrow" if x.shape[-1] < crossover.narrowest else None


def _lists(call: Call) -> str | None:
    tensors = call["params" if call.op == "adamw" else "grads"]
    if call.op == "adamw" and call.dtype == "float32" and adamw.declines(call) is None:
        return "PyTorch's fused step is as quick, and takes less time over each tensor"
    work = sum([tensor.size for tensor in tensors])
    return _TOO_SMALL if work < 2**18 + 2**14 * len(tensors) else None


def _softmax(call: Call) -> str | None:
    """These rules and attention's follow timings on one and two x86-64 cores."""
    x, needs = call["x"], call.needs_gradient
    work = x.size
    if call["mask"] is not None or call["bias"] is not None or call.dtype != "float32":
        work = work * 8  # PyTorch makes further passes.
    if call["axis"] % x.ndim != x.ndim - 1:
        if "bias" in needs:
            return "along an outer axis, it finds a bias's gradient element by element"
    elif x.shape[-1] < 16:
        if needs and x.shape[-1] < 4:
            return "the rows are too narrow for its backward pass"
        work = work * 4  # PyTorch is slow on less than a vector.
    return _TOO_SMALL if work < (2**22 if needs else 2**20) else None


def _attention(call: Call) -> str | None:
    batch, heads, length, depth = call["q"].shape
    _, kv_heads, keys, _ = call["k"].shape
    # Reading a key costs as much as a query does, and more where PyTorch widens or repeats it.
    reading = 1 if call.dtype == "float32" and kv_heads == heads else 5
    work = batch * heads * (length + reading) * keys * (depth + 32)
    if call["softcap"] is not None or call["dropout"] > 0:
        work = work * 16  # PyTorch has no fused kernel for these.
    return _TOO_SMALL if work < 10**7 else None
