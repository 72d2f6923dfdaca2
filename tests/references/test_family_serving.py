"""Sinks, and "merge_attention", "paged_attention" and "latent_attention", against other sources."""

import math
import re
import tracemalloc
import warnings
from types import SimpleNamespace

import ml_dtypes
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from onnx import helper
from onnx.backend.test.loader import load_model_tests

import opspec
from opspec._adapters.numpy import NUMPY
from opspec._contracts.reference import Reference
from opspec._dispatch import registry
from opspec.plugin import compose_mha, fallback_kernels
from opspec_conformance import check

attention, merge, paged, latent = (
    opspec.get(f"{kind}attention", backend="reference")
    for kind in ("", "merge_", "paged_", "latent_")
)
FRAMEWORKS = ("numpy", "torch", "tf", "paddle")


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape)


def close(got, expected, tolerance=1e-12):
    got, expected = (x.detach().numpy() if torch.is_tensor(x) else x for x in (got, expected))
    np.testing.assert_allclose(got, expected, rtol=tolerance, atol=tolerance)


def leaves(*arrays):
    return [torch.tensor(x, requires_grad=True) for x in arrays]


def gradients(op, cotangent, needs, *arrays, **options):
    reference = Reference(registry.contract(op), NUMPY)
    return reference.backward(cotangent, None, *arrays, needs=needs, **options).values()


def in_pages(sequences, page_size, spare=2):
    """A shuffled pool for each list of sequences, with NaN and wild entries where it is unused."""
    lengths = np.array([len(x) for x in sequences[0]])
    needed = -(-lengths // page_size)
    free = iter(np.random.default_rng(0).permutation(needed.sum() + spare))
    table = np.resize([2**31 - 1, -7], (len(lengths), needed.max() + spare))
    shape = needed.sum() + spare, page_size
    pools = [np.full((*shape, *x[0].shape[1:]), np.nan, x[0].dtype) for x in sequences]
    for row, length in enumerate(lengths):
        table[row, : needed[row]] = [next(free) for _ in range(needed[row])]
        for pool, each in zip(pools, sequences, strict=True):
            for j in range(length):
                pool[table[row, j // page_size], j % page_size] = each[row][j]
    return *pools, table, lengths


# Sinks


def test_sinks_and_their_gradient_agree_with_gpt_oss():
    from transformers.models.gpt_oss.modeling_gpt_oss import eager_attention_forward

    arrays = normal(2, 4, 6, 8), normal(2, 2, 6, 8), normal(2, 2, 6, 8, seed=1), normal(4) + 1
    *qkv, sinks = tensors = leaves(*arrays)
    layer = SimpleNamespace(sinks=sinks, num_key_value_groups=2, training=False)
    hidden = torch.full((1, 1, 6, 6), -math.inf, dtype=torch.float64).triu(1)
    expected = eager_attention_forward(layer, *qkv, hidden, scaling=0.4)[0].transpose(1, 2)
    options, do = {"causal": True, "scale": 0.4, "sinks": arrays[3]}, normal(2, 4, 6, 8, seed=2)
    close(attention(*arrays[:3], **options), expected)
    ours = gradients("attention", do, ["q", "k", "v", "sinks"], *arrays[:3], **options)
    for got, want in zip(
        ours, torch.autograd.grad(expected, tensors, torch.tensor(do)), strict=True
    ):
        close(got, want)


def test_a_sink_is_in_lse_and_is_neither_scaled_capped_nor_masked():
    qkv, sinks = [normal(2, 3, 4, 8, seed=n) for n in range(3)], np.array([2.5, -np.inf, 0])
    options = {"softcap": 0.7, "scale": 3.0, "key_lengths": np.array([3, 0]), "return_lse": True}
    plain, plain_lse = attention(*qkv, **options)
    output, lse = attention(*qkv, sinks=sinks, **options)
    close(lse, np.logaddexp(plain_lse, sinks[:, None]))
    close(output[0], plain[0] / (1 + np.exp(sinks[:, None] - plain_lse[0]))[..., None])
    assert not output[1].any()


def test_a_kernel_may_apply_sinks_to_its_rounded_output():
    def rescaled(q, k, v, *, sinks=None, causal=False):
        output, lse = attention(q, k, v, causal=causal, return_lse=True)
        if sinks is None:
            return output
        share = np.exp(-np.logaddexp(0, sinks.astype(np.float32)[:, None] - lse))
        return (output.astype(np.float32) * share[..., None]).astype(q.dtype)

    factors = ("normal", "float32", "high", "low")
    cases = [
        f"attention/{d}/causal=true,sinks={s}" for d in ("float32", "bfloat16") for s in factors
    ]
    report = check("attention", rescaled, framework="numpy", cases=cases)
    assert {result.status for result in report.results} == {"passed"}, report


def test_a_kernel_from_before_sinks_declines_them_and_never_sees_the_name():
    seen = []

    def released(q, k, v, **options):
        seen.extend(options)
        return attention(q, k, v, **options)

    def newer(q, k, v, *, sinks=None, **options):
        return attention(q, k, v, sinks=sinks, **options)

    def statuses(kernel, op="attention"):
        report = check(kernel, cases=[f"{op}/float32/plain", f"{op}/float32/sinks=normal"])
        return [result.status for result in report.results]

    (linear,) = (kernel for kernel in fallback_kernels("numpy") if kernel.op == "linear")
    for function, status in ((released, "declined"), (newer, "passed")):
        where = {"framework": "numpy", "devices": None, "dtypes": ["float32"]}
        kernel = opspec.Kernel("attention", function, **where)
        assert (
            statuses(kernel) == statuses(compose_mha(kernel, linear), "mha") == ["passed", status]
        )
    assert "segments" in seen
    assert "sinks" not in seen


# Past key_lengths


@pytest.mark.parametrize("length", [1, 40])
@pytest.mark.parametrize("garbage", [np.nan, np.inf, 3e38])
@pytest.mark.parametrize("backend", ["reference", "cpu", "torch", "tf", "paddle"])
def test_our_attention_kernels_ignore_what_lies_past_key_lengths(backend, garbage, length):
    lengths = np.array([21, 0, 45])
    q, k, v, do = (
        normal(3, heads, rows, 8, seed=n).astype(np.float32)
        for n, (heads, rows) in enumerate([(4, length), (2, 45), (2, 45), (4, length)])
    )
    is_used = np.arange(45)[:, None] < lengths[:, None, None, None]
    spoilt = [np.where(is_used, x, np.float32(garbage)) for x in (k, v)]

    def outcome(kernel, *arrays):
        adapter = kernel.framework
        options = {"key_lengths": adapter.from_numpy(lengths), "causal": "bottom_right"}
        arrays, cotangent = tuple(map(adapter.from_numpy, arrays)), adapter.from_numpy(do)

        def run(*qkv):
            return (kernel.run(kernel.contract.bind(qkv, options)),)

        if adapter.provides("vjp"):
            outputs, found = adapter.vjp(run, arrays, (cotangent,))
        else:
            saving = kernel.for_backward(kernel.contract.bind(arrays, options))
            with np.errstate(all="ignore"):
                found = kernel.gradients((do, None), kernel.forward(saving), saving, "qkv").values()
            outputs = run(*arrays)
        return [adapter.to_numpy(x) for x in (*outputs, *found)]

    kernels = [b for b in registry.kernels(backend) if b.kernel.op == "attention"]
    kernels = [b for b in kernels if "key_lengths" in b.forward.takes]
    assert kernels
    for kernel in kernels:
        for got, want in zip(outcome(kernel, q, *spoilt), outcome(kernel, q, k, v), strict=True):
            assert np.isfinite(want).all()
            np.testing.assert_array_equal(got, want, kernel.label)


# Merging


def test_merged_parts_are_attention_over_all_the_keys_with_the_sink_once():
    q, k, v, sinks = normal(2, 4, 5, 8), normal(2, 2, 11, 8), normal(2, 2, 11, 6), normal(4)
    parts = [
        attention(q, k[:, :, a:b], v[:, :, a:b], sinks=sinks if a == 0 else None, return_lse=True)
        for a, b in ((0, 3), (3, 3), (3, 10), (10, 11))
    ]
    outputs, lses = map(np.stack, zip(*parts, strict=True))
    outputs[1] = np.nan
    first = merge(outputs[:2], lses[:2])
    in_two_steps = merge(
        *(np.stack([a, *b[2:]]) for a, b in zip(first, (outputs, lses), strict=True))
    )
    for merged in (merge(outputs, lses), in_two_steps):
        for got, want in zip(merged, attention(q, k, v, sinks=sinks, return_lse=True), strict=True):
            close(got, want)


def test_the_gradients_of_a_merge_agree_with_autograd():
    arrays, cotangents = (normal(3, 5, 4), normal(3, 5)), (normal(5, 4), normal(5))
    outputs, lses = tensors = leaves(*arrays)
    results = (lses.softmax(0)[..., None] * outputs).sum(0), lses.logsumexp(0)
    expected = torch.autograd.grad(results, tensors, tuple(map(torch.tensor, cotangents)))
    ours = gradients("merge_attention", cotangents, ["outputs", "lses"], *arrays)
    for got, want in zip(ours, expected, strict=True):
        close(got, want)


@pytest.mark.parametrize("parts", [0, 2])
def test_a_merge_of_nothing_is_zeros_and_minus_infinity(parts):
    output, lse = merge(np.full((parts, 3, 4), np.nan), np.full((parts, 3), -np.inf))
    assert (output.tolist(), lse.tolist()) == ([[0] * 4] * 3, [-np.inf] * 3)


# Pages

KEYS, QUERIES = (16, 0, 9, 41, 2, 5), (1, 1, 0, 23, 4, 5)


def sequences(widths, counts=KEYS, seed=0):
    return [normal(count, *widths, seed=seed + row) for row, count in enumerate(counts)]


def paged_call(page_size=4, queries=QUERIES):
    k, v = sequences((2, 8)), sequences((2, 6))
    arrays = normal(sum(queries), 4, 8), *in_pages([k, v], page_size)
    return arrays, np.cumulative_sum(queries, include_initial=True), k, v


@pytest.mark.parametrize("page_size", [1, 4, 64])
@pytest.mark.parametrize("queries", [QUERIES, None])
@pytest.mark.parametrize(
    ("causal", "window"), [(True, None), (False, None), (True, (5, 9)), (False, (2, 3))]
)
def test_paged_attention_agrees_with_pytorch_on_each_sequence(page_size, queries, causal, window):
    arrays, starts, keys, values = paged_call(page_size, queries or [1] * len(KEYS))
    options = {"causal": causal, "window": window, "k_scale": 0.5, "v_scale": 3.0}
    output = paged(*arrays, query_starts=queries and starts, **options)
    left, right = window or (math.inf, math.inf)
    for start, end, k, v in zip(starts[:-1], starts[1:], keys, values, strict=True):
        q, k, v = (torch.tensor(x).transpose(0, 1) for x in (arrays[0][start:end], k * 0.5, v * 3))
        ahead = torch.arange(k.shape[1]) - torch.arange(start - end, 0)[:, None] - k.shape[1]
        mask = (ahead >= -left) & (ahead <= (0 if causal else right))
        expected = F.scaled_dot_product_attention(q, k, v, mask, enable_gqa=True)
        close(output[start:end], expected.transpose(0, 1))


def test_paged_attention_passes_the_onnx_cases_that_have_key_lengths():
    with warnings.catch_warnings(action="ignore"):  # Building the cases overflows on purpose.
        cases = load_model_tests(kind="node")
    passed = 0
    for case in cases:
        node, *others = case.model.graph.node
        if others or node.op_type != "Attention" or len(node.input) < 7 or node.input[3]:
            continue  # A cache has no mask.
        ((q, k, v, lengths), (expected, *_)), *_ = case.data_sets
        given = {a.name: helper.get_attribute_value(a) for a in node.attribute}
        sides = [given.pop(f"{side}_window_size", -1) for side in ("left", "right")]
        options = {"causal": bool(given.pop("is_causal", 0))}
        options["window"] = [2**62 if side < 0 else side for side in sides]
        assert not given, case.name
        cut = [[x[b, :, :n].swapaxes(0, 1) for b, n in enumerate(lengths)] for x in (k, v)]
        batch, heads, length, _ = q.shape
        q = q.swapaxes(1, 2).reshape(batch * length, heads, -1)
        got = paged(q, *in_pages(cut, 3), query_starts=np.arange(batch + 1) * length, **options)
        got = got.reshape(batch, length, heads, -1).swapaxes(1, 2)
        np.testing.assert_allclose(got, expected, case.rtol, case.atol, err_msg=case.name)
        passed += 1
    assert passed >= 5


def test_latent_attention_is_the_middle_of_deepseeks_layer():
    from transformers import DeepseekV3Config
    from transformers.models.deepseek_v3 import modeling_deepseek_v3 as deepseek

    torch.manual_seed(0)
    sizes = {"kv_lora_rank": 12, "qk_nope_head_dim": 6, "qk_rope_head_dim": 4, "v_head_dim": 5}
    heads = {"num_attention_heads": 3, "num_key_value_heads": 3}
    config = DeepseekV3Config(
        hidden_size=24, q_lora_rank=None, rope_interleave=False, **sizes, **heads
    )
    config._attn_implementation = "eager"
    layer, x = deepseek.DeepseekV3Attention(config, 0).requires_grad_(False), torch.randn(1, 9, 24)
    angles = deepseek.DeepseekV3RotaryEmbedding(config)(x, torch.arange(9)[None])
    hidden = torch.full((1, 1, 9, 9), -math.inf).triu(1)
    expected = layer(x, position_embeddings=angles, attention_mask=hidden)[0]

    q, q_rotary = layer.q_proj(x).view(1, 9, 3, 10).split([6, 4], -1)
    c, r = layer.kv_a_proj_with_mqa(x).split([12, 4], -1)
    q_rotary, r = deepseek.apply_rotary_pos_emb(q_rotary, r[:, :, None], *angles, unsqueeze_dim=2)
    to_keys, to_values = layer.kv_b_proj.weight.view(3, 11, 12).split([6, 5], 1)
    cache = in_pages([[layer.kv_a_layernorm(c)[0].numpy()], [r[0, :, 0].numpy()]], 4)
    queries = torch.einsum("thd,hdr->thr", q[0], to_keys).numpy(), q_rotary[0].numpy()
    output = latent(*queries, *cache, scale=layer.scaling, query_starts=np.array([0, 9]))
    values = torch.einsum("thr,hdr->thd", torch.tensor(output), to_values)
    close(layer.o_proj(values.flatten(1)), expected[0], 1e-6)


def narrow_call(cache=ml_dtypes.float8_e4m3fn):
    (q, k, v, table, lengths), starts, *_ = paged_call()
    return q.astype(np.float32), k.astype(cache), v.astype(cache), table, lengths, starts


@pytest.mark.parametrize(
    ("framework", "graph"),
    [("tf", "trace"), ("tf", "compile"), ("paddle", "trace"), ("torch", "compile")],
)
def test_a_graph_takes_any_sequences_and_stays_inside_its_arrays(framework, graph):
    adapter, options = registry.framework(framework), {"window": (7, 0), "return_lse": True}

    def function(*arrays):
        return opspec.get("paged_attention")(*arrays[:5], query_starts=arrays[5], **options)

    if framework == "torch":
        function = torch.compile(function, fullgraph=True, backend="aot_eager")
    elif graph == "trace":
        function = adapter.trace(function, [[0], [0], [0], [0, 1], [0], [0]])
    else:
        function = adapter.compile(function)

    def run(*arrays):
        return [adapter.to_numpy(x) for x in function(*map(adapter.from_numpy, arrays))]

    q, k, v, table, lengths, starts = whole = narrow_call()
    calls = [whole, (q, k, v, table, lengths, np.array([0, 20, 20, 29, 30, 30, 34]))]
    if graph == "trace":
        calls.append((q[:2], k, v, table[:3, :5], lengths[:3], starts[:4]))
    for *arrays, own in calls:
        expected = paged(*arrays, query_starts=own, **options)
        for got, want in zip(run(*arrays, own), expected, strict=True):
            close(got, want, 1e-5)
    wild = np.array([-(2**31), 2**31 - 1, 5, -1, 900, 3, 2**40])
    assert run(q, k, v, table[:, ::-1].copy(), wild[:6], wild)[0].shape == (len(q), 4, 6)


def peak_bytes(function):
    tracemalloc.start()
    try:
        function()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def test_the_fallback_reads_only_the_pages_that_a_call_needs():
    cache = np.zeros((4096, 2, 2, 16, 64), np.float16)  # As vLLM's: heads first, k beside v.
    pools = [cache[:, part].swapaxes(1, 2) for part in (0, 1)]
    q, table = np.zeros((2, 4, 64), np.float16), np.arange(4096).reshape(2, -1)
    short, long = np.array([40, 9]), np.array([2**15, 9])
    assert peak_bytes(lambda: paged(q, *pools, table, short)) < cache.nbytes / 32
    assert peak_bytes(lambda: paged(q, *pools, table, long, window=(40, 0))) < cache.nbytes / 32


def test_a_prefill_does_not_gather_the_keys_for_each_query():
    pool, q = np.zeros((32, 16, 1, 128), np.float32), np.zeros((515, 1, 128), np.float32)
    table, starts = np.tile(np.arange(32), (4, 1)), np.array([0, 512, 513, 514, 515])
    used = peak_bytes(lambda: paged(q, pool, pool, table, np.full(4, 512), query_starts=starts))
    assert used < len(q) * pool.nbytes / 8


def skewed_call(op, dtype, prefill):
    """One sequence of 4,096 keys among 48 short ones, of which some have no query or no key."""
    lengths = np.insert(np.resize([16, 3, 0, 9], 48), [20, 40], [4096, prefill])
    counts = np.insert(np.resize([1, 0, 1, 2], 48), [20, 40], [1, prefill])
    table = np.random.default_rng(0).integers(256, size=(50, 256))
    q, pool = normal(counts.sum(), 2, 32).astype(dtype), normal(256, 16, 32).astype(dtype)
    if op == "paged_attention":
        arrays = {"q": q, "k_pages": pool[:, :, None], "v_pages": pool[::-1, :, None]}
    else:
        arrays = {"q_latent": q, "q_rotary": q[..., :4]}
        arrays |= {"latent_pages": pool, "rotary_pages": pool[..., :4]}
    starts = np.cumulative_sum(counts, include_initial=True).astype(np.int16)
    return arrays | {"page_table": table, "key_lengths": lengths, "query_starts": starts}


@pytest.mark.parametrize("prefill", [1, 200])
@pytest.mark.parametrize("op", ["paged_attention", "latent_attention"])
def test_a_long_sequence_does_not_pad_the_others(op, prefill):
    call = skewed_call(op, np.float32, prefill)
    one_gather = 4096 * 32 * 4
    assert peak_bytes(lambda: opspec.get(op)(**call, scale=0.2)) < 24 * one_gather


@pytest.mark.parametrize("framework", FRAMEWORKS)
@pytest.mark.parametrize(
    ("op", "dtype", "options"),
    [
        ("paged_attention", np.float32, {"return_lse": True}),
        ("paged_attention", np.float16, {"window": (2000, 1), "causal": False}),
        ("latent_attention", ml_dtypes.bfloat16, {"return_lse": True}),
    ],
)
def test_runs_of_sequences_give_what_the_whole_batch_does(framework, op, dtype, options):
    adapter, ragged = registry.framework(framework), skewed_call(op, dtype, 5)
    decoding = {name: x[:50] if name.startswith("q") else x for name, x in ragged.items()}
    del decoding["query_starts"]
    for call in (ragged, decoding):
        expected = Reference(registry.contract(op), NUMPY).forward(**call, scale=0.2, **options)
        own = {name: adapter.from_numpy(x.copy()) for name, x in call.items()}
        got = opspec.get(op)(**own, scale=0.2, **options)
        pairs = zip(got, expected, strict=True) if "return_lse" in options else [(got, expected)]
        for ours, theirs in pairs:
            ours = adapter.to_numpy(ours)
            assert ours.dtype == theirs.dtype
            close(ours.astype(float), theirs.astype(float), 1e-5 if ours.itemsize > 2 else 1e-2)


# Refusals


def changed(array, index, value):
    array = array.copy()
    array[index] = value
    return array


Q, K, V, TABLE, LENGTHS, STARTS = narrow_call()
SEQUENCES = {"page_table": TABLE, "key_lengths": LENGTHS, "query_starts": STARTS}
POOLS = {"latent_pages": K[:, :, 0], "rotary_pages": V[:, :, 0]}
GOOD = {
    "attention": dict.fromkeys("qkv", Q[None]),
    "merge_attention": {"outputs": Q, "lses": Q[..., 0]},
    "paged_attention": {"q": Q, "k_pages": K, "v_pages": V, **SEQUENCES},
    "latent_attention": {"q_latent": Q, "q_rotary": Q[..., :6], **POOLS, **SEQUENCES, "scale": 1},
}
OUT_OF_RANGE = [
    ({"page_table": changed(TABLE, (3, 10), len(K))}, "page_table[3, 10] must be from 0 to 22"),
    ({"page_table": changed(TABLE, (0, 0), -1)}, "page_table[0, 0] ~ got -1. Fill"),
    ({"key_lengths": changed(LENGTHS, 0, 17)}, "page_table[0, 4] ~ key_lengths[0] from 17"),
    ({"key_lengths": changed(LENGTHS, 2, 53)}, "from 0 to 52 ~ got 53 for sequence 2"),
    ({"key_lengths": changed(LENGTHS, 2, -1)}, "key_lengths must be ~ got -1"),
    ({"query_starts": changed(STARTS, 0, 1)}, "query_starts must go from 0 to 34"),
    ({"query_starts": changed(STARTS, 3, 1)}, "never fall; got [0, 1, 2, 1,"),
    ({"query_starts": changed(STARTS, -1, 35)}, "query_starts must go from 0 to 34"),
]
REFUSALS = {
    "attention": [
        ({"sinks": Q[0, 0]}, "sinks must have shape (34,), one score for each query head"),
        ({"sinks": np.zeros(34, int)}, "sinks must have dtype float32, got int64"),
    ],
    "merge_attention": [
        ({"lses": Q[..., 0].T}, "lses must have shape (34, 4) ~ got (4, 34)"),
        ({"outputs": Q[0, 0]}, "outputs must have the axes (parts, ..., depth)"),
        ({"lses": Q[..., 0].astype(np.float16)}, "lses must have dtype float32"),
    ],
    "paged_attention": [
        ({"query_starts": None}, "34 queries for the 6 rows of page_table. Pass query_starts"),
        ({"query_starts": STARTS[1:]}, "query_starts must have shape (7,)"),
        ({"key_lengths": LENGTHS[1:]}, "key_lengths must have shape (6,)"),
        ({"page_table": TABLE.ravel()}, "page_table must have the axes (batch, most_pages)"),
        ({"k_pages": K.view(np.uint8)}, "k_pages must have dtype ~ got uint8 ~ view them"),
        ({"k_pages": K[:0], "v_pages": V[:0]}, "k_pages has no slot"),
        ({"k_pages": V}, "k_pages must have shape (23, 4, 2, 8), with the depth of q"),
        ({"v_pages": V[1:]}, "v_pages must have shape (23, 4, 2, 6)"),
        ({"q": Q[:, :3]}, "must divide the 3 heads of q, got 2"),
        ({"causal": "bottom_right"}, "causal must be True or False"),
        ({"window": (-1, 0)}, "window.0 must be from 0 ~ For no limit, pass window=None"),
        ({"k_scale": np.array(np.nan, np.float32)}, "k_scale must be positive ~ got nan"),
        ({"v_scale": np.array(0, np.float32)}, "v_scale must be positive ~ got 0.0"),
        ({"k_scale": 0.0}, "k_scale must be a number from"),
        ({"v_scale": np.ones(2, np.float32)}, "v_scale must have shape ()"),
        *OUT_OF_RANGE,
    ],
    "latent_attention": [
        ({"scale": None}, "scale must be a Python float or int, got None"),
        ({"q_rotary": Q[1:, :, :6]}, "q_rotary must have shape (34, 4, 6)"),
        ({"latent_pages": V[:, :, 0]}, "latent_pages must have shape (23, 4, 8)"),
        ({"rotary_pages": K[:, :, 0]}, "rotary_pages must have shape (23, 4, 6)"),
        *OUT_OF_RANGE,
    ],
}


@pytest.mark.parametrize(
    ("op", "change", "message"), [(op, *row) for op, rows in REFUSALS.items() for row in rows]
)
def test_a_refusal_says_what_is_wrong(op, change, message):
    operator = opspec.get(op, backend="reference")
    operator(**GOOD[op])  # So that a wrong value meets a cached call.
    pattern = ".*".join(map(re.escape, message.split(" ~ ")))
    with pytest.raises((TypeError, ValueError), match=f"^{op}: .*{pattern}"):
        operator(**GOOD[op] | change)


@pytest.mark.parametrize("framework", FRAMEWORKS[1:])
def test_an_eager_call_raises_for_a_page_out_of_range(framework):
    given = GOOD["paged_attention"] | OUT_OF_RANGE[0][0]
    from_numpy = registry.framework(framework).from_numpy
    with pytest.raises(ValueError, match=re.escape("page_table[3, 10]")):
        opspec.get("paged_attention")(**{name: from_numpy(x) for name, x in given.items()})
