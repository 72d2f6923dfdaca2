"""What the cases and faults of the norms share."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from opspec import Contract
from opspec._base.trees import Arguments
from opspec_conformance._cases.cases import Cases
from opspec_conformance._cases.data import Draw
from opspec_conformance._cases.factors import Choice, Factor, option
from opspec_conformance._test_kernels import faults
from opspec_conformance._test_kernels.kernel import Fault
from opspec_conformance._tolerances.formats import Values
from opspec_conformance.ops import _rows

EDGE_VALUES = ("offset", "far", "small", "large", "zeros", "constant", "sparse", "outlier", "nan")
VECTOR = option(None, "normal", "float32", alone=("zeros", "sparse"))


def valid(c: Choice) -> bool:
    width = c.get("group_size") or c["width"]
    has_spread = c["values"] in ("normal", "positive", "small") and width > 2
    has_spread &= c["rank"] > 1 or c["layout"] != "broadcast"
    fits = c.get("offset", 0) == 0 or c["weight"] is not None
    return _rows.valid(c) and fits and (c["eps"] > 1e-7 or has_spread)


def fused_cases(
    options: dict[str, Factor],
    build: Callable[[Choice, Draw], Arguments],
    second: str,
    edges: Sequence[Choice],
    large: Sequence[Choice],
    faults: Sequence[Fault],
    allows: Callable[[Choice], bool] = lambda c: True,
) -> Cases:
    """For an RMS norm that is fused with a step on the array `second`, which is like `x`."""
    weighted = {"weight": "normal"}
    patterns = ("small", "large", "zeros", "sparse", "outlier", "nan")
    return Cases(
        {
            **_rows.FEWER,
            "values": option("normal", "positive", alone=patterns),
            "weight": option(None, "normal", "float32"),
            **options,
            "eps": option(1e-6, 1e-3, alone=(0.0, 1e-5, 0.25)),
        },
        build,
        cost=_rows.cost,
        valid=lambda c: valid(c) and allows(c),
        edges=[
            *_rows.EDGES,
            *(weighted | {"values": values} for values in patterns),
            weighted | {"rows": 0},
            {"rows": 2, "width": 2049, "values": "positive"},
            {"values": "small", "eps": 1e-3},
            {"values": "small", "width": 18},
            *edges,
        ],
        large=[
            weighted | {"rows": 4099, "width": 5, "values": "positive", "upstream": "ones"},
            *(weighted | choice for choice in large),
        ],
        full=_rows.FULL,
        shrinkable=("rows",),
        open_axes=dict.fromkeys(["x", second], slice(-1)),
        faults=faults,
    )


def cases(
    contract: Contract,
    options: dict[str, Factor],
    build: Callable[[Choice, Draw], Arguments],
    **rest: Any,
) -> Cases:
    weighted = dict.fromkeys(contract.differentiable[1:], "normal")
    return Cases(
        {
            **_rows.FACTORS,
            "values": option(
                "normal",
                "positive",
                alone=(*EDGE_VALUES, "negative"),
                blinding=["constant"],
                full_only=["vast"],
            ),
            "weight": VECTOR,
            **options,
            "eps": option(contract.defaults["eps"], 1e-3, alone=(0.0, 1e-12, 1, 0.25)),
        },
        build,
        cost=_rows.cost,
        valid=valid,
        edges=[
            *_rows.EDGES,
            *(weighted | {"values": values} for values in EDGE_VALUES),
            *({"values": "nan", "width": width} for width in (3, 300)),
            weighted | {"rows": 0},
            weighted | {"rows": 16, "width": 16},
            weighted | {"rows": 4099, "width": 5, "values": "positive", "upstream": "ones"},
            {"rows": 2, "width": 4099, "values": "positive"},
            {"values": "far", "width": 4},
            {"values": "small", "eps": 1e-3},
        ],
        large=[weighted | {"rows": 70, "width": 768}],
        full=_rows.FULL,
        shrinkable=("rows",),
        **rest,
    )


def data(c: Choice, draw: Draw) -> Values:
    shape = _rows.shape(c)
    x = draw.normal(shape, 1.5, 0.5)
    match c["values"]:
        case "positive":
            x = abs(x) + 1
        case "negative":  # A long row's sum passes the largest float16, with the other sign.
            x = -(abs(x) + 1) * 100
        case "offset":
            x = x + 60
        case "far":  # The squares agree in nearly all their digits.
            x = x + (4e4 if draw.dtype == "float32" else 300)
        case "small":  # The variance is near eps.
            x = x * math.sqrt(max(c["eps"], 1e-6))
        case "large":
            x = x * (300 if draw.dtype == "float16" else 1e9)
        case "vast":  # The cube of the reciprocal deviation underflows.
            x = x * (5e3 if draw.dtype == "float16" else 1e15)
        case "zeros":
            x = x * 0
        case "constant":
            x = np.broadcast_to(x[..., :1], shape)
        case "sparse":
            x = draw.sparse(x)
        case "outlier":
            x[draw.placed(np.broadcast_to(np.arange(shape[-1]) == 0, shape), axis=-1)] = 2000
        case "nan":
            x = draw.inject(x, math.nan)
    return draw.stored(x)


def vector(kind: str | None, c: Choice, draw: Draw) -> Values | None:
    values = draw.normal((c["width"],), 0.7, 0.6) * (kind != "zeros")
    values = draw.sparse(values[None])[0] if kind == "sparse" else values
    return None if kind is None else draw.stored(values, "float32" if kind == "float32" else None)


def _padded(contract: Contract, block: int) -> Any:
    def forward(xp: Any, x: Values, **rest: Any) -> Values:
        def pad(a: Any) -> Any:
            extra = [(0, 0)] * (np.ndim(a) - 1) + [(0, -x.shape[-1] % block)]
            return np.pad(a, extra) if isinstance(a, np.ndarray) else a

        return contract.reference(xp, pad(x), **{n: pad(a) for n, a in rest.items()})[
            ..., : x.shape[-1]
        ]

    return forward


def _eps_as(contract: Contract, deviation: Callable[[Values, Any], Values]) -> Any:
    def forward(xp: Any, eps: float, **rest: Any) -> Values:
        xp.sqrt = lambda variance: deviation(variance, np.float32(eps))
        return contract.reference(xp, eps=0.0, **rest)

    return forward


def _without_projection(contract: Contract) -> Any:
    def gradient(xp: Any, dy: Values, x: Values, **rest: Any) -> Arguments:
        assert contract.gradient is not None
        found = contract.gradient(xp, dy, x, **rest)
        centred = x - x.mean(-1, keepdims=True) if "bias" in rest else x
        spread = np.sqrt((centred**2).mean(-1, keepdims=True) + rest["eps"])
        gain = 1 if rest["weight"] is None else rest["weight"] + rest.get("offset", 0)
        term = centred * (dy * gain * centred).mean(-1, keepdims=True) / spread**3
        return found | {"x": found["x"] + term}

    return gradient


def _overflowing(xp: Any, x: Values) -> Values:
    return np.where(np.isinf(xp.narrow(x)), xp.narrow(x), x)


def shared_faults(contract: Contract) -> Iterator[Fault]:
    yield from faults.general_faults(contract, list(contract.defaults))
    yield from deviation_faults(contract)
    yield padding_counted(partial(_padded, contract))
    yield projection_lost(_without_projection(contract))


def deviation_faults(contract: Contract) -> Iterator[Fault]:
    yield from faults.REDUCTION_FAULTS
    yield faults.dropped_in_backward(contract, "eps")
    overflows = Fault(
        "narrow-overflow",
        "The squares or their sum are kept in float16, where they overflow. Widen x first.",
        xp={"sqrt": lambda xp, x: xp.sqrt(_overflowing(xp, x))},
    )
    earlier = (
        {"sum": lambda xp, x, **how: xp.sum(_overflowing(xp, x), **how)},
        {"sum": lambda xp, x, **how: _overflowing(xp, xp.sum(x, **how))},
    )
    yield replace(overflows, siblings=tuple(replace(overflows, xp=xp) for xp in earlier))
    yield Fault(
        "epsilon-misplaced:floor",
        "`eps` is a floor under the variance. It is added to it.",
        forward=_eps_as(contract, lambda variance, eps: np.sqrt(np.maximum(variance, eps))),
    )
    yield Fault(
        "epsilon-misplaced",
        "`eps` is added outside the square root. It belongs inside.",
        forward=_eps_as(contract, lambda variance, eps: np.sqrt(variance) + eps),
    )


def padding_counted(forward: Callable[[int], Any]) -> Fault:
    """`forward(block)` is a forward pass that pads to a multiple of `block`."""
    return faults.for_each_block(
        lambda block: Fault(
            "block-tail-wrong:padding",
            "The last block's padding lanes count in a mean. Mask them, and divide by the width.",
            forward=forward(block),
        )
    )


def with_padded_mean(contract: Contract, block: int) -> Any:
    """For an RMS norm, whose only sum is that of the squares."""

    def forward(xp: Any, **arguments: Any) -> Any:
        def total(x: Values, **how: Any) -> Values:
            width = max(x.shape[-1], 1)
            return np.sum(x, **how) * (width / (width + -width % block))

        xp.sum = total
        return contract.reference(xp, **arguments)

    return forward


def projection_lost(gradient: Any) -> Fault:
    return Fault(
        "backward-term-wrong:projection",
        "The gradient of `x` lacks the term normal * mean(dy * weight * normal).",
        gradient=gradient,
    )
