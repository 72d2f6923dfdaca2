"""Every use that this plugin makes of PyTorch's and transformers' private interfaces.

Those that each eager call reaches are aliases, which cost nothing and which Dynamo recognises.
"""

from collections.abc import Callable, Sequence
from operator import call
from typing import Any, Self, TypeVar

import torch
from torch import _C, Tensor, nn
from torch._subclasses.fake_tensor import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.autograd import forward_ad
from torch.nn.modules import module as every_module
from torch.utils import _pytree
from torch.utils._python_dispatch import TorchDispatchMode

_F = TypeVar("_F", bound=Callable[..., Any])

# Operators with no public name.
fused_adamw_ = torch._fused_adamw_
foreach_copy_, foreach_mul_ = torch._foreach_copy_, torch._foreach_mul_
check_and_unscale_ = torch._amp_foreach_non_finite_check_and_unscale_
update_scale_ = torch._amp_update_scale_
scaled_mm = torch._scaled_mm
safe_softmax = torch.ops.aten._safe_softmax.default
unsafe_view = torch.ops.aten._unsafe_view
negated_view = torch._neg_view
math_attention = torch.ops.aten._scaled_dot_product_attention_math

# The state around a call. No public function reports it.
in_transform = _C._are_functorch_transforms_active
in_jit_trace = _C._is_tracing
dispatch_mode_count = _C._len_torch_dispatch_stack
any_autocast_enabled = _C._is_any_autocast_enabled
backward_retains_graph = _C._autograd._get_current_graph_task_keep_graph

DYNAMO = "torch._dynamo"
TRACER_TENSORS = (FakeTensor, FunctionalTensor)
is_batch_of_cotangents = _C._functorch.is_legacy_batchedtensor  # Under `is_grads_batched`.
is_lazy_zero = Tensor._is_zerotensor  # Such as the derivative of `sgn`.
has_storage = _C._has_storage
check_in_graph: Callable[[bool], None] = torch._check
tree_leaves, tree_map_only = _pytree.tree_leaves, _pytree.tree_map_only


# A module's own tables. The public iterators skip `None` entries, and the setters check types.
def own_parameters(module: nn.Module) -> dict[str, Any]:
    return module._parameters


def own_buffers(module: nn.Module) -> dict[str, Any]:
    return module._buffers


def own_modules(module: nn.Module) -> dict[str, Any]:
    return module._modules


def in_forward_mode() -> bool:
    return forward_ad._current_level >= 0


def functionalize_is_active() -> bool:
    functorch: Any = _C._functorch
    running = [level.key() for level in functorch.get_interpreter_stack() or ()]
    return functorch.TransformType.Functionalize in running


def version(tensor: Tensor) -> int:
    """The number of in-place writes to `tensor`."""
    return tensor._version


def constant_when_traced(function: _F) -> _F:
    """`torch.compiler.assume_constant_result`, which would import the compiler and Triton."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def mark_dynamic(tensor: Tensor, axes: Sequence[int]) -> None:
    torch._dynamo.maybe_mark_dynamic(tensor, list(axes))


def tensor_guard(tensors: Sequence[Tensor]) -> Callable[..., bool]:
    """Dynamo's test of their types, dispatch keys, dtypes, devices, `requires_grad` and ranks."""
    if len({*map(id, tensors)}) < len(tensors):  # It would refuse one tensor in two places.
        checks = [tensor_guard([tensor]) for tensor in tensors]
        return lambda *others: all(map(call, checks, others))
    free = [[None] * tensor.ndim for tensor in tensors]
    return _guard(tensors, free, free)


def exact_guard(tensors: Sequence[Tensor]) -> Callable[..., bool]:
    """`tensor_guard`, which also tests sizes and strides, and which tensors are the same one."""
    distinct, places = _distinct(tensors)
    sizes, strides = [[*t.shape] for t in distinct], [[*t.stride()] for t in distinct]
    check, has_repeats = _guard(distinct, sizes, strides), len(distinct) < len(tensors)
    # An inference tensor has the dispatch keys that any other has in inference mode.
    mode = torch.is_inference_mode_enabled()

    def guard(*others: Any) -> bool:
        found, own_places = _distinct(others) if has_repeats else (others, places)
        return torch.is_inference_mode_enabled() == mode and own_places == places and check(*found)

    return guard


def _distinct(tensors: Sequence[Any]) -> tuple[Sequence[Any], list[int]]:
    """Each tensor once, and where among those each of `tensors` is."""
    by_id = {id(tensor): tensor for tensor in tensors}
    places = {key: place for place, key in enumerate(by_id)}
    return [*by_id.values()], [places[id(tensor)] for tensor in tensors]


def _guard(tensors: Sequence[Tensor], sizes: Any, strides: Any) -> Callable[..., bool]:
    guards: Any = _C._dynamo.guards
    return guards.TensorGuards(
        *tensors, dynamic_dims_sizes=sizes, dynamic_dims_strides=strides
    ).check


def cpu_multiplies_in(precision: str) -> bool:
    """Whether oneDNN can multiply float32 matrices in "bf16" or "tf32" on this CPU."""
    if precision == "bf16":
        has_onednn = torch.backends.mkldnn.is_available()  # type: ignore[no-untyped-call]
        return has_onednn and torch.ops.mkldnn._is_mkldnn_bf16_supported()
    return torch.cpu._is_amx_fp16_supported()


def cpu_has_products_of(dtype: str) -> bool:
    """Whether this CPU has instructions that multiply matrices of "bfloat16" or "float16"."""
    if dtype == "float16":
        return torch.cpu._is_amx_fp16_supported()
    return torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported()


class FixedDtypeBuffers(nn.Module):
    """A module whose buffers follow it to a device, but are not rounded by `half()` or `to`."""

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        before = dict(self.named_buffers(recurse=False))
        super()._apply(fn, recurse)  # type: ignore[no-untyped-call]
        for name, old in before.items():
            new = self.get_buffer(name)
            if new.dtype != old.dtype:
                setattr(self, name, old.to(new.device))
        return self


class DispatchMode(TorchDispatchMode):  # type: ignore[no-untyped-call]
    """Sees each operator below autograd, those of a backward pass included."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Skipping it means importing it, which takes two seconds.


def schema(operator: Any) -> Any:
    return operator._schema


def newest_node() -> int:
    """The number of the autograd node that this thread made last."""
    return _C._autograd._get_sequence_nr() - 1


def running_node() -> int | None:
    """In a backward pass, the number of the autograd node that is running."""
    node = _C._current_autograd_node()
    return None if node is None else node._sequence_nr()


def has_hooks(module: nn.Module) -> bool:
    """Whether a call of `module` would run hooks of its own, which a replacement must not skip."""
    forward = module._forward_pre_hooks or module._forward_hooks
    return bool(forward or module._backward_pre_hooks or module._backward_hooks)


def has_global_hooks() -> bool:
    forward = every_module._global_forward_pre_hooks or every_module._global_forward_hooks
    backward = every_module._global_backward_pre_hooks or every_module._global_backward_hooks
    return bool(forward or backward)


def has_pre_hook(module: nn.Module, hook: Callable[..., Any]) -> bool:
    return hook in module._forward_pre_hooks.values()


def remove_pre_hook(module: nn.Module, hook: Callable[..., Any]) -> None:
    """Remove a hook registered `with_kwargs`. The public way needs its handle."""
    for key in [key for key, found in module._forward_pre_hooks.items() if found is hook]:
        del module._forward_pre_hooks[key], module._forward_pre_hooks_with_kwargs[key]


def supports_sdpa(model_class: Any) -> bool:
    return model_class._supports_sdpa


def assigned_loss(module: nn.Module) -> Any:
    """What was assigned to `loss_function`. Reading that property may log a warning."""
    return vars(module).get("_loss_function")


def replace_attention(config: Any, old: str, new: str) -> None:
    """Change one config and none inside it. `set_attn_implementation` refuses some models."""
    if config._attn_implementation == old:
        config._attn_implementation_internal = new


def experts_of(config: Any) -> str | None:
    return config._experts_implementation


def set_experts(config: Any, name: str) -> None:
    """Change one config and none inside it."""
    config._experts_implementation_internal = name


# The steps that transformers leaves to a layer of experts, whichever implementation runs it.
GATE = "_apply_gate"


def gate_of(experts: Any) -> Callable[..., Tensor]:
    return experts._apply_gate


def norm_after_experts(experts: Any) -> Callable[[Tensor, Tensor], Tensor]:
    return experts._apply_post_expert_norm


def kernel_slots(module: nn.Module) -> dict[str, nn.Module]:
    """The layer's own wrapper of each function that `kernelize` may replace, by the kernel's name.

    `kernelize` itself would load from the Hub, and reset every layer that it has no kernel for.
    """
    return vars(module).get("_kernel_funcs", {})
