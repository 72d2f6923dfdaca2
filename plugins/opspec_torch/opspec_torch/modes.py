"""What PyTorch is doing around a call. Every use of its private state is here."""

from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import torch
from torch import _C, Tensor
from torch._subclasses.fake_tensor import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.autograd import forward_ad
from torch.nn import Parameter

_F = TypeVar("_F", bound=Callable[..., Any])
_PLAIN = (Tensor, Parameter)
_STAND_INS = (FakeTensor, FunctionalTensor)


def constant_when_traced(function: _F) -> _F:
    """`torch.compiler.assume_constant_result`, which would import the compiler and Triton."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def autocasts(device: str) -> bool:
    supported = device == "cpu" or torch.amp.is_autocast_available(device)
    return supported and torch.is_autocast_enabled(device)


def in_transform() -> bool:
    """Whether a `torch.func` transform is running."""
    return _C._are_functorch_transforms_active()


def in_functionalize() -> bool:
    """Whether `torch.func.functionalize` is running. It has no rule for a custom gradient."""
    if torch.compiler.is_compiling() or not in_transform():
        return False
    functorch: Any = _C._functorch
    running = [level.key() for level in functorch.get_interpreter_stack()]
    return functorch.TransformType.Functionalize in running


def in_forward_mode() -> bool:
    return forward_ad._current_level >= 0


def is_exporting() -> bool:
    if torch.compiler.is_compiling():
        return _compiles_for_export()
    return _C._is_tracing()


@constant_when_traced
def _compiles_for_export() -> bool:
    return torch.compiler.is_exporting()  # If it traces this, PyTorch 2.11 always finds it true.


def is_plain(tensor: Tensor) -> bool:
    """Whether the tensor's values are its memory, or a tracer's stand-in for such a tensor."""
    if torch.compiler.is_compiling():
        return type(tensor) in _PLAIN + _STAND_INS
    return type(tensor) in _PLAIN + _STAND_INS and not tensor.is_neg()


def may_be_differentiated(tensor: Tensor) -> bool:
    # Neither a dual tensor nor one that `vmap` has wrapped admits to it in `requires_grad`.
    if in_forward_mode() or (in_transform() and torch.is_grad_enabled()):
        return tensor.is_floating_point()
    return tensor.requires_grad and torch.is_grad_enabled()


def differentiates_backward() -> bool:
    """Whether the running backward pass may itself be differentiated."""
    # Grad mode is on there only under `create_graph=True`.
    return not torch.compiler.is_compiling() and (torch.is_grad_enabled() or in_forward_mode())


def is_watched() -> bool:
    """Whether a compiler, a transform or a dispatch mode must see each operation."""
    return torch.compiler.is_compiling() or in_transform() or bool(_C._len_torch_dispatch_stack())


def _is_unseen() -> bool:
    """Neither watched nor exported. It is spelt out, because every eager call asks."""
    return not (
        torch.compiler.is_compiling()
        or _C._are_functorch_transforms_active()
        or _C._len_torch_dispatch_stack()
        or _C._is_tracing()
    )


def plain_eager() -> tuple[bool, int] | None:
    """The gradient mode and the thread count, unless something else may affect a call."""
    if not _is_unseen() or _C._is_any_autocast_enabled() or forward_ad._current_level >= 0:
        return None
    return torch.is_grad_enabled(), torch.get_num_threads()


def may_peek(tensor: Tensor) -> bool:
    """Whether a branch on the values of `tensor` is cheap, and hides nothing from a tracer."""
    return _is_unseen() and tensor.is_cpu and type(tensor) in _PLAIN and _C._has_storage(tensor)


def require_unwritten(tensor: Tensor, message: str) -> None:
    if torch.compiler.is_compiling():  # Its version is known only in a later trace.
        torch._check(tensor._version == 0)  # type: ignore[no-untyped-call]
    elif not tensor.is_inference() and tensor._version > 0:
        raise NotImplementedError(message)


def may_overwrite_saved(cotangent: Tensor) -> bool:
    """Whether the running backward pass is the last to use what was saved for it."""
    if is_watched() or not all_hold_memory([cotangent]):
        return False
    return not _C._autograd._get_current_graph_task_keep_graph()


def all_hold_memory(trees: Iterable[Any]) -> bool:
    """Whether each tensor is what it seems, and not a fake, a batch or a subclass's wrapper."""
    for tree in trees:
        if isinstance(tree, Tensor):
            if type(tree) not in _PLAIN or not _C._has_storage(tree):
                return False
        elif isinstance(tree, tuple) and not all_hold_memory(tree):
            return False
    return True
