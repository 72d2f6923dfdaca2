"""The cache and the sequences of `paged_attention` and `latent_attention`: cases and faults."""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from opspec import Contract
from opspec._base.formats import FP8_FORMATS
from opspec._base.trees import Arguments
from opspec_conformance._cases.data import Draw
from opspec_conformance._cases.factors import Choice, around, option, size
from opspec_conformance._test_kernels import faults
from opspec_conformance._test_kernels.kernel import Fault
from opspec_conformance._tolerances.formats import Values
from opspec_conformance.ops import _attending, _scores

_POOL_DTYPES = {"same": None, "float32": "float32"} | {n: f.dtype for n, f in FP8_FORMATS.items()}
_SPARE_PAGES = 2
_FAR = 2**16  # So many more spare pages come first, so that no number in use fits 16 bits.
_SPLIT = 48

SIZES = {
    "batch": size(3, 1, 2, 5, alone=(0,), longest=2**8),
    # The most queries and the most keys that a sequence has.
    "length": replace(size(5, 2, 19, alone=(1, 64, 65), longest=0), needs="query_starts"),
    "keys": size(37, 1, 16, 70, alone=(0, 2, *around(32, 128), 513), longest=2**12),
    "page_size": size(16, 1, 4, 5, alone=(2, 32, 64, 256), longest=0),
}
_RARE_LENGTHS = ("equal", "full_pages", "one_slot", "skewed")
OPTIONS = {
    "values": option("normal", alone=("sharp", "high", "low", "nan_q"), crossed=()),
    "lengths": option("ragged", "zero", alone=_RARE_LENGTHS, crossed=["zero"]),
    "pages": option("shuffled", alone=("ordered", "shared", "far"), crossed=()),
    # What the slots and the entries of the table past each sequence's end hold.
    "unused": option("stale", "nan", alone=("huge",), crossed=["nan"]),
    "entries": option("pages", "negative", alone=("wild", "fewest"), crossed=["negative"]),
    "cache": option("same", "e4m3", alone=("e5m2", "float32"), crossed=["e4m3"]),
    "indices": option("int32", alone=("int64", "uint8"), crossed=()),
    "query_starts": option(None, "ragged", alone=("equal", "mixed", "zero"), crossed=["ragged"]),
    "causal": option(True, False),
    "return_lse": option(False, True),
}
EDGES: list[Choice] = [
    *({"values": values} for values in ("high", "low", "nan_q")),
    *({"lengths": lengths} for lengths in ("full_pages", "one_slot", "skewed")),
    {"lengths": "zero", "return_lse": True},
    {"pages": "shared"},
    {"unused": "nan"},
    {"unused": "nan", "entries": "wild", "query_starts": "ragged"},
    {"cache": "e4m3"},
    {"query_starts": "ragged", "return_lse": True},
    {"query_starts": "mixed", "length": 19, "causal": False},
    {"query_starts": "zero"},
    {"query_starts": "equal", "length": 19, "keys": 16, "return_lse": True},
    {"batch": 0},
    {"keys": 0, "entries": "fewest"},
]
LARGE: list[Choice] = [
    {"batch": 2, "query_starts": "mixed", "length": 140, "keys": 270, "heads": 2},
    {"batch": 5, "keys": 600, "lengths": "skewed", "unused": "nan", "return_lse": True},
    *({"query_starts": "equal", "batch": batch, "length": 0} for batch in (0, 1)),
    {"query_starts": "ragged", "indices": "uint8"},
]
OPEN_AXES = {"page_table": slice(None), "key_lengths": slice(None), "query_starts": slice(None)}


def valid(c: Choice) -> bool:
    # A broadcast would put what is unused to use, and make all the starts alike.
    is_plain = (c["unused"], c["entries"], c["query_starts"]) == ("stale", "pages", None)
    largest = max(c["batch"] * c["length"], c["keys"] + c["page_size"])
    pages = c["batch"] * (c["keys"] // max(c["page_size"], 1) + 1) + _SPARE_PAGES
    fits_bytes = max(largest, pages) < 2**8 and c["entries"] in ("pages", "fewest")
    if c["indices"] == "uint8" and not fits_bytes:
        return False
    if c["pages"] == "far" and (c["page_size"] != 1 or c["indices"] == "uint8"):
        return False
    return c["page_size"] > 0 and c["heads"] > 0 and (c["layout"] != "broadcast" or is_plain)


def cost(c: Choice, kv_heads: int, widths: int) -> int:
    rows = c["heads"] * (c["length"] if c["query_starts"] else 1)
    slots = c["keys"] + c["page_size"]
    spare = _SPARE_PAGES + _FAR * (c["pages"] == "far")
    pool = (c["batch"] * slots + spare * c["page_size"]) * kv_heads * widths
    return c["batch"] * rows * (slots + widths // 4) + pool // 4


class Sequences:
    """The lengths, the table and the queries' starts of one case."""

    def __init__(self, c: Choice, draw: Draw) -> None:
        self._c, self._draw = c, draw
        self._lengths = lengths = self._key_lengths()
        self._counts = self._query_counts()
        self.tokens = int(self._counts.sum())

        needed = -(-lengths // c["page_size"])
        width = needed.max(initial=0) + (c["entries"] != "fewest")
        self._is_used = np.arange(width) < needed[:, None]
        first, pages = _FAR * (c["pages"] == "far"), int(needed.sum()) + _SPARE_PAGES
        self._pages = first + pages
        order = np.arange(pages) if c["pages"] == "ordered" else first + draw.rng.permutation(pages)
        # An unused entry names a page that no sequence has.
        self._table = np.full(self._is_used.shape, order[-1])
        self._table[self._is_used] = order[:-_SPARE_PAGES]
        if c["pages"] == "shared" and lengths.size:  # The longest is every other's prefix too.
            is_shared = np.arange(width) < needed[:, None] - 1
            self._table = np.where(is_shared, self._table[lengths.argmax()], self._table)

    def _key_lengths(self) -> Values:
        c, rng = self._c, self._draw.rng
        batch, keys, page_size = c["batch"], c["keys"], c["page_size"]
        most = min(keys, 3) if c["lengths"] == "skewed" else keys
        lengths = np.asarray(rng.integers(min(keys, 1), most + 1, batch))
        longest = np.arange(batch) == rng.integers(max(batch, 1))
        lengths[longest | (c["lengths"] == "equal")] = keys
        match c["lengths"]:
            case "full_pages":
                return np.asarray(-(-lengths // page_size) * page_size)
            case "one_slot":
                return np.asarray(lengths // page_size * page_size + 1)
            case "zero":
                lengths[np.roll(longest, 1)] = 0
        return lengths

    def _query_counts(self) -> Values:
        c, rng = self._c, self._draw.rng
        kind, batch, length = c["query_starts"], c["batch"], c["length"]
        if kind is None:
            return np.ones(batch, int)
        if kind == "equal":  # Some sequences then have fewer keys than queries.
            return np.full(batch, length)
        counts = rng.integers(min(length, 1), length + 1, batch)
        counts = np.minimum(counts, 1 if kind == "mixed" else np.maximum(self._lengths, 1))
        if batch:
            longest = self._lengths.argmax()
            counts[longest] = length
            counts[longest - 1] *= kind != "zero"
        return np.asarray(counts)

    def pool(self, *widths: int, mean: float = 0.1) -> Values:
        """In float64, to be shaped further and then `stored`."""
        return self._draw.normal((self._pages, self._c["page_size"], *widths), mean=mean)

    def stored(self, pool: Values) -> Values:
        c, draw = self._c, self._draw
        if c["unused"] != "stale":
            slots = np.arange(self._table.shape[1] * c["page_size"])
            rows, keys = np.nonzero(slots < self._lengths[:, None])
            is_unused = np.ones(pool.shape[:2], bool)
            is_unused[self._table[rows, keys // c["page_size"]], keys % c["page_size"]] = False
            pool[is_unused] = math.nan if c["unused"] == "nan" else 3e38
        return draw.stored(pool, _POOL_DTYPES[c["cache"]])

    def arguments(self) -> Arguments:
        c, table = self._c, self._table
        if c["entries"] in ("negative", "wild"):
            wild = self._draw.rng.choice([self._pages, 2**31 - 1, -(2**31)], table.shape)
            table = np.where(self._is_used, table, -1 if c["entries"] == "negative" else wild)
        starts = np.cumulative_sum(self._counts, include_initial=True)
        return {
            "page_table": table.astype(c["indices"]),
            "key_lengths": self._lengths.astype(c["indices"]),
            "query_starts": c["query_starts"] and starts.astype(c["indices"]),
            "causal": c["causal"],
            "return_lse": c["return_lse"],
        }


def shaped(kind: str, draw: Draw, q: Values, keys: Values, scale: float) -> Values:
    """The queries for a pattern of values, which may also change `keys`."""
    if kind in ("high", "low"):  # Channel 0 adds about 250 to the scores.
        q[..., 0], keys[..., 0] = min(16 / scale, 1e4), 16 if kind == "high" else -16
    return draw.inject(q, math.nan) if kind == "nan_q" else q * (6 if kind == "sharp" else 1)


def split_keys(xp: Any, q: Values, k_pages: Values, v_pages: Values, **a: Any) -> Any:
    """A correct kernel as flash decoding has it: parts of one sequence's keys, then a merge."""
    (tokens, heads, depth), page_size = q.shape, k_pages.shape[1]
    starts = np.arange(tokens + 1) if a["query_starts"] is None else a["query_starts"]
    q = q * np.float32((depth**-0.5 if a["scale"] is None else a["scale"]) * a["k_scale"])
    left, right = a["window"] or (np.inf, np.inf)
    output = np.zeros((tokens, heads, v_pages.shape[3]), np.float32)
    lse = np.zeros((tokens, heads), np.float32)
    for pages, keys, start, end in zip(
        a["page_table"], a["key_lengths"], starts[:-1], starts[1:], strict=True
    ):
        parts = [np.zeros_like(output[start:end])]  # The sink's.
        lses = [np.zeros_like(lse[start:end]) + (-np.inf if a["sinks"] is None else a["sinks"])]
        for first in range(0, keys, _SPLIT):
            key = np.arange(first, min(first + _SPLIT, keys))
            slots = pages[key // page_size], key % page_size
            k, v = (np.repeat(x[slots], heads // x.shape[2], 1) for x in (k_pages, v_pages))
            scores = np.einsum("qhd,khd->qhk", q[start:end], k)
            if a["softcap"] is not None:
                scores = a["softcap"] * np.tanh(scores / a["softcap"])
            ahead = key - np.arange(keys - (end - start), keys)[:, None, None]
            sees = (-left <= ahead) & (ahead <= (0 if a["causal"] else right))
            powers, total, part_lse = _powers(np.where(sees, scores, -np.inf), -1)
            parts.append(np.einsum("qhk,khd->qhd", xp.narrow(powers), v) / total)
            lses.append(part_lse)
        powers, total, lse[start:end] = _powers(np.stack(lses), 0)
        output[start:end] = ((powers / total)[..., None] * np.stack(parts)).sum(0) * a["v_scale"]
    return (output, lse) if a["return_lse"] else output


def _powers(x: Values, axis: int) -> tuple[Values, Values, Values]:
    """The shifted exponentials, their sum or else 1, and the log-sum-exp."""
    peak = x.max(axis, keepdims=True)
    powers = np.exp(x - np.where(np.isneginf(peak), 0, peak))
    total = np.maximum(powers.sum(axis, keepdims=True), 1)
    return powers, total, (peak + np.log(total)).squeeze(axis)


def _weighing_unused_slots(xp: Any, condition: Values, x: Any, otherwise: Any) -> Values:
    """Only the gathered slots are replaced by 0. A kernel reads to the end of the last page."""
    if not (isinstance(otherwise, float) and otherwise == 0):
        return xp.where(condition, x, otherwise)
    by_page = condition.reshape(len(condition), *xp.notes["pages"])
    return xp.where(np.repeat(by_page.any(2), by_page.shape[2], 1)[..., None, None], x, 0.0)


def _note_pages(xp: Any, pool: Values, indices: Values, like: Values) -> Values:
    xp.notes["pages"] = xp.notes["span"], pool.shape[1]
    return xp.rows(pool, indices, like)


def _note_span(xp: Any, counts: Values, limit: int) -> Any:
    xp.notes["span"] = xp.largest(counts, limit)
    return xp.notes["span"]


def _top_left(a: Arguments) -> Arguments:
    """Query i then sees the first i + 1 keys, as it would in a sequence with no more."""
    queries = 1 if a["query_starts"] is None else np.diff(a["query_starts"])
    return a | {"key_lengths": np.minimum(a["key_lengths"], queries)} if a["causal"] else a


def shared_faults(contract: Contract, *options: str) -> Iterator[Fault]:
    def changing(name: str, change: Callable[[Values, int, Arguments], Values]) -> Any:
        """`change` gets the argument, the size of a page and all the arguments."""
        return lambda a: a | {name: change(a[name], a[contract.pools[0]].shape[1], a)}

    def flat(table: Values, page_size: int, a: Arguments) -> Values:
        needed = -(-a["key_lengths"] // page_size)
        places = (np.cumsum(needed) - needed)[:, None] + np.arange(table.shape[1])
        return table.ravel().take(places, mode="clip")

    def as_slots(a: Arguments) -> Arguments:
        table, page_size = a["page_table"], a[contract.pools[0]].shape[1]
        slots = np.repeat(table, page_size, 1) + np.tile(np.arange(page_size), table.shape[1])
        pools = {n: a[n].reshape(len(a[n]) * page_size, 1, *a[n].shape[2:]) for n in contract.pools}
        return a | pools | {"page_table": slots}

    def as_fnuz(a: Arguments) -> Arguments:
        return a | {n: a[n].astype(np.float32) / 2 for n in contract.pools if a[n].itemsize == 1}

    yield from faults.general_faults(contract, ["causal", *options])
    yield from (*faults.REDUCTION_FAULTS, *_scores.SHIFT_FAULTS, *_attending.LSE_FAULTS)
    inherited = ("masked-row-nan", "narrow-overflow", "key-lengths-inclusive")
    yield from (f for f in (*_scores.FAULTS, *_attending.FAULTS) if f.name in inherited)
    yield Fault(
        "unused-slot-leaks",
        "The slots past a sequence's end get a weight of 0, which keeps a NaN. Mask their loads.",
        xp={"where": _weighing_unused_slots, "rows": _note_pages, "largest": _note_span},
    )
    yield Fault(
        "last-page-wrong:whole",
        "A last page is read to its end. Keep only the keys j < key_lengths.",
        arguments=changing("key_lengths", lambda lengths, slots, _: -(-lengths // slots) * slots),
    )
    yield Fault(
        "last-page-wrong:dropped",
        "A full last page is left out. It has page_size keys, not key_lengths % page_size.",
        arguments=changing(
            "key_lengths", lambda lengths, slots, _: lengths - slots * (lengths % slots == 0)
        ),
    )
    yield Fault(
        "page-table-misread:consecutive",
        "A sequence's pages are taken to follow its first one. Look each up in the table.",
        arguments=changing("page_table", lambda t, *_: t[:, :1] + np.arange(t.shape[1])),
    )
    yield Fault(
        "page-table-misread:flat",
        "The table is read as a flat list of the pages in use. Each row is padded to one width.",
        arguments=changing("page_table", flat),
        is_convention=True,
    )
    yield Fault(
        "page-table-misread:slots",
        "The table's entries are taken as numbers of slots. Multiply each by page_size.",
        arguments=as_slots,
        is_convention=True,
    )
    yield Fault(
        "page-number-truncated",
        "A page's number is held in 16 bits. A pool may have more than 65,536 pages.",
        arguments=changing("page_table", lambda table, *_: table.astype(np.uint16).astype(int)),
    )
    yield Fault(
        "causal-misaligned:top-left",
        "A sequence's queries are taken as its first. They are its last, after the cached keys.",
        arguments=_top_left,
    )
    yield Fault(
        "lse-transposed",
        "`lse` is written as (heads, tokens). It must be (tokens, heads).",
        results=_attending.changing_lse(lambda lse: lse.T.reshape(lse.shape)),
        is_convention=True,
    )
    yield Fault(
        "fp8-variant-swapped",
        "An fp8 cache is decoded as the fnuz format, in which each code has half the value.",
        arguments=as_fnuz,
        is_convention=True,
    )
