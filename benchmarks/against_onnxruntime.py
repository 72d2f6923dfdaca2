"""Forward attention on NumPy arrays, against onnxruntime's `Attention`.

pip install onnxruntime && python benchmarks/against_onnxruntime.py
"""

import statistics
from functools import partial
from typing import Any

import numpy as np
import onnxruntime
from onnx import TensorProto, helper

import opspec
from opspec_conformance._bench.rounds import ratio, time_rounds
from opspec_conformance._runner.processes import cores

SHAPES = [(4, 12, 512, 64), (1, 8, 2048, 128)]
ROUNDS = 9


def session(causal: bool) -> Any:
    *inputs, output = (
        helper.make_tensor_value_info(n, TensorProto.FLOAT, [None] * 4) for n in "qkvy"
    )
    node = helper.make_node("Attention", list("qkv"), ["y"], is_causal=int(causal))
    graph = helper.make_graph([node], "attention", inputs, [output])
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 23)], ir_version=11)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = cores()
    # Its threads spin within a run, as by default, but not through opspec's turn.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    return onnxruntime.InferenceSession(model.SerializeToString(), options)


def main() -> None:
    print(f"onnxruntime {onnxruntime.__version__}\n")
    print(
        "| Shape | Causal | opspec, ms | onnxruntime, ms | Ratio | Quartiles |\n" + "|---" * 6 + "|"
    )
    for shape in SHAPES:
        qkv = np.random.default_rng(0).standard_normal((3, *shape), np.float32)
        for causal in (False, True):
            ours = partial(opspec.get("attention"), *qkv, causal=causal)
            theirs = partial(session(causal).run, None, dict(zip("qkv", qkv, strict=True)))
            np.testing.assert_allclose(ours(), theirs()[0], rtol=0, atol=1e-4)
            times = time_rounds({"ours": ours, "theirs": theirs}, ROUNDS)
            medians = " | ".join(f"{statistics.median(series):.1f}" for series in times.values())
            print(f"| {shape} | {causal} | {medians} | {ratio(*times.values())} |")


if __name__ == "__main__":
    main()
