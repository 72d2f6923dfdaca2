"""The three paths through `nn.MultiheadAttention`."""

from functools import partial

import torch
from torch import Tensor, nn
from torch.func import functional_call

from opspec import Call, MhaWeights
from opspec_torch.stock import attention
from opspec_torch.stock.binding import mixes_dtypes, stock_kernel


def mha(
    training: bool,
    need_weights: bool,
    x: Tensor,
    weights: MhaWeights,
    *,
    heads: int,
    context: Tensor | None = None,
    mask: Tensor | None = None,
    bias: Tensor | None = None,
    causal: bool | str = False,
    dropout: float = 0.0,
) -> Tensor:
    context = x if context is None else context
    (batch, length, width), (_, keys, key_width) = x.shape, context.shape
    layer = nn.MultiheadAttention(
        width, heads, dropout, kdim=key_width, vdim=key_width, batch_first=True, device="meta"
    )
    mask = bias if mask is None else mask
    if causal:
        mask = torch.ones(length, keys, dtype=torch.bool, device=x.device).tril()
    if mask is not None:
        mask = ~mask if mask.dtype == torch.bool else mask  # Here true hides.
        mask = mask.expand(batch, heads, length, keys).flatten(0, 1)
    options = {"attn_mask": mask, "is_causal": bool(causal), "need_weights": need_weights}
    with torch.set_grad_enabled(training):
        parameters = _parameters(weights, is_packed=key_width == width)
        return functional_call(layer.train(training), parameters, (x, context, context), options)[0]


def _parameters(weights: MhaWeights, is_packed: bool) -> dict[str, Tensor]:
    maps = [weight.T for weight in weights[:4]]
    biases = [
        weight.new_zeros(len(weight)) if bias is None else bias
        for weight, bias in zip(maps, weights[4:], strict=True)
    ]
    separate = {f"{name}_proj_weight": maps[index] for index, name in enumerate("qkv")}
    return {
        **({"in_proj_weight": torch.cat(maps[:3])} if is_packed else separate),
        "in_proj_bias": torch.cat(biases[:3]),
        "out_proj.weight": maps[3],
        "out_proj.bias": biases[3],
    }


def declines(call: Call) -> str | None:
    if any(weight.shape[1] != call["x"].shape[2] for weight in call["weights"][:4]):
        return "each of its maps gives the width of x"
    float_mask = call["mask"] is not None and call["mask"].dtype != "bool"
    same = ("weights", "bias", "mask") if float_mask else ("weights", "bias")
    return attention.declines(call) or mixes_dtypes(call, *same)


def declines_inference(call: Call) -> str | None:
    if call.needs_gradient or call["dropout"] > 0:
        return "inference has no gradients and no dropout"
    return declines(call)


KERNELS = [
    stock_kernel("mha", "training", partial(mha, True, False), declines),
    stock_kernel("mha", "need_weights", partial(mha, True, True), declines),
    # Self-attention with an even number of heads and no float mask takes the fused "fast path".
    stock_kernel("mha", "inference", partial(mha, False, False), declines_inference),
]
