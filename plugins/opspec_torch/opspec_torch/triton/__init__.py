"""Triton kernels for NVIDIA GPUs. Importing this loads no Triton.

The backend `torch` holds them beside its other kernels. The backend `triton` holds them alone, for
those who want them on a GPU where they have never run.
"""

import functools
import importlib
import importlib.util
import os

import torch

from opspec import Kernel
from opspec.plugin import Unavailable

_OPERATORS = ("cross_entropy", "quantize_fp8", "rms_norm", "rotary", "softmax", "swiglu")


@functools.cache
def kernels() -> list[Kernel]:
    # Unlike `is_available`, `device_count` leaves CUDA usable in a forked child.
    has_gpu = torch.version.cuda is not None and torch.cuda.device_count() > 0
    if not has_gpu and os.environ.get("TRITON_INTERPRET") != "1":
        raise Unavailable("PyTorch sees no NVIDIA GPU. Set TRITON_INTERPRET=1 to run on the CPU.")
    if importlib.util.find_spec("triton") is None:
        raise Unavailable("Triton is not installed. Run `pip install triton`.")
    return [importlib.import_module(f"{__name__}.{op}").KERNEL for op in _OPERATORS]


def available_kernels() -> list[Kernel]:
    try:
        return kernels()
    except Unavailable:
        return []
