"""`add_rms_norm` against onnxruntime's SkipSimplifiedLayerNormalization. It needs onnxruntime."""

from typing import Any

import numpy as np
import onnxruntime
from onnx import helper

import opspec
from opspec_conformance import check

Array = Any
DOMAIN = "com.microsoft"


def skip_norm(x: Array, residual: Array, weight: Array = None, eps: float = 1e-6) -> Array:
    width = x.shape[-1]
    feed = {
        "x": np.ascontiguousarray(x).reshape(-1, width),
        "residual": np.ascontiguousarray(residual).reshape(-1, width),
        "weight": np.ones(width, x.dtype) if weight is None else np.ascontiguousarray(weight),
    }
    node = helper.make_node(
        "SkipSimplifiedLayerNormalization",
        list(feed),
        ["y", "", "", "total"],
        domain=DOMAIN,
        epsilon=float(eps),
    )
    kind = helper.np_dtype_to_tensor_dtype(x.dtype)
    inputs = [helper.make_tensor_value_info(name, kind, a.shape) for name, a in feed.items()]
    outputs = [helper.make_empty_tensor_value_info(name) for name in ("y", "total")]
    graph = helper.make_graph([node], "skip", inputs, outputs)
    model = helper.make_model(graph, ir_version=11, opset_imports=[helper.make_opsetid(DOMAIN, 1)])
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    return tuple(result.reshape(x.shape) for result in session.run(None, feed))


def main() -> None:
    rng = np.random.default_rng(0)
    arrays: list[Array] = [
        rng.standard_normal(shape, np.float32) for shape in [(64, 4096)] * 2 + [(4096,)]
    ]
    ours = opspec.get("add_rms_norm", backend="reference")(*arrays)
    for name, got, expected in zip(("y", "total"), ours, skip_norm(*arrays), strict=True):
        print(
            f"{name}: within {abs(got - expected).max() / abs(expected).max():.1e} of the largest"
        )
    dtypes = ["float32", "float16"]
    print(check("add_rms_norm", skip_norm, dtypes=dtypes, leaves_open=["mixed-dtypes"]))


if __name__ == "__main__":
    main()
