"""PyTorch's features against every operator, on both sides of its crossover.

Run as a program, this is one of the two ranks of the sharded tests.
"""

import contextlib
import copy
import itertools
import os
import pickle
import runpy
import subprocess
import sys
import warnings
from pathlib import Path

import pytest
import torch
from torch import distributed
from torch.utils._pytree import tree_leaves, tree_map_only

import opspec
from opspec._dispatch import registry

WIDTH = 512
ROWS = {"small": 4, "large": 8192}
# For each operator, the arguments and options of a call whose first array has n rows or tokens.
CALLS = {
    op: call
    for path in sorted(Path(__file__).parent.glob("calls/*.py"))
    for op, call in runpy.run_path(str(path))["CALLS"].items()
}
DIFFERENTIABLE = [op for op in CALLS if registry.contract(op).gradient]
# One's gradient is quantised. The other has its own backward pass, which decodes the weight again.
ONLY_REVERSE_MODE = ("fp8_linear", "quantized_linear")
HAS_SIMD = {b.kernel.op for b in registry.kernels("torch") if b.kernel.name == "simd"}
HAS_CROSSOVER = {
    "attention",
    "dropout",
    "layer_norm",
    "mha",
    "quantize_fp8",
    "softmax",
    "swiglu",
    "unscale_gradients",
}
each_size = pytest.mark.parametrize(
    "size", ["small", pytest.param("large", marks=pytest.mark.extended)]
)


@pytest.fixture(autouse=True)
def _one_thread():
    """The crossovers rise with the number of threads."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    torch.compiler.reset()
    yield
    torch.set_num_threads(threads)


def call_of(op, size):
    torch.manual_seed(0)
    args, options = CALLS[op](ROWS[size])
    if op in DIFFERENTIABLE:
        args[0].requires_grad_()
    return args, options


def mixed(y):
    """A scalar whose gradient does not cancel, as that of a softmax's sum would."""
    return y.float().square().sum()


def outcome(function, args, options):
    """The results, the first argument's gradient, and the arguments as the call leaves them."""
    args = copy.deepcopy(args)
    results = [y for y in tree_leaves(function(*args, **options)) if y is not None]
    if results and results[0].requires_grad:
        results += torch.autograd.grad(mixed(results[0]), args[0])
    return results + [x for x in tree_leaves(args) if isinstance(x, torch.Tensor)]


def assert_agree(got, expected):
    for mine, theirs in zip(got, expected, strict=True):
        assert mine.dtype == theirs.dtype
        tolerance = (1e-2 if mine.itemsize < 4 else 1e-4) * theirs.float().abs().max().item()
        torch.testing.assert_close(mine.float(), theirs.float(), rtol=0, atol=tolerance)


def test_the_table_has_every_operator_on_both_sides_of_its_crossover():
    assert set(CALLS) == set(registry.contracts())
    for op in HAS_SIMD - {"linear"}:  # In float32 with gradients, that stays native at any size.
        calls = (call_of(op, size) for size in ROWS)
        small, large = (opspec.explain(op, *args, **options).chosen for args, options in calls)
        assert large == "torch/simd", op
        assert (small != large) == (op in HAS_CROSSOVER), op


class Tagged(torch.Tensor):
    pass


def pickled(operator):
    return pickle.loads(pickle.dumps(operator))


def on_a_subclass(operator):
    def run(*args, **options):
        tagged = tree_map_only(torch.Tensor, lambda x: x.as_subclass(Tagged), args)
        assert opspec.explain(operator.__name__, *tagged, **options).chosen != "torch/simd"
        results = operator(*tagged, **options)
        return tree_map_only(torch.Tensor, lambda y: y.as_subclass(torch.Tensor), results)

    return run


def leaving_storage_resizable(operator):
    def run(*args, **options):
        results = operator(*args, **options)
        tensors = [x for x in tree_leaves(args) if isinstance(x, torch.Tensor)]
        assert all(x.untyped_storage().resizable() for x in tensors)
        return results

    return run


def compiled(operator):
    return torch.compile(operator, fullgraph=True, backend="aot_eager", dynamic=False)


@each_size
@pytest.mark.parametrize(
    "feature",
    [
        *(pickled, on_a_subclass, leaving_storage_resizable),
        pytest.param(compiled, marks=pytest.mark.extended),
    ],
)
@pytest.mark.parametrize("op", CALLS)
def test_a_feature_changes_no_result(op, feature, size):
    operator, call = opspec.get(op), call_of(op, size)
    assert_agree(outcome(feature(operator), *call), outcome(operator, *call))


def test_packed_queries_compile_without_a_warning():
    (args, _), paged = call_of("paged_attention", "small"), opspec.get("paged_attention")
    options = {"query_starts": torch.tensor([0, 0, 1, 3, 4])}
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        got = torch.compile(paged, fullgraph=True, backend="eager")(*args, **options)
    assert_agree([got], [paged(*args, **options)])


@pytest.mark.extended
@pytest.mark.parametrize("op", sorted(CALLS.keys() - {"update_loss_scale"}))
def test_one_exported_graph_takes_both_sizes(op):
    (small, options), (large, _) = (call_of(op, size) for size in ROWS)

    class Model(torch.nn.Module):
        def forward(self, *args):
            return opspec.get(op)(*args, **options)

    def open_axes(x, y):
        is_tensor = isinstance(x, torch.Tensor)
        differ = is_tensor and [a for a in range(x.ndim) if x.shape[a] != y.shape[a]]
        return dict.fromkeys(differ, torch.export.Dim.DYNAMIC) if differ else None

    shapes = torch.utils._pytree.tree_map(open_axes, small, large)
    with torch.no_grad():
        exported = torch.export.export(Model(), copy.deepcopy(large), dynamic_shapes=(shapes,))
        for args in (small, large):
            assert_agree(outcome(exported.module(), args, {}), outcome(Model(), args, {}))


@each_size
@pytest.mark.parametrize("op", DIFFERENTIABLE)
def test_torch_func(op, size):
    (x, *rest), options = call_of(op, size)
    x, tangent = x.detach(), torch.randn_like(x)

    def loss(x):
        return mixed(tree_leaves(opspec.get(op)(x, *rest, **options))[0])

    leaf = x.clone().requires_grad_()
    (expected,) = torch.autograd.grad(loss(leaf), leaf)
    assert_agree([torch.func.grad(loss)(x)], [expected])
    assert_agree(torch.func.vmap(loss)(torch.stack([x, x / 2])), [loss(x), loss(x / 2)])
    if op not in ONLY_REVERSE_MODE:
        assert_agree([torch.func.functionalize(loss)(x)], [loss(x)])
    refused = pytest.raises(NotImplementedError, match="Use reverse mode")
    with refused if op in ONLY_REVERSE_MODE else contextlib.nullcontext():
        slope, terms = torch.func.jvp(loss, (x,), (tangent,))[1], expected * tangent
        torch.testing.assert_close(slope, terms.sum(), rtol=0, atol=1e-3 * terms.norm().item())


@each_size
@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize("op", ["cross_entropy", "linear_cross_entropy"])
def test_under_autocast_a_loss_is_float32_as_pytorchs_is(op, reduction, size):
    rows = 2 * ROWS[size]
    x, weight, labels = (
        torch.randn(rows, 16) / 2,
        torch.randn(16, WIDTH) / 2,
        torch.randint(WIDTH, (rows,)),
    )
    labels[::3] = -100
    x.requires_grad_()
    with torch.autocast("cpu", torch.float16):
        expected = torch.nn.functional.cross_entropy(x @ weight, labels, reduction=reduction)
        args = (x @ weight,) if op == "cross_entropy" else (x, weight)
        got = opspec.get(op)(*args, labels, reduction=reduction)
    torch.testing.assert_close(got, expected, rtol=2e-3, atol=0)
    ours, theirs = (torch.autograd.grad(256 * loss.mean(), x)[0] for loss in (got, expected))
    torch.testing.assert_close(ours, theirs, rtol=0, atol=1e-2 * theirs.abs().max().item())


@pytest.mark.parametrize("op", sorted(HAS_SIMD & set(DIFFERENTIABLE) - {"linear", "mha"}))
@pytest.mark.parametrize("how", ["eager", pytest.param("compiled", marks=pytest.mark.extended)])
def test_a_backward_pass_refuses_an_array_that_has_shrunk(op, how):
    args, options = call_of(op, "large")
    y = (compiled(opspec.get(op)) if how == "compiled" else opspec.get(op))(*args, **options)
    y = tree_leaves(y)[0]
    args[0].data = args[0].data[:1].clone()
    with pytest.raises(RuntimeError, match="another shape or dtype since the forward pass"):
        y.sum().backward()


def test_a_chunked_loss_keeps_the_labels_of_its_forward_pass():
    (x, weight, labels), _ = call_of("linear_cross_entropy", "large")
    loss = opspec.get("linear_cross_entropy")(x, weight, labels)
    expected = torch.autograd.grad(loss, x, retain_graph=True)
    labels.data = labels.data[:1].clone()
    assert_agree(torch.autograd.grad(loss, x), expected)


def test_a_backward_pass_refuses_an_array_whose_memory_is_gone():
    (x, weight), _ = call_of("rms_norm", "large")
    y = opspec.get("rms_norm")(x, weight)
    weight.untyped_storage().resize_(0)
    with pytest.raises(RuntimeError, match="has had its memory freed"):
        y.sum().backward()


# Two ranks


def check_sharded_operators(mesh):
    from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor

    def whole(x):
        if not isinstance(x, DTensor):
            return x
        return x.float().full_tensor().to(x.dtype)  # gloo carries no fp8.

    for op in CALLS:
        for size in ROWS:
            args, options = call_of(op, size)
            lead = tree_leaves(args)[0].shape[:1]

            def spread(x, lead=lead):
                is_data = x.ndim > 0 and x.shape[:1] == lead
                return distribute_tensor(x, mesh, [Shard(0) if is_data else Replicate()])

            sharded, spread_options = tree_map_only(torch.Tensor, spread, (args, options))
            got = outcome(opspec.get(op), sharded, spread_options)
            assert_agree(map(whole, got), outcome(opspec.get(op), args, options))


def check_sharded_attention(mesh):
    from torch.distributed.tensor import Replicate, Shard, distribute_tensor

    attention = opspec.get("attention")
    torch.manual_seed(0)
    variants = [
        {"causal": True},
        {"window": (3, 0), "softcap": 2.0},
        {"bias": torch.randn(2, 4, 20, 20), "key_lengths": torch.tensor([9, 20])},
        {"dropout": 0.25, "seed": 3},
    ]
    for place in (Shard(0), Shard(1), Shard(2), Replicate()):
        for kv_heads, options in itertools.product((1, 2), variants):
            args = [
                (torch.randn(2, n, 20, 8) / 2).requires_grad_() for n in (4, kv_heads, kv_heads)
            ]
            sharded = [distribute_tensor(x.detach(), mesh, [place]).requires_grad_() for x in args]
            got, expected = attention(*sharded, **options), attention(*args, **options)
            assert got.placements == (place,)
            ours = torch.autograd.grad(mixed(got.full_tensor()), sharded)
            theirs = torch.autograd.grad(mixed(expected), args)
            assert_agree([x.full_tensor() for x in (got, *ours)], [expected, *theirs])

    torch.manual_seed(mesh.get_rank())
    dropped = attention(*sharded, dropout=0.5).to_local()
    assert torch.equal(distribute_tensor(dropped.detach().clone(), mesh).to_local(), dropped)


def check_llama_under_fsdp(mesh):
    from torch.distributed.fsdp import fully_shard
    from transformers import AutoModelForCausalLM, LlamaConfig

    from opspec_torch.optim import AdamW
    from opspec_torch.transformers import patch, register

    register()
    sizes = {"vocab_size": 1031, "hidden_size": 256, "intermediate_size": 512}
    ids = torch.randint(1031, (2, 512), generator=torch.Generator().manual_seed(mesh.get_rank()))

    def losses(attention, optimiser, way):
        torch.manual_seed(0)
        config = LlamaConfig(**sizes, num_hidden_layers=1, num_attention_heads=4)
        model = AutoModelForCausalLM.from_config(config, attn_implementation=attention)
        if attention == "opspec":
            patch(model)
        if way == "sharded":
            for part in (*model.model.layers, model):
                fully_shard(part, mesh=mesh)
        run, optimizer = (
            compiled(model) if way == "compiled" else model,
            optimiser(model.parameters()),
        )
        for _ in range(4):
            optimizer.zero_grad()
            loss = run(ids, labels=ids, use_cache=False).loss
            loss.backward()
            optimizer.step()
            yield loss.item()

    for ours, stock in (("sharded", "sharded"), ("compiled", "eager")):
        expected = list(losses("sdpa", torch.optim.AdamW, stock))
        assert list(losses("opspec", AdamW, ours)) == pytest.approx(expected, rel=1e-4)
        assert expected[-1] < expected[0] - 0.1


@pytest.mark.extended
@pytest.mark.parametrize(
    "check", ["check_sharded_operators", "check_sharded_attention", "check_llama_under_fsdp"]
)
def test_on_two_ranks(check, tmp_path):
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    commands = ([sys.executable, __file__, check, str(rank), tmp_path / "store"] for rank in (0, 1))
    ranks = [subprocess.Popen(command, env=environment) for command in commands]
    try:
        assert [rank.wait(600) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()


if __name__ == "__main__":
    from torch.distributed.device_mesh import init_device_mesh

    check, rank, store = sys.argv[1:]
    torch.set_num_threads(1)
    distributed.init_process_group("gloo", f"file://{store}", rank=int(rank), world_size=2)
    globals()[check](init_device_mesh("cpu", (2,)))
    distributed.destroy_process_group()
