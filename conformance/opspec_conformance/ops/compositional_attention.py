import math
from functools import partial
from typing import Any

import numpy as np

from opspec import CompositionalWeights
from opspec._adapters.numpy import NUMPY
from opspec._base.trees import Arguments, map_arrays
from opspec._contracts.primitives import ReferenceNamespace
from opspec.ops import attention
from opspec.ops.compositional_attention import CONTRACT
from opspec_conformance._cases.cases import Cases
from opspec_conformance._cases.data import Draw
from opspec_conformance._cases.factors import SAME, Choice, option, size
from opspec_conformance._judge.prepared_case import Probe
from opspec_conformance._test_kernels import faults
from opspec_conformance._test_kernels.correct import PLAIN_LOOPS, ROUNDS_EVERY_STORE
from opspec_conformance._test_kernels.kernel import Fault, TestKernel
from opspec_conformance._tolerances.formats import Values
from opspec_conformance._tolerances.mask_statistics import Mask
from opspec_conformance.ops import _attending, _flash, _input_kinds, _scores
from opspec_conformance.ops.linear import weight_as

OPTIONS = ("heads", "scorer", "q_compose", "causal", "dropout", "seed")
EDGE_VALUES = ("zeros", "sparse", "high", "low", "overflow", "hidden_huge", "nan")
VARIANTS = [
    {"scorer": s, "q_compose": q} for s in ("linear", "nonlinear", "qk") for q in (False, True)
]


def valid(c: Choice) -> bool:
    # A ReLU input near zero would make the gradient a matter of rounding. See `away_from_zero`.
    has_kink = c["scorer"] == "nonlinear" and c["gradients"] != "off"
    is_tame = c["values"] == "normal" and c["dropout"] == 0 and c["layout"] != "broadcast"
    needs = {
        "nan": c["gradients"] == "off" and c["mask"] is None and c["dropout"] == 0,
        "hidden_huge": c["mask"] in ("bool", "inf"),
        "high": c["biases"] == "all",
        "low": c["biases"] == "all",
        "overflow": c["biases"] == "all" and c["gradients"] == "off",
    }
    return (
        min(c[name] for name in ("heads", "depth", "rule_width", "selection", "width", "out")) > 0
        and (c["causal"] is not True or c["length"] == c["keys"])
        and (c["dropout"] == 0 or c["keys"] * c["heads"] <= 48 * min(c["rule_width"], c["out"]))
        and (
            not has_kink
            or (is_tame and c["biases"] == "all" and c["mask"] not in ("finite", "lowest"))
        )
        and needs.get(c["values"], True)
    )


def cost(c: Choice) -> int:
    per_query = c["keys"] + (c["rules"] or c["heads"]) * (c["rule_width"] + c["selection"])
    inner = c["heads"] * (c["depth"] + c["rule_width"])
    outer = c["width"] + c["key_width"] + c["out"]
    rows = c["batch"] * (c["length"] + c["keys"])
    return (
        c["batch"] * c["heads"] * c["length"] * per_query
        + (rows * (inner + outer) + inner * outer) // 4
    )


FACTORS = {
    "batch": size(2, 1, 3, alone=(0,)),
    "length": size(7, 1, 2, 16, alone=(0, 33, 65)),
    "keys": size(SAME, 1, 5, 24, alone=(0, 2, 65, 129), follows="length"),
    "width": size(12, 5, 32, alone=(1, 65), longest=2**12),
    "key_width": size(SAME, 9, follows="width", longest=0),
    "out": size(SAME, 7, alone=(1,), follows="width", longest=0),
    "heads": size(3, 1, 2, 4, longest=2**8),
    "depth": size(4, 3, 16, alone=(1, 33), longest=2**8),
    "rule_width": size(6, 3, 8, alone=(1, 17), longest=2**8),
    "selection": size(5, 2, 8, alone=(1, 17), longest=2**8),
    "rules": option(None, 2, 1, 5),
    "values": option("normal", "positive", alone=EDGE_VALUES),
    "weights": option("plain", "transposed", "float32"),
    "biases": option("all", "no"),
    "scorer": option("linear", "nonlinear", "qk"),
    "q_compose": option(False, True),
    **{
        name: _attending.FACTORS[name]
        for name in ("mask", "mask_shape", "hides", "causal", "dropout", "seed")
    },
}
EDGES: list[Choice] = [
    *(variant | {"rules": 2} for variant in VARIANTS),
    *({"values": values} for values in EDGE_VALUES),
    *(
        edge
        for edge in _attending.EDGES
        if edge.keys()
        <= {"mask", "hides", "causal", "dropout", "seed", "batch", "length", "keys", "layout"}
    ),
    {"scorer": "nonlinear", "gradients": "off"},
    {"mask": "float"},
    {"mask": "finite", "hides": "row", "values": "zeros"},
    {"mask": "bool", "hides": "end", "mask_shape": "outer", "values": "hidden_huge"},
]
LARGE: list[Choice] = [
    {"length": 2, "keys": 4099, "values": "positive"},
    {"length": 140, "batch": 1, "heads": 1, "rules": 2, "causal": True},
    {"batch": 70, "length": 2, "q_compose": True},
    {"length": 5600, "keys": 2, "rules": 2, "batch": 1, "heads": 1, "scorer": "qk"},
    {
        "length": 128,
        "width": 128,
        "heads": 4,
        "depth": 32,
        "rules": 2,
        "scorer": "qk",
        "batch": 1,
    },
]


def build(c: Choice, draw: Draw) -> Arguments:
    batch, heads, width, key_width = c["batch"], c["heads"], c["width"], c["key_width"]
    depth, w, g = c["depth"], c["rule_width"], c["selection"]
    shapes = {
        "query": (width, heads * depth),
        "key": (key_width, heads * depth),
        "value": (key_width, (c["rules"] or heads) * w),
        "selection": (depth, g) if c["q_compose"] else (width, heads * g),
        "score": {"linear": (w + g, 1), "nonlinear": (g, 1), "qk": (w, g)}[c["scorer"]],
        "output": (heads * w, c["out"]),
    } | ({"hidden": (w + g, g)} if c["scorer"] == "nonlinear" else {})
    parts = {name: draw.normal(shape, 1.3 * shape[0] ** -0.5) for name, shape in shapes.items()}
    if c["biases"] == "all":
        parts |= {f"{name}_bias": draw.normal(shape[1:], 0.5) for name, shape in shapes.items()}
    scores = (batch, heads, c["length"], c["keys"])
    a = {name: c[name] for name in (*OPTIONS, "rules")}
    a["mask"] = _scores.mask_and_bias(c | {"bias": None}, draw, scores)["mask"]
    query = draw.normal((batch, c["length"], width))
    key, value = (draw.normal((batch, c["keys"], key_width), mean=0.1) for _ in range(2))
    match c["values"]:
        case "positive":
            value, parts["value"] = abs(value), abs(parts["value"]) / math.sqrt(key_width)
        case "zeros":
            query = query * 0
        case "sparse":
            query, key, value = map(draw.sparse, (query, key, value))
        case "high" | "low" as kind:  # The first channel of each head moves its scores by 130.
            parts["query"][:, ::depth] = parts["key"][:, ::depth] = 0
            parts["query_bias"][::depth] = 8 * math.sqrt(depth)
            parts["key_bias"][::depth] = 16 if kind == "high" else -16
        case "overflow":  # Or by more than the largest float16.
            parts["query"][:, ::depth] = parts["key"][:, ::depth] = 0
            parts["query_bias"][::depth], parts["key_bias"][::depth] = 288 * math.sqrt(depth), 288
        case "hidden_huge":
            key[_attending.unseen_keys(a, scores)] *= 4e3 if draw.dtype == "float16" else 1e25
        case "nan":
            query = draw.inject(query, math.nan)
    store = partial(weight_as, c["weights"], draw=draw)
    a["weights"] = CompositionalWeights(**{name: store(part) for name, part in parts.items()})
    a |= {"query": draw.stored(query), "key": draw.stored(key), "value": draw.stored(value)}
    if c["scorer"] == "nonlinear" and c["gradients"] != "off":
        a["weights"] = a["weights"]._replace(hidden_bias=store(away_from_zero(a, draw)))
    return a


def away_from_zero(a: Arguments, draw: Draw) -> Values:
    """A hidden bias that puts zero in a wide gap between each unit's inputs, or beyond them all."""
    xp: Any = ReferenceNamespace(NUMPY)
    seen = []
    xp.clip = lambda x, *_: seen.append(x) or x  # type: ignore[func-returns-value]
    wide = map_arrays(lambda _, x: x if x.dtype == np.bool_ else x.astype(np.float64), a)
    with np.errstate(all="ignore"):
        CONTRACT.reference(xp, **wide | {"weights": wide["weights"]._replace(hidden_bias=None)})
    biases = []
    for unit in seen[0].reshape(-1, seen[0].shape[-1]).T:
        points = np.sort(np.r_[unit, unit.min(initial=0) - 1, unit.max(initial=0) + 1])
        gap = draw.rng.choice(np.flatnonzero(np.diff(points) > 0.4))
        biases.append(-points[gap : gap + 2].mean())
    return np.array(biases)


def dropout_mask(run: Probe, a: Arguments) -> Mask:
    rule_width = len(a["weights"].output) // a["heads"]
    return _attending.probe_heads(run, a, "value", rule_width, a["rules"] or a["heads"])


def with_einsum(xp: Any, mistake: str = "", **a: Any) -> Values:
    """Sequence-major, and one rule at a time."""
    weights, heads, rules = a["weights"], a["heads"], a["rules"] or a["heads"]

    def mapped(name: str, x: Values, parts: int = 0) -> Values:
        bias = getattr(weights, f"{name}_bias")
        y = x @ getattr(weights, name) + (0 if bias is None else bias)
        return y.reshape(*y.shape[:2], parts, y.shape[2] // parts) if parts else y

    q, k, v = (
        mapped("query", a["query"], heads),
        mapped("key", a["key"], heads),
        mapped("value", a["value"], rules),
    )
    scale = np.float32(q.shape[3] ** -0.5)
    options = attention.CONTRACT.defaults | {n: a[n] for n in ("mask", "causal", "dropout", "seed")}
    per_rule = (np.repeat(v[:, None, :, rule], heads, axis=1) for rule in range(rules))
    retrieved = [
        _flash.forward(xp, q.swapaxes(1, 2), k.swapaxes(1, 2), x, **options) for x in per_rule
    ]
    o = np.stack(retrieved, axis=3).swapaxes(1, 2)
    if a["q_compose"]:
        u = mapped("selection", q if mistake == "unscaled" else q * scale)
        u = u.swapaxes(0, 1).reshape(u.shape) if mistake == "mixed samples" else u
    else:
        u = mapped("selection", a["query"], heads)
    if a["scorer"] == "qk":
        t = np.einsum("bshg,bshrg->bshr", u, mapped("score", o))
        t = t if mistake == "plain dot" else t / np.float32(u.shape[3] ** 0.5)
    else:
        both = [o, np.repeat(u[..., None, :], rules, axis=3)]
        z = np.concatenate(both[::-1] if mistake == "order" else both, axis=-1)
        if a["scorer"] == "nonlinear":
            z = np.maximum(mapped("hidden", z), -np.inf if mistake == "no relu" else 0)
        t = mapped("score", z)[..., 0]
    powers = np.exp(t - t.max(-1, keepdims=True))
    mixed = np.einsum("bshr,bshrw->bshw", powers / powers.sum(-1, keepdims=True), o)
    return mapped("output", mixed.reshape(*mixed.shape[:2], heads * mixed.shape[3]))


FAULTS_OF_ATTENTION = ("causal", "dropout", "narrow-overflow", "logsumexp-absorbed")
MISTAKES = (
    (
        "samples-mixed",
        "mixed samples",
        "The selection queries of batch items are mixed: a reshape stands for a transpose.",
    ),
    (
        "selection-unscaled",
        "unscaled",
        "With `q_compose`, the selection query comes from q before it is scaled.",
    ),
    ("rule-scores-unscaled", "plain dot", "The rule scores are not divided by sqrt(G)."),
    ("scorer-order", "order", "The scorer takes concat(u, o). It takes concat(o, u)."),
    ("scorer-linear", "no relu", "The nonlinear scorer has no ReLU."),
)

CORRECT = [ROUNDS_EVERY_STORE, PLAIN_LOOPS, TestKernel("einsum", forward=with_einsum)]
INPUT_KINDS = _input_kinds.OF_SCORES
EFFORT = 4
CASES = Cases(
    FACTORS,
    build,
    cost=cost,
    valid=valid,
    edges=EDGES,
    large=LARGE,
    shrinkable=("batch", "heads"),
    open_axes=dict.fromkeys(["query", "key", "value"], slice(2)) | _attending.OPEN_OPTIONS,
    dropout_mask=dropout_mask,
    faults=[
        *faults.general_faults(CONTRACT, ["mask", "causal", "dropout"]),
        *faults.REDUCTION_FAULTS,
        *_scores.FAULTS,
        *(fault for fault in _attending.FAULTS if fault.name.startswith(FAULTS_OF_ATTENTION)),
        faults.option_dropped(CONTRACT, "mask", beside="causal"),
        *(
            Fault(name, text, forward=partial(with_einsum, mistake=how))
            for name, how, text in MISTAKES
        ),
    ],
)
