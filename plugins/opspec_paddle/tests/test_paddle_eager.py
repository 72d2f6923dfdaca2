"""Eager calls: memory, gradients and Paddle's modes."""

import weakref

import numpy as np
import paddle
import pytest
from paddle.distributed.fleet.utils import recompute

import opspec
from opspec._dispatch import registry
from opspec_paddle import memory

softmax, attention, adamw = map(opspec.get, ("softmax", "attention", "adamw"))
HALVES = ["bfloat16", "float16"]


def leaf(*shape, dtype="float32"):
    values = np.random.default_rng(shape).standard_normal(shape).astype(dtype)
    tensor = memory.from_numpy(values)
    tensor.stop_gradient = False
    return tensor


def values(tensor):
    return memory.to_numpy(tensor).astype("float64")


@pytest.mark.parametrize("dtype", ["float32", *HALVES, "float8_e4m3fn", "float8_e5m2", "bool"])
def test_strided_arrays_cross_both_ways_without_a_copy(dtype):
    array = np.arange(24).reshape(4, 6).astype(dtype)[1:, ::2].T
    back = memory.to_numpy(memory.from_numpy(array))
    assert (back.dtype, back.strides) == (array.dtype, array.strides)
    assert back.ctypes.data == array.ctypes.data


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_simd_kernel_reads_and_writes_the_tensors_own_memory(dtype, monkeypatch):
    kernel = next(k for k in opspec._dispatch.registry.kernels("cpu") if k.kernel.op == "softmax")
    seen, forward = [], kernel.forward

    def watched(arguments):
        seen.extend([arguments["x"], forward(arguments)])
        return seen[1]

    monkeypatch.setattr(kernel, "forward", watched)
    x = leaf(6, 40, dtype=dtype)[1:, 3:]
    y = softmax(x)
    assert [array.ctypes.data for array in seen] == [x.data_ptr(), y.data_ptr()]


@pytest.mark.parametrize("dtype", ["float32", "float64"])  # The SIMD kernel, and the reference.
def test_adamw_writes_through_a_view_and_autograd_notices(dtype):
    base = paddle.ones([2, 4], dtype)
    row, step = base[1], paddle.zeros([], "int64")
    row.stop_gradient = False
    loss = paddle.sin(row).sum()
    state = [[paddle.zeros([4], dtype)] for _ in range(2)]
    adamw([row], [paddle.ones([4], dtype)], *state, step, lr=0.25, weight_decay=0)
    np.testing.assert_allclose(values(base), [[1] * 4, [0.75] * 4], rtol=1e-6)
    assert step.item() == 1
    with pytest.raises(RuntimeError, match="inplace"):
        loss.backward()


def test_changing_a_saved_result_is_an_error():
    y = softmax(leaf(2, 5))
    loss = y.sum()
    y.detach().scale_(2.0)
    with pytest.raises(OSError, match="changed in place"):
        loss.backward()


@pytest.mark.parametrize("index", range(3))
def test_the_gradient_of_one_input_can_be_asked_for_alone(index):
    qkv = [leaf(1, 2, 5, 8) * (n + 1) for n in range(3)]
    together = paddle.grad(attention(*qkv).square().sum(), qkv, retain_graph=True)
    (alone,) = paddle.grad(attention(*qkv).square().sum(), qkv[index])
    np.testing.assert_array_equal(values(alone), values(together[index]))


def test_layer_norm_keeps_its_weight_in_a_gradient_asked_for_alone():
    x, weight = leaf(2, 5), leaf(5)
    assert opspec.explain("layer_norm", x, weight).chosen == "paddle/native"
    together, alone = (
        paddle.grad(opspec.get("layer_norm")(x, weight).sum(), wanted)[0]
        for wanted in ([x, weight], [x])
    )
    assert abs(values(alone)).max() > 0.1
    np.testing.assert_array_equal(values(alone), values(together))


@pytest.mark.parametrize(
    "call",
    [
        lambda x: softmax(x, bias=x, scale=0.5),
        lambda x: attention(x, x, x, causal=True, dropout=0.25, seed=3),
        lambda x: opspec.get("rms_norm")(x, x[0, 0, 0]),
        lambda x: opspec.get("cross_entropy")(x, paddle.ones([1, 2, 5], "int64")),
    ],
    ids=["softmax", "attention", "rms_norm", "cross_entropy"],
)
def test_second_derivatives_match_differences_of_the_first(call):
    def slope(x, **options):
        x = x.detach()
        x.stop_gradient = False
        return x, paddle.grad(call(x).square().sum(), x, **options)[0]

    direction = paddle.sin(paddle.arange(80.0)).reshape([1, 2, 5, 8])
    x, first = slope(leaf(1, 2, 5, 8), create_graph=True)
    (second,) = paddle.grad((first * direction).sum(), x)
    nudge = direction.astype("float64") * 2**-20
    above, below = (values(slope(x.astype("float64") + step)[1]) for step in (nudge, -nudge))
    wanted = (above - below) * 2**19
    np.testing.assert_allclose(values(second), wanted, atol=1e-4 * abs(wanted).max())


def test_a_second_derivative_that_paddle_lacks_is_an_error():
    x = leaf(2, 5)
    with pytest.raises(RuntimeError, match="higher order"):
        paddle.grad(opspec.get("swiglu")(x, x).sum(), x, create_graph=True)


def test_no_grad_records_nothing():
    with paddle.no_grad():
        assert softmax(leaf(2, 5)).stop_gradient


@pytest.mark.parametrize("width", [8, 2**15])  # The native kernel, and the SIMD one.
def test_seed_and_recompute_repeat_dropout(width):
    def run(wrap):
        paddle.seed(5)
        x = leaf(8, width)
        y = wrap(lambda x: opspec.get("dropout")(x, rate=0.5), x)
        y.sum().backward()
        return values(y), values(x.grad)

    y, gradient = run(lambda function, x: function(x))
    np.testing.assert_array_equal(gradient, 2 * (y != 0))
    np.testing.assert_array_equal(run(recompute), (y, gradient))
    assert (values(opspec.get("dropout")(leaf(8, width), rate=0.5)) != y).any()


@pytest.mark.filterwarnings("ignore:amp_guard can only be enabled")
def test_auto_cast_changes_nothing_on_a_cpu_as_for_paddles_own_operators():
    x, weight = leaf(2, 5), leaf(5, 3)
    with paddle.amp.auto_cast(dtype="bfloat16"):
        assert opspec.get("linear")(x, weight).dtype == (x @ weight).dtype == paddle.float32


def test_where_auto_cast_is_on_it_lowers_the_data():
    tracer = paddle.base.framework._dygraph_tracer()
    before = tracer._amp_level, tracer._amp_dtype
    tracer._amp_level, tracer._amp_dtype = paddle.base.core.AmpLevel.O1, "bfloat16"
    try:
        y = opspec.get("linear")(leaf(2, 5), leaf(5, 3))
    finally:
        tracer._amp_level, tracer._amp_dtype = before
    assert y.dtype == paddle.bfloat16


@pytest.mark.parametrize("dtype", HALVES)
def test_a_16_bit_tensor_may_be_used_twice(dtype):
    def gradient(x):
        xp = opspec.namespace(x)
        y = xp.add(x, opspec.get("swiglu")(attention(x, x, x), xp.multiply(x, x)))
        assert y.dtype == x.dtype
        return values(paddle.grad(xp.sum(y), x)[0])

    x = leaf(1, 2, 5, 8, dtype=dtype)
    wide = paddle.to_tensor(values(x), stop_gradient=False)
    wanted = gradient(wide)
    np.testing.assert_allclose(gradient(x), wanted, atol=0.03 * abs(wanted).max())


def test_casts_to_float16_round_as_numpys_do_in_both_directions():
    wide = (1.25 * 2.0 ** np.arange(-149, 16) * [[1], [-1]]).astype("float32")
    tensor, wanted = paddle.to_tensor(wide), wide.astype("float16").tobytes()
    xp = opspec.namespace(tensor)
    assert xp.astype(tensor, xp.float16).numpy().tobytes() == wanted
    x = leaf(*wide.shape, dtype="float16")
    assert paddle.grad(xp.astype(x, xp.float32), x, tensor)[0].numpy().tobytes() == wanted


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("name", ["exp", "sqrt", "negative", "equal", "maximum", "minimum"])
def test_primitives_agree_with_numpy_on_special_values(name, dtype):
    special = np.array([np.nan, np.inf, -np.inf, 0, 1e-30, 1, -800, 4], dtype)
    operands = np.meshgrid(special, special)[: getattr(np, name).nin]
    tensors = [paddle.to_tensor(operand) for operand in operands]
    with np.errstate(invalid="ignore"):
        wanted = getattr(np, name)(*operands)
    got = getattr(opspec.namespace(tensors[0]), name)(*tensors)
    np.testing.assert_allclose(got.numpy(), wanted, rtol=1e-6)


def test_a_sparse_tensor_is_refused():
    with pytest.raises(TypeError, match="to_dense"):
        softmax(paddle.eye(3).to_sparse_coo(2))


def test_memory_outlives_its_array_and_is_freed_with_its_last_tensor():
    array = np.ones(8, "float32")
    watched = weakref.ref(array)
    # With `paddle.from_dlpack`, freeing a tensor over another's memory would deadlock.
    outer = memory.from_numpy(memory.to_numpy(memory.from_numpy(array))[1:])
    del array
    assert watched() is not None
    assert outer.sum().item() == 7
    del outer
    assert watched() is None


def test_an_empty_batch_gives_a_weight_a_gradient_of_zeros():
    x, weight = paddle.zeros((0, 3)), leaf(3, 2)
    opspec.get("linear")(x, weight).sum().backward()
    assert weight.grad.tolist() == [[0, 0]] * 3
    assert x.stop_gradient


def test_a_view_keeps_its_memory_when_the_tensor_is_given_other_memory():
    tensor = paddle.ones([1000])
    view = memory.to_numpy(tensor)
    paddle.assign(paddle.zeros([2000]), tensor)
    others = [paddle.full([1000], 7.0) for _ in range(20)]
    assert not any(np.shares_memory(view, memory.to_numpy(other)) for other in others)
    assert (view == 1).all()


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
def test_pages_are_gathered_from_a_view_of_a_pool_that_no_memory_could_copy(dtype):
    joined = paddle.randn([1, 4, 12]).astype(dtype)
    q = paddle.randn([1, 2, 8]).astype(dtype), paddle.randn([1, 2, 4]).astype(dtype)

    def attend(pages):
        pool = paddle.as_strided(joined, [pages, 4, 12], [0, 12, 1])
        indices = paddle.to_tensor([[pages - 1]]), paddle.to_tensor([3])
        y = opspec.get("latent_attention")(*q, pool[..., :8], pool[..., 8:], *indices, scale=0.3)
        return y.astype("float32").tolist()

    assert attend(2**40) == attend(1)


def test_rows_of_a_view_keep_their_gradient():
    table = paddle.ones([3, 4])
    table.stop_gradient = False
    rows = registry.framework("paddle").take_rows(table[:, :2], paddle.to_tensor([2, 2]))
    assert paddle.grad(rows.sum(), table)[0].tolist() == [[0] * 4, [0] * 4, [2, 2, 0, 0]]
