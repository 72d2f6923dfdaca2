"""The workloads whose best peer is not PyTorch's own operator, and those that memory should limit.

    python benchmarks/against_libraries.py [WORK ...] [--size NAME=N ...] [--dtype NAME]

Each takes turns with its peers, and with a sum of as many bytes, which gives the read bandwidth.
"""

import argparse
import inspect
import os
import statistics
from collections.abc import Callable
from functools import partial
from typing import Any

os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")  # Read as PyTorch loads.

import onnxruntime
import torch
from onnx import TensorProto, helper, numpy_helper
from torch import Tensor
from torch.nn import functional
from transformers.models.mamba2 import modeling_mamba2
from transformers.models.qwen3_next import modeling_qwen3_next

import opspec
from opspec._dispatch import registry
from opspec_conformance._bench.implementations import Problem, inputs_of
from opspec_conformance._bench.rounds import ratio, time_rounds
from opspec_conformance._bench.workloads import WORKLOADS
from opspec_conformance._runner.processes import cores

ROUNDS = 11
_Peers = dict[str, Callable[[], Tensor]]


def linear(x: Tensor, weight: Tensor, **_: Any) -> _Peers:
    return {"linear": partial(functional.linear, x, weight.T)}


def quantized_linear(x: Tensor, codes: Tensor, scales: Tensor, group_size: int, **_: Any) -> _Peers:
    (groups, columns), inner = scales.shape, x.shape[1]
    stored = {"codes": codes.T.reshape(columns, groups, -1), "scales": scales.T}
    tensors = [numpy_helper.from_array(each.numpy(), name) for name, each in stored.items()]
    x_, y_ = ([helper.make_tensor_value_info(name, TensorProto.FLOAT, None)] for name in "xy")
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = cores()
    options.add_session_config_entry("session.force_spinning_stop", "1")

    def peer(accuracy_level: int) -> Callable[[], Tensor]:
        sizes: dict[str, Any] = {
            "K": inner,
            "N": columns,
            "block_size": group_size,
            "accuracy_level": accuracy_level,
        }
        node = helper.make_node(
            "MatMulNBits", ["x", *stored], ["y"], domain="com.microsoft", **sizes
        )
        opsets = [helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)]
        graph = helper.make_graph([node], "product", x_, y_, tensors)
        model = helper.make_model(graph, opset_imports=opsets, ir_version=10)
        session = onnxruntime.InferenceSession(model.SerializeToString(), options)
        return lambda: torch.from_numpy(session.run(None, {"x": x.numpy()})[0])

    return {"onnxruntime": peer(0), "onnxruntime, with x rounded to int8": peer(4)}


def grouped_linear(x: Tensor, weight: Tensor, group_sizes: Tensor, **_: Any) -> _Peers:
    ends = group_sizes.cumsum(0).int()
    return {"grouped_mm": partial(functional.grouped_mm, x, weight, offs=ends)}


def paged_attention(
    q: Tensor, k_pages: Tensor, v_pages: Tensor, page_table: Tensor, key_lengths: Tensor, **_: Any
) -> _Peers:
    def attend(query: Tensor, pages: Tensor, length: int) -> Tensor:
        used = pages[: -(-length // k_pages.shape[1])]
        k, v = (
            pool[used].flatten(0, 1)[None, :length].transpose(1, 2) for pool in (k_pages, v_pages)
        )
        # A group's heads as one head's queries, which is quicker than `enable_gqa`.
        grouped = query.view(1, k.shape[1], -1, k.shape[3])
        return functional.scaled_dot_product_attention(grouped, k, v).view_as(query)

    lengths = key_lengths.tolist()
    return {"gather, then SDPA": lambda: torch.stack([*map(attend, q, page_table, lengths)])}


def _own_code(slot: Any) -> Callable[..., Any]:
    """transformers' function, from inside the wrapper that could swap in a kernel."""
    return inspect.unwrap(getattr(slot, "forward", slot))


def gated_delta_rule(
    q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, beta: Tensor, **_: Any
) -> _Peers:
    rule = _own_code(modeling_qwen3_next.torch_chunk_gated_delta_rule)
    return {"transformers": lambda: rule(q, k, v, log_decay, beta, use_qk_l2norm_in_kernel=True)[0]}


def selective_scan(
    x: Tensor, dt: Tensor, a: Tensor, b: Tensor, c: Tensor, d: Tensor, **_: Any
) -> _Peers:
    scan = partial(
        _own_code(modeling_mamba2.mamba2_chunk_scan), x, dt, a, b, c, D=d, dt_softplus=True
    )
    return {f"transformers, chunks of {n}": partial(scan, chunk_size=n) for n in (64, 256)}


def causal_conv1d(x: Tensor, weight: Tensor, bias: Tensor, **_: Any) -> _Peers:
    convolve = _own_code(modeling_mamba2.causal_conv1d_fn)
    return {"transformers": lambda: convolve(x.mT, weight.T, bias, activation="silu").mT}


PEERS: dict[str, Callable[..., _Peers]] = {
    peers.__name__: peers
    for peers in (
        *(linear, quantized_linear, grouped_linear, paged_attention),
        *(gated_delta_rule, selective_scan, causal_conv1d),
    )
}


def bytes_read(arguments: dict[str, Any]) -> int:
    sizes = {name: x.nbytes for name, x in arguments.items() if isinstance(x, Tensor)}
    if "group_sizes" in arguments:  # An empty group's weight is not read.
        sizes["weight"] = int(sizes["weight"] * (arguments["group_sizes"] > 0).float().mean())
    return sum(sizes.values())


def compare(work: str, sizes: dict[str, int], dtype: str, gradients: bool) -> None:
    workload = WORKLOADS[work].resized(sizes)
    inputs = inputs_of(workload, dtype, gradients)
    arguments = Problem(inputs, registry.framework("torch"), "cpu").arguments
    leaves = [arguments[name].requires_grad_() for name in inputs.needs]

    def ours() -> Tensor:
        result = opspec.get(workload.op)(**arguments)
        return result[0] if isinstance(result, tuple) else result

    peers, y = PEERS[workload.op](**arguments), ours().detach()
    for name, peer in peers.items():
        assert (peer().detach() - y).norm() < 0.02 * y.norm(), name

    def step(forward: Callable[[], Tensor]) -> Callable[[], object]:
        return (lambda: torch.autograd.grad(forward(), leaves, y)) if gradients else forward

    steps = {name: step(forward) for name, forward in {"ours": ours, **peers}.items()}
    size = bytes_read(arguments)
    steps["read"] = torch.ones(size // 4).sum
    times = {name: series[1:] for name, series in time_rounds(steps, ROUNDS + 1).items()}
    own, share = statistics.median(times["ours"]), ratio(times["ours"], times["read"]).median
    for name in peers:
        cells = f"{own:.3g} | {name} | {statistics.median(times[name]):.3g}"
        reading = f"{size / own / 1e6:.1f} | {share:.0%}"
        passes = "both" if gradients else "forward"
        print(f"| {work} | {passes} | {cells} | {ratio(times['ours'], times[name])} | {reading} |")


def main() -> None:
    works = [name for name, workload in WORKLOADS.items() if workload.op in PEERS]
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("works", nargs="*", default=works)
    parser.add_argument("--size", action="append", default=[], metavar="NAME=N")
    parser.add_argument("--dtype", default="float32")
    given = parser.parse_args()
    sizes = {name: int(size) for name, size in (text.split("=") for text in given.size)}
    print("| Work | Passes | opspec, ms | Peer | ms | Ratio | Quartiles | GB/s | Of a sum's |")
    for work in given.works:
        for gradients in dict.fromkeys([False, WORKLOADS[work].gradients]):
            compare(work, sizes, given.dtype, gradients)


if __name__ == "__main__":
    main()
