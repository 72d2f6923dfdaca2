"""The options that `attention` and `mha` share: their cases, and their faults."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from opspec import Contract
from opspec._base.trees import Arguments
from opspec.ops import attention
from opspec_conformance._cases.data import Draw
from opspec_conformance._cases.factors import SAME, Choice, option, size
from opspec_conformance._test_kernels import faults
from opspec_conformance._test_kernels.kernel import Fault
from opspec_conformance._tolerances.formats import Values
from opspec_conformance._tolerances.mask_statistics import Mask
from opspec_conformance.ops import _scores, _sinks

KV_HEADS = replace(size(SAME, 1, 2, 3, follows="heads", longest=0), is_feature=True)
NARROWING = 'fixed={"causal": [False, True]} or sizes={"kv_heads": ["same"]}'
AXES = ("the batch", "the heads", "the queries", "the keys")
PLAIN_OPTIONS = ("causal", "scale", "dropout", "seed", "window", "softcap", "return_lse")
OPEN_OPTIONS = dict.fromkeys(["mask", "bias", "key_lengths", "segments"], slice(None))

FACTORS = {
    **_scores.FACTORS,
    "causal": option(False, True, "top_left", "bottom_right", blinding=["top_left"]),
    "scale": option(None, 0.3, alone=(0.0, -0.2, 1, 1e-20)),
    "dropout": option(0.0, 0.3, alone=(0.02, 0.5, 0.9, 1.0)),
    "seed": option(None, 7, 0, alone=(2**40 + 1, 2**62 + 1), crossed=[7]),
    "window": option(
        None,
        (3, 0),
        (2, 5),
        alone=((0, 0), (0, 4), (16, 16), (2**40, 1), (1, 2**40)),
        blinding=[(3, 0), (2, 5)],
    ),
    "softcap": option(None, 1.5, alone=(0.01, 30, 1e6)),
    "key_lengths": option(None, "random", "zero", alone=("full", "beyond", "int32")),
    "segments": option(None, "packed", "unsorted", alone=("unmatched", "wide", "int32")),
    "sinks": _sinks.FACTOR,
    "return_lse": option(False, True),
}

EDGES: list[Choice] = [
    *_scores.EDGES,
    {"causal": True},
    *(
        {"causal": corner, "length": length, "keys": keys}
        for corner in ("top_left", "bottom_right")
        for length, keys in ((2, 4), (4, 2), (1, 40))
    ),
    {"causal": True, "mask": "bool"},
    {"causal": True, "scale": -0.2},
    {"causal": "bottom_right", "length": 5, "keys": 40, "key_lengths": "random"},
    {"causal": "bottom_right", "length": 5, "keys": 40, "window": (3, 0)},
    {"window": (2, 5)},
    {"key_lengths": "zero", "return_lse": True},
    {"segments": "packed", "causal": True},
    {"softcap": 1.5, "bias": "normal"},
    {"return_lse": True, "upstream": "first"},
    {"return_lse": True, "mask": "bool", "hides": "row"},
    {"kv_heads": 2},
    {"kv_heads": 2, "bias": "normal", "mask": "bool", "return_lse": True},
    {"softcap": 0.01},
    {"dropout": 0.3, "seed": 7},
    {"dropout": 0.3},
    {"dropout": 0.3, "seed": 2**40 + 1},
    {"mask": "bool", "hides": "start", "length": 3, "keys": 700},
    {"mask": "bool", "hides": "end", "mask_shape": "outer", "values": "hidden_huge"},
    {"key_lengths": "random", "values": "hidden_huge"},
    {"batch": 0},
    {"length": 0, "keys": 5},
    {"keys": 0},
    {"keys": 0, "return_lse": True},
    {"length": 1},
    {"layout": "swapped"},
    {"sinks": "normal", "softcap": 1.5, "kv_heads": 2},
    {"sinks": "float32", "return_lse": True, "mask": "bool", "hides": "row"},
]

LARGE: list[Choice] = [
    {"causal": True, "length": 300},
    {"causal": "bottom_right", "length": 70, "keys": 300, "key_lengths": "random", "batch": 2},
    {"window": (64, 0), "length": 270},
    {"window": (5, 70), "length": 140, "keys": 200, "batch": 1, "heads": 1},
    {"length": 140, "batch": 1, "heads": 2, "kv_heads": 1, "bias": "normal", "mask": "bool"}
    | {"softcap": 1.5, "return_lse": True},
    {"batch": 260, "heads": 1, "length": 3, "depth": 4, "key_lengths": "random"},
    {"batch": 1, "heads": 70, "kv_heads": 2, "length": 3, "depth": 4, "bias": "normal"},
    {"segments": "packed", "length": 270},
    {"dropout": 0.5, "seed": 7, "length": 140, "heads": 2, "depth": 32},
    {"mask": "inf", "hides": "start", "length": 3, "keys": 700},
    {"mask": "bool", "hides": "row", "length": 9, "keys": 300},
    {"sinks": "normal", "keys": 0, "return_lse": True},
    {"sinks": "-inf", "key_lengths": "zero", "return_lse": True},
    {"length": 2, "keys": 4099, "values": "positive", "depth": 8},
    {"length": 4099, "keys": 2, "values": "positive", "depth": 8, "upstream": "ones"},
]


def valid(c: Choice) -> bool:
    hides_by_key = c["key_lengths"] is not None or c["mask"] in ("bool", "inf")
    probes = c["keys"] / max(c["value_depth"], 1)
    return (
        c["heads"] > 0
        and c["kv_heads"] > 0
        and c["heads"] % c["kv_heads"] == 0
        and min(c["depth"], c["value_depth"]) > 0
        and (c["causal"] is not True or c["length"] == c["keys"])
        and (c["dropout"] == 0 or probes <= 32)
        and (c["values"] != "hidden_huge" or hides_by_key)
    )


def hides_nothing(c: Choice) -> bool:
    hiders = ("bias", "window", "key_lengths", "segments")
    hides = any(c[name] is not None for name in hiders)
    return not hides and (c["mask"] is None or c["hides"] == "nothing") and c["dropout"] == 0


def options(c: Choice, draw: Draw) -> Arguments:
    batch, length, keys = c["batch"], c["length"], c["keys"]
    return {
        **_scores.mask_and_bias(c, draw, (batch, c["heads"], length, keys)),
        **{name: c[name] for name in PLAIN_OPTIONS},
        "key_lengths": c["key_lengths"] and _key_lengths(c["key_lengths"], draw, batch, keys),
        "segments": c["segments"] and _segments(c["segments"], draw, batch, length, keys),
        "sinks": _sinks.drawn(c["sinks"], draw, c["heads"], keys),
    }


def _key_lengths(kind: str, draw: Draw, batch: int, keys: int) -> Values:
    lengths = draw.rng.integers(min(keys, 1), max(keys, 2), batch).clip(0, keys)
    match kind:
        case "zero":
            lengths[draw.placed(np.arange(batch) == 0)] = 0
        case "full":
            lengths[:] = keys
        case "beyond":
            lengths = np.resize([keys + 5, -2], batch)
    return lengths.astype(np.int32 if kind == "int32" else np.int64)


def _segments(kind: str, draw: Draw, batch: int, length: int, keys: int) -> tuple[Values, Values]:
    def ids(count: int) -> Values:
        drawn = draw.rng.integers(0, 4, (batch, count))
        return drawn if kind == "unsorted" else np.sort(drawn)

    query_ids = ids(length)
    key_ids = query_ids.copy() if length == keys and kind != "unsorted" else ids(keys)
    if kind == "unmatched":
        key_ids = np.minimum(key_ids, 2)
    if kind == "wide":  # Alike in their low 32 bits, and some negative.
        return (query_ids - 1) << 32, (key_ids - 1) << 32
    dtype = np.int32 if kind == "int32" else np.int64
    return query_ids.astype(dtype), key_ids.astype(dtype)


def visible(a: Arguments, shape: tuple[int, ...]) -> Values:
    """Which scores the arguments leave visible, worked out apart from the reference."""
    batch, _, length, keys = shape
    a = attention.CONTRACT.defaults | a
    limit = np.full(batch, keys) if a["key_lengths"] is None else a["key_lengths"].clip(0, keys)
    limit = limit.reshape(-1, 1, 1, 1).astype(np.int64)
    first = limit - length if a["causal"] == "bottom_right" else 0
    ahead = np.arange(keys) - np.arange(length)[:, None] - first
    left, right = a["window"] or (np.inf, np.inf)
    seen = (np.arange(keys) < limit) & (-left <= ahead) & (ahead <= (0 if a["causal"] else right))
    if a["segments"] is not None:
        seen = seen & (a["segments"][0][..., None] == a["segments"][1][:, None])[:, None]
    seen = seen & ~_scores.hidden_by(a["mask"]) & ~_scores.hidden_by(a["bias"])
    return np.broadcast_to(seen, shape)


def unseen_keys(a: Arguments, shape: tuple[int, ...]) -> Values:
    """Which keys of each batch item no query sees."""
    return np.asarray(~visible(a, shape).any(axis=(1, 2)))


def probe_heads(
    run: Callable[[Arguments], Values], a: Arguments, source: str, depth: int, groups: int
) -> Mask:
    """Find a layer's dropout mask, through weights that pass one head's values to the output.

    The argument `source` is mapped to `groups` sets of values, each `depth` wide.
    """
    heads, (batch, keys, width) = a["heads"], a[source].shape
    blank = type(a["weights"])(*(None if w is None else np.zeros_like(w) for w in a["weights"]))
    level = with_level_scores(a)
    kept = np.zeros((batch, heads, next(iter(a.values())).shape[1], keys), bool)
    step = min(width, depth, blank.output.shape[1])
    value = np.tile(np.eye(width, depth), groups).astype(blank.value.dtype)
    for head in range(heads):
        output = np.eye(heads * depth, blank.output.shape[1], -head * depth)
        level["weights"] = blank._replace(value=value, output=output.astype(blank.output.dtype))
        for start in range(0, keys, step):
            one_hot = np.broadcast_to(np.eye(keys, width, -start), a[source].shape)
            y = run(level | {source: one_hot.astype(a[source].dtype, order="C")})
            kept[:, head, :, start : start + step] = y[..., : min(step, keys - start)] != 0
    return Mask(kept, visible(a, kept.shape), AXES)


def with_level_scores(a: Arguments) -> Arguments:
    """The same call with nothing added to the scores that it leaves visible."""

    def level(x: Values | None) -> Values | None:
        if x is None or x.dtype == np.bool_:
            return x
        return np.where(_scores.hidden_by(x), -np.inf, 0).astype(x.dtype)

    return a | {name: level(a[name]) for name in ("mask", "bias", "sinks") if name in a}


def _changing(name: str, change: Any) -> Any:
    """Changes the argument `name` where it is given."""
    return lambda a: a if a[name] is None or a[name] is False else a | {name: change(a[name])}


def _strictly_causal(xp: Any, stop: int, device: Any) -> Values:
    """Move each query one place back. The reference calls `arange` for keys, then queries."""
    is_query = xp.notes["is_query"] = not xp.notes.get("is_query", True)
    return xp.arange(stop) - is_query


def _note_absorption(xp: Any, x: Values, axis: int) -> Values:
    shift = xp.shift(x, axis)
    logarithm = np.log(np.maximum(np.exp(x - shift).sum(axis, keepdims=True), 1))
    xp.notes["lost"] = logarithm - ((shift + logarithm) - shift)
    return shift


def _with_absorption(xp: Any, x: Values, roundings: Any, terms: int = 1) -> Values:
    """Only the weights' slack differs from row to row."""
    return x * np.exp(xp.notes["lost"]) if np.ndim(roundings) else x


def _tanh_from_exp(xp: Any, x: Values) -> Values:
    power = np.exp(2 * x)
    return (power - 1) / (power + 1)


def _uniform_if_lse(a: Arguments) -> Arguments:
    """With `return_lse`, hide scores with a finite value, as a second code path might."""
    if not a["return_lse"] or a["mask"] is None or a["mask"].dtype != np.bool_:
        return a
    return a | {"mask": np.where(a["mask"], 0, -1e30).astype(np.float32)}


def shared_faults(contract: Contract) -> Iterator[Fault]:
    optional = ("mask", "bias", "causal", "scale", "dropout", "window", "softcap")
    yield from faults.general_faults(contract, [*optional, "key_lengths", "segments", "sinks"])
    yield from (*faults.REDUCTION_FAULTS, *_scores.FAULTS)
    for name, beside in (
        ("mask", "causal"),
        ("causal", "mask"),
        ("bias", "mask"),
        ("window", "causal"),
    ):
        yield faults.option_dropped(contract, name, beside)
    yield from (faults.dropped_in_backward(contract, n) for n in ("causal", "dropout", "softcap"))
    yield from (*FAULTS, *_sinks.faults(contract), _sinks.MISSED_IN_BACKWARD)


def changing_lse(change: Callable[[Values], Values]) -> Callable[..., Arguments]:
    return lambda results, _: {n: change(x) if n == "lse" else x for n, x in results.items()}


LSE_FAULTS = (
    Fault(
        "lse-base-two",
        "`lse` is in base 2. Multiply it by ln 2.",
        results=changing_lse(lambda lse: lse / np.log(2)),
        is_convention=True,
    ),
    Fault(
        "empty-lse-positive",
        "A query that sees no key has an `lse` of +inf. It must be -inf, which a merge ignores.",
        results=changing_lse(lambda lse: np.where(np.isneginf(lse), np.inf, lse)),
        is_convention=True,
    ),
)
heads_tiled = partial(
    Fault,
    "head-mapping-tiled",
    "Query head h uses key head h mod kv_heads. It must use h // (heads / kv_heads).",
)
FAULTS = (
    Fault(
        "causal-misaligned:top-left",
        'The causal triangle is anchored at the top left even for causal="bottom_right".',
        arguments=_changing("causal", lambda _: "top_left"),
    ),
    Fault(
        "causal-misaligned:bottom-right",
        'The causal triangle is anchored at the bottom right even for causal="top_left".',
        arguments=_changing("causal", lambda corner: corner if corner is True else "bottom_right"),
    ),
    Fault(
        "causal-misaligned:diagonal",
        "Query positions are off by one: a causal query must see its own key, j <= i.",
        xp={"arange": _strictly_causal},
    ),
    Fault(
        "window-exclusive",
        "The window is one key too short on the left. Both of its ends are inclusive.",
        arguments=_changing("window", lambda window: (window[0] - 1, window[1])),
    ),
    Fault(
        "window-swapped",
        "The window's sides are swapped. It is (left, right): earlier keys, then later ones.",
        arguments=_changing("window", lambda window: window[::-1]),
    ),
    Fault(
        "key-lengths-inclusive",
        "One key too many is seen: `key_lengths` is a count, so keep j < key_lengths.",
        arguments=_changing("key_lengths", lambda lengths: lengths + 1),
    ),
    Fault(
        "narrow-overflow",
        "q @ k.T is rounded to 16 bits, where it overflows or loses the digits that exp needs. "
        "Keep the scores in float32.",
        xp={"matmul": lambda xp, a, b: xp.narrow(a @ b)},
    ),
    Fault(
        "logsumexp-absorbed",
        "The backward pass rebuilds the weights from a saved log-sum-exp, in which a huge maximum "
        "has absorbed the logarithm. Save or recompute the maximum and the sum apart.",
        xp={"shift": _note_absorption, "slack": _with_absorption},
    ),
    Fault(
        "path-divergence",
        "`return_lse` selects another code path, which treats fully hidden rows differently.",
        arguments=_uniform_if_lse,
    ),
    Fault(
        "activation-overflow",
        "The soft cap's tanh is built from an exponential that overflows, giving NaN. Clamp its "
        "argument.",
        xp={"tanh": _tanh_from_exp},
    ),
    *LSE_FAULTS,
    Fault(
        "backward-term-wrong:lse",
        "The cotangent of `lse` is ignored. Subtract it from the row term.",
        cotangents=lambda c: {name: None if name == "lse" else x for name, x in c.items()},
    ),
    *faults.DROPOUT_FAULTS,
    Fault(
        "dropout-mask-repeats:heads",
        "Every head drops the same elements. Include the head in the random offset.",
        xp={"kept": lambda xp, x, *how: np.broadcast_to(xp.kept(x[:, :1], *how), x.shape)},
        changes_mask=True,
    ),
)
