"""Linear layers on `linear`, where its kernel can beat PyTorch's own product.

A pickle of a patched model names `forward` and `_forward_of_conv1d`, so never rename those.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

import opspec
from opspec_torch import modes
from opspec_torch.private_api import own_parameters

_linear = opspec.get("linear")

_DTYPES = torch.float32, torch.bfloat16, torch.float16
_FEW_ROWS = 64  # With more in float32, or with gradients, the SIMD kernel leaves a product to BLAS.


def forward(module: Any, input: Tensor) -> Tensor:
    own = own_parameters(module)
    if _may_gain(module, input, own):
        return _linear(input, own["weight"].mT, own["bias"])
    return type(module).forward(module, input)


def _forward_of_conv1d(module: Any, x: Tensor) -> Tensor:
    """GPT-2's linear layer, whose weight is (in, out)."""
    own = own_parameters(module)
    if _may_gain(module, x, own):
        return _linear(x, own["weight"], own["bias"])
    return type(module).forward(module, x)


FORWARDS: dict[type, Callable[..., Tensor]] = {nn.Linear: forward, Conv1D: _forward_of_conv1d}


def _may_gain(module: nn.Module, x: Any, parameters: dict[str, Any]) -> bool:
    """Anything else would come back to PyTorch's product, a few microseconds later.

    A token makes hundreds of these calls, each with cold caches, and `module.weight` is slow.
    """
    weight, attributes = parameters.get("weight"), module.__dict__
    if type(x) is not Tensor or type(weight) is not nn.Parameter or not x.is_cpu:
        return False
    dtype, state = x.dtype, modes.eager_state()
    if state is None or dtype is not weight.dtype:
        return False
    if "bias" not in parameters or "weight" in attributes or "bias" in attributes:
        return False  # Pruning and sharding put other tensors under these names.
    if type(module) not in FORWARDS:  # Its class has been changed since it was patched.
        return False
    is_dense = x.layout is weight.layout is torch.strided and not x.is_nested
    if not (is_dense and dtype in _DTYPES and attributes.get("_runs_opspec", True)):
        return False
    return dtype is not torch.float32 or not (state[0] or math.prod(x.shape[:-1]) > _FEW_ROWS)
