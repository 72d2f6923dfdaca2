"""What `opspec bench` times."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from types import SimpleNamespace
from typing import Any, TypeAlias

import numpy as np

from opspec._base.trees import Arguments
from opspec_conformance._tolerances.formats import Values

Sizes: TypeAlias = SimpleNamespace

# The sizes at which a kernel is judged before it is timed. Others stay as they are.
_SMALL = {
    "batch": 2,
    "groups": 2,
    "length": 72,
    "keys": 136,
    "rows": 24,
    "classes": 1031,
    "width": 136,
    "tensors": 3,
    "window": 20,
    "inner": 256,
    "experts": 5,
    "channels": 136,
}


class Data:
    def __init__(self, dtype: str) -> None:
        self.rng, self.dtype = np.random.default_rng(0), dtype

    def normal(self, *shape: int, spread: float = 1.0, dtype: str | None = None) -> Values:
        values = self.rng.standard_normal(shape, np.float32)
        values *= spread
        return values.astype(dtype or self.dtype, copy=False)

    def uniform(self, *shape: int, most: float = 1.0) -> Values:
        return self.rng.uniform(0, most, shape).astype(self.dtype)


@dataclass(frozen=True)
class Workload:
    name: str
    op: str
    build: Callable[[Sizes, Data], Arguments]
    sizes: Mapping[str, int]
    gradients: bool = True
    products: Callable[[Sizes], float] | None = None
    """The floating-point operations of its forward matrix products, where those limit the speed."""
    is_linear: bool = False
    """Whether the backward pass can do without the inputs."""
    for_peers: Callable[[Sizes], Arguments] = lambda sizes: {}
    """Arguments that restate the call for peers, such as a window as a mask."""

    def small(self) -> "Workload":
        sizes = {name: min(size, _SMALL.get(name, size)) for name, size in self.sizes.items()}
        return replace(self, sizes=sizes)

    def resized(self, sizes: Mapping[str, int]) -> "Workload":
        return replace(self, sizes={name: sizes.get(name, own) for name, own in self.sizes.items()})


def _attention(
    name: str,
    sizes: Mapping[str, int],
    options: Callable[[Sizes, Data], Arguments],
    seen: Callable[[Sizes], float],
    **rest: Any,
) -> Workload:
    """`seen` is how many keys the average query sees."""

    def products(s: Sizes) -> float:
        return 4 * s.batch * s.heads * s.length * seen(s) * s.depth

    def build(s: Sizes, data: Data) -> Arguments:
        qkv = {x: data.normal(s.batch, s.heads, s.length, s.depth) for x in "qkv"}
        return qkv | options(s, data)

    return Workload(name, "attention", build, sizes, products=products, **rest)


def _segment_ids(s: Sizes) -> Values:
    return np.tile(np.arange(s.length) * s.segments // s.length, (s.batch, 1))


def _window_as_mask(s: Sizes) -> Arguments:
    behind = np.arange(s.length)[:, None] - np.arange(s.length)
    return {"window": None, "mask": (behind >= 0) & (behind < s.window)}


def _segments_as_mask(s: Sizes) -> Arguments:
    ids = _segment_ids(s)
    return {"segments": None, "mask": ids[:, None, :, None] == ids[:, None, None, :]}


def _decoding(s: Sizes, data: Data) -> Arguments:
    k, v = (data.normal(s.batch, s.kv_heads, s.keys, s.depth) for _ in range(2))
    return {"q": data.normal(s.batch, s.heads, 1, s.depth), "k": k, "v": v}


def _softmax(s: Sizes, data: Data) -> Arguments:
    return {
        "x": data.normal(s.batch, s.groups, s.heads, s.rows, s.width),
        "mask": data.normal(s.batch, s.groups, 1, 1, s.width),
        "bias": data.normal(s.batch, 1, s.heads, s.rows, s.width),
    }


def _on_rows(op: str, matrices: str, vectors: str = "", **options: Any) -> Workload:
    def build(s: Sizes, data: Data) -> Arguments:
        arrays = {name: data.normal(s.rows, s.width) for name in matrices.split()}
        return arrays | {name: data.normal(s.width) for name in vectors.split()} | options

    return Workload(op, op, build, {"rows": 4096, "width": 4096})


def _rotary(s: Sizes, data: Data) -> Arguments:
    cos, sin = (data.normal(s.length, s.depth // 2) for _ in range(2))
    return {"x": data.normal(s.batch, s.heads, s.length, s.depth), "cos": cos, "sin": sin}


def _cross_entropy(s: Sizes, data: Data) -> Arguments:
    return {
        "logits": data.normal(s.rows, s.classes),
        "labels": data.rng.integers(s.classes, size=s.rows),
    }


def _linear_cross_entropy(s: Sizes, data: Data) -> Arguments:
    return {
        "x": data.normal(s.rows, s.width),
        "weight": data.normal(s.classes, s.width, spread=s.width**-0.5).T,
        "labels": data.rng.integers(s.classes, size=s.rows),
    }


def _adamw(s: Sizes, data: Data) -> Arguments:
    def tensors(dtype: str | None = None) -> list[Values]:
        return [data.normal(s.rows, s.width, dtype=dtype) for _ in range(s.tensors)]

    wide = "float64" if data.dtype == "float64" else "float32"
    moments = {"exp_avgs": tensors(wide), "exp_avg_sqs": [v * v for v in tensors(wide)]}
    return {"params": tensors(), "grads": tensors(), **moments, "step": np.array(10)}


def _linear(name: str, rows: int) -> Workload:
    def build(s: Sizes, data: Data) -> Arguments:
        weight = data.normal(s.width, s.inner, spread=s.inner**-0.5).T
        return {"x": data.normal(s.rows, s.inner), "weight": weight}

    return Workload(name, "linear", build, {"rows": rows, **_UP_PROJECTION}, gradients=False)


def _quantized_linear(name: str, rows: int) -> Workload:
    def build(s: Sizes, data: Data) -> Arguments:
        codes = data.rng.integers(256, size=(s.inner // 2, s.width), dtype=np.uint8)
        scales = data.normal(-(-s.inner // 128), s.width, spread=0.01)
        return {
            "x": data.normal(s.rows, s.inner),
            "codes": codes,
            "scales": scales,
            "group_size": 128,
        }

    sizes = {"rows": rows, **_UP_PROJECTION}
    return Workload(name, "quantized_linear", build, sizes, gradients=False)


def _grouped_linear(name: str, rows: int, **rest: Any) -> Workload:
    def build(s: Sizes, data: Data) -> Arguments:
        weight = data.normal(s.experts, s.width, s.inner, spread=s.inner**-0.5).mT
        sizes = data.rng.multinomial(s.rows, np.full(s.experts, 1 / s.experts))
        return {"x": data.normal(s.rows, s.inner), "weight": weight, "group_sizes": sizes}

    sizes = {"rows": rows, "experts": 64, "inner": 1024, "width": 512}
    return Workload(name, "grouped_linear", build, sizes, **rest)


def _paged_attention(s: Sizes, data: Data) -> Arguments:
    """Lengths from a sixteenth of `keys` up, in shuffled pages of 16 slots."""
    lengths = np.linspace(s.keys / 16, s.keys, s.batch).astype(np.int64)
    is_used = np.arange(0, s.keys, 16) < lengths[:, None]
    table, pages = np.zeros(is_used.shape, np.int64), max(is_used.sum(), 1)
    table[is_used] = data.rng.permutation(is_used.sum())
    pools = {name: data.normal(pages, 16, s.kv_heads, s.depth) for name in ("k_pages", "v_pages")}
    q = data.normal(s.batch, s.heads, s.depth)
    return {"q": q, **pools, "page_table": table, "key_lengths": lengths}


def _gated_delta_rule(s: Sizes, data: Data) -> Arguments:
    steps = s.batch, s.length, s.heads
    gates = {"log_decay": -data.uniform(*steps, most=0.1), "beta": data.uniform(*steps)}
    return {name: data.normal(*steps, s.depth) for name in "qkv"} | gates | {"normalize": True}


def _selective_scan(s: Sizes, data: Data) -> Arguments:
    steps = s.batch, s.length, s.heads
    arrays = {name: data.normal(s.batch, s.length, s.groups, s.columns) for name in "bc"}
    arrays |= {"x": data.normal(*steps, s.depth), "dt": data.normal(*steps)}
    return arrays | {"a": -data.uniform(s.heads), "d": data.normal(s.heads), "softplus": True}


def _causal_conv1d(s: Sizes, data: Data) -> Arguments:
    x, weight = data.normal(s.batch, s.length, s.channels), data.normal(s.taps, s.channels)
    return {"x": x, "weight": weight, "bias": data.normal(s.channels), "activation": "silu"}


def _dense(name: str, sizes: Mapping[str, int], **options: Any) -> Workload:
    visible = 0.5 if options.get("causal") else 1
    return _attention(name, sizes, lambda s, data: options, lambda s: visible * s.length)


_BERT = {"batch": 4, "heads": 12, "length": 512, "depth": 64}
_LONG = {"batch": 1, "heads": 8, "length": 2048, "depth": 128}
_UP_PROJECTION = {"inner": 4096, "width": 14336}
_SPARSE = {"batch": 1, "heads": 8, "length": 4096, "depth": 64}

_WORKLOADS = (
    _dense("attention", _BERT),
    _dense("attention-causal", _BERT, causal=True),
    _dense("attention-long", _LONG),
    _dense("attention-long-causal", _LONG, causal=True),
    _dense("attention-dropout", _BERT, causal=True, dropout=0.1),
    _attention(
        "attention-bias",
        _BERT,
        lambda s, data: {"bias": data.normal(1, s.heads, s.length, s.length)},
        lambda s: s.length,
    ),
    _attention(
        "attention-window",
        _SPARSE | {"window": 256},
        lambda s, data: {"window": (s.window - 1, 0)},
        lambda s: min(s.window, s.length),
        for_peers=_window_as_mask,
    ),
    _attention(
        "attention-segments",
        _SPARSE | {"segments": 8},
        lambda s, data: {"segments": (_segment_ids(s), _segment_ids(s))},
        lambda s: s.length / s.segments,
        for_peers=_segments_as_mask,
    ),
    Workload(
        "attention-decoding",
        "attention",
        _decoding,
        {"batch": 1, "heads": 32, "kv_heads": 8, "keys": 4096, "depth": 128},
        gradients=False,
    ),
    Workload(
        "softmax",
        "softmax",
        _softmax,
        {"batch": 1, "groups": 32, "heads": 4, "rows": 512, "width": 512},
    ),
    _on_rows("rms_norm", "x", "weight"),
    _on_rows("layer_norm", "x", "weight bias"),
    _on_rows("swiglu", "gate up"),
    _on_rows("gelu", "x"),
    _on_rows("glu", "gate up", alpha=1.702, limit=7.0, up_offset=1.0),
    _on_rows("add_rms_norm", "x residual", "weight"),
    _on_rows("gated_rms_norm", "x gate", "weight"),
    replace(_on_rows("dropout", "x", rate=0.1), is_linear=True),
    _on_rows("quantize_fp8", "x", scale=32.0),
    Workload(
        "rotary",
        "rotary",
        _rotary,
        {"batch": 2, "heads": 32, "length": 2048, "depth": 128},
        is_linear=True,
    ),
    Workload("cross_entropy", "cross_entropy", _cross_entropy, {"rows": 1024, "classes": 32000}),
    Workload(
        "linear_cross_entropy",
        "linear_cross_entropy",
        _linear_cross_entropy,
        {"rows": 4096, "width": 768, "classes": 50257},
        products=lambda s: 2 * s.rows * s.width * s.classes,
    ),
    _linear("linear-1", 1),
    _linear("linear-8", 8),
    _quantized_linear("quantized_linear-1", 1),
    _quantized_linear("quantized_linear-8", 8),
    _grouped_linear("grouped_linear-decoding", 64, gradients=False),
    _grouped_linear("grouped_linear", 4096, products=lambda s: 2 * s.rows * s.inner * s.width),
    Workload(
        "paged_attention",
        "paged_attention",
        _paged_attention,
        {"batch": 16, "heads": 32, "kv_heads": 8, "keys": 2048, "depth": 128},
        gradients=False,
    ),
    Workload(
        "gated_delta_rule",
        "gated_delta_rule",
        _gated_delta_rule,
        {"batch": 1, "length": 2048, "heads": 16, "depth": 128},
    ),
    Workload(
        "selective_scan",
        "selective_scan",
        _selective_scan,
        {"batch": 1, "length": 2048, "heads": 24, "depth": 64, "groups": 1, "columns": 128},
    ),
    Workload(
        "causal_conv1d",
        "causal_conv1d",
        _causal_conv1d,
        {"batch": 1, "length": 2048, "channels": 1792, "taps": 4},
    ),
    Workload("adamw", "adamw", _adamw, {"tensors": 64, "rows": 768, "width": 768}),
    Workload("adamw-small", "adamw", _adamw, {"tensors": 2000, "rows": 1, "width": 768}),
    replace(
        _on_rows("layer_norm", "x", "weight bias"),
        name="tiny",
        sizes={"rows": 4, "width": 16},
        gradients=False,
    ),
)
WORKLOADS = {workload.name: workload for workload in _WORKLOADS}
