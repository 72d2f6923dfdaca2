"""What the suite cannot see of the memory-bound kernels: bits, layouts, threads and bounds."""

import ml_dtypes
import numpy as np
import pytest
from ml_dtypes import bfloat16

import opspec
from opspec_cpu.catalogue import simd_kernel
from opspec_cpu.simd.tiling import STREAMING_SIZE

LOSS = {"ignore_index": -100, "label_smoothing": 0.1, "reduction": "none"}
GLU = {"activation": "gelu", "alpha": 1.0, "limit": 1.5, "up_offset": 1.0}
GATED_NORM = {"eps": 1e-5, "group_size": None, "gate_first": True, "activation": "silu"}
ADAMW = {"lr": 0.1, "betas": (0.9, 0.99), "eps": 1e-8, "weight_decay": 0.1, "skip": None}


def normal(*shape, dtype=np.float32):
    return np.random.default_rng(0).standard_normal(shape).astype(dtype)


def kernel(op, suffix=""):
    return simd_kernel(op).backward if suffix else simd_kernel(op).function


def run_all(x, place=np.asarray):
    """Return what each kernel gives for a 4-d `x`, with every input put through `place`."""
    width, table = x.shape[-1], place(x[0, 0, :, : x.shape[-1] // 4])
    vector, labels = place(x[0, 0, 0]), place(np.full(x.shape[:-1], width - 1))
    x, results = place(x), []
    for op, others, options, needs in [
        ("gelu", [], {"approximate": False}, ["x"]),
        ("swiglu", [x], {}, ["gate", "up"]),
        ("glu", [x], GLU, ["gate", "up"]),
        ("gated_rms_norm", [x, vector], GATED_NORM, ["x", "gate"]),
        ("dropout", [], {"rate": 0.3, "seed": 5}, ["x"]),
        ("layer_norm", [vector, vector], {"eps": 1e-5}, ["x"]),
        ("rotary", [table, table], {"interleaved": False}, ["x"]),
        ("rotary", [table, table], {"interleaved": True}, ["x"]),
        ("cross_entropy", [labels], LOSS, ["logits"]),
    ]:
        y = place(kernel(op)(x, *others, **options))
        gradients = kernel(op, "_backward")(y, y, x, *others, needs=needs, **options)
        results += [y, *gradients.values()]
    grads = [x, vector, table]
    state = [[np.ones(grad.shape, np.float32) for grad in grads] for _ in range(3)]
    kernel("adamw")(state[0], grads, *state[1:], np.array(0), master_params=None, **ADAMW)
    unscaled, _ = kernel("unscale_gradients")(grads, 3.0)
    return [*results, *state[0], *unscaled, *kernel("quantize_fp8")(x, 2.0, format="e4m3")]


def assert_same_bits(got, expected):
    for a, b in zip(got, expected, strict=True):
        assert (a.shape, a.dtype, a.tobytes()) == (b.shape, b.dtype, b.tobytes())


@pytest.mark.parametrize("shape", [(1, 1, 1, 2**18), (2, 3, 700, 64), (1, 1, 3, 100_001)])
def test_threads_change_no_bit(shape, monkeypatch):
    x = normal(*shape)
    monkeypatch.setattr("opspec_cpu.simd.threads._POOL_SIZE", 1)
    expected = run_all(x)
    monkeypatch.setattr("opspec_cpu.simd.threads._POOL_SIZE", 3)
    assert_same_bits(run_all(x), expected)


@pytest.mark.parametrize("reduction", ["mean", "sum"])
@pytest.mark.parametrize("rows", [0, 1, 3000])
def test_the_last_task_reduces_the_losses_on_any_thread_count(reduction, rows, monkeypatch):
    logits, labels = normal(rows, 500), np.where(np.arange(rows) % 7 == 3, -100, 9)
    options, found = LOSS | {"reduction": reduction}, set()
    for threads in (1, 2, 16):
        monkeypatch.setattr("opspec_cpu.simd.threads._POOL_SIZE", threads)
        found.add(kernel("cross_entropy")(logits, labels, **options).item())
    exact = opspec.get("cross_entropy", backend="reference")(np.float64(logits), labels, **options)
    assert list(found) == [pytest.approx(exact, rel=1e-6)]


@pytest.mark.parametrize("width", [64, 1001])
def test_streamed_stores_change_no_bit(width):
    x = normal(STREAMING_SIZE // (3 * width) + 1, 1, 3, width)
    rowwise = [y for y in zip(run_all(x), run_all(x[:5]), strict=True) if y[0].ndim == 4]
    assert len(rowwise) > 20
    assert_same_bits([large[:5] for large, _ in rowwise], [small for _, small in rowwise])


@pytest.mark.parametrize("dtype", [np.float32, bfloat16])
@pytest.mark.parametrize("at_end", [False, True])
def test_row_kernels_stay_inside_their_inputs_and_never_write_to_them(dtype, at_end, fenced):
    for width in (19, 75):
        x = normal(1, 2, 3, width, dtype=dtype)
        assert_same_bits(run_all(x, lambda array: fenced(array, at_end)), run_all(x))


def test_a_streamed_norm_counts_each_element_of_an_odd_row_once():
    x, ones = normal(STREAMING_SIZE // 256, 257), np.ones(257, np.float32)
    y, backward = kernel("layer_norm")(x, None, None, eps=0.0), kernel("layer_norm", "_backward")
    found = backward(np.ones_like(x), y, x, ones, ones, needs=["x", "weight", "bias"], eps=0.0)
    np.testing.assert_array_equal(found["bias"], len(x))
    np.testing.assert_allclose(found["weight"], y.sum(0, np.float64), atol=5e-3)


def scrambled(random, shape):
    """Return an array whose axes are permuted, and some of them sliced, flipped or broadcast."""
    order, steps = random.permutation(len(shape)), random.choice([1, 1, 1, 2, -1, 0], len(shape))
    memory = normal(*(shape[axis] * abs(steps[axis]) or 1 for axis in order))
    array = memory.transpose(np.argsort(order))[tuple(np.s_[:: step or 1] for step in steps)]
    return np.broadcast_to(array, shape)


def test_any_layout_gives_the_bits_of_a_contiguous_one():
    random, swiglu = np.random.default_rng(0), opspec.get("swiglu", backend="cpu")
    for _ in range(300):
        shape = tuple(random.choice([1, 1, 2, 3, 17], random.integers(1, 7)).tolist())
        gate, up = scrambled(random, shape), scrambled(random, shape)
        assert_same_bits([swiglu(gate, up)], [swiglu(gate.copy(), up.copy())])


def test_a_channels_last_input_gives_a_channels_last_result():
    x = normal(2, 5, 6, 3).transpose(0, 3, 1, 2)
    assert opspec.get("gelu", backend="cpu")(x).strides == x.strides


@pytest.mark.parametrize("seed", [0, 7, 2**63 + 11])
@pytest.mark.parametrize("x", [normal(), normal(1000), normal(3, 2, 3, 2, 2, 21).T.copy().T])
def test_dropout_draws_the_references_bits(x, seed):
    ours, reference = (opspec.get("dropout", backend=name) for name in ("cpu", "reference"))
    np.testing.assert_array_equal(ours(x, rate=0.5, seed=seed), reference(x, rate=0.5, seed=seed))


def test_unscaled_gradients_are_aligned_and_apart():
    grads = [normal(size) for size in (1, 0, 17, 3)]
    unscaled, _ = opspec.get("unscale_gradients", backend="cpu")(grads, 2.0)
    assert all(array.ctypes.data % 64 == 0 for array in unscaled)
    assert_same_bits(unscaled, [grad / 2 for grad in grads])


@pytest.mark.parametrize(("format", "name"), [("e4m3", "float8_e4m3fn"), ("e5m2", "float8_e5m2")])
def test_every_tie_and_its_neighbours_round_to_the_nearest_fp8(format, name):
    ties = np.arange(2**16, dtype=np.uint32) << 16
    x = np.concatenate([ties - 1, ties, ties + 1]).view(np.float32)
    dtype = getattr(ml_dtypes, name)
    largest = np.float32(ml_dtypes.finfo(dtype).max)
    with np.errstate(invalid="ignore"):
        expected = x.clip(-largest, largest).astype(dtype)
    got, is_number = kernel("quantize_fp8")(x, 1.0, format=format)[0], ~np.isnan(x)
    assert got[is_number].tobytes() == expected[is_number].tobytes()
    assert np.isnan(got[~is_number]).all()
