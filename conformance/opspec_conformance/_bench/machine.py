"""What this machine can do at best, and how much memory a step takes."""

import ctypes
import os
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from opspec import Framework
from opspec_conformance._tolerances.formats import Values

_COPIED = 2**28  # Bytes: more than a cache holds.
_LONG_ENOUGH = 0.02  # Seconds.


def copy_rate(framework: Framework, device: str, threads: int) -> float:
    """Bytes read and written in a second, in a copy between arrays that already exist."""
    source, target = np.ones((2, threads, _COPIED // 4 // threads), np.float32)
    if device == "cpu":
        with ThreadPoolExecutor(threads) as pool:
            return 2 * _COPIED / _best(lambda: list(pool.map(np.copyto, target, source)))
    moved = [framework.to_device(framework.from_numpy(x), device) for x in (target, source)]

    def copy() -> None:
        framework.assign(*moved)
        framework.synchronize(device)

    return 2 * _COPIED / _best(copy)


def product_rate(framework: Framework, device: str, dtype: str) -> float:
    """Floating-point operations in a second of a large matrix product. A CPU's are float32."""
    dtype = "float32" if device == "cpu" and dtype != "float64" else dtype
    for size in (512, 1024, 2048, 4096, 8192):
        values = np.random.default_rng(0).standard_normal((size, size), np.float32).astype(dtype)
        seconds = _product_seconds(framework, device, values)
        if seconds > _LONG_ENOUGH:
            break
    return 2 * size**3 / seconds


def _product_seconds(framework: Framework, device: str, values: Values) -> float:
    """With the quicker of NumPy's BLAS and the framework's."""
    seconds = [_best(lambda: values @ values)] if device == "cpu" else []
    if framework.provides("namespace"):
        x, xp = framework.to_device(framework.from_numpy(values), device), framework.namespace()

        def multiply() -> None:
            xp.matmul(x, x)
            framework.synchronize(device)

        seconds.append(_best(multiply))
    return min(seconds)


def _best(function: Callable[[], object]) -> float:
    def once() -> float:
        start = time.perf_counter()
        function()
        return time.perf_counter() - start

    return min(once() for _ in range(5))


def peak_memory(step: Callable[[], object], framework: Framework, device: str) -> int | None:
    """Run `step`, and return the most bytes that it held at once, if that can be known."""
    if device != "cpu":
        return framework.peak_memory(step, device)
    reset = Path("/proc/self/clear_refs")
    libc = ctypes.CDLL(None) if os.access(reset, os.W_OK) else None
    if libc is None or not hasattr(libc, "malloc_trim"):  # It takes Linux, and glibc.
        step()
        return None
    libc.malloc_trim(0)  # Freed memory that the C library keeps would be reused unseen.
    reset.write_text("5")
    before = _resident("VmRSS")
    step()
    return _resident("VmHWM") - before


def _resident(field: str) -> int:
    lines = Path("/proc/self/status").read_text().splitlines()
    return 1024 * next(int(line.split()[1]) for line in lines if line.startswith(field))
