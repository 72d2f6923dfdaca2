"""Attention against a dense float64 version under PyTorch's autograd."""

import tracemalloc

import numpy as np
import pytest
import torch
from ml_dtypes import bfloat16

import opspec
from opspec_cpu import recycling
from opspec_cpu.catalogue import simd_kernel
from opspec_cpu.ops.attention import backward, forward, visibility

attention, attention_backward = simd_kernel("attention").function, simd_kernel("attention").backward

TOLERANCES = {np.float32: 5e-6, bfloat16: 2e-2, np.float16: 2e-3}
DEFAULTS = {"causal": False, "dropout": 0.0, "return_lse": True} | dict.fromkeys(
    ["mask", "bias", "scale", "seed", "window", "softcap", "key_lengths", "segments"]
)


def normal(*shape, dtype=np.float32, seed=0):
    return np.asarray(np.random.default_rng([seed, *shape]).standard_normal(shape)).astype(dtype)


def arrays(
    batch=2, heads=4, kv_heads=2, queries=70, keys=300, depth=24, width=40, dtype=np.float32
):
    q = normal(batch, heads, queries, depth, dtype=dtype, seed=1)
    k = normal(batch, kv_heads, keys, depth, dtype=dtype, seed=2)
    return q, k, normal(batch, kv_heads, keys, width, dtype=dtype, seed=3)


def wide(array):
    return torch.tensor(array.astype(np.float64).copy(), requires_grad=True)


def visible(shape, causal, window, key_lengths, segments, **_):
    batch, _, queries, keys = shape
    lengths = [keys] * batch if key_lengths is None else key_lengths.tolist()
    lengths = np.array([min(max(n, 0), keys) for n in lengths]).reshape(batch, 1, 1, 1)
    position = np.arange(queries)[:, None] + (lengths - queries) * (causal == "bottom_right")
    ahead = np.arange(keys) - position
    left, right = map(float, window or (np.inf, np.inf))
    keep = (np.arange(keys) < lengths) & (-ahead <= left) & (ahead <= (0 if causal else right))
    if segments is not None:
        query_ids, key_ids = (ids.astype(object) for ids in segments)
        keep = keep & (query_ids[:, None, :, None] == key_ids[:, None, None, :])
    return np.broadcast_to(keep, shape)


def reference_dropout(shape, dropout, seed):
    """Recover the reference's factors: with equal scores and `v` the identity, they are `o`."""
    q, k = np.zeros((*shape[:3], 1)), np.zeros((*shape[:2], shape[3], 1))
    v = np.broadcast_to(np.eye(shape[3]), (*shape[:2], shape[3], shape[3]))
    reference = opspec.get("attention", backend="reference")
    return reference(q, k, v, dropout=dropout, seed=seed) * shape[3]


def dense(q, k, v, bias=0, *, options):
    k, v = (x.repeat_interleave(q.shape[1] // k.shape[1], 1) for x in (k, v))
    scale, softcap, mask = options["scale"], options["softcap"], options["mask"]
    scores = q @ k.mT * (max(q.shape[3], 1) ** -0.5 if scale is None else scale)
    scores = (softcap * (scores / softcap).tanh() if softcap else scores) + bias
    if mask is not None:
        scores = scores + wide(np.where(mask, 0, -np.inf) if mask.dtype == bool else mask)
    scores = scores.masked_fill(torch.tensor(~visible(scores.shape, **options)), -np.inf)
    hidden = scores.isneginf().all(-1, keepdim=True)
    scores = scores.masked_fill(hidden, 0)
    weights = scores.softmax(-1).masked_fill(hidden, 0)
    if options["dropout"]:
        weights = weights * wide(
            reference_dropout(scores.shape, options["dropout"], options["seed"])
        )
    return weights @ v, scores.logsumexp(-1).masked_fill(hidden[..., 0], -np.inf)


def run(q, k, v, needs="qkv", dlse=None, **options):
    options = DEFAULTS | options
    o, lse = attention(q, k, v, **options)
    do = normal(*o.shape, dtype=o.dtype, seed=4)
    gradients = attention_backward((do, dlse), (o, lse), q, k, v, needs=set(needs), **options)
    return {"o": o, "lse": lse, **gradients}


def check(q, k, v, **options):
    inputs = {"q": q, "k": k, "v": v} | ({"bias": options["bias"]} if "bias" in options else {})
    dlse = normal(*q.shape[:3], seed=5)
    got = run(q, k, v, inputs, dlse, **options)

    leaves = {name: wide(array) for name, array in inputs.items()}
    o, lse = dense(**leaves, options=DEFAULTS | options)
    torch.autograd.backward([o, lse], [wide(normal(*o.shape, dtype=q.dtype, seed=4)), wide(dlse)])
    expected = {"o": o, "lse": lse, **{name: leaf.grad for name, leaf in leaves.items()}}

    for name, array in got.items():
        want = expected[name].detach().numpy()
        assert array.shape == want.shape
        assert array.dtype == (np.float32 if name == "lse" else inputs.get(name, q).dtype)
        assert array.flags.c_contiguous
        size = np.abs(want[np.isfinite(want)]).max(initial=1)
        if name == "bias":
            size = max(size, (dlse.size / max(array.size, 1)) ** 0.5)
        limit = TOLERANCES[q.dtype.type] * size
        np.testing.assert_allclose(array.astype(np.float64), want, rtol=0, atol=limit, err_msg=name)
    return got


@pytest.mark.parametrize("dtype", TOLERANCES)
@pytest.mark.parametrize(
    "sizes",
    [
        (1, 1, 1, 1, 1, 1, 1),
        (1, 8, 2, 1, 777, 128, 128),
        (2, 3, 3, 49, 17, 3, 5),
        (1, 1, 1, 523, 523, 72, 80),
        (1, 6, 2, 400, 257, 96, 16),
        (1, 2, 1, 5, 9, 300, 260),
    ],
)
@pytest.mark.parametrize("causal", [False, "top_left", "bottom_right"])
def test_sizes(sizes, dtype, causal):
    check(*arrays(*sizes, dtype=dtype), causal=causal)


@pytest.mark.parametrize("empty", ["batch", "heads", "queries", "keys", "depth", "width"])
def test_empty(empty):
    check(*arrays(**{empty: 0}), bias=normal(1))


OPTIONS = {
    "boolean mask": {"mask": normal(2, 1, 70, 300) > 0},
    "late keys only": {"mask": np.arange(300) > 290},
    "row mask": {"mask": normal(4, 70, 1) > 0},
    "additive mask": {"mask": np.triu(np.full((70, 300), -np.inf, np.float32), 100)},
    "bias": {"bias": normal(4, 70, 300)},
    "causal": {"causal": "bottom_right"},
    "negative scale": {"scale": -0.2},
    "window": {"window": (20, 3)},
    "huge window": {"window": (2**63 - 1, 2**63 - 1)},
    "softcap": {"softcap": 1.5},
    "gentle softcap": {"softcap": 1e6},
    "key lengths": {"key_lengths": np.array([33, 2**64 - 1], np.uint64)},
    "no keys": {"key_lengths": np.array([-3, 100], np.int8)},
    "packed": {
        "segments": (np.arange(140).reshape(2, 70) // 20, np.arange(600).reshape(2, 300) // 90)
    },
    "unsorted segments": {
        "segments": (
            normal(2, 70).astype(np.int64) + 2**62,
            (normal(2, 300).astype(np.int64) + 2**62).astype(np.uint64),
        )
    },
    "dropout": {"dropout": 0.3, "seed": 2**63 + 12345},
}


@pytest.mark.parametrize("name", OPTIONS)
def test_options_in_pairs(name):
    for other in list(OPTIONS)[list(OPTIONS).index(name) :]:
        check(*arrays(), **OPTIONS[other] | OPTIONS[name])


@pytest.mark.parametrize("queries", [1, 9])
@pytest.mark.parametrize("name", OPTIONS)
def test_a_few_queries_with_the_keys_split_among_threads(monkeypatch, name, queries):
    monkeypatch.setattr("opspec_cpu.simd.threads._POOL_SIZE", 12)
    monkeypatch.setattr(forward, "_SPLIT", 100)
    options = dict(OPTIONS[name])
    for option in options.keys() & {"mask", "bias"}:
        options[option] = np.atleast_2d(options[option])[..., :queries, :]
    if "segments" in options:
        options["segments"] = options["segments"][0][:, :queries], options["segments"][1]
    check(*arrays(queries=queries), **options)


def test_a_few_queries_with_huge_scores_get_weights_that_sum_to_one():
    q, k, v = arrays(heads=2, queries=1, depth=64)
    got = run(q * 1e8, k, v)
    np.testing.assert_allclose(got["v"].sum(2), normal(*got["o"].shape, seed=4).sum(2), atol=1e-6)


@pytest.mark.parametrize(("rate", "seed"), [(0.1, 0), (0.5, np.array(-7)), (0.9, 2**40), (1.0, 1)])
def test_dropout_bits_equal_the_references(rate, seed):
    q, k, _ = arrays(keys=100)
    identity = np.broadcast_to(np.eye(100, dtype=np.float32), (2, 2, 100, 100))
    kept = run(q, k, identity, dropout=rate, seed=seed)["o"] != 0
    np.testing.assert_array_equal(kept, reference_dropout(kept.shape, rate, seed) != 0)


@pytest.mark.parametrize("threads", [1, 2, 5, 16])
@pytest.mark.parametrize(
    "shape", [(), (300,), (70, 1), (4, 1, 300), (2, 1, 70, 300), (2, 4, 70, 1), (2, 4, 70, 300)]
)
def test_broadcast_bias_on_any_thread_count(monkeypatch, shape, threads):
    monkeypatch.setattr("opspec_cpu.simd.threads._POOL_SIZE", threads)
    monkeypatch.setattr(backward, "thread_count", lambda *_: threads)
    check(*arrays(), bias=normal(*shape), window=(10**6, 200))


@pytest.mark.parametrize("dtype", TOLERANCES)
@pytest.mark.parametrize(
    "arrange",
    [
        np.asfortranarray,
        lambda a: a[::-1, :, ::-1, ::-1],
        lambda a: a.swapaxes(1, 2).copy().swapaxes(1, 2),
        lambda a: np.broadcast_to(a[:1, :1], a.shape),
    ],
)
def test_strides(arrange, dtype):
    bias, mask = normal(2, 4, 70, 300, dtype=dtype), normal(2, 4, 70, 300, seed=6) > -1
    check(*map(arrange, arrays(dtype=dtype)), bias=arrange(bias), mask=arrange(mask))


@pytest.mark.parametrize("needs", ["q", "k", "v", "bias"])
def test_one_gradient_alone(needs):
    bias = normal(70, 300)
    alone = run(*arrays(), [needs], bias=bias)
    assert set(alone) == {"o", "lse", needs}
    np.testing.assert_array_equal(alone[needs], run(*arrays(), [*"qkv", "bias"], bias=bias)[needs])


@pytest.mark.parametrize("floor", [-1e12, np.finfo(np.float32).min])
def test_rows_whose_lse_absorbs_the_sum(floor):
    q, k, v = arrays()
    q[:, :, ::3] = 0  # Scores that vanish beside the floor in float32 must do so in float64.
    mask = np.zeros((70, 1), np.float32)
    mask[::3] = floor
    got, expected = run(q, k, v, mask=mask), run(q, k, v)
    for name in "oqkv":
        np.testing.assert_allclose(got[name], expected[name], atol=2e-6)


def test_hidden_entries_leak_nothing():
    q, k, v = arrays()
    mask = np.arange(300) % 7 > 0
    expected = run(q, k, v, mask=mask)
    k[:, :, ::7], v[:, :, ::7] = 1e30, 3e38
    for name, array in run(q, k, v, mask=mask).items():
        np.testing.assert_array_equal(array, expected[name])


@pytest.mark.parametrize("key", [0, 150, 299])
def test_nan_spoils_only_its_row(key):
    bias = np.zeros((70, 300), np.float32)
    bias[5, key] = np.nan
    o = run(*arrays(), bias=bias, softcap=5.0)["o"]
    assert np.isnan(o[:, :, 5]).all()
    assert np.isnan(o).sum() == o[:, :, 5].size


def test_memory_is_linear_in_length():
    def peak(length):
        q, k, v = arrays(1, 1, 1, length, length, 16, 16)
        tracemalloc.start()
        run(q, k, v, causal=True, mask=np.ones(length, bool))
        size = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return size

    run(*arrays())
    assert peak(8192) < 4.5 * peak(2048)


def test_the_backward_pass_visits_only_the_queries_that_a_block_of_keys_may_have():
    lengths = np.array([1000, 300, 0])
    spans = visibility.key_spans(1000, 1000, True, (50, 0), lengths)
    ranges = visibility.queries_of_blocks(spans, 1000, 256)[:, 0]
    assert ranges[0].tolist() == [[0, 306], [256, 562], [512, 818], [768, 1000]]
    assert ranges[1, :2, 0].tolist() == [0, 256]
    assert (ranges[1:, 2:, 0] >= ranges[1:, 2:, 1]).all()


BANDS = {
    "causal": {"causal": "top_left", "window": (40, 0)},
    "both sides": {"window": (300, 30)},
    "diagonal": {"window": (0, 0)},
    "short keys": {"window": (9, 70), "key_lengths": np.array([700, 0])},
    "late queries": {
        "causal": "bottom_right",
        "window": (40, 0),
        "key_lengths": np.array([9, 999]),
    },
    "packed": {"segments": (np.arange(4000).reshape(2, 2000) // 130,) * 2},
    "bias of keys": {"window": (40, 40), "bias": normal(2000)},
    "bias of rows": {"window": (40, 40), "bias": normal(2000, 1)},
}


@pytest.mark.parametrize("name", BANDS)
def test_a_narrow_band_on_any_thread_count(monkeypatch, name):
    inputs = arrays(2, 2, 1, 2000, 2000, 8, 20)
    monkeypatch.setattr(backward, "thread_count", lambda *_: 1)
    expected = check(*inputs, **BANDS[name])
    needs, dlse = expected.keys() - {"o", "lse"}, normal(2, 2, 2000, seed=5)
    for threads in (4, 6, 10, 32):
        monkeypatch.setattr(backward, "thread_count", lambda *_, threads=threads: threads)
        for wanted in (needs, {"k"}):
            for key, got in run(*inputs, wanted, dlse, **BANDS[name]).items():
                np.testing.assert_allclose(got, expected[key], atol=2e-5, err_msg=key)


@pytest.mark.parametrize(("queries", "keys"), [(1500, 4000), (4000, 1500)])
@pytest.mark.parametrize("causal", ["top_left", "bottom_right"])
def test_a_narrow_band_that_misses_some_queries_or_keys(monkeypatch, queries, keys, causal):
    monkeypatch.setattr(backward, "thread_count", lambda *_: 2)
    check(*arrays(1, 1, 1, queries, keys, 8, 8, bfloat16), causal=causal, window=(20, 0))


@pytest.mark.parametrize("threads", [1, 8])
@pytest.mark.parametrize("causal", [False, "top_left"])
def test_a_window_needs_little_memory_beside_its_results(monkeypatch, threads, causal):
    monkeypatch.setattr(backward, "thread_count", lambda *_: threads)
    q, k, v = arrays(1, 1, 1, 30_000, 30_000, 32, 32)
    options = DEFAULTS | {"causal": causal, "window": (16, 16)}
    result = attention(q, k, v, **options)
    run(*arrays())
    tracemalloc.start()
    attention_backward((q, None), result, q, k, v, needs="qkv", **options)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 3.7 * q.nbytes


def test_gradients_of_two_sizes_all_reuse_the_last_steps_memory(monkeypatch):
    monkeypatch.setattr(recycling, "_SMALLEST", 1 << 20)
    monkeypatch.setattr(recycling, "_spare", type(recycling._spare)())
    monkeypatch.setattr(backward, "thread_count", lambda *_: 1)
    inputs = arrays(1, 2, 1, 8192, 8192, 32, 32)
    run(*inputs, window=(4, 4))
    blocks = list(recycling._spare)
    results = run(*inputs, window=(4, 4))
    for name in "oqkv":
        assert any(np.shares_memory(results[name], block) for block in blocks), name
