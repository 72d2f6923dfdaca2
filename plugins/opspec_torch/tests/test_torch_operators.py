"""The operators beyond attention, through `opspec.get`: compiled, under autocast, and in memory."""

import numpy as np
import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

import opspec
from opspec_conformance import assert_conforms


def leaf(*shape):
    return (torch.randn(shape) / 2).requires_grad_()


def labels(n, classes):
    return torch.randint(classes, (2, n)).index_fill(1, torch.tensor(0), -100)


def compositional(n):
    shapes = (8, 8), (8, 8), (8, 12), (8, 6), (7, 1), (8, 5)
    weights = opspec.CompositionalWeights(*(leaf(*shape) for shape in shapes))
    return (leaf(2, n, 8), leaf(2, n, 8), leaf(2, n, 8), weights), {"heads": 2, "rules": 3}


def adamw(n):
    params, grads, means, squares = ([torch.rand(n, 3), torch.rand(n + 1)] for _ in range(4))
    options = {"lr": 0.5 / n, "weight_decay": (0.1, 0.0), "skip": torch.tensor(n == 9)}
    return (params, grads, means, squares, torch.tensor(n)), options


def loss_scale(n):
    state = torch.tensor(1024.0), torch.tensor(n), torch.tensor(0), torch.tensor(n == 9)
    return state, {"growth_interval": 8}


# The arguments and options of a call of size n.
CALLS = {
    "layer_norm": lambda n: ((leaf(2, n, n + 3), leaf(n + 3), leaf(n + 3)), {}),
    "rms_norm": lambda n: ((leaf(2, n, n + 3), leaf(n + 3)), {"offset": 1.0}),
    "rotary": lambda n: ((leaf(2, 3, n, 8), *torch.randn(2, n, 3)), {"interleaved": True}),
    "gelu": lambda n: ((leaf(2, n),), {"approximate": True}),
    "swiglu": lambda n: ((leaf(2, n), leaf(2, n)), {}),
    "dropout": lambda n: ((leaf(3, n),), {"rate": 0.25, "seed": n}),
    "cross_entropy": lambda n: ((leaf(2, n, n + 3), labels(n, n + 3)), {"label_smoothing": 0.1}),
    "linear_cross_entropy": lambda n: (
        (leaf(2, n, 4), leaf(4, 11), labels(n, 11)),
        {"bias": leaf(11)},
    ),
    "compositional_attention": compositional,
    "fp8_linear": lambda n: (
        (leaf(2, n, 4), leaf(4, 6), leaf(6)),
        {"x_scale": torch.tensor(n / 2), "gradient_scale": 8.0},
    ),
    "quantize_fp8": lambda n: ((torch.randn(2, n), 37.0 * n), {}),
    "update_fp8_scale": lambda n: ((torch.ones(n), torch.rand(4, n)), {"step": n, "interval": 3}),
    "adamw": adamw,
    "unscale_gradients": lambda n: (
        ([torch.randn(n, 3).half(), torch.randn(n).log()], 3.0 * n),
        {},
    ),
    "update_loss_scale": loss_scale,
}

# The positions and names of the arguments that autocast lowers.
LOWERED = {
    "linear_cross_entropy": (0, 1, "bias"),
    "compositional_attention": (0, 1, 2, 3),
    "fp8_linear": (0,),
}


@pytest.fixture(autouse=True)
def _nothing_compiled():
    torch.compiler.reset()


def compiled(function, backend="aot_eager", dynamic=None):
    return torch.compile(function, fullgraph=True, backend=backend, dynamic=dynamic)


# Symbolic sizes take half a minute to trace through `compositional_attention`.
@pytest.mark.parametrize("op", sorted(CALLS.keys() - {"compositional_attention"}))
def test_one_compiled_graph_conforms_at_every_size(op):
    counter = CompileCounterWithBackend("aot_eager")
    function = compiled(opspec.get(op), counter, dynamic=True)
    graphs = []
    for n in (7, 9, 12, 17):
        args, options = CALLS[op](n)
        assert_conforms(op, function, *args, **options)
        graphs.append(counter.frame_count)
    assert graphs[-1] == graphs[0] > 0


def test_compiled_compositional_attention_conforms():
    function = compiled(opspec.get("compositional_attention"), dynamic=False)
    for n, causal in ((7, False), (12, True)):
        args, options = compositional(n)
        assert_conforms("compositional_attention", function, *args, **options, causal=causal)


def outcome(function, args, options):
    """The results, the gradients, and the arguments as the call leaves them."""
    arrays = [x for x in tree_leaves((args, options)) if isinstance(x, torch.Tensor)]
    results = [y for y in tree_leaves(function(*args, **options)) if y is not None]
    wanted = [x for x in arrays if x.requires_grad]
    gradients = torch.autograd.grad(results[0].square().sum(), wanted) if wanted else ()
    return [*results, *gradients, *arrays]


@pytest.mark.parametrize("op", [op for op in CALLS if op != "linear_cross_entropy"])
def test_autocast_lowers_only_the_operands_of_products(op):
    def under_autocast(*args, **options):
        with torch.autocast("cpu", torch.bfloat16):
            return opspec.get(op)(*args, **options)

    def by_hand(*args, **options):
        given = {**dict(enumerate(args)), **options}
        for key in LOWERED.get(op, ()):
            given[key] = tree_map_only(torch.Tensor, torch.Tensor.bfloat16, given[key])
        return opspec.get(op)(*[given.pop(index) for index in range(len(args))], **given)

    call = CALLS[op](7)
    got, expected = (
        outcome(function, *tree_map_only(torch.Tensor, torch.clone, call))
        for function in (under_autocast, by_hand)
    )
    torch.testing.assert_close(got, expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("op", LOWERED)
def test_autocast_inside_a_compiled_graph(op, near):
    def eager(*args, **options):
        with torch.autocast("cpu", torch.bfloat16):
            return opspec.get(op)(*args, **options)

    call = CALLS[op](7)
    got, expected = (outcome(function, *call) for function in (compiled(eager), eager))
    assert got[0].dtype == (torch.float32 if op == "linear_cross_entropy" else torch.bfloat16)
    near(got, expected, 1e-2)


def test_compiled_unseeded_dropout_drops_alike_in_both_passes():
    dropout = compiled(lambda x: opspec.get("dropout")(x, rate=0.75))
    x = torch.ones(1000, requires_grad=True)
    y = dropout(x)
    assert y.unique().tolist() == [0, 4]
    assert torch.equal(y, torch.autograd.grad(y.sum(), x)[0])
    assert not torch.equal(y, dropout(x))


@pytest.mark.parametrize("wrap", [lambda step: step, compiled], ids=["eager", "compiled"])
def test_adamw_trains_parameters_as_pytorch_does(wrap):
    ours = [torch.nn.Parameter(torch.randn(shape)) for shape in ((4, 3), (5,))]
    theirs = [torch.nn.Parameter(param.detach().clone()) for param in ours]
    state = *([torch.zeros_like(param) for param in ours] for _ in range(2)), torch.tensor(0)
    optimiser, step = torch.optim.AdamW(theirs), wrap(opspec.get("adamw"))
    for index in range(12):
        for param in theirs:
            param.grad = torch.randn_like(param)
        lr = optimiser.param_groups[0]["lr"] = 0.1 / (index + 1)
        optimiser.step()
        step(ours, [param.grad for param in theirs], *state, lr=lr)
    torch.testing.assert_close(ours, theirs)
    assert state[2] == 12


def test_autograd_notices_that_adamw_has_changed_a_parameter():
    param = torch.ones(3, requires_grad=True)
    loss = param.square().sum()
    opspec.get("adamw")([param], *([torch.ones(3)] for _ in range(3)), torch.tensor(0))
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


class Memory(TorchDispatchMode):
    """The most bytes that the tensors made under it hold at one time."""

    def __init__(self):
        super().__init__()
        self.alive, self.peak = {}, 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        for tensor in tree_leaves(result):
            if isinstance(tensor, torch.Tensor):
                storage = tensor.untyped_storage()
                self.alive[StorageWeakRef(storage)] = storage.nbytes()
        self.alive = {ref: size for ref, size in self.alive.items() if not ref.expired()}
        self.peak = max(self.peak, sum(self.alive.values()))
        return result


def fused_loss(x, weight, targets):
    return opspec.get("linear_cross_entropy")(x, weight, targets)


def plain_loss(x, weight, targets):
    return torch.nn.functional.cross_entropy(x @ weight, targets)


def by_autograd(loss):
    return lambda x, weight, targets: torch.autograd.grad(loss(x, weight, targets), (x, weight))


def test_linear_cross_entropy_never_holds_all_the_logits(near):
    rows, classes = 1024, 5000
    inputs = leaf(rows, 8), leaf(8, classes), torch.randint(classes, (rows,))
    with Memory() as ours:
        got = by_autograd(fused_loss)(*inputs)
    with Memory() as theirs:
        expected = by_autograd(plain_loss)(*inputs)
    near(got, expected)
    assert 2 * ours.peak < 4 * rows * classes < theirs.peak


def test_compiled_linear_cross_entropy_saves_no_logits(near):
    rows, classes, saved = 256, 1000, []
    inputs = leaf(rows, 8), leaf(8, classes), torch.randint(classes, (rows,))
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
        loss = compiled(fused_loss)(*inputs)
    near(torch.autograd.grad(loss, inputs[:2]), by_autograd(plain_loss)(*inputs))
    assert 0 < sum(x.numel() for x in saved) < rows * classes / 4


def test_linear_cross_entropy_under_a_transform(near):
    inputs = leaf(256, 8), leaf(8, 1000), torch.randint(1000, (256,))
    near(torch.func.grad(fused_loss, (0, 1))(*inputs), by_autograd(plain_loss)(*inputs))


@pytest.mark.parametrize(("shape", "axis"), [((2, 3, 5), -1), ((1, 6, 4), 1), ((3, 3, 1), 0)])
def test_take_along_axis_broadcasts_as_numpy_does(shape, axis):
    x, indices = torch.randn(2, 3, 4), torch.randint(-2, 2, shape)
    got = opspec.namespace(x).take_along_axis(x, indices, axis=axis)
    np.testing.assert_array_equal(got, np.take_along_axis(x.numpy(), indices.numpy(), axis))
