"""Linear layers on `linear`, where its kernel can beat PyTorch's own product.

A pickle of a patched model names `forward` and `_forward_of_conv1d`, so never rename those.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

import opspec
from opspec_torch import modes

_linear = opspec.get("linear")

_DTYPES = torch.float32, torch.bfloat16, torch.float16


def forward(module: Any, input: Tensor) -> Tensor:
    weight = module.weight
    if _may_gain(module, input, weight):
        return _linear(input, weight.t(), module.bias)
    return type(module).forward(module, input)


def _forward_of_conv1d(module: Any, x: Tensor) -> Tensor:
    """GPT-2's linear layer, whose weight is (in, out)."""
    weight = module.weight
    if _may_gain(module, x, weight):
        return _linear(x, weight, module.bias)
    return type(module).forward(module, x)


FORWARDS: dict[type, Callable[..., Tensor]] = {nn.Linear: forward, Conv1D: _forward_of_conv1d}


def _may_gain(module: nn.Module, x: Any, weight: Any) -> bool:
    """Anything else would come back to PyTorch's product, a few microseconds later."""
    if type(x) is not Tensor or type(weight) is not nn.Parameter or not x.is_cpu:
        return False
    dtype, state = x.dtype, modes.eager_state()
    if state is None or dtype != weight.dtype or (dtype == torch.float32 and state[0]):
        return False
    is_dense = x.layout == weight.layout == torch.strided and not x.is_nested
    return is_dense and dtype in _DTYPES and module.__dict__.get("_runs_opspec", True)
