"""What a kernel needs to know of an NVIDIA GPU."""

import torch
from torch import Tensor

from opspec import Call
from opspec_torch import modes

ALIGNMENT = 16
"""In bytes. The widest vector load faults at an address that is not a multiple of this."""


def aligned(tensor: Tensor) -> Tensor:
    """`tensor`, or a dense copy unless each of its rows is contiguous and starts aligned."""
    *outer, inner = tensor.stride()
    has_aligned_steps = all([stride * tensor.itemsize % ALIGNMENT == 0 for stride in outer])  # noqa: C419
    if inner == 1 and has_aligned_steps and starts_aligned(tensor):
        return tensor
    return tensor.clone(memory_format=torch.contiguous_format)


def starts_aligned(tensor: Tensor) -> bool:
    if torch.compiler.is_compiling():  # Inductor aligns the operands of fused kernels itself.
        return True
    if modes.all_have_storage([tensor]):
        return tensor.data_ptr() % ALIGNMENT == 0
    return tensor.storage_offset() * tensor.itemsize % ALIGNMENT == 0


def needs_capability(call: Call, least: int) -> str | None:
    """Why a kernel for `least` and later, such as 89 for sm_89, cannot run on the call's GPU."""
    if call.device == "cuda" and _capability(next(iter(call.arrays.values())).device) < least:
        return f"it needs an NVIDIA GPU of sm_{least} or later"
    return None


def is_hopper(device: str) -> bool:
    return device.startswith("cuda") and _capability(device) == 90


@modes.constant_when_traced
def _capability(device: str) -> int:
    if torch.version.cuda is None:  # AMD's GPUs go by "cuda" too, and have other fp8 formats.
        return 0
    major, minor = torch.cuda.get_device_capability(device)
    return 10 * major + minor
