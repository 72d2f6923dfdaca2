"""`to_static` in both its modes, saved models and static programs."""

import subprocess
import sys
import textwrap

import numpy as np
import paddle
import pytest
from paddle.static import InputSpec

import opspec

WIDTH = 8


class Block(paddle.nn.Layer):
    """It finds its operators and its namespace while it is traced."""

    def __init__(self):
        super().__init__()
        paddle.seed(0)
        self.qkv = self.create_parameter([WIDTH, 3 * WIDTH])
        self.out = self.create_parameter([WIDTH, WIDTH])
        self.gain = self.create_parameter([WIDTH])

    def forward(self, x):
        xp = opspec.namespace(x)
        weights = opspec.MhaWeights.from_packed(self.qkv, self.out)
        normal = opspec.get("layer_norm")(x, self.gain)
        return xp.add(x, opspec.get("mha")(normal, weights, heads=2, causal=True))


def step(layer, x):
    y = layer(x)
    gradients = paddle.grad(y.astype("float32").square().sum(), layer.parameters())
    return [tensor.astype("float32").numpy() for tensor in (y, *gradients)]


def assert_same(got, wanted, tolerance=1e-5):
    for a, b in zip(got, wanted, strict=True):
        np.testing.assert_allclose(a, b, atol=tolerance * abs(b).max())


def run_python(script):
    command = [sys.executable, "-c", textwrap.dedent(script)]
    outcome = subprocess.run(command, capture_output=True, text=True, check=False)
    assert outcome.returncode == 0, outcome.stderr
    return outcome


@pytest.mark.parametrize("full_graph", [False, True])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_to_static_agrees_with_eager_for_any_batch_and_length(full_graph, dtype):
    specs = [InputSpec([None, None, WIDTH], dtype)] if full_graph else None
    graph = paddle.jit.to_static(Block(), specs, full_graph=full_graph)
    for shape in [(2, 5), (3, 7), (4, 2)]:
        x = paddle.randn([*shape, WIDTH]).astype(dtype)
        assert_same(step(graph, x), step(Block(), x), 1e-5 if dtype == "float32" else 0.05)


def test_a_frozen_weight_stays_in_the_gradient_of_layer_norm():
    def norm(x, weight):
        return opspec.get("layer_norm")(x, weight)

    x, weight = paddle.to_tensor([[1.0, 2, 4]], stop_gradient=False), paddle.eye(3)[0]
    (gradient,) = paddle.grad(paddle.jit.to_static(norm, full_graph=True)(x, weight).sum(), x)
    np.testing.assert_allclose(gradient.numpy(), [[0.2291, -0.3436, 0.1145]], atol=1e-4)


def test_the_default_mode_makes_one_graph_from_a_cold_process():
    run_python("""
        import opspec, paddle
        from paddle.jit.sot.utils import strict_mode_guard

        @paddle.jit.to_static
        @paddle.jit.sot.psdb.check_no_breakgraph
        def layer(x, weights):
            return opspec.get("mha")(x, weights, heads=2, causal=True)

        x, weights = paddle.randn([2, 5, 8]), opspec.MhaWeights(*paddle.randn([4, 8, 8]))
        x.stop_gradient = False
        with strict_mode_guard(True):
            y = layer(x, weights)
        assert y.grad_fn.name() == "Dy2StGradNode", y.grad_fn.name()
        assert paddle.allclose(y, opspec.get("mha")(x, weights, heads=2, causal=True), atol=1e-4)
    """)


def test_a_call_works_where_the_default_mode_gives_up_on_a_function():
    run_python("""
        import opspec, paddle

        softmax = opspec.get("softmax")

        @paddle.jit.to_static
        def function(x):
            paddle.jit.sot.psdb.fallback()
            xp = opspec.namespace(x)
            return xp.add(softmax(x), 1)

        for _ in range(2):
            assert function(paddle.zeros([1, 4])).tolist() == [[1.25] * 4]
        read = paddle.jit.sot.opcode_translator.executor.executor_cache.OpcodeExecutorCache().cache
        assert len(read) < 8, [code.co_name for code in read]
    """)


def test_a_saved_model_runs_and_trains_without_opspec(tmp_path):
    x = paddle.randn([3, 6, WIDTH])
    wanted = step(Block(), x)
    paddle.jit.save(Block(), str(tmp_path / "block"), [InputSpec([None, None, WIDTH])])
    np.save(tmp_path / "x.npy", x.numpy())
    run_python(f"""
        import os, sys
        sys.modules["opspec"] = None
        import numpy as np, paddle

        os.chdir({str(tmp_path)!r})
        layer = paddle.jit.load("block")
        layer.train()
        y = layer(paddle.to_tensor(np.load("x.npy")))
        y.square().sum().backward()
        gradients = sorted((p.grad.numpy() for p in layer.parameters()), key=lambda g: -g.size)
        np.savez("found.npz", y.numpy(), *gradients)
    """)
    assert_same(np.load(tmp_path / "found.npz").values(), wanted)


@pytest.mark.parametrize("op", ["linear", "fp8_linear"])  # The second has a custom gradient.
def test_a_static_program_trains_as_eager_mode_does(op):
    x, labels = np.float32(np.sin(np.arange(80)).reshape(2, 5, WIDTH)), np.arange(10) % WIDTH

    def build():
        block = Block()
        return block, paddle.optimizer.SGD(0.5, parameters=block.parameters())

    def loss_of(block, x, labels):
        logits = opspec.get(op)(block(x), block.out)
        return opspec.get("cross_entropy")(logits, labels)

    feed = {"x": x, "labels": labels.reshape(2, 5)}
    block, optimiser = build()
    start, wanted = [p.numpy() for p in block.parameters()], []
    for _ in range(3):
        loss = loss_of(block, *map(paddle.to_tensor, feed.values()))
        loss.backward()
        optimiser.step()
        optimiser.clear_grad()
        wanted.append(loss.item())

    main, startup, scope = paddle.static.Program(), paddle.static.Program(), paddle.static.Scope()
    with (
        paddle.base.framework._dygraph_guard(None),
        paddle.static.program_guard(main, startup),
        paddle.static.scope_guard(scope),
    ):
        block, optimiser = build()
        inputs = paddle.static.data("x", [-1, -1, WIDTH])
        loss = loss_of(block, inputs, paddle.static.data("labels", [-1, -1], "int64"))
        optimiser.minimize(loss)
        executor = paddle.static.Executor()
        executor.run(startup)
        for parameter, values in zip((block.qkv, block.out, block.gain), start, strict=True):
            scope.find_var(parameter.name).get_tensor().set(values, paddle.CPUPlace())
        losses = [executor.run(main, feed, [loss])[0] for _ in range(3)]
    assert wanted[2] < wanted[0]
    np.testing.assert_allclose(losses, wanted, rtol=1e-4)


def test_a_check_on_unknown_sizes_fires_when_the_graph_runs(tmp_path):
    def attend(q, k):
        return opspec.get("attention")(q, k, k, causal=True)

    specs = [InputSpec([None, 1, None, 4], name=name) for name in "qk"]
    graph = paddle.jit.to_static(attend, specs, full_graph=True)
    paddle.jit.save(graph, str(tmp_path / "attend"))
    q = paddle.ones([2, 1, 3, 4])
    for run in (graph, paddle.jit.load(str(tmp_path / "attend"))):
        assert run(q, q).shape == q.shape
        with pytest.raises(RuntimeError, match="causal=True needs equal query and key lengths"):
            run(q, paddle.ones([2, 1, 5, 4]))
        # The checks on k and on v both fail, and Paddle runs them in either order.
        with pytest.raises(RuntimeError, match=r"attention: [kv] must have shape"):
            run(q, q[:1])  # Paddle's matmul would broadcast it.


@pytest.mark.parametrize("full_graph", [False, True])
def test_a_graph_draws_a_new_mask_on_each_call_and_the_seed_repeats_it(full_graph):
    def attend(x):
        return opspec.get("attention")(x, x, x, dropout=0.5)

    graph, x = paddle.jit.to_static(attend, full_graph=full_graph), paddle.randn([1, 2, 9, 4])
    graph(x)
    paddle.seed(1)
    first, second = graph(x), graph(x)
    paddle.seed(1)
    assert graph(x).tolist() == first.tolist() != second.tolist()


@pytest.mark.parametrize("full_graph", [False, True])
def test_adamw_updates_a_layers_parameters_in_a_graph(full_graph):
    class Optimised(paddle.nn.Layer):
        def __init__(self):
            super().__init__()
            ones = paddle.nn.initializer.Constant(1.0)
            self.weight = self.create_parameter([4], default_initializer=ones)
            self.first, self.second = paddle.zeros([4]), paddle.zeros([4])
            self.count = paddle.zeros([], "int64")

        def forward(self, gradient):
            state = [self.first], [self.second], self.count
            opspec.get("adamw")([self.weight], [gradient], *state, lr=0.25, weight_decay=0)

    layer = paddle.jit.to_static(Optimised(), full_graph=full_graph)
    for _ in range(3):
        layer(paddle.ones([4]))
    np.testing.assert_allclose(layer.weight.numpy(), 0.25, rtol=1e-4)
    assert layer.count.item() == 3


def test_opspec_imports_paddle_quietly():
    outcome = run_python("""
        import sys, opspec
        opspec.get("softmax")
        assert "paddle" not in sys.modules
        opspec.get("softmax", backend="paddle")
        assert "paddle" in sys.modules
    """)
    assert outcome.stdout + outcome.stderr == ""


def test_a_graph_reshapes_to_a_size_of_zero():
    def total(x, weight, sizes):
        return opspec.get("grouped_linear")(x, weight, sizes) + 1

    specs = [InputSpec([None, 0]), InputSpec([1, 0, 3]), InputSpec([1], "int64")]
    x, weight = paddle.ones([4, 0]), paddle.ones([1, 0, 3])
    weight.stop_gradient = False
    y = paddle.jit.to_static(total, specs, full_graph=True)(x, weight, paddle.to_tensor([4]))
    assert y.tolist() == [[1.0] * 3] * 4
    assert paddle.grad(y.sum(), weight)[0].shape == [1, 0, 3]
