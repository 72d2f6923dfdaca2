"""When a bridged kernel should leave a call to PyTorch's own operators."""

from opspec import Call
from opspec_torch import modes

# In scores or elements. On two x86-64 cores, the bridged kernels overtake PyTorch's between
# 2**15 and 2**18 for softmax, and near 2**18 for attention, or 2**16 with options that it lacks.
_SMALLEST = 2**17


def defers(call: Call) -> str | None:
    if modes.in_forward_mode():
        return "it has no forward-mode derivative"
    if modes.is_exporting():
        return "an exported graph should run without opspec"
    if _work(call) < _SMALLEST:
        return "the input is too small to repay the cost of the call"
    return None


def _work(call: Call) -> int:
    if call.op == "attention":
        batch, heads, length, _ = call["q"].shape
        return batch * heads * length * call["k"].shape[2]
    return next(iter(call.arrays.values())).size
