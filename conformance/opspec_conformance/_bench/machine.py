"""What this machine can do at best, and how much memory a step takes."""

import ctypes
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np

from opspec import Framework
from opspec._dispatch import registry
from opspec_conformance._bench.rounds import seconds
from opspec_conformance._tolerances.formats import Values

_COPIED = 2**28  # Bytes: more than a cache holds.
_LONG_ENOUGH = 0.02  # Seconds.


@dataclass(frozen=True)
class Limits:
    """The peak rates measured in this run: of a large copy, and of a large matrix product."""

    backend: str
    device: str
    dtype: str
    bytes_a_second: float
    operations_a_second: float


def limits(backend: str, device: str, dtype: str, threads: int) -> Limits:
    framework = registry.kernels(backend)[0].framework
    with framework.placed_on(device):
        rates = _copy_rate(framework, device, threads), _product_rate(framework, device, dtype)
    return Limits(backend, device, dtype, *rates)


def _copy_rate(framework: Framework, device: str, threads: int) -> float:
    """Bytes read and written in a second, in a copy between arrays that already exist."""
    source, target = np.ones((2, threads, _COPIED // 4 // threads), np.float32)
    if device == "cpu":
        with ThreadPoolExecutor(threads) as pool:
            return 2 * _COPIED / _best(lambda: list(pool.map(np.copyto, target, source)))
    moved = [framework.to_device(framework.from_numpy(x), device) for x in (target, source)]
    wait = partial(framework.synchronize, device)
    return 2 * _COPIED / _best(lambda: framework.assign(*moved), wait)


def _product_rate(framework: Framework, device: str, dtype: str) -> float:
    """Floating-point operations in a second of a large matrix product. A CPU's are float32."""
    dtype = "float32" if device == "cpu" and dtype != "float64" else dtype
    for size in (512, 1024, 2048, 4096, 8192):
        values = np.random.default_rng(0).standard_normal((size, size), np.float32).astype(dtype)
        if (best := _product_seconds(framework, device, values)) > _LONG_ENOUGH:
            break
    return 2 * size**3 / best


def _product_seconds(framework: Framework, device: str, values: Values) -> float:
    """Time a matrix product, with the faster of NumPy's BLAS and the framework's."""
    times = [_best(lambda: values @ values)] if device == "cpu" else []
    if framework.provides("namespace"):
        x, xp = framework.to_device(framework.from_numpy(values), device), framework.namespace()
        times.append(_best(lambda: xp.matmul(x, x), lambda: framework.synchronize(device)))
    return min(times)


def _best(launch: Callable[[], object], wait: Callable[[], None] = lambda: None) -> float:
    def step() -> None:
        launch()
        wait()

    return min(seconds(step) for _ in range(5))


def peak_memory(step: Callable[[], object], framework: Framework, device: str) -> int | None:
    """Run `step`, and return the most bytes that it held at once, if that can be known."""
    if device != "cpu":
        return framework.peak_memory(step, device)
    reset = Path("/proc/self/clear_refs")
    libc = ctypes.CDLL(None) if os.access(reset, os.W_OK) else None
    if libc is None or not hasattr(libc, "malloc_trim"):  # Measuring needs Linux and glibc.
        step()
        return None
    libc.malloc_trim(0)  # Freed memory that the C library keeps would be reused unseen.
    reset.write_text("5")  # Resets VmHWM, the peak of resident memory.
    before = _resident("VmRSS")
    step()
    return _resident("VmHWM") - before


def _resident(field: str) -> int:
    lines = Path("/proc/self/status").read_text().splitlines()
    return 1024 * next(int(line.split()[1]) for line in lines if line.startswith(field))
