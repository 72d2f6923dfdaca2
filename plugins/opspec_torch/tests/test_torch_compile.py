import functools

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import opspec

attention = opspec.get("attention")


@pytest.fixture(autouse=True)
def _nothing_compiled():
    torch.compiler.reset()


def compiled(function, backend="aot_eager", dynamic=None, most_graphs=8):
    """One graph too many raises, naming the guard that failed.

    A count of the backend's calls would include the traces that Dynamo abandons and starts again.
    """
    function = torch.compile(function, fullgraph=True, backend=backend, dynamic=dynamic)
    return torch._dynamo.config.patch(recompile_limit=most_graphs)(function)


def with_gradients(function, inputs, *options):
    output = function(*inputs, *options)
    cotangent = torch.linspace(-1, 1, output.numel()).sin().reshape(output.shape)
    return output, *torch.autograd.grad(output, inputs, cotangent.to(output.dtype))


def test_a_cold_process_compiles_several_operators_in_one_graph(run_python):
    program = """
        import opspec, torch

        def model(x, qkv, out):
            weights = opspec.MhaWeights.from_packed(qkv, out)
            y = opspec.get("mha")(x, weights, heads=2, causal=True)
            y = opspec.get("linear", backend="torch")(y, out)
            xp = opspec.namespace(y)
            scores = xp.matmul(y, xp.matrix_transpose(y))
            return opspec.get("softmax")(scores, mask=torch.arange(370) > 0, scale=0.1)

        shapes = (4, 370, 16), (16, 48), (16, 16)
        inputs = [(torch.randn(shape) / 2).requires_grad_() for shape in shapes]
        with torch.profiler.profile() as profile:
            got = torch.compile(model, fullgraph=True, backend="aot_eager")(*inputs)
            ours = torch.autograd.grad(got.square().sum(), inputs)
        expected = model(*inputs)
        torch.testing.assert_close(got, expected)
        torch.testing.assert_close(ours, torch.autograd.grad(expected.square().sum(), inputs))
        print(*sorted({event.name for event in profile.events() if "opspec::" in event.name}))
    """
    assert run_python(program).split() == [
        "opspec::simd_attention",
        "opspec::simd_attention_backward",
        "opspec::simd_softmax",
        "opspec::simd_softmax_backward",
    ]


@pytest.mark.parametrize("dynamic", [None, True])
def test_thirteen_shapes_share_a_graph(case, make_case, dynamic):
    function = compiled(case.__call__, dynamic=dynamic, most_graphs=2)
    for extra in range(13):
        case.check(function, make_case(f"{case.op}-{case.kernel}", extra).inputs)


def test_a_graph_for_each_shape_is_too_many():
    function = compiled(lambda x: opspec.get("softmax")(x), dynamic=False, most_graphs=2)
    for width in (3, 4):
        function(torch.randn(width))
    with pytest.raises(torch._dynamo.exc.FailOnRecompileLimitHit):
        function(torch.randn(5))


def test_shapes_on_both_sides_of_the_crossover(make_case):
    case = make_case("attention-native")
    function = compiled(case.__call__, dynamic=True, most_graphs=4)
    for length in (3, 20, 400, 5, 300, 30, 259, 17, 7, 333, 19, 11, 270):
        case.check(function, [torch.randn(2, 2, length, 8, requires_grad=True) for _ in range(3)])


@pytest.mark.parametrize(
    ("name", "backend"),
    [
        ("attention-simd", "aot_eager"),
        pytest.param("attention-simd", "inductor", marks=pytest.mark.extended),
        ("attention-reference", "aot_eager"),
        pytest.param("attention-reference", "inductor", marks=pytest.mark.extended),
    ],
)
def test_seeds_and_float_options_share_a_graph(make_case, near, name, backend):
    def eager(q, k, v, seed, dropout, scale, softcap):
        return attention(q, k, v, seed=seed, dropout=dropout, scale=scale, softcap=softcap)

    inputs = make_case(name).inputs
    function = compiled(eager, backend, most_graphs=2)
    for step in range(13):
        options = step * 0x9E3779B97F4A7C - 5, 0.1 + step / 50, 0.3 + step / 20, 2.0 + step
        near(with_gradients(function, inputs, *options), with_gradients(eager, inputs, *options))


@pytest.mark.parametrize("name", ["attention-simd", "attention-reference"])
def test_seeds_past_int64(make_case, near, name):
    def eager(q, k, v, seed):
        return attention(q, k, v, dropout=0.5, seed=seed)

    inputs = make_case(name).inputs
    function = compiled(eager)
    for seed in (1, 2, 2**63, 2**64 - 1, 2**63 + 12345, -(2**63), torch.tensor(9)):
        near(function(*inputs, seed), eager(*inputs, seed))


@pytest.mark.parametrize("name", ["softmax-simd", "softmax-native", "attention-native"])
def test_scales_share_a_graph(make_case, near, name):
    case = make_case(name)
    inputs = case.inputs[:1] if case.op == "softmax" else case.inputs

    def eager(*args):
        return opspec.get(case.op)(*args[:-1], scale=args[-1])

    function = compiled(eager, most_graphs=2)
    for step in range(13):
        scale = 0.21 + step / 10
        near(with_gradients(function, inputs, scale), with_gradients(eager, inputs, scale))


@pytest.mark.extended
@pytest.mark.parametrize("name", ["softmax-simd", "mha-simd"])
def test_inductor_on_transposed_inputs(make_case, name):
    case = make_case(name)
    inputs = [x.detach().mT.contiguous().mT.requires_grad_() for x in case.inputs]
    case.check(compiled(case.__call__, "inductor"), inputs)


def test_an_operator_compiles_by_itself_with_one_tensor_thrice(make_case, near):
    x = make_case("attention-simd").inputs[0]
    ids = torch.arange(x.shape[2]).expand(2, -1) // 50
    options = {"segments": (ids, ids), "window": (20, 2**40), "return_lse": True}
    got, expected = (f(x, x, x, **options) for f in (compiled(attention), attention))
    near(got, expected)
    near(*(torch.autograd.grad(y.square().sum() + lse.sum(), x) for y, lse in (got, expected)))


def test_autocast(case, near):
    def eager(*inputs):
        with torch.autocast("cpu", torch.bfloat16):
            return case(*inputs)

    got, expected = (with_gradients(f, case.inputs) for f in (compiled(eager), eager))
    assert got[0].dtype == expected[0].dtype
    near(got, expected, 1e-2)


def test_autocast_outside_the_graph_is_noticed(make_case):
    case = make_case("attention-simd")
    function = compiled(case.__call__)
    assert function(*case.inputs).dtype == torch.float32
    with torch.autocast("cpu", torch.float16):
        assert torch.equal(function(*case.inputs), case(*[x.half() for x in case.inputs]))


@pytest.mark.parametrize("checkpointed", [False, True])
def test_unseeded_dropout_is_fresh_each_call_and_alike_in_both_passes(make_case, checkpointed):
    q, k, v = make_case("attention-simd").inputs
    eager = functools.partial(attention, dropout=0.5)
    if checkpointed:
        eager = functools.partial(checkpoint, eager, use_reentrant=False)
    function = compiled(lambda *qkv: eager(*qkv))
    output, cotangent = function(q, k, v), torch.randn_like(v)
    assert not torch.equal(output, function(q, k, v))
    # The output is linear in v, so these agree only if both passes dropped the same weights.
    (dv,) = torch.autograd.grad(output, v, cotangent)
    torch.testing.assert_close(
        (dv * v).sum((2, 3)), (output * cotangent).sum((2, 3)), rtol=0, atol=1e-3
    )


def test_inference(make_case, near):
    case = make_case("mha-simd")
    with torch.inference_mode():
        near(compiled(case.__call__)(*case.inputs), case.exact(*case.inputs))


@pytest.mark.parametrize("strict", [False, True])
def test_an_exported_graph_holds_only_pytorch_operators(make_case, near, strict):
    case = make_case("mha-simd")

    class Model(torch.nn.Module):
        def forward(self, x, qkv, output):
            return case(x, qkv, output)

    exported = torch.export.export(Model(), tuple(x.detach() for x in case.inputs), strict=strict)
    assert "torch.ops.opspec" not in exported.graph_module.code
    near(exported.module()(*case.inputs), case.exact(*case.inputs))
