"""Every use that this plugin makes of the Gaudi bridge's and PyTorch's private interfaces."""

from collections.abc import Callable

import torch
from habana_frameworks.torch.utils.internal import is_lazy

# PT_HPU_LAZY_MODE alone does not say: its default depends on the bridge's version.
IS_LAZY: bool = is_lazy()

# Autograd would refuse a write to the result of the public `view`.
unsafe_view = torch.ops.aten._unsafe_view


def constant_when_compiled(function: Callable[[], str]) -> Callable[[], str]:
    """`torch.compiler.assume_constant_result`, which would take seconds to import the compiler."""
    vars(function)["_dynamo_marked_constant"] = True
    return function
