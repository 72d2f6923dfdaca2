import functools
import math

import torch
from habana_frameworks.torch.hpex.kernels import FusedSDPA
from torch import Tensor

from opspec import Call
from opspec_hpu.device import fused_kernel
from opspec_torch.autograd import twice_differentiable
from opspec_torch.fused_attention import plain_bool, unfused
from opspec_torch.ops.attention import cleared, one_mask, place_rules


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    mask: Tensor | None = None,
    bias: Tensor | None = None,
    causal: bool | str = False,
    scale: float | None = None,
    dropout: float = 0.0,
    window: tuple[int, int] | None = None,
    key_lengths: Tensor | None = None,
    segments: tuple[Tensor, Tensor] | None = None,
) -> Tensor:
    dtype = q.dtype
    k, v = cleared(k, v, key_lengths)
    terms = [term.dtype for term in (mask, bias) if term is not None and term.dtype != torch.bool]
    # Neither the merged mask, which takes the dtype of q, nor the scores may be rounded. The bridge
    # offers a float32 softmax for bfloat16, but not for float16.
    if terms not in ([], [dtype]) or dtype == torch.float16:
        q, k, v = q.float(), k.float(), v.float()

    is_causal = plain_bool(
        causal in (True, "top_left")
        and all(rule is None for rule in (mask, bias, window, key_lengths, segments))
    )
    rules = [] if is_causal else place_rules(q, k, causal, window, key_lengths, segments)
    merged = one_mask(rules, mask, bias, q.dtype)
    added, sees_nothing = (None, None) if merged is None else _additive(merged, q, k)

    softmax_mode = "fp32" if q.dtype == torch.bfloat16 else "None"
    output = FusedSDPA.apply(q, k, v, added, float(dropout), is_causal, scale, softmax_mode)
    if dropout == 0:
        options = {"is_causal": is_causal, "scale": scale, "enable_gqa": True}
        plain = functools.partial(unfused, options=options)
        output = twice_differentiable(output, plain, (q, k, v), added)
    if sees_nothing is not None:
        output = output.masked_fill(sees_nothing, 0)
    return output.to(dtype)


def _additive(mask: Tensor, q: Tensor, k: Tensor) -> tuple[Tensor, Tensor]:
    """A mask of a shape that the bridge takes, and the queries that `mask` lets see no key.

    The bridge leaves such rows undefined, so they are unmasked here, and zeroed afterwards.
    """
    if mask.dtype == torch.bool:
        mask = torch.where(mask, q.new_zeros(()), -math.inf)
    sees_nothing = (mask == -math.inf).all(-1, keepdim=True)
    batch, heads, length, _ = q.shape
    sizes = (1, mask.shape[2]) if mask.shape[1] == 1 else (heads, length)
    mask = mask.masked_fill(sees_nothing, 0).expand(batch, *sizes, k.shape[2])
    return mask.contiguous(), sees_nothing


def declines(call: Call) -> str | None:
    if "bias" in call.needs_gradient:
        return "the bridge gives a bias no gradient"
    if call["dropout"] == 1:
        return "the bridge would divide by zero"
    if call.arrays["q"].size == 1:
        return "the bridge would take a q of one element for its seed"
    return None


KERNEL = fused_kernel("attention", attention, declines)
