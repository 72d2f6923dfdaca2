"""Masks and biases, and the faults of a softmax, for every operator that has one inside."""

import math
from dataclasses import replace
from typing import Any

import numpy as np

from opspec._base.trees import Arguments
from opspec_conformance._cases.data import Draw
from opspec_conformance._cases.factors import Choice, option
from opspec_conformance._test_kernels.kernel import Fault
from opspec_conformance._tolerances.formats import FLOAT_FORMATS, Values

_SHAPES = ("full", "outer", "inner", "matrix")
_RARE_SHAPES = ("vector", "column", "skip", "second", "ones", "scalar")
_CROSSED_SHAPES = (*_SHAPES[1:], "vector", "column")

FACTORS = {
    "mask": option(None, "bool", "float", "inf", alone=("float32", "finite", "lowest")),
    "mask_shape": option(*_SHAPES, alone=_RARE_SHAPES, needs="mask", crossed=_CROSSED_SHAPES),
    "hides": option(
        "random",
        "row",
        "start",
        "end",
        alone=("all", "nothing"),
        needs="mask",
        crossed=["row", "start", "end", "nothing"],
        blinding=["start"],
    ),
    "bias": option(None, "normal", "float32", alone=("zeros", "inf", "large", "low", "sunk")),
    "bias_shape": option(*_SHAPES, alone=_RARE_SHAPES, needs="bias", crossed=_CROSSED_SHAPES),
}

EDGES: list[Choice] = [
    *({"mask": mask, "hides": "row"} for mask in ("bool", "inf", "finite", "lowest")),
    {"mask": "bool", "hides": "all"},
    {"mask": "float", "mask_shape": "outer", "bias": "normal", "bias_shape": "inner"},
    {"bias": "inf"},
    {"bias": "sunk", "values": "zeros"},
    {"mask": "finite", "hides": "row", "values": "zeros"},
    {"mask": "float32", "bias": "float32", "bias_shape": "vector", "gradients": "bias"},
]


def broadcast_shape(full: tuple[int, ...], kind: str) -> tuple[int, ...]:
    """A shape that broadcasts to `full`."""
    if kind in ("scalar", "vector", "matrix"):
        return full[max(len(full) - ("scalar", "vector", "matrix").index(kind), 0) :]
    last = len(full) - 1
    keeps = {
        "full": range(last + 1),
        "outer": (0, last) if last < 4 else (0, 1, last),
        "inner": range(1, last + 1) if last < 4 else (0, *range(2, last + 1)),
        "column": range(last),
        "skip": (0, *range(2, last + 1)),
        "second": (1, last),
        "ones": (),
    }[kind]
    return tuple(size if axis in keeps else 1 for axis, size in enumerate(full))


def mask_and_bias(choice: Choice, draw: Draw, shape: tuple[int, ...], axis: int = -1) -> Arguments:
    """For scores of `shape`, normalised along `axis`, which counts from the end."""
    return {
        "mask": choice["mask"]
        and _mask(choice, draw, broadcast_shape(shape, choice["mask_shape"]), axis),
        "bias": choice["bias"]
        and _bias(choice, draw, broadcast_shape(shape, choice["bias_shape"]), axis),
    }


def _rows(draw: Draw, shape: tuple[int, ...], axis: int) -> Values:
    """Some whole rows, and at least one."""
    rows = tuple(1 if a == len(shape) + axis else size for a, size in enumerate(shape))
    return np.broadcast_to(draw.inject(draw.chance(rows, 0.2), True), shape)


def _hidden(pattern: str, draw: Draw, shape: tuple[int, ...], axis: int) -> Values:
    if pattern in ("all", "nothing"):
        return np.full(shape, pattern == "all")
    if pattern in ("start", "end") and len(shape) >= -axis:
        width = shape[axis]
        place = np.arange(width).reshape(-1, *(1,) * (-axis - 1))
        rows = tuple(1 if a == len(shape) + axis else size for a, size in enumerate(shape))
        if pattern == "start":  # All but the last few, so whole blocks come first.
            return place < width - draw.rng.integers(1, 6, rows)
        return place > draw.rng.integers(0, max(width * 3 // 4, 1), rows)
    hidden = draw.chance(shape, 0.4)
    return hidden | _rows(draw, shape, axis) if pattern == "row" else hidden


def _mask(choice: Choice, draw: Draw, shape: tuple[int, ...], axis: int) -> Values:
    kind = choice["mask"]
    hidden = _hidden(choice["hides"], draw, shape, axis)
    if kind == "bool":
        return np.asarray(~hidden)
    lowest = -FLOAT_FORMATS[draw.dtype].largest
    fill = {"finite": max(-1e9, lowest / 2), "lowest": lowest}.get(kind, -math.inf)
    rest = draw.normal(shape) if kind in ("float", "float32") else 0.0
    return draw.stored(np.where(hidden, fill, rest), "float32" if kind == "float32" else None)


def _bias(choice: Choice, draw: Draw, shape: tuple[int, ...], axis: int) -> Values:
    values = draw.normal(shape)
    match choice["bias"]:
        case "float32":  # Off centre, so that rounding it to 16 bits shows.
            return draw.stored(values + 40, "float32")
        case "zeros":
            values = values * 0
        case "inf":
            values = np.where(_hidden("row", draw, shape, axis), -math.inf, values)
        case "large":
            values = values * 40
        case "low":
            values = np.where(_rows(draw, shape, axis), -5000.0, values)
        case "sunk":  # Whole rows so low that a float32 log-sum-exp loses its logarithm.
            return draw.stored(np.where(_rows(draw, shape, axis), -1e9, values), "float32")
    return draw.stored(values)


def hidden_by(mask: Values | None) -> Values:
    if mask is None:
        return np.asarray(False)
    return ~mask if mask.dtype == np.bool_ else np.isneginf(mask.astype(np.float32))


def _is_masking(otherwise: Any) -> bool:
    return isinstance(otherwise, float) and otherwise == -math.inf


def _masking_with(hide: Any) -> dict[str, Any]:
    """An `xp.where` that gives hidden scores `hide(scores)`."""

    def where(xp: Any, condition: Values, x: Any, otherwise: Any) -> Values:
        return xp.where(condition, x, hide(x) if _is_masking(otherwise) else otherwise)

    return {"where": where}


def _remember_unmasked(xp: Any, condition: Values, x: Any, otherwise: Any) -> Values:
    if _is_masking(otherwise):
        xp.notes.setdefault("unmasked", x)
    return xp.where(condition, x, otherwise)


def _shift_of_first_block(xp: Any, x: Values, axis: int) -> Values:
    first = np.max(
        np.take(x, np.arange(min(x.shape[axis], 64)), axis), axis, keepdims=True, initial=-np.inf
    )
    sees_some = np.max(x, axis, keepdims=True, initial=-np.inf) > -np.inf
    return np.where(np.isneginf(first) & sees_some, np.nan, xp.shift(x, axis))


def _mask_with(change: Any) -> Any:
    return lambda a: a if a["mask"] is None else a | {"mask": change(a["mask"])}


def _drop_row_term(xp: Any, x: Values, axis: Any = None, keepdims: bool = False) -> Values:
    """The first sum along one kept axis is the normaliser, and the last is the row term."""
    total = xp.sum(x, axis=axis, keepdims=keepdims)
    is_row_term = keepdims and isinstance(axis, int) and not xp.notes.pop("shifted", False)
    return total * 0 if is_row_term else total


def _note_shift(xp: Any, x: Values, axis: int) -> Values:
    xp.notes["shifted"] = True
    return xp.shift(x, axis)


def _shift_fault(variety: str, mistake: str, shift: Any) -> Fault:
    def unguarded_sum(xp: Any, x: Values, **options: Any) -> Values:
        total = xp.sum(x, **options)
        return np.where(total == 0, np.nan, total) if total.dtype.kind == "f" else total

    # A row that underflows gives zeros here, and NaN in a kernel with no guard for empty rows.
    fault = Fault(f"softmax-shift-wrong:{variety}", mistake, xp={"shift": shift})
    return replace(fault, siblings=(replace(fault, xp={"shift": shift, "sum": unguarded_sum}),))


SHIFT_FAULTS = (
    _shift_fault(
        "none",
        "The row maximum is not subtracted before exp, which overflows or underflows.",
        lambda xp, x, axis: xp.shift(x, axis) * 0,
    ),
    _shift_fault(
        "zero",
        "The running maximum starts at 0, so very negative rows underflow. Start it at -inf.",
        lambda xp, x, axis: np.maximum(xp.shift(x, axis), 0),
    ),
)

FAULTS = (
    Fault(
        "masked-row-nan",
        "A fully hidden row divides 0 by 0 and gives NaN. It must give zeros and zero gradients.",
        xp={"shift": lambda xp, x, axis: np.max(x, axis, keepdims=True, initial=-np.inf)},
        is_convention=True,
    ),
    Fault(
        "masked-row-uniform",
        "Hidden scores are filled with a finite value, so a fully hidden row gets equal weights. "
        "Fill with -inf, and give such a row zeros.",
        xp=_masking_with(lambda x: np.float32(-1e30)),
        is_convention=True,
    ),
    Fault(
        "masked-block-nan",
        "The running softmax gives NaN when its first block is wholly hidden. Treat a running "
        "maximum of -inf as 0.",
        xp={"shift": _shift_of_first_block},
    ),
    *(
        Fault(
            f"finite-mask-leak:{constant}",
            f"Scores are hidden by adding a finite constant such as -{constant}, which a large "
            "score outweighs. Replace them with -inf.",
            xp=_masking_with(lambda x, constant=constant: x - np.float32(constant)),
        )
        for constant in ("1e4", "1e9")
    ),
    Fault(
        "masked-value-leak",
        "Hidden entries take part in the arithmetic: the row maximum is taken before masking.",
        xp={
            "where": _remember_unmasked,
            "shift": lambda xp, x, axis: xp.shift(xp.notes.pop("unmasked", x), axis),
        },
    ),
    *SHIFT_FAULTS,
    Fault(
        "logit-clamp",
        "Shifted scores are floored before exp, so hidden and very low ones keep some weight.",
        xp={"exp": lambda xp, x: xp.exp(np.maximum(x, -64))},
    ),
    Fault(
        "backward-term-wrong:row-term",
        "The softmax gradient lacks its row term: it is p * (dp - sum(p * dp)), not p * dp.",
        xp={"shift": _note_shift, "sum": _drop_row_term},
    ),
    Fault(
        "mask-inverted",
        "A boolean mask is read the wrong way round. True keeps; False hides.",
        arguments=_mask_with(lambda mask: np.asarray(~mask) if mask.dtype == np.bool_ else mask),
    ),
    Fault(
        "float-mask-as-boolean",
        "A float mask is only tested for -inf. Its finite values must be added to the scores.",
        arguments=_mask_with(lambda mask: np.asarray(~hidden_by(mask))),
    ),
)
