import functools
import math
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.nn.attention import SDPBackend, sdpa_kernel

from opspec import Call
from opspec_torch import modes
from opspec_torch.cuda import aligned, starts_aligned
from opspec_torch.fused_attention import attend, plain_bool
from opspec_torch.native import as_dtype, native_kernel, widened

Window = tuple[int, int]

_WIDEST_VECTOR = 16
_HUGE = 2.0**124
_ALL_BUT_CUDNN = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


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
    window: Window | None = None,
    key_lengths: Tensor | None = None,
    segments: tuple[Tensor, Tensor] | None = None,
) -> Tensor:
    dtype = q.dtype
    k, v = cleared(k, v, key_lengths)
    if q.is_cpu:  # Few CPUs multiply in 16 bits, and in float32 any mask can be added.
        q, k, v = widened(q), widened(k), widened(v)

    # `is_causal` skips hidden blocks, but takes no mask, and scales the -inf that it writes.
    is_causal = (
        causal in (True, "top_left")
        and all(rule is None for rule in (mask, bias, window, key_lengths, segments))
        and (scale is None or scale > 0)
    )
    rules = [] if is_causal else place_rules(q, k, causal, window, key_lengths, segments)
    is_added = bias is not None or (mask is not None and mask.dtype != torch.bool)
    mask = one_mask(rules, mask, bias, q.dtype)
    options: dict[str, Any] = {
        "is_causal": plain_bool(is_causal),
        "scale": scale,
        "dropout": dropout,
    }
    if not q.is_cpu:
        return _on_accelerator(q, k, v, _shrink_huge(mask) if is_added else mask, options)
    # The CPU kernel's row maximum skips a NaN outside a whole vector, so the row passes for hidden.
    is_short = _is_short(k.shape[2]) or (is_causal and _is_short(q.shape[2]))
    return as_dtype(attend(q, k, v, mask, **options, fused=not is_short), dtype)


def _is_short(length: int) -> bool:
    """An exported graph must serve lengths on both sides, as PyTorch's own attention does."""
    is_short = length < _WIDEST_VECTOR
    return statically_known_true(is_short) if modes.is_exporting() else is_short


def _on_accelerator(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, options: dict[str, Any]
) -> Tensor:
    scale, dropout = options["scale"], options["dropout"]
    # CUDA's kernels scale the -inf that they pad a row with, and divide by 1 - dropout. Apple's
    # has no dropout.
    fused = (scale is None or scale > 0) and (dropout == 0 if q.is_mps else dropout < 1)
    mask = None if mask is None else _for_cuda(mask, q, k)
    # cuDNN's dropout gives rows of a head the same mask.
    with sdpa_kernel(_ALL_BUT_CUDNN) if dropout > 0 and q.is_cuda else nullcontext():
        # The fused kernels are chosen without a look at alignment, and then rely on it.
        output = attend(aligned(q), aligned(k), aligned(v), mask, **options, fused=fused)
    if output.requires_grad and not modes.is_traced():
        output.register_hook(functools.partial(_with_strides, strides=output.stride()))  # type: ignore[no-untyped-call]
    return output


def _with_strides(cotangent: Tensor | None, strides: tuple[int, ...]) -> Tensor | None:
    """Copy to `strides`: cuDNN's backward pass reuses those of the first cotangent that it saw."""
    if cotangent is None or (cotangent.stride() == strides and starts_aligned(cotangent)):
        return cotangent
    return cotangent.new_empty_strided(cotangent.shape, strides).copy_(cotangent)


def cleared(k: Tensor, v: Tensor, key_lengths: Tensor | None) -> tuple[Tensor, Tensor]:
    """With zeros past `key_lengths`: a cache may hold NaN there, which no mask hides."""
    if key_lengths is None:
        return k, v
    is_used = torch.arange(k.shape[2], device=k.device)[:, None] < key_lengths[:, None, None, None]
    return torch.where(is_used, k, 0), torch.where(is_used, v, 0)


def place_rules(
    q: Tensor,
    k: Tensor,
    causal: bool | str,
    window: Window | None,
    key_lengths: Tensor | None,
    segments: tuple[Tensor, Tensor] | None,
) -> list[Tensor]:
    """A boolean mask for each option that hides keys by position."""
    rules = []
    if segments is not None:
        rules.append(segments[0][:, None, :, None] == segments[1][:, None, None, :])
    if not causal and window is None and key_lengths is None:
        return rules
    length, keys = q.shape[2], k.shape[2]
    key = torch.arange(keys, device=q.device)
    end: int | Tensor = keys
    if key_lengths is not None:
        end = key_lengths.long().clamp(0, keys)[:, None, None, None]
        rules.append(key < end)
    if not causal and window is None:
        return rules
    position = torch.arange(length, device=q.device)[:, None]
    if causal == "bottom_right":
        position = position + (end - length)
    if window is not None:
        rules.append((position - key <= window[0]) & (key - position <= window[1]))
    if causal:
        rules.append(key <= position)
    return rules


def one_mask(
    rules: list[Tensor], mask: Tensor | None, bias: Tensor | None, dtype: torch.dtype
) -> Tensor | None:
    """Merge the masks and the bias into the one four-axis mask that PyTorch takes."""
    merged = None if bias is None else as_dtype(bias, dtype)
    if mask is not None and mask.dtype == torch.bool:
        rules = [*rules, mask]
    elif mask is not None:
        mask = as_dtype(mask.detach(), dtype)
        merged = mask if merged is None else merged + mask
    if rules:
        visible = functools.reduce(torch.logical_and, rules)
        merged = visible if merged is None else torch.where(visible, merged, -math.inf)
    return None if merged is None else merged[(None,) * (4 - merged.ndim)]


def _shrink_huge(added: Any) -> Tensor:
    """Shrink an additive mask's magnitudes beyond 2**125 by up to half, keeping their order.

    CUDA's fused kernels multiply masked scores by log2(e). A row of `finfo.min` would
    overflow there, and pass for hidden.
    """
    if added.dtype == torch.float16:
        return added
    half = added * 0.5
    return added.clamp(half - _HUGE, half + _HUGE)


def _for_cuda(mask: Tensor, q: Tensor, k: Tensor) -> Tensor:
    """An additive, aligned mask. For cuDNN, PyTorch 2.11 would turn false into a finite -65504."""
    if mask.dtype == torch.bool:
        mask = torch.where(mask, q.new_zeros(()), -math.inf)
    if mask.shape[3] != k.shape[2]:  # The memory-efficient kernel cannot broadcast along the keys.
        mask = mask.expand(-1, -1, -1, k.shape[2]).contiguous()
    return mask if starts_aligned(mask) else mask.clone()


def declines(call: Call) -> str | None:
    q, mask, bias = call["q"], call["mask"], call["bias"]
    added = [array for array in (mask, bias) if array is not None and array.dtype != "bool"]
    if added and call.needs_gradient:
        return "its gradients are wrong where a float mask or bias is huge across a row"
    if q.size == 0 or call["v"].size == 0:
        return "an input is empty"
    if call.device == "cpu":
        if call["dropout"] > 0:
            return "it has no fused dropout on a CPU"
    elif call.dtype in ("bfloat16", "float16") and (
        len(added) == 2 or any(array.dtype != call.dtype for array in added)
    ):
        return "it would round the mask or the bias to 16 bits"
    return None


KERNEL = native_kernel("attention", attention, declines)
