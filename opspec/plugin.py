"""What a plugin needs beyond `opspec.Kernel`, `opspec.Backend` and `opspec.Framework`."""

from opspec._bridge import bridged_kernels
from opspec._compose import compose_mha
from opspec._fallback import fallback_kernels
from opspec._hooks import FrameworkLoader, hookimpl
from opspec._registry import Unavailable
from opspec._threads import thread_limit

__all__ = [
    "FrameworkLoader",
    "Unavailable",
    "bridged_kernels",
    "compose_mha",
    "fallback_kernels",
    "hookimpl",
    "thread_limit",
]
