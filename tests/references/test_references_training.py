"""The references that carry state, over whole runs, and the casts to fp8, value by value."""

import ml_dtypes
import numpy as np
import pytest
import torch

import opspec

adamw, quantize_fp8, unscale_gradients, update_fp8_scale, update_loss_scale = (
    opspec.get(op, backend="reference")
    for op in (
        "adamw",
        "quantize_fp8",
        "unscale_gradients",
        "update_fp8_scale",
        "update_loss_scale",
    )
)
SHAPES = [(3, 4), (5,), ()]
FLOAT32_MAX = np.finfo(np.float32).max


def zeros(dtype):
    return [np.zeros(shape, dtype) for shape in SHAPES]


def draw(rng, dtype, size=1.0):
    return [np.asarray(size * rng.standard_normal(shape), dtype) for shape in SHAPES]


def scaler_state(scale):
    return np.array(scale, np.float32), np.array(0), np.array(0)


@pytest.mark.parametrize("size", [1.0, 1e-8], ids=["ordinary", "gradients near eps"])
def test_adamw_follows_torch_for_thirty_steps(size):
    rng, decays = np.random.default_rng(0), [0.1, 0.0, 0.5]
    params, state = draw(rng, "f8"), (zeros("f8"), zeros("f8"), np.array(0))
    peers = [torch.tensor(p) for p in params]
    groups = [{"params": [p], "weight_decay": d} for p, d in zip(peers, decays, strict=True)]
    optimizer = torch.optim.AdamW(groups, lr=0.02)
    for _ in range(30):
        grads = draw(rng, "f8", size)
        adamw(params, grads, *state, lr=0.02, weight_decay=decays)
        for peer, grad in zip(peers, grads, strict=True):
            peer.grad = torch.tensor(grad)
        optimizer.step()

    assert state[2] == 30
    for param, m, v, peer in zip(params, *state[:2], peers, strict=True):
        np.testing.assert_allclose(param, peer, rtol=1e-12)
        np.testing.assert_allclose(m, optimizer.state[peer]["exp_avg"], rtol=1e-12)
        np.testing.assert_allclose(v, optimizer.state[peer]["exp_avg_sq"], rtol=1e-12)


def test_mixed_precision_follows_torch_grad_scaler_through_overflows():
    """Float16 parameters with master copies here, and float32 parameters there."""
    rng = np.random.default_rng(0)
    masters, state = draw(rng, "f4"), (zeros("f4"), zeros("f4"), np.array(0))
    params, scaling = [p.astype("f2") for p in masters], scaler_state(2**15)
    peers = [torch.tensor(p) for p in masters]
    optimizer = torch.optim.AdamW(peers, lr=1e-4)
    scaler = torch.amp.GradScaler("cpu", init_scale=2**15, growth_interval=3)
    for _ in range(40):
        with np.errstate(over="ignore"):
            scaled = draw(rng, "f2", scaler.scale(torch.ones(())).item())
        grads, found_inf = unscale_gradients(scaled, scaling[0])
        adamw(params, grads, *state, lr=1e-4, master_params=masters, skip=found_inf)
        scaling = update_loss_scale(*scaling, found_inf, growth_interval=3)
        for peer, grad in zip(peers, scaled, strict=True):
            peer.grad = torch.tensor(grad).float()
        scaler.step(optimizer)
        scaler.update()
        assert scaling[0] == scaler.get_scale()

    assert 20 < state[2] == optimizer.state[peers[0]]["step"].item() < 40
    for param, master, peer in zip(params, masters, peers, strict=True):
        np.testing.assert_allclose(master, peer, rtol=2e-6)
        np.testing.assert_array_equal(param, master.astype("f2"), strict=True)


def test_unscaling_widens_what_would_underflow():
    (grad,), found_inf = unscale_gradients([np.float16([2**-20, 65504])], 2.0**16)
    np.testing.assert_array_equal(grad, np.float32([2**-36, 65504 / 2**16]), strict=True)
    assert not found_inf


@pytest.mark.parametrize(
    ("start", "overflows", "options", "scales"),
    [
        (8, "101100", {"backoff_interval": 2, "growth_interval": 2}, [8, 8, 8, 4, 4, 8]),
        (8, "111", {"backoff_factor": 0.25, "min_scale": 1}, [2, 1, 1]),
        (1, "0000", {"growth_factor": 3, "growth_interval": 2}, [1, 3, 3, 9]),
        (2.0**126, "001", {"growth_interval": 1}, [2.0**127, 2.0**127, 2.0**126]),
    ],
)
def test_loss_scale_sequence(start, overflows, options, scales):
    state = scaler_state(start)
    for overflow, scale in zip(overflows, scales, strict=True):
        state = update_loss_scale(*state, np.array(overflow == "1"), **options)
        assert state[0] == scale


@pytest.mark.parametrize(
    ("options", "scales"),
    [
        ({}, [224, 56, 56, 56, 448]),
        ({"power_of_two": True}, [128, 32, 32, 32, 256]),
        ({"algorithm": "most_recent"}, [224, 56, 448, 448, 448]),
        ({"format": "e5m2", "margin": 7}, [224, 56, 56, 56, 448]),
        ({"algorithm": "most_recent", "interval": 2}, [224, 224, 56, 56, 448]),
    ],
)
def test_delayed_scaling_sequence(options, scales):
    scale, history = np.array(1, np.float32), np.zeros(3, np.float32)
    for step, (peak, expected) in enumerate(zip([2, 8, 1, 1, 1], scales, strict=True)):
        _, amax = quantize_fp8(np.float32([0.5, -peak]), scale)
        history[0] = max(history[0], amax)
        scale, history = update_fp8_scale(scale, history, step=step, **options)
        assert scale == expected


def test_fp8_scale_at_the_ends_of_float32():
    history = np.float32([[2.0**-126, FLOAT32_MAX, 0, np.inf, np.nan]])
    old = np.full(5, 3, np.float32)
    assert update_fp8_scale(old, history)[0].tolist() == [FLOAT32_MAX, 448 / FLOAT32_MAX, 3, 3, 3]
    floored, _ = update_fp8_scale(old, history, power_of_two=True, margin=20)
    assert floored.tolist() == [2.0**107, 2.0**-126, 3, 3, 3]


def test_power_of_two_scale_is_exact_beside_every_power():
    exact = np.float32(448 * 2.0 ** np.arange(-110, 110))
    amax = np.concat([exact, np.nextafter(exact, 0), np.nextafter(exact, np.inf)])
    scale, _ = update_fp8_scale(np.ones_like(amax), amax[None], power_of_two=True)
    np.testing.assert_array_equal(scale, np.ldexp(0.5, np.frexp(448 / amax)[1]))


@pytest.mark.parametrize("scale", [1.0, 0.3])
@pytest.mark.parametrize(
    ("format", "dtype", "mantissa", "lowest_exponent", "largest"),
    [("e4m3", ml_dtypes.float8_e4m3fn, 3, -6, 448), ("e5m2", ml_dtypes.float8_e5m2, 2, -14, 57344)],
)
@np.errstate(invalid="ignore")
def test_cast_of_every_float16(format, dtype, mantissa, lowest_exponent, largest, scale):
    x = np.arange(2**16, dtype=np.uint16).view(np.float16)
    clipped = np.clip((x.astype("f4") * np.float32(scale)).astype("f8"), -largest, largest)
    unit = 2 ** (np.floor(np.log2(np.maximum(np.abs(clipped), 2.0**lowest_exponent))) - mantissa)
    expected = unit * np.rint(clipped / unit)

    y, amax = quantize_fp8(x, scale, format=format)
    assert y.dtype == dtype
    np.testing.assert_array_equal(y.astype("f8"), expected)
    np.testing.assert_array_equal(np.signbit(y.astype("f8"))[x == x], np.signbit(x)[x == x])
    assert np.isnan(amax)


@pytest.mark.parametrize(("x", "expected"), [([1, -3], 3), ([1, -np.inf], np.inf), ([], 0)])
def test_amax_is_taken_before_scaling(x, expected):
    _, amax = quantize_fp8(np.float16(x), 100.0)
    np.testing.assert_array_equal(amax, np.array(expected, np.float32), strict=True)
