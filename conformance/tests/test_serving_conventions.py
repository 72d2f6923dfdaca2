"""Each convention of serving attention is named, in a kernel that shares no code with its fault."""

import numpy as np
import pytest

from opspec_conformance import check


def weighted(scores, values, sink, how):
    """For scores of shape (heads, queries, keys), in float64."""
    own = np.logaddexp.reduce(scores, -1, initial=-np.inf)
    lse = np.logaddexp(own, sink)
    output = np.exp(scores - np.where(np.isneginf(lse), 0, lse)[..., None]) @ values
    return output, reported(own if how == "lse-without-sink" else lse, how)


def reported(lse, how):
    if how == "empty-lse-positive":
        return np.where(lse == -np.inf, np.inf, lse)
    return lse * np.log2(np.e) if how == "lse-base-two" else lse


def sink_of(sinks, scale, how):
    if sinks is None:
        return -np.inf
    sinks = sinks.astype(float)[:, None]
    twice = np.logaddexp(sinks, sinks)
    return {"sink-zero": 0, "sink-scaled": sinks * scale, "sink-counted-twice": twice}.get(
        how, sinks
    )


def cached(pool, table, lengths, row, how):
    """One sequence's rows of a pool, with the heads first."""
    page_size, length = pool.shape[1], lengths[row]
    if how == "last-page-wrong":
        length = (length - 1) // page_size * page_size + length % page_size if length else 0
    if how == "unused-slot-leaks":
        length += -length % page_size
    page, slot = np.divmod(np.arange(length), page_size)
    first = row * table.shape[1]
    if how == "page-table-misread:flat":
        first = sum((n + page_size - 1) // page_size for n in lengths[:row])
    page = table.ravel()[first + page]
    if how == "page-table-misread:slots":
        page, slot = np.divmod(page + slot, page_size)
    wide = pool.astype(float) * (0.5 if how == "fp8-variant-swapped" and pool.itemsize == 1 else 1)
    if how == "pool-heads-first":
        return wide.reshape(len(pool), pool.shape[2], page_size, -1)[page, :, slot].swapaxes(0, 1)
    return wide[page, slot].swapaxes(0, 1)


def paged(how):
    def kernel(
        q, k_pages, v_pages, page_table, key_lengths, *, query_starts=None, causal=True,
        scale=None, window=None, sinks=None, k_scale=1.0, v_scale=1.0, return_lse=False,
    ):  # fmt: skip
        tokens, heads, depth = q.shape
        scale = depth**-0.5 if scale is None else scale
        starts = range(tokens + 1) if query_starts is None else query_starts
        if how == "cache-scale-inverted":
            k_scale, v_scale = 1 / k_scale, 1 / v_scale
        output = np.zeros((heads, tokens, v_pages.shape[3]), q.dtype)
        lse = np.zeros((heads, tokens), np.float32)
        for row, length in enumerate(key_lengths):
            k, v = (cached(x, page_table, key_lengths, row, how) for x in (k_pages, v_pages))
            k, v = (np.repeat(x, heads // len(x), 0) for x in (k * k_scale, v * v_scale))
            own, count = slice(starts[row], starts[row + 1]), starts[row + 1] - starts[row]
            length = min(length, k.shape[1])
            i, j = np.indices((count, k.shape[1]))
            back = i - j + (0 if how == "causal-misaligned" else length - count)
            hidden = (j >= length) | (causal & (back < 0))
            if window:
                hidden |= (back + (how == "window-exclusive") > window[0]) | (-back > window[1])
            scores = np.where(hidden, -np.inf, q[own].swapaxes(0, 1).astype(float) @ k.mT * scale)
            output[:, own], lse[:, own] = weighted(scores, v, sink_of(sinks, scale, how), how)
        lse = lse.reshape(tokens, heads) if how == "lse-transposed" else lse.T
        return (output.swapaxes(0, 1), lse) if return_lse else output.swapaxes(0, 1)

    return kernel


def latent(how):
    def kernel(q_latent, q_rotary, latents, rotated, table, lengths, *, scale, return_lse=False):
        q = np.dstack([q_latent, q_rotary])
        pool = np.dstack([rotated, latents] if how == "pool-rotary-first" else [latents, rotated])
        pools = pool[:, :, None], pool[:, :, None, : latents.shape[2]]
        scale = None if how == "scale-from-widths" else scale
        return paged(how)(q, *pools, table, lengths, scale=scale, return_lse=return_lse)

    return kernel


def dense(how):
    def kernel(q, k, v, *, sinks=None, return_lse=False):
        k, v = (np.repeat(x.astype(float), q.shape[1] // x.shape[1], 1) for x in (k, v))
        scale = q.shape[3] ** -0.5
        output, lse = weighted(q @ k.mT * scale, v, sink_of(sinks, scale, how), how)
        output = output.astype(q.dtype)
        return (output, lse.astype(np.float32)) if return_lse else output

    return kernel


def merging(how):
    def kernel(outputs, lses):
        total, power = (np.logaddexp2, np.exp2) if how == "lse-base-two" else (np.logaddexp, np.exp)
        lse = total.reduce(lses.astype(float), initial=-np.inf)
        has_keys = (lses != -np.inf)[..., None]
        terms = np.where(has_keys, power(lses - lse)[..., None], 0) * outputs
        output = terms.sum(0, where=has_keys | (how == "empty-part-leaks"))
        lse = lse if how == "lse-base-two" else reported(lse, how)
        return np.asarray(output, outputs.dtype), np.asarray(lse, np.float32)

    return kernel


OF_LSE = ("lse-base-two", "empty-lse-positive")
OF_SINKS = ("lse-without-sink", "sink-zero", "sink-scaled", "sink-counted-twice")
OF_PAGES = (
    *("page-table-misread:flat", "page-table-misread:slots", "last-page-wrong", "pool-heads-first"),
    *("unused-slot-leaks", "window-exclusive", "causal-misaligned", "lse-transposed"),
    *("cache-scale-inverted", "fp8-variant-swapped"),
)
KERNELS = {
    "attention": (dense, OF_SINKS),
    "merge_attention": (merging, (*OF_LSE, "empty-part-leaks")),
    "paged_attention": (paged, (*OF_LSE, *OF_SINKS[:2], *OF_PAGES)),
    "latent_attention": (
        latent,
        ("scale-from-widths", "pool-rotary-first", "lse-base-two", "fp8-variant-swapped"),
    ),
}


@np.errstate(all="ignore")
def report_on(op, how):
    return check(op, KERNELS[op][0](how), framework="numpy", level="quick", dtypes=["float32"])


@pytest.mark.parametrize("op", KERNELS)
def test_without_a_mistake_the_kernel_passes(op):
    report = report_on(op, None)
    assert report.ok, report


@pytest.mark.parametrize(("op", "how"), [(op, how) for op in KERNELS for how in KERNELS[op][1]])
def test_the_first_suggestion_is_the_mistake(op, how):
    report = report_on(op, how)
    suggested = [cause.suggestion.fault for cause in report.causes if cause.suggestion]
    assert suggested[:1] == [how.partition(":")[0]], report
