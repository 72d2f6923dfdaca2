"""The references against the node cases of the installed `onnx` package.

Each function below is an ONNX operator, with its inputs and attributes, made of opspec's. So a
case with an input or attribute that is new to them fails. It is never passed over.
"""

import warnings
from collections import Counter

import ml_dtypes
import numpy as np
import pytest
from onnx import TensorProto, helper, numpy_helper
from onnx.backend.test.loader import load_model_tests

import opspec


def reference(op):
    return opspec.get(op, backend="reference")


def split_heads(x, heads):
    return x if x.ndim == 4 else x.reshape(*x.shape[:2], heads, -1).swapaxes(1, 2)


def join_heads(y, like):
    return y if like.ndim == 4 else y.swapaxes(1, 2).reshape(*like.shape[:2], -1)


def attention(
    query, key, value, mask=None, past_key=None, past_value=None, key_lengths=None, *,
    q_num_heads=None, kv_num_heads=None, is_causal=0, scale=None, softcap=None,
    left_window_size=-1, right_window_size=-1, qk_matmul_output_mode=0, softmax_precision=None,
):  # fmt: skip
    q = split_heads(query, q_num_heads)
    k, v = split_heads(key, kv_num_heads), split_heads(value, kv_num_heads)
    causal = is_causal and ("top_left" if key_lengths is None else "bottom_right")
    window = [2**62 if side < 0 else side for side in (left_window_size, right_window_size)]
    if past_key is not None:
        k, v = np.concat([past_key, k], axis=2), np.concat([past_value, v], axis=2)
    present, keys = (k, v), k.shape[2]
    if past_key is not None and is_causal:
        # ONNX puts the queries straight after the past keys, even beyond the last new one.
        end = past_key.shape[2] + q.shape[2]
        causal, key_lengths = "bottom_right", np.full(len(q), end)
        k, v = (np.pad(x, [(0, 0), (0, 0), (0, max(end - keys, 0)), (0, 0)]) for x in present)
        mask = np.ones(keys, bool) if mask is None else mask
    if mask is not None:
        missing = (*mask.shape[:-1], k.shape[2] - mask.shape[-1])
        hidden = np.full(missing, False if mask.dtype == bool else -np.inf, mask.dtype)
        mask = np.concat([mask, hidden], axis=-1)

    def attend(values):
        return reference("attention")(
            q, k, values, mask=mask, causal=causal or False, scale=scale, softcap=softcap,
            window=window, key_lengths=key_lengths,
        )  # fmt: skip

    identity = np.broadcast_to(np.eye(k.shape[2], keys, dtype=k.dtype), (*k.shape[:3], keys))
    scores = attend(identity) if qk_matmul_output_mode == 3 else "scores before the softmax"
    return join_heads(attend(v), query), *present, scores


def softmax(x, *, axis=-1):
    return [reference("softmax")(x, axis=axis)]


def normalise(op, x, vectors, axis, eps):
    rows = x.reshape(*x.shape[:axis], -1)
    return reference(op)(rows, *map(np.ravel, vectors), eps=eps).reshape(x.shape)


def layer_normalization(x, weight, bias, *, axis=-1, epsilon=1e-5):
    return normalise("layer_norm", x, [weight, bias], axis, epsilon), *["row statistics"] * 2


def rms_normalization(x, weight, *, axis=-1, epsilon=1e-5):
    return [normalise("rms_norm", x, [weight], axis, epsilon)]


def rotary_embedding(
    x, cos, sin, positions=None, *, interleaved=0, num_heads=None, rotary_embedding_dim=None
):
    assert rotary_embedding_dim in (None, 2 * cos.shape[-1])
    tables = (cos, sin) if positions is None else (cos[positions], sin[positions])
    y = reference("rotary")(split_heads(x, num_heads), *tables, interleaved=bool(interleaved))
    return [join_heads(y, x)]


def softmax_cross_entropy_loss(scores, labels, weights=None, *, reduction, ignore_index=-100):
    logits, reduction = np.moveaxis(scores, 1, -1), reduction.decode()

    def loss(labels, reduction="none", **options):
        return reference("cross_entropy")(logits, labels, reduction=reduction, **options)

    log_p = np.stack([-loss(np.full_like(labels, c)) for c in range(scores.shape[1])], axis=1)
    if weights is None:
        return loss(labels, reduction, ignore_index=ignore_index), log_p
    weights = np.where(labels == ignore_index, 0, weights.take(labels, mode="clip"))
    losses = loss(labels, ignore_index=ignore_index) * weights
    reduced = {"none": losses, "sum": losses.sum(), "mean": losses.sum() / weights.sum()}
    return reduced[reduction], log_p


def gelu(x, *, approximate=b"none"):
    return [reference("gelu")(x, approximate=approximate == b"tanh")]


def swiglu(gate, up, *, alpha=1.0):
    y = reference("glu")(gate, up, alpha=alpha)
    np.testing.assert_allclose(reference("swiglu")(gate * alpha, up) / alpha, y, rtol=1e-6)
    return [y]


def geglu(gate, up, *, approximate=b"none"):
    activation = {b"none": "gelu", b"tanh": "gelu_tanh"}[approximate]
    return [reference("glu")(gate, up, activation=activation)]


def grouped_mat_mul(x, weight, indices, bias=None, *, transB=0):
    """ONNX names each token's groups. opspec takes the rows sorted by group."""
    order = np.argsort(indices, axis=None)
    rows = x.repeat(indices.shape[1], axis=0)[order]
    sizes = np.bincount(indices.ravel(), minlength=len(weight))
    y = reference("grouped_linear")(rows, weight.mT if transB else weight, sizes, bias)
    return [y[np.argsort(order)].reshape(*indices.shape, y.shape[1])]


def quantize_linear(x, scale, zero_point=None, **attributes):
    formats = {"float8_e4m3fn": "e4m3", "float8_e5m2": "e5m2"}
    if zero_point is None or zero_point.dtype.name not in formats:
        return ["a format other than fp8"]
    assert not attributes
    assert zero_point == 0
    return reference("quantize_fp8")(x, 1 / scale, format=formats[zero_point.dtype.name])[:1]


def in_pairs(codes):
    return codes[::2] | codes[1::2] << 4


def dequantize_floats(x, scale, format):
    """As one column of one MX block, whose own scale is 1."""
    codes, one = np.pad(x, (0, 32 - len(x)))[:, None], np.uint8([[127]])
    return reference("block_scaled_linear")(
        np.eye(len(x), 32, dtype=scale.dtype), None,
        in_pairs(codes.view("u1")) if format == "mxfp4" else codes, one,
        x_format=None, weight_format=format, tensor_scale=float(scale), dtype=scale.dtype.name,
    )[:, 0]  # fmt: skip


def dequantize_linear(x, scale, zero_point=None, *, axis=1, block_size=0):
    """A product with the identity. Signed codes and their zeros are moved up alike."""
    floats = {"float8_e4m3fn": "mxfp8_e4m3", "float8_e5m2": "mxfp8_e5m2", "float4_e2m1fn": "mxfp4"}
    if x.dtype.name in floats:
        assert zero_point is None or zero_point == 0
        return [dequantize_floats(x, scale, floats[x.dtype.name])]
    if (info := ml_dtypes.iinfo(x.dtype)).bits not in (4, 8):
        return ["integers of 2 or 16 bits"]
    x = np.moveaxis(x, axis := axis if scale.ndim else 0, 0)
    size = block_size or (1 if scale.ndim else 2 * len(x))

    def rows(a):
        a = np.moveaxis(a, axis, 0) if a.ndim > 1 else a
        return np.broadcast_to(a.reshape(-1, 1) if a.ndim < 2 else a.reshape(len(a), -1), shape)

    shape = -(-len(x) // size), x[0].size
    codes, zeros = ((a.astype(int) - info.min).astype("u1") for a in (x, zero_point))
    codes = codes.reshape(len(x), -1)
    codes = in_pairs(np.pad(codes, [(0, len(x) % 2), (0, 0)])) if info.bits == 4 else codes
    identity = np.eye(len(x), len(codes) * 8 // info.bits, dtype=scale.dtype)
    options = {"bits": info.bits, "group_size": size}
    y = reference("quantized_linear")(identity, codes, rows(scale), rows(zeros), **options)
    return [np.moveaxis(y.reshape(x.shape), 0, axis)]


# An operator's glue, how many cases onnx 1.24 has of it, and the outputs that no contract has.
OPERATORS = {
    "Attention": (attention, 93, {"scores before the softmax": 12}),
    "DequantizeLinear": (dequantize_linear, 14, {"integers of 2 or 16 bits": 4}),
    "GeGLU": (geglu, 6, {}),
    "Gelu": (gelu, 4, {}),
    "GroupedMatMul": (grouped_mat_mul, 18, {}),
    "LayerNormalization": (layer_normalization, 19, {"row statistics": 38}),
    "QuantizeLinear": (quantize_linear, 13, {"a format other than fp8": 11}),
    "RMSNormalization": (rms_normalization, 19, {}),
    "RotaryEmbedding": (rotary_embedding, 8, {}),
    "Softmax": (softmax, 7, {}),
    "SoftmaxCrossEntropyLoss": (softmax_cross_entropy_loss, 46, {}),
    "SwiGLU": (swiglu, 3, {}),
}

# These want three digits of a loss below one rounding of 1, which the contract does not promise.
TINY_LOSSES = {
    f"test_sce_small_loss_{dtype}_{reduction}"
    for dtype in ("float32", "float64")
    for reduction in ("none", "sum", "mean")
}


@pytest.fixture(scope="module")
def node_cases():
    with warnings.catch_warnings(action="ignore"):  # Building the cases overflows on purpose.
        cases = load_model_tests(kind="node")
    # An expanded case has the data of another, with the operator spelled out in smaller ones.
    return [case for case in cases if "_expanded" not in case.name]


def by_position(names, values):
    arrays = (numpy_helper.to_array(v) if isinstance(v, TensorProto) else v for v in values)
    return [next(arrays) if name else None for name in names]


def outputs(glue, case):
    """Each of the case's outputs, as computed and as expected."""
    (node,), ((inputs, expected),) = case.model.graph.node, case.data_sets
    attributes = {a.name: helper.get_attribute_value(a) for a in node.attribute}
    results = glue(*by_position(node.input, inputs), **attributes)
    pairs = enumerate(by_position(node.output, expected))
    return [(results[index], want) for index, want in pairs if want is not None]


def assert_close(got, want, case):
    """As ONNX's own runner compares, but for `TINY_LOSSES`."""
    assert (got.shape, got.dtype) == (want.shape, want.dtype), case.name
    rtol = 2**-6 if want.dtype.name == "bfloat16" else case.rtol
    atol = 2 * np.finfo(want.dtype).eps if case.name in TINY_LOSSES else case.atol
    got, want = got.astype(np.float64), want.astype(np.float64)
    np.testing.assert_allclose(got, want, rtol=rtol, atol=atol, err_msg=case.name)


@pytest.mark.parametrize("operator", OPERATORS)
def test_reference_passes_onnx_cases(node_cases, operator):
    glue, count, expected_left_out = OPERATORS[operator]
    cases = [case for case in node_cases if case.model.graph.node[0].op_type == operator]
    left_out = Counter()
    for case in cases:
        for got, want in outputs(glue, case):
            if isinstance(got, str):
                left_out[got] += 1
            else:
                assert_close(got, want, case)
    assert len(cases) >= count
    assert left_out == expected_left_out
