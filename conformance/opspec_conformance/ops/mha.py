import math
from functools import partial
from typing import Any

import numpy as np

from opspec import MhaWeights
from opspec._base.trees import Arguments
from opspec.ops.mha import CONTRACT, compose
from opspec_conformance._cases.cases import Cases
from opspec_conformance._cases.data import Draw
from opspec_conformance._cases.factors import SAME, Choice, option, size
from opspec_conformance._judge.prepared_case import Probe
from opspec_conformance._test_kernels.correct import PLAIN_LOOPS, ROUNDS_EVERY_STORE
from opspec_conformance._test_kernels.kernel import Fault, TestKernel
from opspec_conformance._tolerances.formats import Values
from opspec_conformance._tolerances.mask_statistics import Mask
from opspec_conformance.ops import _attending, _flash, _input_kinds
from opspec_conformance.ops.linear import weight_as

MAPS = ("query", "key", "value", "output")
EDGE_VALUES = ("zeros", "sparse", "large", "overflow", "hidden_huge", "nan")


def valid(c: Choice) -> bool:
    is_self = c["keys"] == c["length"] and c["context_width"] == c["width"]
    needs = {
        "overflow": c["gradients"] == "off",
        "hidden_huge": c["context"] is not None,
        "nan": c["gradients"] == "off" and _attending.hides_nothing(c) and not c["causal"],
    }
    probes = c["keys"] * c["heads"] / max(min(c["context_width"], c["value_depth"]), 1)
    return (
        _attending.valid(c)
        and (c["context"] is not None or is_self)
        and min(c["width"], c["context_width"], c["out"]) > 0
        and (c["dropout"] == 0 or (probes <= 48 and c["out"] >= c["value_depth"]))
        and needs.get(c["values"], True)
    )


def cost(c: Choice) -> int:
    inner = c["heads"] * (c["depth"] + c["value_depth"])
    outer = c["width"] + c["context_width"] + c["out"]
    rows = c["batch"] * (c["length"] + c["keys"])
    return (
        c["batch"] * c["heads"] * c["length"] * c["keys"]
        + (rows * (inner + outer) + inner * outer) // 4
    )


FACTORS = {
    "batch": size(2, 1, 3, alone=(0,)),
    "length": size(11, 1, 2, 8, 17, 33, alone=(0, 64, 65)),
    "keys": size(SAME, 1, 7, 24, 65, alone=(0, 2, 129), follows="length"),
    "width": size(32, 8, 21, 64, alone=(1, 3, 129), longest=2**12),
    "context_width": size(SAME, 10, 48, follows="width", longest=0),
    "out": size(SAME, 13, 40, alone=(1,), follows="width", longest=0),
    "heads": size(4, 1, 2, 3, 6, longest=2**8),
    "kv_heads": _attending.KV_HEADS,
    "depth": size(8, 5, 16, 32, alone=(1, 2, 64), longest=2**8),
    "value_depth": size(SAME, 3, 12, follows="depth", longest=0),
    "values": option("normal", "positive", alone=EDGE_VALUES),
    "weights": option("plain", "transposed", "float32"),
    "biases": option("all", "no", "input", alone=MAPS),
    "context": option(None, "given"),
    **_attending.FACTORS,
}
EDGES: list[Choice] = [
    *_attending.EDGES,
    *({"values": values} for values in EDGE_VALUES),
    {"context": "given"},
    {"length": 24, "causal": True},
    {"length": 33, "kv_heads": 2, "mask": "bool"},
    {"context": "given", "keys": 7, "context_width": 10, "out": 13, "value_depth": 3},
    {"weights": "float32", "biases": "no"},
    {"bias": "large"},
    {"bias": "low"},
]
LARGE: list[Choice] = [
    *_attending.LARGE,
    {"batch": 1, "length": 128, "width": 256, "depth": 64, "causal": True},
    {"length": 2100, "keys": 2, "context": "given"},
]


def build(c: Choice, draw: Draw) -> Arguments:
    batch, heads, kv_heads = c["batch"], c["heads"], c["kv_heads"]
    options = _attending.options(c, draw)
    shapes = [
        (c["width"], heads * c["depth"]),
        (c["context_width"], kv_heads * c["depth"]),
        (c["context_width"], kv_heads * c["value_depth"]),
        (heads * c["value_depth"], c["out"]),
    ]
    maps = [draw.normal(shape, shape[0] ** -0.5) for shape in shapes]
    biases = [draw.normal(shape[1:], 0.5) for shape in shapes]
    x = draw.normal((batch, c["length"], c["width"]), mean=0.1)
    context = draw.normal((batch, c["keys"], c["context_width"]), mean=0.1)
    match c["values"]:
        case "positive":
            x, context = abs(x), abs(context)
            maps = [abs(weight) / math.sqrt(len(weight)) for weight in maps]
        case "zeros":
            maps[0], biases[0] = maps[0] * 0, biases[0] * 0
        case "sparse":
            x, context, *maps = map(draw.sparse, (x, context, *maps))
        case "large":  # A large key bias moves every score of a row alike.
            biases[1] = biases[1] * 200
        case "overflow":  # In the first channel of each head, q * k passes the largest float16.
            for weight, bias in zip(maps[:2], biases[:2], strict=True):
                weight[:, :: c["depth"]], bias[:: c["depth"]] = 0, 288
        case "hidden_huge":
            hidden = _attending.unseen_keys(options, (batch, heads, c["length"], c["keys"]))
            context[hidden] *= 4e3 if draw.dtype == "float16" else 1e25
        case "nan":
            x = draw.inject(x, math.nan)
    biased = {"all": MAPS, "no": (), "input": MAPS[:3]}.get(c["biases"], (c["biases"],))
    store = partial(weight_as, c["weights"], draw=draw)
    weights = MhaWeights(
        *map(store, maps),
        *(store(bias) if name in biased else None for name, bias in zip(MAPS, biases, strict=True)),
    )
    return {
        "x": draw.stored(x),
        "weights": weights,
        "heads": heads,
        "context": c["context"] and draw.stored(context),
        **options,
    }


def dropout_mask(run: Probe, a: Arguments) -> Mask:
    depth = len(a["weights"].output) // a["heads"]
    source = "x" if a["context"] is None else "context"
    return _attending.probe_heads(run, a, source, depth, a["weights"].value.shape[1] // depth)


def flash(xp: Any, **arguments: Any) -> Any:
    def project(x: Values, weight: Values, bias: Values | None) -> Values:
        product = xp.narrow(x) @ xp.narrow(weight)
        return xp.narrow(product if bias is None else product + bias)

    return compose(xp, xp.shape, project, partial(_flash.forward, xp), **arguments)


KEY_HEAD_PARTS = ("key", "value", "key_bias", "value_bias")


def group_of(a: Arguments) -> int:
    return a["weights"].query.shape[1] // a["weights"].key.shape[1]


def tile_heads(a: Arguments) -> Arguments:
    parts = {name: getattr(a["weights"], name) for name in KEY_HEAD_PARTS}
    tiled = {name: np.tile(part, group_of(a)) for name, part in parts.items() if part is not None}
    return a | {"weights": a["weights"]._replace(**tiled)}


def fold_tiled_heads(gradients: Arguments, a: Arguments) -> Arguments:
    paths = [f"weights.{name}" for name in KEY_HEAD_PARTS if f"weights.{name}" in gradients]
    return gradients | {p: sum(np.split(gradients[p], group_of(a), axis=-1)) for p in paths}


def without_bias(name: str) -> Fault:
    return Fault(
        f"option-dropped:{name}_bias",
        f"`weights.{name}_bias` is not added.",
        arguments=lambda a: a | {"weights": a["weights"]._replace(**{f"{name}_bias": None})},
    )


def attend_to_self(a: Arguments) -> Arguments:
    fits = a["context"] is not None and a["context"].shape == a["x"].shape
    return a | {"context": None} if fits else a


CORRECT = [
    ROUNDS_EVERY_STORE,
    PLAIN_LOOPS,
    TestKernel("flash", forward=flash, xp={"kept": _flash.own_dropout}),
]
INPUT_KINDS = _input_kinds.OF_SCORES
EFFORT = 4
CASES = Cases(
    FACTORS,
    build,
    cost=cost,
    valid=valid,
    edges=EDGES,
    large=LARGE,
    full=[{"batch": 2, "length": 200, "width": 768, "heads": 12, "depth": 64, "causal": True}],
    shrinkable=("batch", "heads"),
    open_axes=dict.fromkeys(["x", "context"], slice(2)) | _attending.OPEN_OPTIONS,
    dropout_mask=dropout_mask,
    narrowing=_attending.NARROWING,
    faults=[
        *_attending.shared_faults(CONTRACT),
        *map(without_bias, ("query", "value", "output")),
        Fault("option-dropped:context", "`context` is ignored.", arguments=attend_to_self),
        _attending.heads_tiled(arguments=tile_heads, gradients=fold_tiled_heads),
        Fault(
            "heads-not-transposed",
            "Heads are split or joined by a reshape alone. Swap the length and head axes too.",
            xp={"permute_dims": lambda xp, x, axes: x.reshape([x.shape[axis] for axis in axes])},
        ),
    ],
)
