import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from opspec._base.trees import Arguments
from opspec.ops.attention import CONTRACT
from opspec_conformance._cases.cases import Cases
from opspec_conformance._cases.data import Draw
from opspec_conformance._cases.factors import SAME, Choice, around, option, size
from opspec_conformance._judge.prepared_case import Outputs, Probe, Violation
from opspec_conformance._oracles.inputs import Inputs
from opspec_conformance._test_kernels.correct import PLAIN_LOOPS, ROUNDS_EVERY_STORE
from opspec_conformance._test_kernels.kernel import Fault, TestKernel
from opspec_conformance._tolerances.formats import FLOAT_FORMATS, Values
from opspec_conformance._tolerances.mask_statistics import Mask
from opspec_conformance._tolerances.rules import MARGIN
from opspec_conformance.ops import _attending, _flash, _input_kinds

EDGE_VALUES = (
    *("zeros", "zero_v", "sparse", "constant_v", "high", "low", "rising", "overflow"),
    *("last_key_huge", "hidden_huge", "nan_q", "nan_k", "nan_v"),
)
MORE_VALUES = ("sunk", "large_v", "v_like_k")


def valid(c: Choice) -> bool:
    forward_only, unmasked = c["gradients"] == "off", _attending.hides_nothing(c)
    needs = {
        "nan_q": forward_only and unmasked and c["causal"] != "bottom_right",
        "nan_k": forward_only and unmasked and not c["causal"],
        "nan_v": forward_only and unmasked and not c["causal"],
        "last_key_huge": forward_only,
        "overflow": forward_only,
        "sunk": forward_only and c["scale"] is None,
        "large_v": forward_only and c["dropout"] == 0,
    }
    return _attending.valid(c) and needs.get(c["values"], True)


def cost(c: Choice) -> int:
    rows = c["heads"] * c["length"] + c["kv_heads"] * c["keys"]
    scores = c["heads"] * c["length"] * c["keys"]
    return c["batch"] * (scores + rows * (c["depth"] + c["value_depth"]) // 4)


FACTORS = {
    "batch": size(2, 1, 3, alone=(0, 5)),
    "heads": size(4, 1, 2, 3, 6, alone=(8,), typical=[8]),
    "kv_heads": replace(_attending.KV_HEADS, typical=(SAME, 2, 1)),
    "length": size(
        19, 1, 2, 5, 8, 16, 33, 64, 100, alone=(0, 3, 7, *around(16, 32, 48, 64, 128)), typical=[1]
    ),
    "keys": size(
        *(SAME, 1, 3, 7, 8, 24, 65, 130),
        alone=(0, 2, *around(16, 32, 64, 128, 256), 513, 1025),
        follows="length",
        typical=[64],
    ),
    "depth": size(
        32,
        5,
        8,
        16,
        40,
        64,
        alone=(1, 2, 3, 15, 17, 33, 72, 80, 96, 127, 128, 129, 256),
        typical=(64, 128),
        longest=2**10,
    ),
    "value_depth": size(SAME, 7, 24, 48, alone=(1, 16, 65, 128), follows="depth", longest=2**10),
    "values": option(
        "normal",
        "sharp",
        "positive",
        alone=EDGE_VALUES + MORE_VALUES,
        blinding=["zero_v", "constant_v"],
    ),
    **_attending.FACTORS,
}
EDGES: list[Choice] = [
    *_attending.EDGES,
    *({"values": values} for values in EDGE_VALUES),
    *({"values": "nan_q", "length": length} for length in (3, 8)),
    {"values": "nan_q", "gradients": "off", "causal": True},
    {"values": "nan_q", "gradients": "off", "mask": "bool", "hides": "nothing"},
    {"values": "last_key_huge", "causal": True},
    {"values": "last_key_huge", "window": (3, 0)},
    {"values": "constant_v", "mask": "finite", "hides": "row"},
    {"values": "rising", "length": 5, "keys": 600},
    {"mask": "bool", "mask_shape": "matrix", "batch": 4, "length": 4, "depth": 4},
]
LARGE: list[Choice] = [
    *_attending.LARGE,
    {"batch": 2, "heads": 2, "length": 270, "depth": 8, "causal": True},
    {"length": 20, "keys": 600, "causal": "bottom_right", "window": (256, 0)},
    {"length": 20, "keys": 300, "window": (0, 128)},
    {
        "length": 1,
        "keys": 600,
        "heads": 8,
        "kv_heads": 2,
        "depth": 64,
        "causal": "bottom_right",
    },
    {"length": 600, "keys": 40, "causal": "bottom_right", "kv_heads": 1, "heads": 2},
]
FULL: list[Choice] = [
    {"causal": "bottom_right", "key_lengths": "beyond"},
    {"batch": 1, "heads": 2, "length": 1100, "depth": 64, "causal": True},
    {"batch": 1, "heads": 2, "length": 777, "depth": 80, "bias": "normal", "kv_heads": 1},
    {"batch": 1, "heads": 1, "length": 2050, "window": (256, 0), "segments": "packed"},
]


def build(c: Choice, draw: Draw) -> Arguments:
    batch, heads, length, keys, depth = (
        c[n] for n in ("batch", "heads", "length", "keys", "depth")
    )
    options = _attending.options(c, draw)
    q = draw.normal((batch, heads, length, depth), mean=0.1)
    k = draw.normal((batch, c["kv_heads"], keys, depth), mean=0.1)
    v = draw.normal((batch, c["kv_heads"], keys, c["value_depth"]), mean=0.5)
    match c["values"]:
        case "sharp":
            q = q * 6
        case "positive":
            q, k, v = abs(q) / 2, abs(k) / 2, abs(v)
        case "zeros":
            q = q * 0
        case "zero_v" | "constant_v" as kind:
            v = np.full_like(v, kind == "constant_v")
        case "sparse":
            q, k, v = map(draw.sparse, (q, k, v))
        case "high" | "low" | "rising" as kind:  # Channel 0 adds about 250 to the scores.
            ramp = np.linspace(1 if kind == "high" else -1, -1 if kind == "low" else 1, keys)
            q[..., 0], k[..., 0] = 16, 16 * math.sqrt(depth) * ramp
        case "overflow":  # q @ k.T passes the largest float16 until it is scaled.
            q, k = q + math.sqrt(8e4 / depth), k / 8 + math.sqrt(8e4 / depth)
        case "sunk":  # Below any finite number that stands in for -inf, where the dtype allows.
            q[..., 0], k[..., 0], v = 2.0**55, -(2.0**55), abs(v) + 1
        case "large_v":  # Until the weights are normalised, a sum passes the largest float16.
            v = -(abs(v) + 1) * (8e3 if draw.dtype == "float16" else 1e25)
        case "v_like_k":  # The terms of d(q) then have one sign, so that a narrow sum stalls.
            q, v = q / 8, k[..., np.arange(c["value_depth"]) % depth]
        case "last_key_huge":  # It outweighs any finite mask.
            q[..., 0], k[..., 0] = 6e4, 0
            k[..., -1:, 0] = 1e7
        case "hidden_huge":
            hidden = _attending.unseen_keys(options, (batch, heads, length, keys))[:, None, :, None]
            k, v = np.where(hidden, k * 1e12, k), np.where(hidden, 1e30, v)
        case "nan_q":
            q = draw.inject(q, math.nan)
        case "nan_k":
            k = draw.inject(k, math.nan)
        case "nan_v":
            v = draw.inject(v, math.nan)
    return {"q": draw.stored(q), "k": draw.stored(k), "v": draw.stored(v), **options}


def weights_sum_to_one(a: Arguments, got: Outputs, expected: Outputs) -> Iterator[Violation]:
    """If the weights sum to 1, each output lies within its column of `v`, or is zero."""
    v, format = a["v"].astype(np.float64), FLOAT_FORMATS[a["q"].dtype.name]
    if a["dropout"] or v.size == 0:
        return
    group = expected["output"].shape[1] // v.shape[1]
    low, high = (np.repeat(x, group, 1) for x in (v.min(2, keepdims=True), v.max(2, keepdims=True)))
    if a["sinks"] is not None:  # A sink's value is zero.
        low, high = np.minimum(low, 0), np.maximum(high, 0)
    keys = v.shape[2]
    rounding = 4 * format.roundoff + keys * format.tiny + (keys / 4 + 8) * 2.0**-24
    slack = MARGIN * (rounding * np.maximum(abs(low), abs(high)) + format.tiny)
    outside = (got["output"] < low - slack) | (got["output"] > high + slack)
    if np.any(outside & (expected["output"] != 0)):
        message = "it is outside the range of v, so the weights do not sum to 1"
        yield Violation("output", message)


def dropout_mask(run: Probe, a: Arguments) -> Mask:
    """With equal scores and one-hot values, the output shows the weights of a few keys."""
    q, v = a["q"], a["v"]
    keys, width = v.shape[2:]
    kept = np.zeros((*q.shape[:3], keys), bool)
    level = _attending.with_level_scores(a) | {"q": np.zeros_like(q), "k": np.zeros_like(a["k"])}
    for start in range(0, keys, max(width, 1)):
        one_hot = np.broadcast_to(np.eye(keys, width, -start), v.shape).astype(v.dtype, order="C")
        kept[..., start : start + width] = run(level | {"v": one_hot})[..., : keys - start] != 0
    return Mask(kept, _attending.visible(a, kept.shape), _attending.AXES)


def tile_heads(a: Arguments) -> Arguments:
    group = a["q"].shape[1] // a["k"].shape[1]
    return a | {name: np.tile(a[name], (1, group, 1, 1)) for name in "kv"}


def fold_tiled_heads(gradients: Arguments, a: Arguments) -> Arguments:
    group = a["q"].shape[1] // a["k"].shape[1]
    return gradients | {name: sum(np.split(gradients[name], group, axis=1)) for name in "kv"}


def softcap_as_constant(a: Arguments) -> Arguments:
    """Give the capped scores through a mask, so that the cap has no derivative."""
    if a["softcap"] is None:
        return a
    q, k = a["q"].astype(np.float32), a["k"].astype(np.float32)
    scores = q @ np.repeat(k, q.shape[1] // k.shape[1], axis=1).mT * scale_of(a)
    mask = np.float32(0) if a["mask"] is None else a["mask"]
    added = np.where(mask, 0, -np.inf) if mask.dtype == np.bool_ else mask.astype(np.float32)
    capped = a["softcap"] * np.tanh(scores / a["softcap"])
    return a | {"softcap": None, "mask": (capped - scores + added).astype(np.float32)}


def unscaled_dropout(results: Arguments, a: Arguments) -> Arguments:
    return results | {"output": results["output"] * (1 - a["dropout"])}


def default_scale_from(name: str, power: float, mistake: str) -> Fault:
    def change(a: Arguments) -> Arguments:
        return a if a["scale"] is not None else a | {"scale": a[name].shape[3] ** power}

    return Fault(f"default-scale-wrong:{name}{power:g}", mistake, arguments=change)


def scale_of(a: Arguments) -> float:
    return float(a["q"].shape[3] ** -0.5 if a["scale"] is None else a["scale"])


def scale_as(change: Callable[[float], float], mistake: str) -> Fault:
    """Diagnosis can fit a scale that is given, but only this knows the default."""
    return Fault(
        "scale-wrong",
        mistake,
        arguments=lambda a: a | {"scale": change(scale_of(a))},
        is_complete=True,
    )


def scale_times(factor: float) -> Fault:
    mistake = f"It behaves as if the scale were {factor:.7g} times what it is."
    return scale_as(lambda scale: scale * factor, mistake)


def note_residue(xp: Any, x: Values, axis: int) -> Values:
    """What rounding takes from the maximum's product, but not from the fused ones."""
    shift = xp.shift(x, axis)
    xp.notes["residue"] = shift * np.float64(_flash.LOG2_E) - shift * _flash.LOG2_E
    return shift


def exp_with_residue(xp: Any, x: Values) -> Values:
    return xp.exp(x) * np.exp2(xp.notes.pop("residue", 0.0)).astype(x.dtype)


def with_smaller_scores(inputs: Inputs) -> Inputs | None:
    """Huge scores, brought down to 2**18: enough to overflow exp and float16, but no more."""
    a = inputs.arguments
    q, k = (a[name].astype(np.float64) for name in "qk")
    scores = q @ np.repeat(k, q.shape[1] // k.shape[1], axis=1).mT * scale_of(a)
    peak = np.max(abs(scores), where=_attending.visible(a, scores.shape), initial=0)
    if not 2**24 < peak < math.inf:
        return None
    smaller = np.ldexp(q, 18 - math.ceil(math.log2(peak))).astype(a["q"].dtype)
    return replace(inputs, arguments=a | {"q": smaller})


CORRECT = [
    ROUNDS_EVERY_STORE,
    PLAIN_LOOPS,
    TestKernel(
        "flash",
        forward=_flash.forward,
        gradient=_flash.gradient,
        xp={"kept": _flash.own_dropout},
    ),
]
INPUT_KINDS = _input_kinds.OF_SCORES
CASES = Cases(
    FACTORS,
    build,
    cost=cost,
    valid=valid,
    edges=EDGES,
    large=LARGE,
    full=FULL,
    shrinkable=("batch", "heads"),
    open_axes=dict.fromkeys("qkv", slice(0, 3, 2)) | _attending.OPEN_OPTIONS,
    invariants=weights_sum_to_one,
    dropout_mask=dropout_mask,
    narrowing=_attending.NARROWING,
    faults=[
        *_attending.shared_faults(CONTRACT),
        _attending.heads_tiled(arguments=tile_heads, gradients=fold_tiled_heads),
        Fault(
            "dropout-unscaled",
            "The weights that dropout keeps are not divided by 1 - dropout.",
            results=unscaled_dropout,
        ),
        Fault(
            "backward-term-wrong:softcap",
            "The backward pass lacks the derivative of the soft cap, 1 - tanh(s / softcap)**2.",
            backward_arguments=softcap_as_constant,
        ),
        default_scale_from("q", 0, "The scores are not scaled. The default is 1 / sqrt(depth)."),
        replace(
            default_scale_from("q", -1, "The default scale is 1 / depth, not 1 / sqrt(depth)."),
            siblings=(scale_as(lambda scale: scale * scale, "The scale is applied twice."),),
            family=scale_times,
        ),
        Fault(
            "fused-multiply-add",
            "Huge scores give NaN or zeros. In exp2(s * c - top * c), a fused multiply-add keeps "
            "s * c exact while top * c is rounded, so the two do not cancel. Use (s - top) * c.",
            xp={"shift": note_residue, "exp": exp_with_residue},
            similarity="loss",
            workaround=with_smaller_scores,
            is_convention=True,
        ),
        default_scale_from("v", -0.5, "The default scale comes from the depth of v, not of q."),
    ],
)
