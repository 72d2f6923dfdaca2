"""PyTorch's `flex_attention`. On a CPU it declines gradients itself."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import AuxRequest, create_block_mask, flex_attention

from opspec_conformance import declare

FAR = 2**30
MASKS = {"mask": [None, "bool"], "causal": [False, True, "top_left"]}

torch._dynamo.config.recompile_limit = 1000  # Each layout and each option is a graph of its own.
fused = torch.compile(flex_attention, fullgraph=True, dynamic=False)


@declare(op="attention", leaves_open=["empty"])
def score_mod(
    q: Any, k: Any, v: Any, bias: Any = None, softcap: Any = None, return_lse: bool = False
) -> Any:
    def modified(score: Tensor, b: Tensor, h: Tensor, i: Tensor, j: Tensor) -> Tensor:
        score = score if softcap is None else softcap * (score / softcap).tanh()
        return score if bias is None else score + bias.expand(*q.shape[:3], k.shape[2])[b, h, i, j]

    y, aux = flex_attention(q, k, v, modified, enable_gqa=True, return_aux=AuxRequest(lse=True))
    return (y, aux.lse) if return_lse else y


@declare(op="attention", fixed=MASKS, leaves_open=["empty"])
def block_mask(
    q: Any, k: Any, v: Any, mask: Any = None, causal: Any = False, window: Any = None,
    scale: Any = None,
) -> Any:  # fmt: skip
    keep = torch.as_tensor(mask is None or mask).expand(*q.shape[:3], k.shape[2])
    left, right = window or (FAR, FAR)
    i, j = (torch.arange(length) for length in keep.shape[2:])
    keep = keep & (i[:, None] - j <= left) & (j - i[:, None] <= (0 if causal else right))
    blocks = create_block_mask(lambda b, h, i, j: keep[b, h, i, j], *keep.shape)
    return flex_attention(q, k, v, None, blocks, scale, enable_gqa=True)


# One shape, with a whole block and a part of one, since each graph takes seconds to compile.
@declare(
    op="attention",
    fixed=MASKS,
    sizes={"batch": 2, "heads": 4, "kv_heads": 2, "length": 130, "depth": 16},
    gradients=False,
)
def compiled(q: Any, k: Any, v: Any, mask: Any = None, causal: Any = False) -> Any:
    keep = torch.ones(*q.shape[:3], k.shape[2], dtype=torch.bool) & (mask is None or mask)
    keep = (keep.tril() if causal else keep).contiguous()
    blocks = create_block_mask(lambda b, h, i, j: keep[b, h, i, j], *keep.shape)
    return fused(q, k, v, block_mask=blocks, enable_gqa=True)


KERNELS = [score_mod, block_mask]
COMPILED = [compiled]
