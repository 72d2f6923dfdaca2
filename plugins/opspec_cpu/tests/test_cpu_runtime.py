"""Registration, threads, forks, the disk cache and other processors."""

import os
import platform
import subprocess
import sys
import textwrap
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import opspec

PRELUDE = """
import os, sys, numpy as np, opspec
x = np.random.default_rng(0).standard_normal((512, 1024), np.float32)
softmax = opspec.get("softmax", backend="cpu")
"""


def python(*arguments, **environment):
    command = [sys.executable, *arguments]
    done = subprocess.run(
        command, env=os.environ | environment, capture_output=True, text=True, timeout=300
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def script(source, **environment):
    return python("-c", PRELUDE + textwrap.dedent(source), **environment)


def test_a_numba_that_cannot_load_leaves_the_reference():
    source = """
        import sys, numpy as np, opspec
        sys.modules["numba"] = None
        print(opspec.explain("softmax", np.ones((512, 1024), np.float32)).chosen)
    """
    assert python("-c", textwrap.dedent(source)).strip() == "reference/reference"


def test_a_call_leaves_no_trace_in_the_process(monkeypatch):
    monkeypatch.delenv("OMP_WAIT_POLICY")
    script("""
        assert "cpu/simd" in str(opspec.explain("softmax", x))
        softmax(x)
        assert "torch" not in sys.modules and "OMP_WAIT_POLICY" not in os.environ
    """)


def test_mha_agrees_with_the_reference():
    random = np.random.default_rng(0)
    x, weights = random.standard_normal((2, 33, 48)), random.standard_normal((4, 48, 48)) / 7

    def mha(backend, dtype):
        run = opspec.get("mha", backend=backend)
        return run(x.astype(dtype), opspec.MhaWeights(*weights.astype(dtype)), heads=4, causal=True)

    np.testing.assert_allclose(mha("cpu", np.float32), mha("reference", np.float64), atol=1e-5)


def test_dropout_without_a_seed_follows_numpys_generator():
    q = np.ones((1, 2, 40, 8), np.float32)
    attention = opspec.get("attention", backend="cpu")
    np.random.seed(0)
    first, second = (attention(q, q, q, dropout=0.5) for _ in range(2))
    np.random.seed(0)
    np.testing.assert_array_equal(attention(q, q, q, dropout=0.5), first)
    assert not np.array_equal(first, second)


def test_concurrent_calls_give_the_same_bits():
    q = np.random.default_rng(0).standard_normal((1, 3, 300, 32), np.float32)
    attention = opspec.get("attention", backend="cpu")
    with ThreadPoolExecutor(4) as pool:
        results = pool.map(lambda _: attention(q, q, q, causal=True).tobytes(), range(40))
    assert len(set(results)) == 1


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.parametrize("before", ["softmax(x)", "import torch; torch.from_numpy(x).exp().sum()"])
def test_forked_child_of_a_threaded_parent(before):
    script(f"""
        import signal
        {before}
        if os.fork() == 0:
            signal.alarm(120)
            os._exit(0 if np.allclose(softmax(x).sum(1), 1) else 1)
        assert os.wait()[1] == 0
    """)


def test_starting_the_pool_keeps_pytorchs_thread_count():
    script("""
        import torch
        torch.set_num_threads(1)
        softmax(x)
        assert torch.get_num_threads() == 1
    """)


def test_second_process_compiles_nothing():
    script("softmax(x)")
    log = script("softmax(x)", NUMBA_DEBUG_CACHE="1")
    assert "data loaded" in log
    assert "data saved" not in log


@pytest.mark.extended
def test_a_damaged_cache_is_compiled_again(tmp_path):
    call = "assert np.allclose(softmax(x[:2]).sum(1), 1)"
    script(call, NUMBA_CACHE_DIR=str(tmp_path))
    for pattern, kept in (("*.nbc", 0), ("*.nbi", 20)):
        for file in tmp_path.rglob(pattern):
            file.write_bytes(file.read_bytes()[:kept])
        script(call, NUMBA_CACHE_DIR=str(tmp_path))
    assert "data saved" not in script(call, NUMBA_CACHE_DIR=str(tmp_path), NUMBA_DEBUG_CACHE="1")


def test_runs_with_nowhere_to_cache():
    script("""
        from numba.core.caching import CacheImpl
        CacheImpl._locator_classes = []
        assert np.allclose(softmax(x[:2]).sum(1), 1)
    """)


def has_avx2():
    cpuinfo = Path("/proc/cpuinfo")
    return platform.machine() == "x86_64" and cpuinfo.exists() and "avx2" in cpuinfo.read_text()


@pytest.mark.extended
@pytest.mark.skipif(not has_avx2(), reason="runs AVX2 code")
@pytest.mark.parametrize(
    ("name", "features", "lanes"), [("haswell", "+avx2,+fma,+f16c", 8), ("generic", "", 4)]
)
def test_narrower_processors(name, features, lanes):
    """These share the host's cache folder, so they would also fail if it mixed targets."""
    target = {"NUMBA_CPU_NAME": name, "NUMBA_CPU_FEATURES": features}
    assert (
        int(python("-c", "from opspec_cpu.simd.target import LANES; print(LANES)", **target))
        == lanes
    )
    here = Path(__file__).parent
    files = (str(here / f"test_cpu_{part}.py") for part in ("vectors", "softmax", "attention"))
    chosen = "vectors or widths or strides or outer_axes or dropout or segments or bottom_right"
    python("-m", "pytest", "-qx", "-p", "no:cacheprovider", "-k", chosen, *files, **target)


def test_a_large_results_memory_is_reused_only_once_no_view_of_it_is_left():
    softmax, x = opspec.get("softmax", backend="cpu"), np.zeros((2048, 4096), np.float32)
    y = softmax(x)
    address, corner = y.ctypes.data, y[1:][:2, :2].T
    del y
    other = softmax(x, mask=np.arange(4096) > 9)
    assert other.ctypes.data != address
    assert (corner == 1 / 4096).all()
    del corner
    assert softmax(x).ctypes.data == address
