"""onnxruntime's CPU operators, each as a model of one node."""

from typing import Any

import numpy as np
import onnxruntime
from onnx import helper, numpy_helper

from opspec_conformance import declare

Array = Any
CONTRIB = "com.microsoft"
DTYPES = ["float32", "float16"]  # The CPU provider has no bfloat16.

onnxruntime.set_default_logger_severity(4)  # It logs each error that it also raises.


def run(op: str, *arrays: Array, domain: str = "", outputs: int = 1, **attributes: Any) -> Array:
    """The node's first output."""
    return run_all(op, *arrays, domain=domain, outputs=outputs, **attributes)[0]


def run_all(
    op: str, *arrays: Array, domain: str, outputs: int, stored: bool = False, **attributes: Any
) -> list[Array]:
    """An array or attribute that is `None` is left out.

    If `stored`, all arrays but the first are in the model, as weights are, and may be prepacked.
    """
    given = {f"x{n}": np.array(x, order="C") for n, x in enumerate(arrays) if x is not None}
    last = max(n for n, x in enumerate(arrays) if x is not None)
    names = [f"x{n}" if f"x{n}" in given else "" for n in range(last + 1)]
    feed = {"x0": given["x0"]} if stored else given
    results = [f"y{n}" for n in range(outputs)]
    # ONNX types its attributes, and each of these may come as an int.
    for name in {"epsilon", "scale", "softcap"} & attributes.keys():
        attributes[name] = None if attributes[name] is None else float(attributes[name])
    graph = helper.make_graph(
        [helper.make_node(op, names, results, domain=domain, **attributes)],
        op,
        [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
            for name, x in feed.items()
        ],
        [helper.make_empty_tensor_value_info(name) for name in results],
        [numpy_helper.from_array(x, name) for name, x in given.items() if name not in feed],
    )
    opsets = [helper.make_opsetid("", 23), helper.make_opsetid(CONTRIB, 1)]
    model = helper.make_model(graph, ir_version=11, opset_imports=opsets).SerializeToString()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"])
    return session.run(None, feed)


@declare(op="softmax", dtypes=DTYPES)
def softmax(x: Array, axis: int = -1) -> Array:
    return run("Softmax", x, axis=axis)


@declare(op="gelu", dtypes=DTYPES)
def gelu(x: Array, approximate: bool = False) -> Array:
    return run("Gelu", x, approximate="tanh" if approximate else "none")


@declare(op="layer_norm", dtypes=DTYPES, leaves_open=["mixed-dtypes"])
def layer_normalization(x: Array, weight: Array, bias: Array = None, eps: float = 1e-5) -> Array:
    return run("LayerNormalization", x, weight, bias, epsilon=eps)


@declare(op="rms_norm", dtypes=DTYPES, leaves_open=["mixed-dtypes"])
def rms_normalization(x: Array, weight: Array, eps: float = 1e-6) -> Array:
    return run("RMSNormalization", x, weight, epsilon=eps)


@declare(op="layer_norm", dtypes=DTYPES, sizes={"rank": [2, 3]}, leaves_open=["mixed-dtypes"])
def skip_layer_normalization(x: Array, weight: Array, bias: Any = None, eps: float = 1e-5) -> Array:
    skip = np.zeros_like(x)
    return run("SkipLayerNormalization", x, skip, weight, bias, domain=CONTRIB, epsilon=eps)


@declare(op="rotary", dtypes=DTYPES, leaves_open=["empty", "mixed-dtypes"])
def rotary_embedding(x: Array, cos: Array, sin: Array, interleaved: bool = False) -> Array:
    tables = [np.broadcast_to(table, (len(x), *table.shape[-2:])) for table in (cos, sin)]
    options: Any = {"interleaved": int(interleaved), "rotary_embedding_dim": 2 * cos.shape[-1]}
    return run("RotaryEmbedding", x, *tables, **options)


@declare(
    op="attention",
    dtypes=DTYPES,
    # ONNX defines it by the root of `scale`, and by a `softcap` in the data's dtype.
    fixed={"causal": [False, True, "top_left"], "scale": [None, 0.3], "softcap": [None, 1.5, 30]},
    precision="relaxed",
    leaves_open=["empty", "mixed-dtypes"],
)
def attention(
    q: Array, k: Array, v: Array, mask: Array = None, causal: Any = False, scale: Any = None,
    softcap: Any = None,
) -> Array:  # fmt: skip
    options = {"is_causal": int(bool(causal)), "scale": scale, "softcap": softcap}
    return run("Attention", q, k, v, mask, **options)


@declare(
    op="attention",
    dtypes=DTYPES,
    fixed={"causal": True, "scale": [None, 0.3, -0.2]},  # It reads 0 as the default.
    sizes={"length": [19, 1, 64, 129], "depth": [16, 8, 40, 128], "value_depth": ["same"]},
)
def group_query_attention(q: Any, k: Any, v: Any, scale: Any = None, softcap: Any = None) -> Array:
    batch, heads, length, depth = q.shape
    packed = [x.swapaxes(1, 2).reshape(batch, length, x.shape[1] * depth) for x in (q, k, v)]
    inputs = *packed, None, None, np.full(batch, length - 1, np.int32), np.int32(length)
    options = {"num_heads": heads, "kv_num_heads": k.shape[1], "scale": scale, "softcap": softcap}
    y = run("GroupQueryAttention", *inputs, domain=CONTRIB, outputs=3, **options)
    return y.reshape(batch, length, heads, depth).swapaxes(1, 2)


KERNELS = [
    softmax,
    gelu,
    layer_normalization,
    rms_normalization,
    skip_layer_normalization,
    rotary_embedding,
    attention,
    group_query_attention,
]
