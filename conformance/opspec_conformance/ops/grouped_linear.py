from collections.abc import Callable, Iterator
from itertools import pairwise
from typing import Any

import numpy as np

from opspec._base.trees import Arguments
from opspec.ops.grouped_linear import CONTRACT, gradient, grouped_linear
from opspec_conformance._cases.cases import Cases
from opspec_conformance._cases.data import Draw
from opspec_conformance._cases.factors import Choice, around, option, size
from opspec_conformance._judge.prepared_case import InputKind
from opspec_conformance._oracles.inputs import Inputs, gradient_name
from opspec_conformance._test_kernels import faults
from opspec_conformance._test_kernels.correct import PLAIN_LOOPS, ROUNDS_EVERY_STORE, in_order
from opspec_conformance._test_kernels.kernel import Fault, TestKernel
from opspec_conformance._tolerances.formats import Values
from opspec_conformance.ops.linear import weight_as

SHARES = ("equal", "one", "zeros", "negative", "excess")
PATTERNS = ("sparse", "large", "unused_nan", "nan")
TILES = around(16, 64, 128)


def group_sizes(c: Choice, draw: Draw) -> Values:
    rows, groups, kind = c["rows"], c["groups"], c["group_sizes"]
    if kind == "equal" or c["layout"] == "broadcast":  # A broadcast repeats the first size.
        return np.full(groups, rows // groups * (kind != "zeros"))
    shares: Values = draw.rng.uniform(0.2, 1.2, (groups,))
    if kind in ("gaps", "one"):
        is_empty = draw.placed(np.arange(groups) % 2 == draw.rng.integers(2)) | (kind == "one")
        shares = np.where(is_empty, 0, shares) if not is_empty.all() else shares == shares.max()
    used = rows * 3 // 4 if kind == "gaps" else rows * (kind != "zeros")
    sizes = draw.rng.multinomial(used, shares / shares.sum())
    if kind in ("negative", "excess"):
        excess = 2**32 if c["index_dtype"] == "int64" else 2**31 - 1
        sizes[draw.rng.integers(groups)] = -3 if kind == "negative" else excess
    return sizes


def edges(sizes: Values, rows: int) -> Values:
    return np.cumulative_sum(sizes.astype(np.int64).clip(0, rows), include_initial=True).clip(
        0, rows
    )


def build(c: Choice, draw: Draw) -> Arguments:
    rows, groups, inner, columns = c["rows"], c["groups"], c["inner"], c["columns"]
    x = draw.normal((rows, inner), mean=0.25)
    weight = draw.normal((groups, inner, columns), max(inner, 1) ** -0.5)
    bias, sizes = draw.normal((groups, columns)), group_sizes(c, draw)
    match c["values"]:
        case "positive":
            x, weight = abs(x), abs(weight)
        case "sparse":
            x, weight = draw.sparse(x), draw.sparse(weight)
        case "large":
            x = x * (1e2 if draw.dtype == "float16" else 1e25)
        case "unused_nan":
            is_empty = np.diff(ends := edges(sizes, rows)) == 0
            x[ends[-1] :] = weight[is_empty] = bias[is_empty] = np.nan
        case "nan":
            x = draw.inject(x, np.nan)
    is_transposed = c["weight"] == "transposed"
    return {
        "x": draw.stored(x),
        "weight": draw.stored(weight.mT).mT
        if is_transposed
        else weight_as(c["weight"], weight, draw),
        "group_sizes": sizes.astype(c["index_dtype"]),
        "bias": c["bias"] and weight_as(c["bias"], bias, draw),
    }


def valid(c: Choice) -> bool:
    if c["groups"] < 1 or (c["values"] == "nan" and c["gradients"] != "off"):
        return False
    largest = c["rows"] // c["groups"] if c["group_sizes"] == "equal" else c["rows"]
    fits_bytes = largest < 2**8 and c["group_sizes"] not in ("negative", "excess")
    return fits_bytes or c["index_dtype"] != "uint8"


def has_bad_sizes(a: Arguments) -> bool:
    sizes = a["group_sizes"].tolist()
    return min(sizes) < 0 or sum(sizes) > len(a["x"])


def padding(a: Arguments) -> Values:
    """A column that marks the padding rows."""
    rows = len(a["x"])
    return np.arange(rows)[:, None] >= edges(a["group_sizes"], rows)[-1]


def padding_rows(inputs: Inputs) -> dict[str, Values]:
    rows, x = padding(inputs.arguments), inputs.arguments["x"]
    shapes = {"y": inputs.outputs["y"].shape, gradient_name("x"): x.shape}
    return {name: np.broadcast_to(rows, shape) for name, shape in shapes.items()}


# A correct kernel, with a product for each group


def runs(sizes: Values, rows: int) -> Iterator[tuple[int, slice]]:
    return enumerate(slice(*pair) for pair in pairwise(edges(sizes, rows)))


def one_by_one(xp: Any, x: Values, weight: Values, group_sizes: Values, bias: Any) -> Values:
    y = np.zeros((len(x), weight.shape[2]), x.dtype)
    for group, run in runs(group_sizes, len(x)):
        y[run] = x[run] @ weight[group] + (0 if bias is None else bias[group])
    return y


def one_by_one_gradient(
    xp: Any, dy: Values, x: Values, weight: Values, group_sizes: Values, bias: Any
) -> Arguments:
    each = [run for _, run in runs(group_sizes, len(x))]
    return {
        "x": one_by_one(xp, dy, weight.mT, group_sizes, None),
        "weight": np.stack([x[run].T @ dy[run] for run in each]),
        "bias": np.stack([in_order(dy[run], 0) for run in each]),
    }


# Faults


def with_sizes(change: Callable[[Values, int], Values]) -> Callable[[Arguments], Arguments]:
    return lambda a: a | {"group_sizes": change(a["group_sizes"].astype(np.int64), len(a["x"]))}


def to_the_last_row(sizes: Values, rows: int) -> Values:
    return np.append(sizes[:-1], rows)


def transposed_if_square(a: Arguments) -> Arguments:
    return a | {"weight": a["weight"].mT} if len(set(a["weight"].shape[1:])) == 1 else a


def whole_tiles(block: int) -> Fault:
    return Fault(
        "group-edge-wrong:tile",
        "A tile that spans two groups uses the first one's weight. Cut tiles at each group's end.",
        arguments=with_sizes(lambda sizes, rows: np.diff(-(-edges(sizes, rows) // block) * block)),
    )


def masked_products(xp: Any, x: Values, weight: Values, **rest: Any) -> Values:
    spread = (0 * x).sum(1, keepdims=True) + (0 * weight).sum((0, 1))
    return grouped_linear(xp, x, weight, **rest) + spread


def empty_left_unwritten(gradients: Arguments, a: Arguments) -> Arguments:
    is_empty = np.diff(edges(a["group_sizes"], len(a["x"]))) == 0
    return gradients | {"weight": np.where(is_empty[:, None, None], 1.0, gradients["weight"])}


def bias_gradient_pooled(xp: Any, dy: Values, **a: Any) -> Arguments:
    pooled = np.where(padding(a), 0, dy).sum(0)
    return gradient(xp, dy, **a) | {"bias": np.tile(pooled, (len(a["weight"]), 1))}


CORRECT = [
    ROUNDS_EVERY_STORE,
    PLAIN_LOOPS,
    TestKernel("one-by-one", forward=one_by_one, gradient=one_by_one_gradient),
]
INPUT_KINDS = (
    InputKind(
        "bad-sizes",
        "Group sizes that are negative, or add up to more than the rows.",
        occurs=lambda inputs: has_bad_sizes(inputs.arguments),
    ),
    InputKind(
        "padding",
        "The rows past the last group, in the result and in the gradient of `x`.",
        occurs=lambda inputs: bool(padding(inputs.arguments).any()),
        decides=padding_rows,
    ),
)
FAULTS = [
    *faults.general_faults(CONTRACT, ["bias"]),
    *faults.REDUCTION_FAULTS,
    Fault(
        "sizes-misread:ends",
        "`group_sizes` is read as running ends, as PyTorch's grouped_mm takes. Pass their cumsum.",
        arguments=with_sizes(lambda sizes, _: np.diff(np.maximum.accumulate(sizes), prepend=0)),
        is_convention=True,
    ),
    Fault(
        "sizes-misread:equal",
        "The rows are shared out equally, whatever `group_sizes` says.",
        arguments=with_sizes(lambda sizes, rows: np.full_like(sizes, -(-rows // len(sizes)))),
    ),
    Fault(
        "sizes-misread:empty-skipped",
        "An empty group does not advance the weights, so later groups use an earlier one's.",
        arguments=with_sizes(lambda sizes, _: sizes[np.argsort(sizes <= 0, kind="stable")]),
    ),
    Fault(
        "weight-transposed",
        "Each weight is taken as (out, in). It is (in, out).",
        arguments=transposed_if_square,
        is_convention=True,
    ),
    Fault(
        "padding-wrong:last-group",
        "Rows that have no group go to the last one. They give zeros.",
        arguments=with_sizes(to_the_last_row),
        is_convention=True,
    ),
    Fault(
        "padding-wrong:unwritten",
        "Rows past the last group are not zeroed. If that is meant, leave padding open.",
        results=lambda r, a: {"y": np.where(padding(a), 1.0, r["y"])},
        similarity="places",
        is_convention=True,
    ),
    Fault(
        "padding-wrong:backward",
        "The backward pass counts the padding rows in the last group.",
        backward_arguments=with_sizes(to_the_last_row),
    ),
    faults.for_each_block(whole_tiles),
    Fault(
        "unused-nan-spreads",
        "Other groups or padding are masked by a product with 0, which keeps a NaN. Use a select.",
        forward=masked_products,
    ),
    Fault(
        "bias-wrong:first-group",
        "Every group gets the first one's bias.",
        forward=lambda xp, bias, **a: grouped_linear(
            xp, bias=None if bias is None else np.broadcast_to(bias[:1], bias.shape), **a
        ),
    ),
    Fault(
        "backward-term-wrong:empty-group",
        "An empty group's weight gradient is not written. It must be zero.",
        gradients=empty_left_unwritten,
        similarity="places",
    ),
    Fault(
        "backward-term-wrong:bias-pooled",
        "Each group's bias gradient sums the rows of all groups. Sum only its own.",
        gradient=bias_gradient_pooled,
    ),
]
GAPS = {"group_sizes": "gaps", "bias": "normal"}
CASES = Cases(
    {
        "rows": size(29, 1, 2, 8, 70, alone=(0, *TILES), longest=2**12),
        "groups": size(4, 1, 2, 3, 9, alone=(8, 32, 128), longest=2**8),
        "inner": size(24, 1, 3, 8, 17, 64, alone=(0, *TILES), longest=2**12),
        "columns": size(13, 1, 2, 8, 32, alone=(0, *TILES), longest=2**12),
        "group_sizes": option("uneven", "gaps", alone=SHARES, crossed=("gaps", "equal", "one")),
        "index_dtype": option("int32", "int64", alone=["uint8"], crossed=["int64"]),
        "values": option("normal", "positive", alone=PATTERNS),
        "weight": option("plain", "transposed", "float32"),
        "bias": option(None, "normal", "float32"),
    },
    build,
    cost=lambda c: (
        c["rows"] * (2 * c["inner"] + 2 * c["columns"] + c["groups"] // 8)
        + c["groups"] * (c["inner"] * c["columns"] * 4 + c["groups"] // 8)
    ),
    valid=valid,
    edges=[
        GAPS,
        GAPS | {"values": "unused_nan"},
        GAPS | {"values": "unused_nan", "groups": 9, "rows": 8},
        GAPS | {"values": "nan"},
        *({"group_sizes": kind, "bias": "normal"} for kind in SHARES),
        *({name: 0, "bias": "normal"} for name in ("rows", "inner", "columns")),
        {"groups": 1},
        {"weight": "transposed"},
        {"inner": 16, "columns": 16},
        {"inner": 8, "columns": 8, "bias": "normal"},
        {"rows": 3, "groups": 2, "inner": 1025, "columns": 2, "values": "positive"},
    ],
    large=[
        {"rows": 4099, "inner": 3, "columns": 3, "groups": 32, "group_sizes": "one"}
        | {"bias": "normal", "values": "positive"},
        GAPS | {"rows": 300, "inner": 136, "columns": 130, "weight": "transposed"},
        {"rows": 8, "groups": 32, "inner": 32, "columns": 32},
        {"group_sizes": "excess", "index_dtype": "int64"},
        {"rows": 300, "inner": 3, "group_sizes": "equal", "index_dtype": "uint8"},
    ],
    full=[GAPS | {"rows": 1031, "groups": 8, "inner": 768, "columns": 512}],
    faults=FAULTS,
    may_raise=has_bad_sizes,
)
