"""The loss of a causal language model, with or without its logits.

A pickle of a patched model names `_tell_the_head` and `_project`, so never rename those.
"""

import inspect
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import GenerationMixin
from transformers.loss.loss_utils import ForCausalLMLoss

import opspec
from opspec_torch import private_api
from opspec_torch.private_api import has_global_hooks, has_hooks
from opspec_torch.transformers import linear
from opspec_torch.transformers.logits import stand_in, take_formula

_cross_entropy = opspec.get("cross_entropy")
_linear_cross_entropy = opspec.get("linear_cross_entropy")


def replace(model: Any, keep_logits: bool) -> tuple[str | None, dict[str, str]]:
    """Patch `model`'s loss. Return the operator now used, and why any part was left alone."""
    if not isinstance(model, GenerationMixin) or not hasattr(type(model), "loss_function"):
        return None, {}
    if "loss_function" not in inspect.unwrap(type(model).forward).__code__.co_names:
        return None, {"loss_function": "the model's forward does not call it"}
    if model.loss_function not in (ForCausalLMLoss, causal_lm_loss):
        return None, {"loss_function": "it is not transformers' ForCausalLMLoss"}
    was_patched = model.loss_function is causal_lm_loss
    if was_patched and (keep_logits or leaves_out_logits(model)):
        return None, {"loss_function": "opspec has patched it"}
    model.loss_function = causal_lm_loss
    if keep_logits:
        return "cross_entropy", {}
    head = model.get_output_embeddings()
    is_wrapped = head is not None and "forward" in vars(head) and not _runs(head, linear.forward)
    if type(head) is not nn.Linear or is_wrapped or has_hooks(head):
        name = next((n for n, part in model.named_modules() if part is head), "lm_head")
        reason = "it is not a plain nn.Linear without hooks, so the logits are kept"
        return None if was_patched else "cross_entropy", {name: reason}
    model.register_forward_pre_hook(_tell_the_head, with_kwargs=True)
    vars(head).update(forward=partial(_project, head), waits_for_loss=False)
    return "linear_cross_entropy", {}


def leaves_out_logits(module: nn.Module) -> bool:
    return private_api.has_pre_hook(module, _tell_the_head)


def restore(module: nn.Module) -> None:
    """Undo what `replace` did to a model, or to its head."""
    own = vars(module)
    if private_api.assigned_loss(module) is causal_lm_loss:
        module.loss_function = ForCausalLMLoss
    private_api.remove_pre_hook(module, _tell_the_head)
    if projects(module):
        del own["forward"]
        own.pop("_runs_opspec", None)
    own.pop("waits_for_loss", None)


def projects(head: Any) -> bool:
    return _runs(head, _project)


def _runs(head: Any, function: Any) -> bool:
    return getattr(head.forward, "func", None) is function


def _tell_the_head(model: Any, args: Any, kwargs: dict[str, Any]) -> None:
    """A pre-hook that tells the head whether this call may leave its logits to the fused loss."""
    head = model.get_output_embeddings()
    # Whatever has wrapped or hooked it since, as FSDP does, needs its real output.
    is_alone = projects(head) and not has_hooks(head) and not has_global_hooks()
    head.waits_for_loss = is_alone and model.training and kwargs.get("labels") is not None


def _project(head: Any, hidden: Tensor) -> Tensor:
    """The logits, or an empty stand-in that carries what the loss needs."""
    if not getattr(head, "waits_for_loss", False):
        return linear.forward(head, hidden)
    head.waits_for_loss = False
    return stand_in(hidden, head)


def causal_lm_loss(
    logits: Tensor,
    labels: Tensor,
    vocab_size: int,
    num_items_in_batch: Tensor | int | None = None,
    ignore_index: int = -100,
    shift_labels: Tensor | None = None,
    **_: Any,
) -> Tensor:
    """transformers' `ForCausalLMLoss`, but 0 and not NaN if every label is ignored."""
    if shift_labels is None:
        shift_labels = nn.functional.pad(labels[..., 1:], (0, 1), value=ignore_index)
    targets = shift_labels.reshape(-1).to(logits.device)
    reduction = "mean" if num_items_in_batch is None else "sum"
    options: dict[str, Any] = {"ignore_index": ignore_index, "reduction": reduction}
    if logits.shape[-1] > 0:
        loss = _cross_entropy(logits.float().reshape(-1, vocab_size), targets, **options)
    else:
        hidden, head, scale, softcap = take_formula(logits)
        options |= {"logit_scale": scale, "softcap": softcap}
        # Row by row for 16-bit data, whose sum would be rounded to 16 bits.
        is_wide = hidden.itemsize > 2
        loss = _linear_cross_entropy(
            hidden.flatten(0, -2),
            head.weight.T,
            targets,
            bias=head.bias,
            **(options if is_wide else {**options, "reduction": "none"}),
        )
        if not is_wide:
            count = (targets != ignore_index).sum().clamp(min=1) if reduction == "mean" else 1
            loss = loss.float().sum() / count
    if num_items_in_batch is None:
        return loss
    return loss / torch.as_tensor(num_items_in_batch).to(loss.device)
