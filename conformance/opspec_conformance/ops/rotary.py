import math
from typing import Any

import numpy as np

from opspec._base.trees import Arguments
from opspec.ops.rotary import CONTRACT, rotary
from opspec_conformance._cases.cases import Cases
from opspec_conformance._cases.data import Draw
from opspec_conformance._cases.factors import SAME, Choice, around, option, size
from opspec_conformance._test_kernels import faults
from opspec_conformance._test_kernels.correct import ROUNDS_EVERY_STORE
from opspec_conformance._test_kernels.kernel import Fault, TestKernel
from opspec_conformance._tolerances.formats import Values

EDGE_VALUES = ("zeros", "sparse", "large", "nan")


def valid(c: Choice) -> bool:
    return c["rotated"] <= c["depth"] and (c["values"] != "nan" or c["gradients"] == "off")


FACTORS = {
    "batch": size(2, 1, 3, alone=(0,)),
    "heads": size(3, 1, 2, 8, alone=(0, 33)),
    "length": size(9, 1, 2, 16, 33, alone=(0, *around(32, 64, 128))),
    "depth": size(32, 2, 6, 16, 40, 64, alone=(1, 7, 34, 80, 96, 128, 130, 256), longest=2**10),
    "rotated": size(SAME, 2, 8, 12, alone=(0, 16, 30), follows="depth", longest=0),
    "values": option("normal", alone=EDGE_VALUES),
    "tables": option("shared", "each", "one"),
    "table_dtype": option("plain", "float32"),
    "angles": option("positions", "far", "scaled"),
    "interleaved": option(False, True),
}
EDGES: list[Choice] = [
    *({"values": values} for values in EDGE_VALUES),
    *({"rotated": 8, "interleaved": interleaved} for interleaved in (False, True)),
    *({name: 0} for name in ("batch", "length", "rotated")),
    {"interleaved": True},
    {"depth": 7},
    {"batch": 3, "length": 3, "depth": 6, "tables": "each"},
    {"length": 300, "depth": 4, "table_dtype": "float32"},
    {"layout": "swapped"},
]
LARGE: list[Choice] = [
    {"length": 2100, "depth": 8},
    {
        "batch": 2,
        "length": 300,
        "depth": 8,
        "rotated": 4,
        "tables": "each",
        "interleaved": True,
    },
    {"batch": 260, "heads": 2, "length": 2, "depth": 4, "tables": "each"},
]


def build(c: Choice, draw: Draw) -> Arguments:
    batch, length, pairs = c["batch"], c["length"], c["rotated"] // 2
    x = draw.normal(
        (batch, c["heads"], length, c["depth"]), {"zeros": 0, "large": 3e3}.get(c["values"], 1)
    )
    if c["values"] in ("sparse", "nan"):
        x = draw.sparse(x) if c["values"] == "sparse" else draw.inject(x, math.nan)
    leading = {"shared": (), "one": (1,), "each": (batch,)}[c["tables"]]
    positions = np.arange(length) + draw.rng.integers(0, 50, (*leading, 1)) * len(leading)
    positions = positions + (100_000 if c["angles"] == "far" else 0)
    angles = positions[..., None] * 100.0 ** -(np.arange(pairs) / max(pairs, 1))
    gain = 1.3 if c["angles"] == "scaled" else 1
    dtype = "float32" if c["table_dtype"] == "float32" else None
    cos, sin = (draw.stored(gain * f(angles), dtype) for f in (np.cos, np.sin))
    return {"x": draw.stored(x), "cos": cos, "sin": sin, "interleaved": c["interleaved"]}


def as_complex(xp: Any, x: Values, cos: Values, sin: Values, interleaved: bool) -> Values:
    pairs = np.arange(cos.shape[-1])
    first, second = (2 * pairs, 2 * pairs + 1) if interleaved else (pairs, pairs + len(pairs))
    turn = (cos + 1j * sin).astype(np.complex64)
    turned = (x[..., first] + np.complex64(1j) * x[..., second]) * (
        turn[:, None] if cos.ndim == 3 else turn
    )
    y = x.copy()
    y[..., first], y[..., second] = turned.real, turned.imag
    return y


def across_the_head(xp: Any, x: Values, cos: Values, sin: Values, interleaved: bool) -> Values:
    extra = [(0, 0)] * (cos.ndim - 1) + [(0, x.shape[3] // 2 - cos.shape[-1])]
    return rotary(
        xp, x, np.pad(cos, extra, constant_values=1), np.pad(sin, extra), interleaved=interleaved
    )


def with_tables(change: Any) -> Any:
    return lambda a: a | {name: change(a[name], a) for name in ("cos", "sin")}


def narrow_positions(table: Values, a: Arguments) -> Values:
    length = table.shape[-2]
    rounded = np.arange(length, dtype=np.float32).astype(a["x"].dtype).astype(np.float64)
    return np.take(table, rounded.clip(0, length - 1).astype(int), axis=-2)


def backwards(a: Arguments) -> Arguments:
    return a | {"sin": -a["sin"]}


def rest_zeroed(results: Arguments, a: Arguments) -> Arguments:
    return {"y": results["y"] * (np.arange(a["x"].shape[3]) < 2 * a["cos"].shape[-1])}


CORRECT = [ROUNDS_EVERY_STORE, TestKernel("complex", forward=as_complex)]
CASES = Cases(
    FACTORS,
    build,
    cost=lambda c: c["batch"] * c["heads"] * c["length"] * c["depth"],
    valid=valid,
    edges=EDGES,
    large=LARGE,
    full=[{"batch": 1, "heads": 8, "length": 2053, "depth": 128}],
    shrinkable=("batch", "heads"),
    open_axes={"x": slice(0, 3, 2), "cos": slice(-1), "sin": slice(-1)},
    faults=[
        *faults.general_faults(CONTRACT),
        faults.dropped_in_backward(CONTRACT, "interleaved"),
        Fault(
            "rotary-pairing-wrong:halves",
            "`interleaved` is ignored: channel i is paired with i + r / 2, not with its neighbour.",
            arguments=lambda a: a | {"interleaved": False},
        ),
        Fault(
            "rotary-pairing-wrong:adjacent",
            "Neighbouring channels are paired. Without `interleaved`, pair i with i + r / 2.",
            arguments=lambda a: a | {"interleaved": True},
        ),
        Fault(
            "rotary-pairing-wrong:partial",
            "A partial rotation pairs channels half a head apart. Pair them r / 2 apart.",
            forward=across_the_head,
        ),
        Fault(
            "rotary-angle-narrow",
            "Positions are held in 16 bits, so distant ones share an angle.",
            arguments=with_tables(narrow_positions),
        ),
        Fault(
            "rotary-table-shared",
            "Every batch item uses the first item's tables.",
            arguments=with_tables(lambda table, _: table[:1] if table.ndim == 3 else table),
        ),
        Fault(
            "rotary-sign-wrong",
            "The rotation goes the wrong way: sin has the wrong sign.",
            arguments=backwards,
        ),
        Fault(
            "backward-term-wrong:sign",
            "The backward pass rotates forwards. Negate sin in it.",
            backward_arguments=backwards,
        ),
        Fault(
            "rotary-rest-lost",
            "The channels beyond the rotated ones are not copied.",
            results=rest_zeroed,
        ),
    ],
)
