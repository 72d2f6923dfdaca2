from dataclasses import replace

import numpy as np

from opspec._base.trees import Arguments
from opspec.ops.paged_attention import CONTRACT
from opspec_conformance._cases.cases import Cases
from opspec_conformance._cases.data import Draw
from opspec_conformance._cases.factors import SAME, Choice, option, size
from opspec_conformance._test_kernels.correct import PLAIN_LOOPS, ROUNDS_EVERY_STORE
from opspec_conformance._test_kernels.kernel import Fault, TestKernel
from opspec_conformance._tolerances.formats import Values
from opspec_conformance.ops import _attending, _input_kinds, _paging, _sinks

SCALES = ("k_scale", "v_scale")
FACTORS = {
    **_paging.SIZES,
    "heads": size(4, 1, 2, 6, alone=(3, 8, 32), longest=0),
    "kv_heads": _attending.KV_HEADS,
    "depth": size(16, 8, 40, 64, alone=(1, 5, 80, 128, 256), longest=0),
    "value_depth": size(SAME, 24, alone=(1, 7, 128), follows="depth", longest=0),
    **_paging.OPTIONS,
    "scale": option(None, 0.3, alone=(0.0, -0.2, 1)),
    "window": option(None, (20, 2), alone=((3, 0), (0, 0), (16, 0), (2**40, 1), (1, 2**40))),
    "softcap": option(None, 1.5, alone=(0.01, 30)),
    "sinks": _sinks.FACTOR,
    "k_scale": option(1.0, 0.37, alone=("array", 0.002), crossed=[0.37]),
    "v_scale": option(1.0, 2.7, alone=("array", 0.002), crossed=[2.7]),
}
EDGES: list[Choice] = [
    *_paging.EDGES,
    {"kv_heads": 2, "value_depth": 24},
    {"scale": 0.3},
    {"window": (3, 0)},
    {"window": (20, 2), "query_starts": "ragged", "causal": False},
    {"softcap": 0.01},
    {"sinks": "normal", "softcap": 1.5, "kv_heads": 2},
    {"sinks": "float32", "lengths": "zero", "return_lse": True},
    {"cache": "e4m3", "k_scale": 0.37, "v_scale": 2.7},
    {"cache": "e5m2", "k_scale": "array", "v_scale": "array"},
]
LARGE: list[Choice] = [
    *_paging.LARGE,
    {"batch": 2, "keys": 600, "heads": 8, "kv_heads": 2, "depth": 128, "cache": "e4m3"},
    {"batch": 2, "keys": 600, "window": (128, 0), "query_starts": "ragged", "sinks": "normal"},
    {"batch": 1, "keys": 2**15 + 1, "heads": 1, "depth": 5, "sinks": "normal", "return_lse": True},
    *(
        {"window": window, "causal": False, "query_starts": "mixed", "length": 19, "page_size": 4}
        for window in ((1, 2**40), (2**63 - 1, 2**63 - 1))
    ),
]


def valid(c: Choice) -> bool:
    has_groups = c["kv_heads"] > 0 and c["heads"] % c["kv_heads"] == 0
    return _paging.valid(c) and has_groups and min(c["depth"], c["value_depth"]) > 0


def build(c: Choice, draw: Draw) -> Arguments:
    sequences = _paging.Sequences(c, draw)
    q = draw.normal((sequences.tokens, c["heads"], c["depth"]), mean=0.1)
    k = sequences.pool(c["kv_heads"], c["depth"])
    v = sequences.pool(c["kv_heads"], c["value_depth"], mean=0.5)
    q = _paging.shaped(c["values"], draw, q, k, c["depth"] ** -0.5)
    scales = {n: np.array(0.6, np.float32) if c[n] == "array" else c[n] for n in SCALES}
    return {
        "q": draw.stored(q),
        "k_pages": sequences.stored(k / scales["k_scale"]),
        "v_pages": sequences.stored(v / scales["v_scale"]),
        **sequences.arguments(),
        **{name: c[name] for name in ("scale", "window", "softcap")},
        "sinks": _sinks.drawn(c["sinks"], draw, c["heads"], c["keys"]),
        **scales,
    }


def heads_first(a: Arguments) -> Arguments:
    def misread(pool: Values) -> Values:
        pages, page_size, heads, width = pool.shape
        return pool.reshape(pages, heads, page_size, width).swapaxes(1, 2)

    return a | {name: misread(a[name]) for name in CONTRACT.pools}


def tile_heads(a: Arguments) -> Arguments:
    group = a["q"].shape[1] // a["k_pages"].shape[2]
    return a | {name: np.tile(a[name], (1, 1, group, 1)) for name in CONTRACT.pools}


OF_ATTENTION = {fault.name: fault for fault in _attending.FAULTS}
CORRECT = [ROUNDS_EVERY_STORE, PLAIN_LOOPS, TestKernel("split-keys", forward=_paging.split_keys)]
INPUT_KINDS = _input_kinds.OF_SCORES
CASES = Cases(
    FACTORS,
    build,
    cost=lambda c: _paging.cost(c, c["kv_heads"], c["depth"] + c["value_depth"]),
    valid=valid,
    edges=EDGES,
    large=LARGE,
    full=[
        {"batch": 2, "keys": 2**17 + 3, "heads": 2, "kv_heads": 1, "depth": 8},
        {"batch": 2, "query_starts": "ragged", "length": 520, "keys": 1100, "heads": 2},
    ],
    shrinkable=("batch", "heads"),
    open_axes={"q": slice(1)} | _paging.OPEN_AXES,
    narrowing='fixed={"query_starts": None} or sizes={"page_size": [16], "depth": [64, 128]}',
    faults=[
        *_paging.shared_faults(CONTRACT, "scale", "window", "softcap", "sinks", *SCALES),
        *_sinks.faults(CONTRACT),
        *map(OF_ATTENTION.__getitem__, ["window-swapped", "activation-overflow"]),
        replace(
            OF_ATTENTION["window-exclusive"],
            mistake="The window is taken as a size that counts the query's own key. `left` is the "
            "number of earlier keys.",
            is_convention=True,
        ),
        _attending.heads_tiled(arguments=tile_heads),
        Fault(
            "pool-heads-first",
            "A page is read as (kv_heads, page_size, depth). Its slots come before its heads.",
            arguments=heads_first,
            is_convention=True,
        ),
        Fault(
            "cache-scale-inverted",
            "The cache is divided by `k_scale` and `v_scale`. Multiply by them.",
            arguments=lambda a: a | {name: 1 / a[name] for name in SCALES},
        ),
        Fault(
            "cache-scales-swapped",
            "`k_scale` is applied to the values, and `v_scale` to the keys.",
            arguments=lambda a: a | {"k_scale": a["v_scale"], "v_scale": a["k_scale"]},
        ),
    ],
)
