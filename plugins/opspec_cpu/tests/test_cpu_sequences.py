"""The kernels that walk along a sequence stay inside their inputs, whatever the indices hold."""

import numpy as np
import pytest

import opspec
from opspec_cpu.catalogue import simd_kernel

RANDOM = np.random.default_rng(0)


def normal(*shape):
    return RANDOM.standard_normal(shape, np.float32)


def calls(length):
    steps = 2, length, 2
    decays, keys = -np.abs(normal(*steps)), normal(*steps, 19) / 5
    return {
        "causal_conv1d": (normal(2, length, 131), normal(4, 131), normal(131)),
        "gated_delta_rule": (keys, keys, normal(*steps, 21), decays, np.exp(decays)),
        "selective_scan": (normal(*steps, 21), -decays, decays[0, 0], keys, keys),
    }


@pytest.mark.parametrize("op", calls(1))
@pytest.mark.parametrize("length", [1, 23, 24, 25, 33, 70])
@pytest.mark.parametrize("at_end", [False, True])
def test_a_recurrence_stays_inside_its_inputs(op, length, at_end, fenced):
    arrays, ours = calls(length)[op], opspec.get(op, backend="cpu")
    state = ours(*arrays)[1]
    got = ours(*(fenced(x, at_end) for x in arrays), state=fenced(state, at_end))
    expected = opspec.get(op, backend="reference")(*arrays, state=state)
    for a, b in zip(got, expected, strict=True):
        np.testing.assert_allclose(a, b, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("page_size", [3, 16, 24])
@pytest.mark.parametrize("at_end", [False, True])
def test_unchecked_pages_and_lengths_read_nothing_outside(page_size, at_end, fenced):
    q, pool = normal(3, 4, 32), normal(5, page_size, 2, 32)
    table = np.array([[4, 0, 2], [2**40, -1, 7], [1, 3, 3]])
    lengths = np.array([2 * page_size + 1, 2**40, -5])
    options = dict.fromkeys(["query_starts", "scale", "window", "softcap", "sinks"])
    options |= {"causal": True, "k_scale": 1.0, "v_scale": 1.0, "return_lse": False}
    arrays = (fenced(x, at_end) for x in (q, pool, pool, table, lengths))
    got = simd_kernel("paged_attention").function(*arrays, **options)
    expected = opspec.get("paged_attention", backend="reference")(
        q[:1], pool, pool, table[:1], lengths[:1]
    )
    np.testing.assert_allclose(got[:1], expected, atol=1e-5)
    assert np.isfinite(got).all()
