"""Finding out by trial whether two functions are one."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn


def sample(*shape: int, seed: int = 0) -> Tensor:
    """It leaves PyTorch's generator alone."""
    generator = torch.Generator().manual_seed(seed)
    return torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu")


def agree(theirs: Callable[..., Any], ours: Callable[..., Any], *inputs: Tensor) -> bool:
    try:
        with torch.no_grad(), torch.random.fork_rng(devices=[]):
            torch.testing.assert_close(ours(*inputs), theirs(*inputs), rtol=1e-4, atol=1e-5)
    except Exception:  # Another meaning may also be another shape, or other arguments.
        return False
    return True


def has_hooks(module: nn.Module) -> bool:
    """Whether a call of `module` would run hooks of its own, which a replacement must not skip."""
    return bool(
        module._forward_pre_hooks
        or module._forward_hooks
        or module._backward_pre_hooks
        or module._backward_hooks
    )
