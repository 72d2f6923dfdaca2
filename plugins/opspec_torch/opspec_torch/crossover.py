"""When a bridged kernel should leave a call to PyTorch's own operators."""

import math

import torch

from opspec import Call
from opspec_torch import modes
from opspec_torch.private_api import cpu_has_products_of

# The narrowest rows that repay what each costs.
_NARROWEST = {
    "add_rms_norm": 8,
    "cross_entropy": 32,
    "dropout": 16,
    "gated_rms_norm": 8,
    "gelu": 0,
    "glu": 0,
    "layer_norm": 32,
    "quantize_fp8": 0,
    "rms_norm": 8,
    "rotary": 16,
    "swiglu": 0,
}
_FEW = 2**10  # Elements, whose rows may be as narrow as they like.
# Elements for each thread, from which a call repays its NumPy views. These two always make them.
_THROUGH_VIEWS, _ANY_THROUGH_VIEWS = {"dropout": 2**15, "quantize_fp8": 2**17}, 2**17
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
    if call.op == "softmax":
        return _softmax(call)
    if call.op == "attention":
        return _attention(call)
    if call.op == "unscale_gradients":
        return _unscale_gradients(call)
    return _rows(call) if call.op in _NARROWEST else None


def _is_eager_inference(call: Call) -> bool:
    return not (call.needs_gradient or modes.is_traced())


def _linear(call: Call) -> str | None:
    if modes.is_traced():
        return "a compiler or a transform does better with PyTorch's own product"
    is_large = math.prod(call["x"].shape[:-1]) > 8 or call.needs_gradient
    if call.dtype != "float32" and is_large and cpu_has_products_of(call.dtype):
        return "PyTorch has this processor's 16-bit instructions"
    return None


def _rows(call: Call) -> str | None:
    x = next(iter(call.arrays.values()))
    work = x.size
    if call.op == "gelu" and call["approximate"]:
        work = work * 16  # PyTorch's tanh is slow.
    if call.op in ("layer_norm", "cross_entropy") and call.dtype != "float32":
        work = work * 4  # The native kernel makes float32 copies.
    if call.op == "dropout" and call["seed"] is not None:
        work = work * 8  # Only the reference takes a seed.
    if torch.compiler.is_compiling():
        if work < _COMPILED:
            return _TOO_SMALL
    elif call.op in _THROUGH_VIEWS or x.ndim > 4 or modes.is_traced():
        each = _THROUGH_VIEWS.get(call.op, _ANY_THROUGH_VIEWS)
        if work < min(each * torch.get_num_threads(), _ALWAYS):
            return _TOO_SMALL
    elif call.needs_gradient and _has_few_native_steps(call) and work < 2**15:
        return _TOO_SMALL  # A backward pass in Python costs more than two of PyTorch's.
    elif x.size < _FEW:
        return None
    narrowest = _NARROWEST[call.op]
    return "the rows are too narrow" if narrowest and x.shape[-1] < narrowest else None


def _has_few_native_steps(call: Call) -> bool:
    if call.op == "layer_norm":  # Its native kernel applies a trained weight apart.
        return call.dtype == "float32" and "weight" not in call.needs_gradient
    return call.op == "swiglu"


def _unscale_gradients(call: Call) -> str | None:
    work = sum([tensor.size for tensor in call["grads"]])
    return _TOO_SMALL if work < 2**18 + 2**14 * len(call["grads"]) else None


def _softmax(call: Call) -> str | None:
    """These rules and attention's follow timings on one and two x86-64 cores."""
    x, needs = call["x"], call.needs_gradient
    work, is_last = x.size, call["axis"] % x.ndim == x.ndim - 1
    if is_last and x.ndim <= 4 and _is_eager_inference(call) and (x.shape[-1] >= 32 or work < _FEW):
        return None
    if call["mask"] is not None or call["bias"] is not None or call.dtype != "float32":
        work = work * 8  # PyTorch makes further passes.
    if not is_last:
        if "bias" in needs:
            return "along an outer axis, it finds a bias's gradient element by element"
    elif x.shape[-1] < 16:
        if needs and x.shape[-1] < 4:
            return "the rows are too narrow for its backward pass"
        work = work * 4  # PyTorch is slow on less than a vector.
    return _TOO_SMALL if work < (2**22 if needs else 2**20) else None


def _attention(call: Call) -> str | None:
    has_tables = call["key_lengths"] is not None or call["segments"] is not None
    if _is_eager_inference(call) and not has_tables and call["dropout"] == 0:
        return None
    batch, heads, length, depth = call["q"].shape
    _, kv_heads, keys, _ = call["k"].shape
    # Reading a key costs as much as a query does, and more where PyTorch widens or repeats it.
    reading = 1 if call.dtype == "float32" and kv_heads == heads else 5
    work = batch * heads * (length + reading) * keys * (depth + 32)
    if call["softcap"] is not None or call["dropout"] > 0:
        work = work * 16  # PyTorch has no fused kernel for these.
    return _TOO_SMALL if work < 10**7 else None
