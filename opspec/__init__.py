"""Deep-learning operators with one meaning, on whichever framework's arrays they are given."""

from typing import TYPE_CHECKING

from opspec._adapters.framework import Framework
from opspec._base.call import ArrayInfo, Call
from opspec._contracts.contract import Contract
from opspec._dispatch.operators import explain
from opspec._dispatch.registry import namespace
from opspec._kernels.kernel import Backend, Kernel
from opspec._training.recipes import DelayedScaling, LossScaling, fp8_autocast
from opspec._weights import CompositionalWeights, MhaWeights

if TYPE_CHECKING:
    from opspec._signatures import get
else:
    from opspec._dispatch.operators import get

__all__ = [
    "ArrayInfo",
    "Backend",
    "Call",
    "CompositionalWeights",
    "Contract",
    "DelayedScaling",
    "Framework",
    "Kernel",
    "LossScaling",
    "MhaWeights",
    "explain",
    "fp8_autocast",
    "get",
    "namespace",
]
