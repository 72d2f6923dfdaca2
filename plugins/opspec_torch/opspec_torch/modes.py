"""What PyTorch is doing around a call. Every use of its private state is here."""

import torch
from torch import Tensor
from torch.autograd import forward_ad


def autocasts(device: str) -> bool:
    supported = device == "cpu" or torch.amp.is_autocast_available(device)
    return supported and torch.is_autocast_enabled(device)


def in_transform() -> bool:
    """Whether a `torch.func` transform is running."""
    return torch._C._are_functorch_transforms_active()


def in_forward_mode() -> bool:
    return forward_ad._current_level >= 0


def may_be_differentiated(tensor: Tensor) -> bool:
    # Neither a dual tensor nor one that `vmap` has wrapped admits to it in `requires_grad`.
    if in_forward_mode() or (in_transform() and torch.is_grad_enabled()):
        return tensor.is_floating_point()
    return tensor.requires_grad and torch.is_grad_enabled()


def is_watched() -> bool:
    """Whether a compiler, a transform or a dispatch mode must see each operation."""
    return (
        torch.compiler.is_compiling()
        or in_transform()
        or bool(torch._C._len_torch_dispatch_stack())
    )
