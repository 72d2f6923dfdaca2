"""Time and memory of the recurrences' fallbacks on one core, each call in a process of its own."""

import multiprocessing
import resource
import time
from collections.abc import Callable

import torch
from torch import Tensor, rand, randn

from opspec._backends.fallback import FALLBACK
from opspec._dispatch import registry

STEPS = (1, 2048)
DATA = (*STEPS, 16, 128)


def delta(decays: tuple[int, ...]) -> list[Tensor]:
    return [randn(DATA), randn(DATA) / 16, randn(DATA), -rand(decays) / 9, rand(DATA[:3])]


def scan(heads: int, width: int, columns: int, a: tuple[int, ...]) -> list[Tensor]:
    b, c = (randn(*STEPS, 1, columns) for _ in range(2))
    return [randn(*STEPS, heads, width), rand(*STEPS, heads) / 9, -rand(a), b, c]


CALLS: dict[str, tuple[str, Callable[[], list[Tensor]]]] = {
    "a decay for each head": ("gated_delta_rule", lambda: delta(DATA[:3])),
    "a decay for each row": ("gated_delta_rule", lambda: delta(DATA)),
    "Mamba-2": ("selective_scan", lambda: scan(16, 128, 128, (16,))),
    "Mamba": ("selective_scan", lambda: scan(2048, 1, 16, (2048, 16))),
}


def peak_gigabytes() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6


def measure(name: str, gradients: bool) -> None:
    op, make = CALLS[name]
    arrays = [x.requires_grad_(gradients) for x in make()]
    options = {"normalize": True} if op == "gated_delta_rule" else {}
    kernels = (k for k in registry.kernels("torch") if k.kernel.op == op)
    fallback = next(k for k in kernels if k.kernel.name == FALLBACK)
    before, start = peak_gigabytes(), time.process_time()
    y, state = fallback.run(fallback.contract.bind(arrays, options))
    if gradients:
        (y.sum() + state.sum()).backward()
    seconds, held = time.process_time() - start, peak_gigabytes() - before
    print(f"{op}, {name}, {gradients=}: {seconds:.1f} s, {held:.1f} GB")


if __name__ == "__main__":
    torch.set_num_threads(1)
    for each in CALLS:
        for with_gradients in (False, True):
            process = multiprocessing.get_context("fork").Process(
                target=measure, args=(each, with_gradients)
            )
            process.start()
            process.join()
