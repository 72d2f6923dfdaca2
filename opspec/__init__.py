"""Deep-learning operators with one meaning, on whichever framework's arrays they are given."""

from typing import TYPE_CHECKING

from opspec._call import ArrayInfo, Call
from opspec._contract import Contract
from opspec._dispatch import explain
from opspec._framework import Framework
from opspec._kernel import Backend, Kernel
from opspec._registry import namespace
from opspec._training.recipes import DelayedScaling, LossScaling, fp8_autocast
from opspec._weights import CompositionalWeights, MhaWeights

if TYPE_CHECKING:
    from opspec._signatures import get
else:
    from opspec._dispatch import get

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
