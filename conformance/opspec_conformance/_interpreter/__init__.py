"""Running Triton kernels on a CPU, in Triton's interpreter, as they would run if compiled.

`enable` mends the interpreter in this process. What is still not emulated:

- `tl.dot` never rounds to TF32, and fast or approximate functions are as exact as the others.
- Programs run one after another, so there are no races, and `num_warps` means nothing.
- The autotuner takes its first configuration.
- The rarer libdevice functions, and inline assembly beyond one float32 instruction, raise
  `NotImplementedError`.
- Host code that calls `torch.cuda`, or reads a compiled kernel's registers, still needs a GPU.
"""

import functools
import importlib.util
import os
import sys

NOT_INTERPRETED = (
    "in Triton's interpreter: races, TF32, and all of an autotuner's configurations but the first."
)
_VERSIONS = ("3.6", "3.7", "3.8", "3.9")


@functools.cache
def enable() -> None:
    """Call it before anything imports Triton, which decides on import whether to interpret."""
    remedy = f"Install it with `pip install 'triton=={_VERSIONS[-1]}.*'`."
    if importlib.util.find_spec("triton") is None:
        raise ValueError(f"Interpreting kernels needs Triton, which is missing. {remedy}")
    if "triton" in sys.modules and os.environ.get("TRITON_INTERPRET") != "1":
        raise ValueError("Triton was imported too early to interpret. Set TRITON_INTERPRET=1.")
    os.environ["TRITON_INTERPRET"] = "1"
    import triton

    if ".".join(triton.__version__.split(".")[:2]) not in _VERSIONS:
        raise ValueError(
            f"Interpreting kernels needs Triton {_VERSIONS[0]} to {_VERSIONS[-1]}, and the "
            f"interpreter of {triton.__version__} has other internals. {remedy}"
        )
    from opspec_conformance._interpreter import (
        arithmetic,
        host,
        language,
        launches,
        libdevice,
        reductions,
    )

    for part in (arithmetic, reductions, language, libdevice, launches, host):
        part.mend()
