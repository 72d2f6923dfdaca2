"""Flash attention: memory linear in the length, and no work for wholly hidden tiles."""

import math
from collections.abc import Collection
from typing import Any

import numpy as np

from opspec_cpu.arrays import Array, empty, zeros
from opspec_cpu.ops.attention import backward, forward
from opspec_cpu.ops.attention.scores import Scores
from opspec_cpu.ops.attention.visibility import Window, key_spans, segment_codes, within_segments
from opspec_cpu.simd.dropout import draw
from opspec_cpu.simd.storage import view

# Beyond this, a float32 log-sum-exp has absorbed too much of the log of the sum.
_LARGE_LSE = 1e3
_ZERO, _ONE = np.zeros((1, 1, 1), np.float32), np.ones((1, 1, 1), np.float32)


def attention(
    q: Array, k: Array, v: Array, *, return_lse: bool, sinks: Array | None = None, **options: Any
) -> Array | tuple[Array, Array]:
    """Return the attention output, and its log-sum-exp if asked."""
    shape = (*q.shape[:3], v.shape[3])
    if 0 in (*shape[:3], k.shape[2]):
        output, lse = zeros(shape, q.dtype), empty(shape[:3], np.float32)
        lse[...] = -math.inf if sinks is None else sinks[:, None]
        return (output, lse) if return_lse else output
    output = empty(shape, q.dtype)
    problem = _Problem(q, k, **options)
    peaks, totals = forward.run(problem.scores, v, output, sinks)
    if not return_lse:
        return output
    with np.errstate(all="ignore"):
        return output, np.add(peaks, np.log(totals), out=empty(shape[:3], np.float32))


def attention_backward(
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
        problem = _Problem(q, k, **options)
        saved = backward.Saved(output, do, *_normalisers(problem, v, lse, sinks), dlse)
        found = backward.run(problem.scores, problem.spans, inputs, saved, needs)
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


class _Problem:
    """A call's `Scores`, with the arrays made for it, which must outlive the kernel."""

    def __init__(
        self,
        q: Array,
        k: Array,
        *,
        mask: Array | None,
        bias: Array | None,
        causal: bool | str,
        scale: float | None,
        dropout: float,
        seed: int | Array | None,
        window: Window | None,
        softcap: float | None,
        key_lengths: Array | None,
        segments: tuple[Array, Array] | None,
    ) -> None:
        batch, heads, queries, depth = q.shape
        _, kv_heads, keys, _ = k.shape
        self.spans = key_spans(queries, keys, causal, window, key_lengths)
        optional: dict[str, Any] = {}
        if segments is not None:
            self.codes = query_codes, key_codes = segment_codes(*segments)
            self.spans = within_segments(self.spans, query_codes, key_codes)
            optional["query_codes"] = view(query_codes[:, None, :, None])
            optional["key_codes"] = view(key_codes[:, None, None, :])
        if dropout > 0:
            self.dropout = draw(dropout, seed, (batch, heads, queries, keys))
            optional["row_keys"] = view(self.dropout.row_keys)
            optional["column_keys"] = view(self.dropout.column_keys)
            optional["threshold"], optional["gain"] = self.dropout.threshold, self.dropout.gain
        self.scores = Scores(
            batch=batch,
            kv_heads=kv_heads,
            group=heads // kv_heads,
            rows=heads // kv_heads * queries,
            keys=keys,
            q=view(q),
            k=view(k),
            scale=max(depth, 1) ** -0.5 if scale is None else scale,
            softcap=softcap or 0.0,
            bias=view(bias, keys),
            mask=view(mask, keys),
            spans=view(self.spans),
            **optional,
        )


def _normalisers(
    problem: _Problem, v: Array, lse: Array, sinks: Array | None
) -> tuple[Array, Array]:
    """Return the shift and the factor that turn each row's scores back into weights."""
    if np.abs(lse).max() <= _LARGE_LSE:
        return lse, _ONE
    shifts = np.where(lse == -math.inf, np.float32(0), lse)
    large = np.abs(shifts) > _LARGE_LSE
    if not large.any():
        return shifts, _ONE

    # Repeat the forward pass without values, and with no keys for the other rows.
    spans = problem.spans * large[..., None]
    scores = problem.scores._replace(spans=view(spans))
    nothing = empty((*lse.shape, 0), v.dtype)
    peaks, totals = forward.run(scores, v[..., :0], nothing, sinks, as_backward=True)
    with np.errstate(all="ignore"):
        return np.where(large, peaks, shifts), np.where(large, 1 / totals, np.float32(1))
