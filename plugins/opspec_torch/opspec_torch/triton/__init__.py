"""Triton kernels for NVIDIA GPUs. Importing this loads no Triton.

The backend `torch` holds them, so that the suite runs them, and passes over them in dispatch.
The backend `triton` holds them alone, for those who ask.
"""

import functools
import importlib
import importlib.util
import os
from dataclasses import replace

import torch

from opspec import Kernel
from opspec.plugin import Unavailable

_OPERATORS = ("cross_entropy", "quantize_fp8", "rms_norm", "rotary", "softmax", "swiglu")
_UNPROVEN = "it has never run on a GPU; set OPSPEC_BACKENDS=triton,torch to use it"


@functools.cache
def kernels() -> list[Kernel]:
    # Unlike `is_available`, `device_count` leaves CUDA usable in a forked child.
    has_gpu = torch.version.cuda is not None and torch.cuda.device_count() > 0
    if not has_gpu and os.environ.get("TRITON_INTERPRET") != "1":
        raise Unavailable("PyTorch sees no NVIDIA GPU. Set TRITON_INTERPRET=1 to run on the CPU.")
    if importlib.util.find_spec("triton") is None:
        raise Unavailable("Triton is not installed. Run `pip install triton`.")
    return [importlib.import_module(f"{__name__}.{op}").KERNEL for op in _OPERATORS]


def unproven_kernels() -> list[Kernel]:
    """Those that can run here, in a form that dispatch takes only as a last resort."""
    try:
        return [replace(kernel, defers=lambda call: _UNPROVEN) for kernel in kernels()]
    except Unavailable:
        return []
