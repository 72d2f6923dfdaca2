"""The loss, a chunk of rows at a time.

A scalar loss takes each chunk's gradients while its logits are at hand, so that it needs no more
matrix products than the unfused loss does. The backward pass then only scales them.
"""

import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from opspec import ArrayInfo, Call
from opspec_torch import autograd, modes
from opspec_torch.custom_ops import as_custom_op
from opspec_torch.native import as_dtype, native_kernel, widened
from opspec_torch.ops.cross_entropy import counted, cross_entropy, reduced, row_losses
from opspec_torch.ops.linear import linear
from opspec_torch.products import reduction_caveat

_FEW_LOGITS = 2**17  # So few that chunks would cost time and save nothing.


def linear_cross_entropy(
    x: Tensor,
    weight: Tensor,
    labels: Tensor,
    *,
    bias: Tensor | None,
    ignore_index: int,
    label_smoothing: float,
    reduction: str,
    logit_scale: float,
    softcap: float | None,
    z_loss: float,
) -> Tensor:
    parameters = (weight,) if bias is None else (weight, bias)
    options: dict[str, Any] = {"ignore_index": ignore_index, "label_smoothing": label_smoothing}
    options |= {"logit_scale": logit_scale, "softcap": softcap, "z_loss": z_loss}
    is_plain = modes.is_plain(x) and modes.is_plain(weight)  # The chunks go in plain buffers.
    if _cannot_chunk() or not is_plain or labels.numel() * weight.shape[1] <= _FEW_LOGITS:
        return _unfused(labels, x, *parameters, **options, reduction=reduction)

    inputs = x.reshape(labels.numel(), x.shape[-1]), *parameters
    needs = tuple(modes.may_be_differentiated(tensor) for tensor in inputs)
    flat_labels = labels.view_as(labels).flatten().long()  # Assigning to `.data` misses a view.
    is_scalar = reduction != "none"

    def forward(tensors: autograd.Tensors) -> autograd.Tensors:
        targets, *inputs = tensors
        drows = counted(targets, ignore_index) if is_scalar and any(needs) else None
        losses, *gradients = _run(inputs, targets, drows, needs, options)
        loss = reduced(losses, targets, ignore_index, reduction)
        return as_dtype(loss, inputs[0].dtype), *gradients

    def backward(
        tensors: autograd.Tensors,
        outputs: autograd.Tensors,
        cotangents: autograd.Tensors,
        wanted: Sequence[bool],
        differentiable: bool,
    ) -> tuple[Tensor | None, ...]:
        (targets, *inputs), dloss = tensors, cotangents[0]
        chosen = [tensor for tensor, need in zip(inputs, needs, strict=True) if need]
        if differentiable:
            with torch.enable_grad():  # Aliases, or a path from a tied weight to `x` would count.
                aliases = [tensor.view_as(tensor) for tensor in inputs]
                loss = _unfused(targets, *aliases, **options, reduction=reduction)
            leaves = list(itertools.compress(aliases, needs))
            found = list(torch.autograd.grad(loss, leaves, dloss, create_graph=True))
        elif is_scalar:
            count = counted(targets, ignore_index).sum().clamp(min=1) if reduction == "mean" else 1
            found = _scaled(outputs[1:], widened(dloss) / count)
        else:
            drows = torch.where(counted(targets, ignore_index), dloss, 0)
            _, *found = _run(inputs, targets, drows, needs, options)
        rounded = [as_dtype(g, like.dtype) for g, like in zip(found, chosen, strict=True)]
        return None, *[rounded.pop(0) if need else None for need in needs]

    # The gradients are among the outputs, and so is the loss, which the caller may write to.
    loss = autograd.apply(forward, backward, (flat_labels, *inputs), True)[0].clone()
    return loss if is_scalar else loss.reshape(labels.shape)


def _cannot_chunk() -> bool:
    """The chunks have no forward-mode derivative, and their number would tie down a size."""
    return modes.in_forward_mode() or modes.is_exporting() or modes.in_functionalize()


def _unfused(
    labels: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None = None, **options: Any
) -> Tensor:
    return as_dtype(cross_entropy(linear(widened(x), weight, bias), labels, **options), x.dtype)


def _scaled(gradients: Sequence[Tensor], factor: Tensor) -> list[Tensor]:
    if modes.may_overwrite_saved(factor):  # Copying the weight's gradient would raise peak memory.
        return [gradient.detach().mul_(factor) for gradient in gradients]
    return [gradient * factor for gradient in gradients]


def _run(
    inputs: Sequence[Tensor],
    labels: Tensor,
    drows: Tensor | None,
    needs: tuple[bool, ...],
    options: dict[str, Any],
) -> list[Tensor]:
    """Return each row's loss and, given their cotangents, the gradients that `needs` marks."""
    pairs = zip(("x", "weight", "bias"), needs, strict=False)
    names = () if drows is None else tuple([name for name, need in pairs if need])
    layout = "transposed" if inputs[1].stride(0) < inputs[1].stride(1) else "plain"
    arguments: dict[str, Any] = {"inputs": tuple(inputs), "labels": labels, "drows": drows}
    arguments |= {"needs": names, "layout": layout, **options}
    if torch.compiler.is_compiling():
        losses, *found = _chunks_op(arguments)
    else:
        losses, *found = _run_chunks(**arguments)
    named = zip(names, found, strict=True)
    return [
        losses,
        *[g.t() if (name, layout) == ("weight", "transposed") else g for name, g in named],
    ]


def _run_chunks(
    inputs: tuple[Tensor, ...],
    labels: Tensor,
    drows: Tensor | None,
    needs: tuple[str, ...],
    layout: str,
    ignore_index: int,
    label_smoothing: float,
    logit_scale: float,
    softcap: float | None,
    z_loss: float,
) -> tuple[Tensor, ...]:
    """Return the tensors that `_results` describes."""
    x, weight, *bias = inputs
    (rows, width), classes, wide = x.shape, weight.shape[1], widened(x[:0]).dtype
    # float16 is widened too: small probabilities would underflow before the loss scale met them.
    operand = x.dtype if x.dtype == torch.bfloat16 else wide
    weight, shapes = as_dtype(weight, operand), _shapes(x, weight, layout)
    found = {name: x.new_zeros(shapes[name], dtype=wide) for name in needs}
    losses = x.new_empty(rows, dtype=wide)
    chunks = -(-rows // _max_chunk_rows(width, classes))
    length = -(-rows // chunks)
    buffer = x.new_empty((length, classes), dtype=wide)
    narrow = buffer if operand == wide else x.new_empty((length, classes))
    tanh_buffer = buffer if softcap is None else torch.empty_like(buffer)

    for begin in range(0, rows, length):
        part, size = slice(begin, begin + length), min(length, rows - begin)
        logits, operands = buffer[:size], narrow[:size]
        logits.copy_(torch.mm(as_dtype(x[part], operand), weight, out=operands))
        if bias:
            logits += bias[0]
        if logit_scale != 1:
            logits *= logit_scale
        if softcap is not None:
            capped = torch.div(logits, softcap, out=tanh_buffer[:size]).tanh_()
            torch.mul(capped, softcap, out=logits)
        # One softmax serves the loss too, since the largest logit's probability cannot underflow.
        peak = logits.amax(-1)
        below_peak = row_losses(logits, labels[part], ignore_index, label_smoothing, peak)
        p = torch.softmax(logits, -1, out=logits)
        rest = -p.amax(-1).log()
        lse = peak + rest
        rest = rest + lse.square() * z_loss if z_loss > 0 else rest
        losses[part] = torch.where(counted(labels[part], ignore_index), below_peak + rest, 0)
        if drows is None:
            continue
        growth = 1 + 2 * z_loss * lse[:, None] if z_loss > 0 else None
        dlogits = _dlogits_(p, labels[part], label_smoothing, growth)
        if softcap is not None:
            dlogits *= capped.square_().neg_().add_(1)
        # The rows' cotangents multiply the smaller operand or result of each product.
        dlosses = drows[part, None].to(wide) * logit_scale
        if "x" in needs and operand == wide:
            torch.mul(dlogits @ weight.t(), dlosses, out=found["x"][part])
        elif "x" in needs:  # A 16-bit product, scaled afterwards, would be rounded twice.
            found["x"][part] = torch.mul(dlogits, dlosses, out=operands) @ weight.t()
        if "weight" in needs:
            dweight = found["weight"].t() if layout == "transposed" else found["weight"]
            dweight.addmm_((x[part] * dlosses).t(), dlogits)
        if "bias" in needs:
            found["bias"].addmv_(dlogits.t(), dlosses[:, 0])
    return losses, *found.values()


def _max_chunk_rows(width: int, classes: int) -> int:
    """A chunk's logits take the weight's memory: with fewer rows, BLAS spends its time packing."""
    return max(width, 128, 2**20 // classes)


def _dlogits_(p: Tensor, labels: Tensor, smoothing: float, growth: Tensor | None) -> Tensor:
    """Overwrite `p` with itself, times the z-loss's `growth`, less the targets."""
    classes = p.shape[1]
    if growth is not None:
        p *= growth
    if smoothing > 0:
        p -= smoothing / classes
    places = labels.clamp(0, classes - 1)[:, None]
    return p.scatter_(1, places, p.gather(1, places) - (1 - smoothing))


def _shapes(x: Tensor, weight: Tensor, layout: str) -> dict[str, tuple[int, ...]]:
    """The weight's gradient lies in memory as the weight does, or autograd would copy it."""
    width, classes = weight.shape
    stored = (classes, width) if layout == "transposed" else (width, classes)
    return {"x": tuple(x.shape), "weight": stored, "bias": (classes,)}


def _results(arguments: dict[str, Any]) -> list[ArrayInfo]:
    x, weight, *_ = arguments["inputs"]
    shapes = _shapes(x, weight, arguments["layout"])
    dtype = "float64" if x.dtype == torch.float64 else "float32"
    gradients = [ArrayInfo(shapes[name], dtype) for name in arguments["needs"]]
    return [ArrayInfo((x.shape[0],), dtype), *gradients]


# A compiler would unroll the loop, and might keep many chunks in memory at once.
_chunks_op = as_custom_op("linear_cross_entropy", lambda given: _run_chunks(**given), _results)


def declines(call: Call) -> str | None:
    if _cannot_chunk() or call["labels"].size * call["weight"].shape[1] <= _FEW_LOGITS:
        return None
    return "its chunks work only under autograd's backward mode" if modes.in_transform() else None


def caveat(call: Call) -> str | None:
    return reduction_caveat(call) if call.dtype == "bfloat16" else None  # float16 is widened.


KERNEL = native_kernel("linear_cross_entropy", linear_cross_entropy, declines, caveat=caveat)
