from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from opspec._base.trees import Arguments
from opspec.ops.quantized_linear import CONTRACT
from opspec_conformance._cases.cases import Cases
from opspec_conformance._cases.data import Draw
from opspec_conformance._cases.factors import Choice, option, size
from opspec_conformance._test_kernels import faults
from opspec_conformance._test_kernels.correct import PLAIN_LOOPS, ROUNDS_EVERY_STORE
from opspec_conformance._test_kernels.kernel import Fault, TestKernel
from opspec_conformance._tolerances.formats import Values
from opspec_conformance.ops import _packed
from opspec_conformance.ops.linear import weight_as

EDGE_VALUES = ("ends", "outliers", "sparse", "nan")

FACTORS = {
    **_packed.PRODUCT_SIZES,
    "inner": size(96, 2, 32, 64, 130, 256, alone=(0, 30, 34, 514), longest=2**12, typical=[128]),
    "values": option("normal", "positive", alone=EDGE_VALUES),
    "bits": option(4, 8),
    "group_size": option(32, 128, alone=(1, 3, 16, 64, 2**20)),
    "codes": option("plain", "transposed"),
    "scales": option("normal", "signed", alone=("float32", "float16")),
    "zeros": option(None, "bytes", "floats"),
    "bias": option(None, "normal", alone=["float32"]),
}
EDGES: list[Choice] = [
    *({"values": values} for values in EDGE_VALUES),
    *({name: 0, "bias": "normal"} for name in ("rows", "inner", "columns")),
    *({"values": "ends", "bits": bits, "zeros": "bytes"} for bits in (4, 8)),
    {"inner": 33, "bits": 8, "zeros": "floats"},
    {"inner": 130, "group_size": 128, "zeros": "bytes", "scales": "signed"},
    {"group_size": 2**20, "bits": 8, "rank": 1},
    {"rank": 3, "codes": "transposed", "bias": "normal"},
]
LARGE: list[Choice] = [
    {"rows": 2, "inner": 8192, "columns": 3, "values": "positive", "group_size": 2**20},
    {"rows": 4099, "inner": 2, "columns": 2, "bias": "normal", "upstream": "ones"},
    {"rows": 1, "inner": 512, "columns": 264, "group_size": 128, "zeros": "bytes"},
]


def build(c: Choice, draw: Draw) -> Arguments:
    inner, columns, top = c["inner"], c["columns"], 2 ** c["bits"] - 1
    groups = (-(-inner // c["group_size"]), columns)
    x = draw.normal((*_packed.leading_shape(c), inner), mean=0.25)
    codes = draw.normal((inner, columns), top / 4, top / 2)
    zeros = draw.normal(groups, top / 6, top / 2)
    scales = 4 / top * max(inner, 1) ** -0.5 * 2 ** draw.normal(groups, 0.7)
    match c["values"]:
        case "positive":
            x, codes = abs(x), top / 2 + 1 + abs(codes - top / 2)
        case "ends":  # Their differences fit no integer as narrow as the codes.
            codes, zeros = top * (codes > top / 2), top * (zeros > top / 2)
        case "outliers":  # As in real models. They would take all of an int8's range.
            x = np.where(draw.placed(draw.chance((inner,), 0.03)), x * 100, x)
        case "sparse":
            x, scales = draw.sparse(x), draw.sparse(scales)
        case "nan":
            x = draw.inject(x, np.nan)
    if c["scales"] == "signed":
        scales = scales * np.sign(draw.normal(groups))
    codes = draw.stored(np.clip(codes, 0, top), "uint8").T
    codes = _packed.packed(codes) if c["bits"] == 4 else codes.copy()
    zeros_dtype = "uint8" if c["zeros"] == "bytes" else None
    return {
        "x": draw.stored(x),
        "codes": codes.T if c["codes"] == "transposed" else codes.T.copy(),
        "scales": draw.stored(scales, c["scales"] if "float" in c["scales"] else None),
        "zeros": c["zeros"] and draw.stored(np.clip(zeros, 0, top), zeros_dtype),
        "bias": c["bias"] and weight_as(c["bias"], draw.normal((columns,)), draw),
        "bits": c["bits"],
        "group_size": c["group_size"],
    }


def valid(c: Choice) -> bool:
    return (
        1 <= c["rank"] <= 4
        and (c["bits"] == 8 or (c["bits"] == 4 and c["inner"] % 2 == 0))
        and 1 <= c["group_size"] <= 2**62
        and (c["values"] != "nan" or c["gradients"] == "off")
    )


# Kernels


def _codes(a: Arguments) -> Values:
    return _packed.unpacked(a["codes"].T).T if a["bits"] == 4 else a["codes"]


def _zeros(a: Arguments) -> Values:
    middle = np.full(a["scales"].shape, 2 ** (a["bits"] - 1), np.float32)
    return middle if a["zeros"] is None else a["zeros"].astype(np.float32)


def group_by_group(xp: Any, x: Values, bias: Any, **a: Any) -> Values:
    """As integer kernels do it: multiply the codes as they are, and take the zeros off later."""
    codes, length = _codes(a).astype(np.float32), a["group_size"]
    total = x[..., :0] @ codes[:0]
    for index, (scale, zero) in enumerate(zip(a["scales"], _zeros(a), strict=True)):
        part = slice(index * length, (index + 1) * length)
        sums = x[..., part] @ codes[part] - x[..., part].sum(-1, keepdims=True) * zero
        total = total + sums * scale
    return total if bias is None else total + bias


def _of_nibbles(change: Callable[[Values, int], Values]) -> Arguments:
    return {
        "arguments": lambda a: a | {"codes": change(a["codes"].T, 32).T} if a["bits"] == 4 else a
    }


def _in_awq_order(a: Arguments) -> Arguments:
    order = np.argsort([0, 2, 4, 6, 1, 3, 5, 7])
    return a | {"codes": _packed.reordered(a["codes"], order)} if a["bits"] == 4 else a


def _as_signed(a: Arguments) -> Arguments:
    """Flipping the top bit adds half the range to a signed code."""
    zeros = None if a["zeros"] is None else _zeros(a) + 2 ** (a["bits"] - 1)
    return a | {"codes": a["codes"] ^ (0x88 if a["bits"] == 4 else 0x80), "zeros": zeros}


def _with_groups_interleaved(a: Arguments) -> Arguments:
    groups = np.arange(a["x"].shape[-1]) % max(len(a["scales"]), 1)
    return a | {"scales": a["scales"][groups], "zeros": _zeros(a)[groups], "group_size": 1}


def _quantising_x(block: int | None) -> Fault:
    def forward(xp: Any, x: Values, **rest: Any) -> Values:
        parts = np.split(x, range(block, x.shape[-1], block) if block else [], axis=-1)
        steps = (abs(part).max(-1, keepdims=True, initial=1e-30) / 127 for part in parts)
        rounded = [np.rint(part / step) * step for part, step in zip(parts, steps, strict=True)]
        return CONTRACT.reference(xp, np.concatenate(rounded, axis=-1), **rest)

    mistake = "`x` is rounded to int8 too, which errs far more. Multiply `x` as it is."
    return Fault("activations-quantised", mistake, forward=forward, is_convention=True)


FAULTS = [
    *_packed.nibble_faults(_of_nibbles, is_read=True),
    replace(_quantising_x(None), siblings=tuple(map(_quantising_x, (32, 64, 128)))),
    Fault(
        "nibble-order:awq",
        "Each eight columns are read in AWQ's order, 0, 2, 4, 6, 1, 3, 5, 7. They are in sequence.",
        arguments=_in_awq_order,
        is_convention=True,
    ),
    Fault(
        "weight-transposed",
        "`codes` is read as (out, bytes), as MatMulNBits stores it. It is (bytes, out).",
        arguments=lambda a: a | {"codes": a["codes"].reshape(a["codes"].shape[::-1]).T},
        is_convention=True,
    ),
    Fault(
        "zero-off-by-one",
        "One is added to each zero, as for GPTQ's first format. `zeros` holds them as they are.",
        arguments=lambda a: a if a["zeros"] is None else a | {"zeros": _zeros(a) + 1},
        is_convention=True,
    ),
    Fault(
        "zero-off-by-one:default",
        "Without `zeros`, the zero is 2**(bits - 1) - 1. It is 2**(bits - 1).",
        arguments=lambda a: a | {"zeros": _zeros(a) - 1} if a["zeros"] is None else a,
    ),
    Fault(
        "codes-signed",
        "Codes are read in two's complement. They are unsigned, with the zero subtracted.",
        arguments=_as_signed,
        is_convention=True,
    ),
    Fault(
        "group-index-wrong",
        "Row k is taken to be in group k % groups. It is in group k // group_size.",
        arguments=_with_groups_interleaved,
    ),
    Fault(
        "scale-sign-dropped",
        "Scales are taken to be positive. They may be negative, as ggml's Q4_0 makes them.",
        arguments=lambda a: a | {"scales": abs(a["scales"])},
    ),
]

CORRECT = [ROUNDS_EVERY_STORE, PLAIN_LOOPS, TestKernel("group-by-group", forward=group_by_group)]
CASES = Cases(
    FACTORS,
    build,
    cost=_packed.product_cost,
    valid=valid,
    edges=EDGES,
    large=LARGE,
    full=[{"rows": 33, "inner": 2048, "columns": 768, "group_size": 128, "zeros": "bytes"}],
    shrinkable=("rows",),
    narrowing='fixed={"bits": 4, "group_size": 128}',
    faults=[
        *faults.general_faults(CONTRACT, ["zeros", "bias"]),
        *faults.REDUCTION_FAULTS,
        *FAULTS,
    ],
)
