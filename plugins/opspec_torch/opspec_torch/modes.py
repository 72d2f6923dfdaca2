"""The PyTorch state around a call: autograd, autocast, transforms and tracers."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.nn import Parameter

from opspec_torch import private_api
from opspec_torch.private_api import constant_when_traced as constant_when_traced
from opspec_torch.private_api import in_forward_mode as in_forward_mode
from opspec_torch.private_api import in_transform as in_transform

_PLAIN = (Tensor, Parameter)
_PLAIN_OR_TRACED = (*_PLAIN, *private_api.TRACER_TENSORS)


def autocasts(device: str) -> bool:
    supported = device == "cpu" or torch.amp.is_autocast_available(device)
    return supported and torch.is_autocast_enabled(device)


def in_functionalize() -> bool:
    """Whether `torch.func.functionalize` is running. It has no rule for a custom gradient."""
    if torch.compiler.is_compiling() or not in_transform():
        return False
    return private_api.functionalize_is_active()


def is_exporting() -> bool:
    if torch.compiler.is_compiling():
        return _compiles_for_export()
    return private_api.in_jit_trace()


@constant_when_traced
def _compiles_for_export() -> bool:
    return torch.compiler.is_exporting()  # Traced, this is always true in PyTorch 2.11.


def is_plain(tensor: Tensor) -> bool:
    """Whether it is an ordinary tensor, real or traced: no subclass, lazy negation or batch."""
    if torch.compiler.is_compiling():
        return type(tensor) in _PLAIN_OR_TRACED
    is_lazy = tensor.is_neg() or private_api.is_batch_of_cotangents(tensor)
    return type(tensor) in _PLAIN_OR_TRACED and not is_lazy


def may_be_differentiated(tensor: Tensor) -> bool:
    # `requires_grad` is false for a dual tensor, and for one that `vmap` has wrapped.
    if in_forward_mode() or (in_transform() and torch.is_grad_enabled()):
        return tensor.is_floating_point()
    return tensor.requires_grad and torch.is_grad_enabled()


def differentiates_backward() -> bool:
    """Whether the running backward pass may itself be differentiated."""
    # Grad mode is on there only under `create_graph=True`.
    return not torch.compiler.is_compiling() and (torch.is_grad_enabled() or in_forward_mode())


def is_traced() -> bool:
    """Whether a compiler, a transform or a dispatch mode must see each operation."""
    return torch.compiler.is_compiling() or in_transform() or private_api.dispatch_mode_count() > 0


def eager_state() -> tuple[bool, int] | None:
    """The gradient mode and the thread count, unless something else may affect a call.

    Every eager call asks, so `is_traced` and `is_exporting` are written out.
    """
    if (
        torch.compiler.is_compiling()
        or in_transform()
        or private_api.dispatch_mode_count()
        or private_api.in_jit_trace()
        or private_api.any_autocast_enabled()
        or in_forward_mode()
    ):
        return None
    return torch.is_grad_enabled(), torch.get_num_threads()


def may_read_values(tensor: Tensor) -> bool:
    """Whether a branch on the values of `tensor` is cheap, and hides nothing from a tracer."""
    is_host = not (is_traced() or is_exporting()) and tensor.is_cpu
    return is_host and type(tensor) in _PLAIN and private_api.has_storage(tensor)


def require_unwritten(tensor: Tensor, message: str) -> None:
    """Raise if `tensor` has been modified in place."""
    if torch.compiler.is_compiling():  # Dynamo does not know the version; AOTAutograd does.
        private_api.check_in_graph(private_api.version(tensor) == 0)
    elif not tensor.is_inference() and private_api.version(tensor) > 0:
        raise NotImplementedError(message)


def may_overwrite_saved(cotangent: Tensor) -> bool:
    """Whether the running backward pass is the last to use what was saved for it."""
    if is_traced() or not all_have_storage([cotangent]):
        return False
    return not private_api.backward_retains_graph()


def all_have_storage(trees: Iterable[Any]) -> bool:
    """Whether each tensor has real storage, unlike a fake, batched or subclassed one."""
    for tree in trees:
        if isinstance(tree, Tensor):
            if type(tree) not in _PLAIN or not private_api.has_storage(tree):
                return False
        elif isinstance(tree, tuple) and not all_have_storage(tree):
            return False
    return True
