"""Flash attention: memory linear in the length, and no work for wholly hidden tiles."""

import math
from collections.abc import Collection
from typing import Any

import numpy as np

from opspec_cpu.arrays import Array, empty, zeros
from opspec_cpu.host import Host, Tensor
from opspec_cpu.ops.attention import backward, forward
from opspec_cpu.ops.attention.scores import Scores
from opspec_cpu.ops.attention.visibility import (
    Window,
    key_spans,
    reach,
    segment_codes,
    within_segments,
)
from opspec_cpu.simd.dropout import draw

# Beyond this, a float32 log-sum-exp has absorbed too much of the log of the sum.
_LARGE_LSE = 1e3
_ZERO, _ONE = np.zeros((1, 1, 1), np.float32), np.ones((1, 1, 1), np.float32)


def attention(
    host: Host,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    mask: Tensor | None,
    bias: Tensor | None,
    causal: bool | str,
    scale: float | None,
    dropout: float,
    seed: int | Array | None,
    window: Window | None,
    softcap: float | None,
    key_lengths: Array | None,
    segments: tuple[Array, Array] | None,
    return_lse: bool,
    sinks: Tensor | None = None,
) -> Tensor | tuple[Array, Array]:
    """Return the attention output, and its log-sum-exp if asked."""
    batch, heads, queries, depth = q.shape
    _, kv_heads, keys, value_depth = v.shape
    sizes, lse = (batch, heads, queries, depth, kv_heads, keys), None
    s = _scores(q, k, sizes, mask, bias, causal, scale, window, softcap, sinks)
    if key_lengths is not None or segments is not None or dropout:
        s = _with_tables(s, causal, window, key_lengths, segments, dropout, seed)
    output = host.empty(q, (batch, heads, queries, value_depth))
    if return_lse:
        lse = empty((batch, heads, queries), np.float32)
    forward.run(host, s, v, output, lse)
    return (output, lse) if return_lse else output


def attention_backward(
    host: Host,
    cotangent: Any,
    result: Any,
    q: Array,
    k: Array,
    v: Array,
    *,
    needs: Collection[str],
    return_lse: bool,
    sinks: Array | None = None,
    **options: Any,
) -> dict[str, Array]:
    """Return the gradients named in `needs`, from the output, its `lse` and their cotangents."""
    (do, dlse), (output, lse) = cotangent, result
    inputs = {"q": q, "k": k, "v": v, "bias": options["bias"]}
    dlse = _ZERO if dlse is None else np.asarray(dlse, np.float32)
    if lse.size == 0 or k.shape[2] == 0:
        saved = backward.Saved(output, do, np.where(lse == -math.inf, _ZERO, lse), _ONE, dlse)
        found = {n: zeros(inputs[n].shape, inputs[n].dtype) for n in needs if n in inputs}
    else:
        scoring = {name: options.pop(name) for name in ("mask", "bias", "scale", "softcap")}
        scoring |= {"causal": options["causal"], "window": options["window"], "sinks": sinks}
        s = _with_tables(_scores(q, k, (*q.shape, *k.shape[1:3]), **scoring), **options)
        saved = backward.Saved(output, do, *_normalisers(host, s, v, lse), dlse)
        found = backward.run(host, s, inputs, saved, needs)
    if sinks is not None and "sinks" in needs:
        found["sinks"] = _sinks_gradient(sinks, saved)
    return found


@np.errstate(all="ignore")
def _sinks_gradient(sinks: Array, saved: backward.Saved) -> Array:
    weights = np.exp(sinks.astype(np.float32)[:, None] - saved.shifts) * saved.norms
    row_terms = np.vecdot(*(np.asarray(x, np.float32) for x in (saved.do, saved.output)))
    gradient = empty(sinks.shape, sinks.dtype)
    gradient[...] = (weights * (saved.dlse - row_terms)).sum((0, 2))
    return gradient


def _scores(
    q: Tensor,
    k: Tensor,
    sizes: tuple[int, ...],
    mask: Tensor | None,
    bias: Tensor | None,
    causal: bool | str,
    scale: float | None,
    window: Window | None,
    softcap: float | None,
    sinks: Tensor | None,
) -> Scores:
    batch, heads, queries, depth, kv_heads, keys = sizes
    group, (left, right) = heads // (kv_heads or 1), reach(queries, keys, causal, window)
    position = keys - queries if causal == "bottom_right" else 0
    scale, cap = (depth or 1) ** -0.5 if scale is None else scale, softcap or 0.0
    rows, begin, end = group * queries, position - left, position + right + 1
    return Scores(
        batch, kv_heads, group, rows, keys, q, k, scale, cap, bias, mask, sinks, begin, end
    )


def _with_tables(
    s: Scores,
    causal: bool | str,
    window: Window | None,
    key_lengths: Array | None,
    segments: tuple[Array, Array] | None,
    dropout: float,
    seed: int | Array | None,
) -> Scores:
    """Add what NumPy must work out first."""
    shape = *s.q.shape[:3], s.keys
    tables: dict[str, Any] = {"spans": key_spans(shape[2], s.keys, causal, window, key_lengths)}
    if segments is not None and 0 not in shape:
        query_codes, key_codes = segment_codes(*segments)
        tables["spans"] = within_segments(tables["spans"], query_codes, key_codes)
        tables["query_codes"] = query_codes[:, None, :, None]
        tables["key_codes"] = key_codes[:, None, None, :]
    if dropout > 0:
        tables |= draw(dropout, seed, shape)._asdict()
    return s._replace(**tables)


def _normalisers(host: Host, s: Scores, v: Array, lse: Array) -> tuple[Array, Array]:
    """Return the shift and the factor that turn each row's scores back into weights."""
    if np.abs(lse).max() <= _LARGE_LSE:
        return lse, _ONE
    shifts = np.where(lse == -math.inf, np.float32(0), lse)
    large = np.abs(shifts) > _LARGE_LSE
    if not large.any():
        return shifts, _ONE

    # Repeat the forward pass without values, and with no keys for the other rows.
    peaks, totals = forward.normalisers(host, s._replace(spans=s.spans * large[..., None]), v)
    with np.errstate(all="ignore"):
        return np.where(large, peaks, shifts), np.where(large, 1 / totals, np.float32(1))
