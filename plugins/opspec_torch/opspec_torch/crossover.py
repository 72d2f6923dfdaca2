"""When a bridged kernel should leave a call to PyTorch's own operators."""

from opspec import Call
from opspec_torch import modes


def defers(call: Call) -> str | None:
    if modes.in_forward_mode():
        return "it has no forward-mode derivative"
    if modes.is_exporting():
        return "an exported graph should run without opspec"
    if _work(call) < 2**16:
        return "the input is too small to repay the cost of the call"
    return None


def _work(call: Call) -> int:
    if call.op == "attention":
        batch, heads, length, _ = call["q"].shape
        return batch * heads * length * call["k"].shape[2]
    return next(iter(call.arrays.values())).size
