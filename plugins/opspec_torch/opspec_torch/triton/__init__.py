"""Triton kernels for NVIDIA GPUs. Importing this loads no Triton.

The backend `torch` holds them beside its other kernels. The backend `triton` holds them alone, for
those who want them first.
"""

import functools
import importlib
import importlib.util
import os
from dataclasses import replace

import torch

from opspec import Call, Kernel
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


def deferring_kernels() -> list[Kernel]:
    """Those that can run here, in a form that leaves a call to PyTorch's quicker launches."""
    try:
        return [replace(kernel, defers=_defers) for kernel in kernels()]
    except Unavailable:
        return []


def _defers(call: Call) -> str | None:
    return "its launch costs more than it saves; OPSPEC_BACKENDS=triton,torch puts it first"
