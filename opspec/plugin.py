"""What a plugin needs beyond `opspec.Kernel`, `opspec.Backend` and `opspec.Framework`."""

from opspec._adapters.array_api import ArrayNamespace
from opspec._adapters.recording import Change, Recorder, Recording, Roundings, Unrecordable
from opspec._backends.assembly import framework_kernels
from opspec._backends.bridge import thread_limit
from opspec._backends.fallback import fallback_kernels
from opspec._backends.presets import bridged_kernels, compose_mha
from opspec._base.formats import FLOAT_DTYPES, FP8_FORMATS
from opspec._dispatch.hooks import FrameworkLoader, hookimpl
from opspec._dispatch.registry import Unavailable
from opspec._training.compositional import CompositionalOptions, CompositionalPlan
from opspec._training.engine import Engine, Trainer, Training
from opspec._training.multi_head import MultiHeadOptions, MultiHeadPlan
from opspec._training.optimizer import check_adamw, step_adamw
from opspec._training.plan import LinearPlan
from opspec._training.recipes import current_fp8
from opspec._training.registry import LayerRegistry

__all__ = [
    "FLOAT_DTYPES",
    "FP8_FORMATS",
    "ArrayNamespace",
    "Change",
    "CompositionalOptions",
    "CompositionalPlan",
    "Engine",
    "FrameworkLoader",
    "LayerRegistry",
    "LinearPlan",
    "MultiHeadOptions",
    "MultiHeadPlan",
    "Recorder",
    "Recording",
    "Roundings",
    "Trainer",
    "Training",
    "Unavailable",
    "Unrecordable",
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
