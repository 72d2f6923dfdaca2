"""The loss of a causal language model, with or without its logits."""

import inspect
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import GenerationMixin
from transformers.loss.loss_utils import ForCausalLMLoss

import opspec
from opspec_torch.transformers.probing import has_hooks

_cross_entropy = opspec.get("cross_entropy")
_linear_cross_entropy = opspec.get("linear_cross_entropy")


def replace(model: Any, keep_logits: bool) -> str | None:
    """The operator that now gives `model`'s loss, if it had the usual one."""
    if not isinstance(model, GenerationMixin):
        return None
    calls_it = "loss_function" in inspect.unwrap(type(model).forward).__code__.co_names
    if not calls_it or model.loss_function is not ForCausalLMLoss:
        return None
    model.loss_function = causal_lm_loss
    head = model.get_output_embeddings()
    if keep_logits or type(head) is not nn.Linear or "forward" in vars(head) or has_hooks(head):
        return "cross_entropy"
    hook = model.register_forward_pre_hook(_tell_the_head, with_kwargs=True)
    vars(head).update(forward=partial(_project, head), waits_for_loss=False, model_hook=hook)
    return "linear_cross_entropy"


def restore(module: nn.Module) -> None:
    """Undo what `replace` did to a model, or to its head."""
    own = vars(module)
    if own.get("_loss_function") is causal_lm_loss:
        module.loss_function = ForCausalLMLoss
    if getattr(own.get("forward"), "func", None) is _project:
        own.pop("model_hook").remove()
        del own["forward"], own["waits_for_loss"]


def _tell_the_head(model: Any, args: Any, kwargs: dict[str, Any]) -> None:
    has_labels = kwargs.get("labels") is not None
    model.get_output_embeddings().waits_for_loss = model.training and has_labels


def _project(head: Any, hidden: Tensor) -> Tensor:
    """The logits, or an empty stand-in that carries what the loss needs."""
    if not head.waits_for_loss:
        return nn.Linear.forward(head, hidden)
    head.waits_for_loss = False
    stand_in = hidden.new_empty(*hidden.shape[:-1], 0)
    vars(stand_in)["factors"] = hidden, head
    return stand_in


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
    elif "factors" in vars(logits):
        hidden, head = vars(logits).pop("factors")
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
    else:
        raise NotImplementedError(
            "This model changes its logits before the loss, so they cannot be left out. "
            "Load it again, and patch it with keep_logits=True."
        )
    if num_items_in_batch is None:
        return loss
    return loss / torch.as_tensor(num_items_in_batch).to(loss.device)
