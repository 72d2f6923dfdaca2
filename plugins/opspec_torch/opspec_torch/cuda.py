"""What a kernel needs to know of an NVIDIA GPU."""

import torch

from opspec import Call
from opspec_torch import modes


def needs_capability(call: Call, least: int) -> str | None:
    """Why a kernel for `least` and later, such as 89 for sm_89, cannot run on the call's GPU."""
    if call.device == "cuda" and _capability(next(iter(call.arrays.values())).device) < least:
        return f"it needs an NVIDIA GPU of sm_{least} or later"
    return None


@modes.constant_when_traced
def _capability(device: str) -> int:
    if torch.version.cuda is None:  # AMD's GPUs go by "cuda" too, and have other fp8 formats.
        return 0
    major, minor = torch.cuda.get_device_capability(device)
    return 10 * major + minor
