"""What a plugin needs beyond `opspec.Kernel`, `opspec.Backend` and `opspec.Framework`."""

from opspec._assembly import framework_kernels
from opspec._bridge import bridged_kernels
from opspec._call import FLOAT_DTYPES
from opspec._compose import compose_mha
from opspec._engine import Engine, Trainer, Training
from opspec._fallback import fallback_kernels
from opspec._hooks import FrameworkLoader, hookimpl
from opspec._namespace import ArrayNamespace
from opspec._registry import Unavailable
from opspec._threads import thread_limit
from opspec._training.compositional import CompositionalOptions, CompositionalPlan
from opspec._training.multi_head import MultiHeadOptions, MultiHeadPlan
from opspec._training.optimizer import check_adamw, step_adamw
from opspec._training.plan import LinearPlan
from opspec._training.recipes import current_fp8
from opspec._training.registry import LayerRegistry

__all__ = [
    "FLOAT_DTYPES",
    "ArrayNamespace",
    "CompositionalOptions",
    "CompositionalPlan",
    "Engine",
    "FrameworkLoader",
    "LayerRegistry",
    "LinearPlan",
    "MultiHeadOptions",
    "MultiHeadPlan",
    "Trainer",
    "Training",
    "Unavailable",
    "bridged_kernels",
    "check_adamw",
    "compose_mha",
    "current_fp8",
    "fallback_kernels",
    "framework_kernels",
    "hookimpl",
    "step_adamw",
    "thread_limit",
]
