import math

import numpy as np

from opspec._base.trees import Arguments
from opspec.ops.linear import CONTRACT
from opspec_conformance._cases.cases import Cases
from opspec_conformance._cases.data import Draw
from opspec_conformance._cases.factors import Choice, around, option, size
from opspec_conformance._test_kernels import faults
from opspec_conformance._test_kernels.correct import PLAIN_LOOPS, ROUNDS_EVERY_STORE
from opspec_conformance._test_kernels.kernel import Fault
from opspec_conformance._tolerances.formats import Values

EDGE_VALUES = ("ones", "zeros", "sparse", "tiny", "large", "cancelling", "overflow", "nan", "inf")
TILES = around(16, 32, 64, 128, 256)


def leading_shape(c: Choice) -> tuple[int, ...]:
    return (2, 3, c["batch"], c["rows"])[5 - c["rank"] :]


def valid(c: Choice) -> bool:
    is_special = c["values"] in ("nan", "inf", "overflow")
    least_rank = 1 if c["batch"] == 2 else 3
    return least_rank <= c["rank"] <= 5 and (c["gradients"] == "off" or not is_special)


FACTORS = {
    "rank": size(2, 1, 3, 4, alone=(5,), longest=0),
    "rows": size(9, 1, 2, 16, 33, 70, alone=(0, 3, *TILES), typical=(1, 64)),
    "inner": size(40, 1, 3, 8, 17, 64, 130, alone=(0, 2, 7, *TILES, 513, 1025), typical=[128]),
    "columns": size(21, 1, 2, 8, 32, 65, alone=(0, 3, *TILES), typical=[128]),
    "batch": size(2, alone=(5,)),
    "values": option("normal", "positive", alone=EDGE_VALUES),
    "weight": option("plain", "transposed", "float32"),
    "bias": option(None, "normal", "float32", alone=("zeros",)),
}
EDGES: list[Choice] = [
    *({"values": values} for values in EDGE_VALUES),
    *({name: 0, "bias": "normal"} for name in ("rows", "inner", "columns")),
    {"rank": 1, "bias": "normal"},
    {"rank": 3, "bias": "normal", "layout": "swapped"},
    {"weight": "transposed"},
    {"rows": 32, "inner": 32, "columns": 32, "bias": "normal"},
    {"rows": 3, "inner": 4099, "columns": 3, "values": "positive"},
    {"rows": 4099, "inner": 3, "columns": 3, "bias": "normal", "upstream": "ones"},
]
LARGE: list[Choice] = [
    {"rows": 16, "inner": 16, "columns": 16, "memory": "first_two", "gradients": "off"},
    {"rows": 2, "inner": 1024, "columns": 128, "bias": "normal"},
    {"rows": 200, "inner": 300, "columns": 260, "bias": "normal", "weight": "transposed"},
    {"rank": 4, "rows": 700, "inner": 4, "columns": 4, "values": "positive", "bias": "normal"},
]


def weight_as(kind: str, values: Values, draw: Draw) -> Values:
    if kind == "transposed":
        return draw.stored(values.T).T
    return draw.stored(values, "float32" if kind == "float32" else None)


def build(c: Choice, draw: Draw) -> Arguments:
    x = draw.normal((*leading_shape(c), c["inner"]), mean=0.25)
    weight = draw.normal((c["inner"], c["columns"]), max(c["inner"], 1) ** -0.5)
    match c["values"]:
        case "positive":
            x, weight = abs(x), abs(weight)
        case "ones":
            x, weight = np.ones_like(x), np.ones_like(weight)
        case "sparse":
            x, weight = draw.sparse(x), draw.sparse(weight)
        case "zeros" | "tiny" | "large" as kind:  # The last two are outside float16's normals.
            x = (
                x
                * {"zeros": 0, "tiny": 1e-6, "large": 1e3 if draw.dtype == "float16" else 1e25}[
                    kind
                ]
            )
        case "cancelling":  # Each product overflows float16, and no result does.
            x = np.full_like(x, 300.0) * (np.arange(c["inner"]) < c["inner"] // 2 * 2)
            weight = weight + 300.0 * _opposite_pairs(c["inner"])[:, None]
        case "overflow":
            x, weight = x * 300, weight * 300
        case "nan" | "inf" as kind:
            x = draw.inject(x, float(kind))
    bias = draw.normal((c["columns"],), float(c["bias"] != "zeros"))
    return {
        "x": draw.stored(x),
        "weight": weight_as(c["weight"], weight, draw),
        "bias": c["bias"] and weight_as(c["bias"], bias, draw),
    }


def _opposite_pairs(count: int) -> Values:
    """Signs. A long run has Thue and Morse's, which also cancel within each lane of a vector.

    If they simply alternated, each lane's partial sum would grow as no tolerance expects.
    """
    places = np.arange(count)
    return (-1.0) ** (places if count <= 1025 else np.bitwise_count(places))


def transposed_if_square(a: Arguments) -> Arguments:
    return a | {"weight": a["weight"].T} if len(set(a["weight"].shape)) == 1 else a


def bias_gradient_averaged(gradients: Arguments, a: Arguments) -> Arguments:
    rows = max(math.prod(a["x"].shape[:-1]), 1)
    return {path: g / rows if path == "bias" else g for path, g in gradients.items()}


CORRECT = [ROUNDS_EVERY_STORE, PLAIN_LOOPS]
CASES = Cases(
    FACTORS,
    build,
    shrinkable=("batch",),
    cost=lambda c: (
        math.prod(leading_shape(c)) * (c["inner"] + c["columns"]) + c["inner"] * c["columns"]
    ),
    valid=valid,
    edges=EDGES,
    large=LARGE,
    full=[{"rows": 1031, "inner": 768, "columns": 2304, "bias": "normal", "weight": "transposed"}],
    faults=[
        *faults.general_faults(CONTRACT, ["bias"]),
        *faults.REDUCTION_FAULTS,
        Fault(
            "narrow-overflow",
            "Each product is rounded to 16 bits, where it can overflow. Multiply in float32.",
            xp={
                "matmul": lambda xp, a, b: sum(
                    (xp.narrow(a[..., i : i + 1] * b[i]) for i in range(min(len(b), 64))),
                    a[..., 64:] @ b[64:],
                )
            },
        ),
        Fault(
            "weight-transposed",
            "The weight is taken as (out, in). It is (in, out).",
            arguments=transposed_if_square,
        ),
        Fault(
            "backward-term-wrong:bias-mean",
            "The gradient of `bias` is averaged over the rows. It is their sum.",
            gradients=bias_gradient_averaged,
        ),
    ],
)
