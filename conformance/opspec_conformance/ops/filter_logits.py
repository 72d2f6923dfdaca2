from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from opspec._base.trees import Arguments
from opspec.ops.filter_logits import CONTRACT, filter_logits
from opspec.ops.softmax import normalise
from opspec_conformance._cases.cases import Cases
from opspec_conformance._cases.data import Draw
from opspec_conformance._cases.factors import Choice, around, option, size
from opspec_conformance._test_kernels import faults
from opspec_conformance._test_kernels.kernel import Fault, TestKernel
from opspec_conformance._tolerances.formats import Values

OPTIONS = ("temperature", "top_k", "top_p", "min_p")
PATTERNS = ("near", "zeros", "peaked", "offset", "-inf")
ALL_FILTERS = {"temperature": 0.7, "top_k": 20, "top_p": 0.9, "min_p": 0.05}


def for_each_row(name: str, c: Choice, draw: Draw) -> Values:
    """Among them the value that turns the option off, and the most severe."""
    rows, count = c["rows"], c["vocabulary"]
    if name == "top_k":
        ks = draw.rng.choice([1, 2, 5, 20, count // 2 + 1, count, count + 7], rows)
        if c[name] == "rows_int64":  # In 32 bits it would be 1.
            return np.where(np.arange(rows) % 2, ks, 2**32 + 1)
        return ks.astype("int32")
    values = {
        "temperature": [1, 0.3, 0.7, 1.5],
        "top_p": [1, 0, 0.3, 0.5, 0.8, 0.9, 0.95],
        "min_p": [0, 1, 0.01, 0.05, 0.2],
    }
    return draw.stored(draw.rng.choice(values[name], rows), None if name == "min_p" else "float32")


def build(c: Choice, draw: Draw) -> Arguments:
    shape = (c["rows"], c["vocabulary"])
    logits = draw.normal(shape, 2)
    match c["values"]:
        case "ties":
            logits = np.round(logits)
        case "near":
            logits = np.round(logits) * (1 + draw.rng.integers(3, size=shape) * 2.0**-23)
        case "zeros":
            logits = logits * 0
        case "peaked":  # Most probabilities underflow.
            logits = logits * 30
        case "offset":  # An exponential overflows, unless the maximum is subtracted.
            logits = logits + 100
        case "-inf" | "masked":  # A finite mask is an ordinary logit.
            mask = -1e4 if c["values"] == "masked" else -np.inf
            is_barred = draw.placed(draw.chance(shape, 0.7), axis=1)
            logits = np.where(is_barred & (logits < logits.max(1, keepdims=True)), mask, logits)
    options = {n: for_each_row(n, c, draw) if isinstance(c[n], str) else c[n] for n in OPTIONS}
    return {"logits": draw.stored(logits), **options}


# Correct kernels


def columns(options: Arguments) -> Arguments:
    return {name: x[:, None] if np.ndim(x) else x for name, x in options.items()}


def softmax(xp: Any, z: Values) -> Values:
    return normalise(xp, z, -1)[0]


def above_min_p(xp: Any, z: Values, min_p: Any) -> Values:
    return z if min_p is None else np.where(z - z.max(1, keepdims=True) < np.log(min_p), -np.inf, z)


def by_sorting(
    xp: Any,
    logits: Values,
    is_out: Callable[[Values, Values, Any], Values] = lambda sums, p, top_p: sums - p >= top_p,
    **options: Any,
) -> Values:
    """It sums from the top and cuts by rank, so it splits a tie, whose last tokens it prefers."""
    temperature, top_k, top_p, min_p = (columns(options)[name] for name in OPTIONS)
    z = logits * (1 / np.float32(temperature))
    order = np.argsort(z, kind="stable")[:, ::-1]
    z = np.take_along_axis(z, order, 1)
    if top_k is not None:
        place = np.broadcast_to(np.minimum(top_k, z.shape[1]) - 1, (len(z), 1))
        z = np.where(z < np.take_along_axis(z, place, 1), -np.inf, z)
    if top_p is not None:
        p = softmax(xp, z)
        z[:, 1:][is_out(xp.cumulative_sum(p, axis=1), p, top_p)[:, 1:]] = -np.inf
    return np.take_along_axis(above_min_p(xp, z, min_p), np.argsort(order), 1)


def threshold(keys: Values, weights: Values, is_enough: Callable[[Values], Values]) -> Values:
    """For each row, the highest key such that the weights from it up are enough."""
    found = np.zeros((len(keys), 1), np.uint32)
    for bit in reversed(range(32)):
        higher = found | np.uint32(1 << bit)
        found = np.where(is_enough((weights * (keys >= higher)).sum(1)[:, None]), higher, found)
    return np.minimum(found, keys.max(1, keepdims=True))


def by_bisection(xp: Any, logits: Values, **options: Any) -> Values:
    """With no sort: it finds each threshold bit by bit, that of `top_p` among probabilities."""
    temperature, top_k, top_p, min_p = (columns(options)[name] for name in OPTIONS)
    z = logits / temperature
    if top_k is not None:
        bits = (z.astype(np.float32) + 0).view(np.uint32)
        keys = np.where(bits >> 31, ~bits, bits | np.uint32(1 << 31))
        z = np.where(keys < threshold(keys, np.ones(1), lambda n: n >= top_k), -np.inf, z)
    p = softmax(xp, z).astype(np.float32)
    if top_p is not None:
        keys = p.view(np.uint32)
        z = np.where(keys < threshold(keys, p, lambda mass: mass >= top_p), -np.inf, z)
    return z if min_p is None else np.where(p < min_p * p.max(1, keepdims=True), -np.inf, z)


# Faults


def in_stages(*stages: tuple[str, ...]) -> Any:
    """It applies the options in this order."""

    def forward(xp: Any, logits: Values, **options: Any) -> Values:
        for stage in stages:
            logits = filter_logits(xp, logits, **{name: options[name] for name in stage})
        return logits

    return forward


def jointly(xp: Any, logits: Values, **options: Any) -> Values:
    by_k, by_p = (filter_logits(xp, logits, **options | {n: None}) for n in ("top_p", "top_k"))
    return np.minimum(by_k, by_p)


def exactly_k(order: Callable[[Values], Values]) -> Any:
    def forward(xp: Any, logits: Values, top_k: Any, **options: Any) -> Values:
        if top_k is not None:
            ranks = np.argsort(order(logits))
            logits = np.where(ranks >= np.reshape(top_k, (-1, 1)), -np.inf, logits)
        return filter_logits(xp, logits, **options)

    return forward


def top_k_splits_ties(order: Callable[[Values], Values]) -> Fault:
    return Fault(
        "ties-dropped:top_k",
        "Exactly `top_k` tokens stay. Those that tie with the k-th largest stay too.",
        forward=exactly_k(order),
        is_convention=True,
    )


def absolute_min_p(xp: Any, logits: Values, min_p: Any, **options: Any) -> Values:
    z = filter_logits(xp, logits, **options)
    if min_p is None:
        return z
    is_low = softmax(xp, z) < np.reshape(min_p, (-1, 1))
    return np.where(is_low & (z < z.max(1, keepdims=True)), -np.inf, z)


def first_rows_options(a: Arguments) -> Arguments:
    return a | {n: np.resize(a[n][:1], len(a[n])) for n in OPTIONS if np.ndim(a[n])}


def then(finish: Callable[[Any, Values], Values]) -> Any:
    return lambda xp, **arguments: finish(xp, filter_logits(xp, **arguments))


CORRECT = [
    TestKernel("by-sorting", forward=by_sorting),
    TestKernel("by-bisection", forward=by_bisection),
]
FAULTS = [
    *faults.without(
        faults.general_faults(CONTRACT, OPTIONS), "nan-swallowed", "nan-swallowed:zeros"
    ),
    Fault(
        "filter-order:joint",
        "`top_p` sees the whole distribution, as in FlashInfer's joint order. Apply `top_k` first.",
        forward=jointly,
        is_convention=True,
    ),
    Fault(
        "filter-order:temperature-last",
        "The filters see the logits before `temperature` divides them. Divide first.",
        forward=in_stages(OPTIONS[1:], OPTIONS[:1]),
        is_convention=True,
    ),
    Fault(
        "filter-order:min_p-first",
        "`top_p` sees only the tokens that `min_p` keeps. Apply `min_p` last.",
        forward=in_stages(("temperature", "top_k", "min_p"), ("top_p",)),
        is_convention=True,
    ),
    replace(
        top_k_splits_ties(lambda x: np.argsort(-x, kind="stable")),
        siblings=(top_k_splits_ties(lambda x: np.argsort(x, kind="stable")[:, ::-1]),),
    ),
    Fault(
        "variant-swapped:probabilities",
        "The result is the survivors' probabilities, renormalised. It is their logits.",
        forward=then(softmax),
        is_convention=True,
    ),
    Fault(
        "variant-swapped:log-probabilities",
        "The result is log-probabilities. The survivors keep logits / temperature, unshifted.",
        forward=then(lambda xp, z: z - normalise(xp, z, -1)[1]),
        is_convention=True,
    ),
    Fault(
        "finite-fill",
        "A dropped token gets a finite value. It gets -inf.",
        forward=then(lambda xp, z: np.maximum(z, -6e4)),
        similarity="places",
    ),
    Fault(
        "threshold-wrong:top_p-short",
        "The token that takes the sum past `top_p` is dropped. Test the sum of those before it.",
        forward=partial(by_sorting, is_out=lambda sums, p, top_p: sums > top_p),
    ),
    Fault(
        "threshold-wrong:top_p-long",
        "One token too many stays after the sum has reached `top_p`.",
        forward=partial(
            by_sorting, is_out=lambda sums, p, top_p: sums - p - np.roll(p, 1, 1) >= top_p
        ),
    ),
    Fault(
        "threshold-wrong:min_p-absolute",
        "`min_p` is compared with the probability itself. It is a share of the largest one.",
        forward=absolute_min_p,
    ),
    Fault(
        "narrow-accumulator",
        "The running sum of probabilities is kept in 16 bits. Keep it in float32.",
        forward=by_sorting,
        xp={"cumulative_sum": lambda xp, p, axis: np.cumsum(p.astype(xp.dtype), axis).astype("f")},
    ),
    Fault(
        "option-misread:first-row",
        "Every row gets the first one's value of an option. Read each row's own.",
        arguments=first_rows_options,
    ),
]
CASES = Cases(
    {
        "rows": size(6, 1, 2, 17, alone=(0, 65), longest=2**8),
        "vocabulary": size(
            *(50, 1, 2, 3, 8, 64, 129, 500), alone=(*around(32, 128, 1024), 4096), longest=2**14
        ),
        "values": option(
            "normal", "ties", alone=(*PATTERNS, "masked"), crossed=("ties", *PATTERNS)
        ),
        "temperature": option(1.0, 0.7, "rows", alone=(2, 0.05)),
        "top_k": option(
            None, 5, "rows", alone=(1, 20, 50, 10**6, "rows_int64"), crossed=(5, "rows")
        ),
        "top_p": option(None, 0.9, "rows", alone=(0.0, 0.1, 0.5, 0.999, 1)),
        "min_p": option(None, 0.05, "rows", alone=(0.0, 0.5, 1)),
    },
    build,
    cost=lambda c: 2 * c["rows"] * c["vocabulary"],
    valid=lambda c: c["vocabulary"] > 0 and (c["values"] != "masked" or c["temperature"] == 1),
    edges=[
        ALL_FILTERS,
        *(ALL_FILTERS | {"values": values} for values in ("ties", *PATTERNS)),
        ALL_FILTERS | {"rows": 0},
        ALL_FILTERS | {"vocabulary": 1},
        dict.fromkeys(OPTIONS, "rows") | {"rows": 17},
        {"temperature": 0.7, "top_p": 0.9},
        {"temperature": 0.7, "min_p": 0.05},
        {"top_k": 5, "top_p": 0.9},
        {"top_p": 0.9, "min_p": 0.05},
        *({"values": "ties", name: value} for name, value in (("top_k", 5), ("top_p", 0.5))),
        {"values": "zeros", "top_k": 5},
        {"values": "ties", "top_p": 0.0},
        {"values": "ties", "min_p": 1},
    ],
    large=[
        {"rows": 1, "vocabulary": 151936, "temperature": 0.7, "top_p": 0.9},
        ALL_FILTERS | {"rows": 2, "vocabulary": 50257},
        {"values": "masked", "top_k": 20},
        {"rows": 2, "vocabulary": 50257, "top_k": 20000},  # Kernels keep only so many candidates.
    ],
    full=[dict.fromkeys(OPTIONS, "rows") | {"rows": 17, "vocabulary": 262144}],
    shrinkable=("rows",),
    open_axes=dict.fromkeys(["logits", *OPTIONS], slice(1)),
    faults=FAULTS,
    choices=lambda arguments, got: {"dropped": np.isneginf(got["y"].astype(np.float64))},
)
