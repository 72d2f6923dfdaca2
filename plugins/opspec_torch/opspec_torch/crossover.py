"""When a bridged kernel should leave a call to PyTorch's own operators."""

from opspec import Call
from opspec_torch import modes

_SMALLEST = 2**17  # In elements.
_TOO_SMALL = "the input is too small to repay the cost of the call"


def defers(call: Call) -> str | None:
    if modes.in_forward_mode():
        return "it has no forward-mode derivative"
    if modes.is_exporting():
        return "an exported graph should run without opspec"
    if call.op == "softmax":
        return _softmax(call)
    if call.op == "attention":
        return _attention(call)
    return _TOO_SMALL if next(iter(call.arrays.values())).size < _SMALLEST else None


def _softmax(call: Call) -> str | None:
    """These rules and attention's follow timings on one and two x86-64 cores."""
    x, needs = call["x"], call.needs_gradient
    work = x.size
    if call["mask"] is not None or call["bias"] is not None:
        work = work * 2  # PyTorch makes another pass.
    if call["axis"] % x.ndim != x.ndim - 1:
        if "bias" in needs:
            return "along an outer axis, it finds a bias's gradient element by element"
    elif x.shape[-1] < 16:
        if needs and x.shape[-1] < 4:
            return "the rows are too narrow for its backward pass"
        work = work * 4  # PyTorch is slow on less than a vector.
    return _TOO_SMALL if work < (3 * 2**17 if needs else 3 * 2**15) else None


def _attention(call: Call) -> str | None:
    batch, heads, length, depth = call["q"].shape
    _, kv_heads, keys, _ = call["k"].shape
    # Reading a key costs as much as a query does, and more where PyTorch widens or repeats it.
    reading = 1 if call.dtype == "float32" and kv_heads == heads else 5
    work = batch * heads * (length + reading) * keys * (depth + 32)
    if call["softcap"] is not None or call["dropout"] > 0:
        work = work * 16  # PyTorch has no fused kernel for these.
    return _TOO_SMALL if work < 10**7 else None
