"""What a tiny eager call costs beyond PyTorch's own, in microseconds, on one thread.

    python benchmarks/small_calls.py [--gradients]

Each is timed on one shape again and again, and on shapes that the process has not met before.
"""

import argparse
import statistics
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import randn
from torch.nn import functional

import opspec
from opspec_conformance._bench.rounds import time_rounds

ROUNDS, CALLS = 9, 32
_Function = Callable[..., Any]


def rotate(x: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor) -> torch.Tensor:
    a, b = x.chunk(2, -1)
    return torch.cat([a * cos - b * sin, b * cos + a * sin], -1)


def layer_norm(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor) -> torch.Tensor:
    return functional.layer_norm(x, x.shape[-1:], weight, bias)


# PyTorch's own function, and the arguments for two small sizes.
CALLS_OF: dict[str, tuple[_Function, Callable[[int, int], tuple[torch.Tensor, ...]]]] = {
    "attention": (
        functional.scaled_dot_product_attention,
        lambda m, n: (randn(1, 2, 1, m), randn(1, 2, n, m), randn(1, 2, n, m)),
    ),
    "cross_entropy": (functional.cross_entropy, lambda m, n: (randn(n, m), torch.randint(m, (n,)))),
    "gelu": (functional.gelu, lambda m, n: (randn(n, m),)),
    "layer_norm": (layer_norm, lambda m, n: (randn(n, m), randn(m), randn(m))),
    "linear": (torch.matmul, lambda m, n: (randn(1, 1, m), randn(n, m).T)),
    "rms_norm": (
        lambda x, weight: functional.rms_norm(x, x.shape[-1:], weight, 1e-6),
        lambda m, n: (randn(n, m), randn(m)),
    ),
    "rotary": (rotate, lambda m, n: (randn(1, n, 1, 2 * m), randn(1, m), randn(1, m))),
    "softmax": (partial(torch.softmax, dim=-1), lambda m, n: (randn(n, m),)),
    "swiglu": (
        lambda gate, up: functional.silu(gate) * up,
        lambda m, n: (randn(n, m), randn(n, m)),
    ),
}


def microseconds(op: str, sizes: list[tuple[int, int]], gradients: bool) -> list[float]:
    """Of opspec and of PyTorch. Each round takes the next `CALLS` sizes."""
    theirs, make = CALLS_OF[op]
    calls = [make(*each) for each in sizes]

    def both_passes(function: _Function, *arrays: torch.Tensor) -> torch.Tensor:
        first, *others = arrays
        y = function(x := first.detach().requires_grad_(), *others)
        return torch.autograd.grad(y, x, y.detach())[0]

    def step(function: _Function) -> Callable[[], object]:
        function = partial(both_passes, function) if gradients else function
        batches = iter([calls[start : start + CALLS] for start in range(0, len(calls), CALLS)])
        return lambda: [function(*arrays).ndim for arrays in next(batches)]

    times = time_rounds({"ours": step(opspec.get(op)), "theirs": step(theirs)}, ROUNDS)
    return [1e3 * statistics.median(series) / CALLS for series in times.values()]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--gradients", action="store_true", help="also the first input's gradient")
    gradients = parser.parse_args().gradients
    torch.set_num_threads(1)
    new = [(m, n) for m in range(17, 17 + ROUNDS * CALLS // 8) for n in range(2, 10)]
    print("| Operator | Repeated: PyTorch | opspec adds | New shapes: PyTorch | opspec adds |")
    for op in CALLS_OF:
        pairs = [microseconds(op, sizes, gradients) for sizes in ([(16, 4)] * ROUNDS * CALLS, new)]
        print(f"| {op} |", *(f"{theirs:.1f} | {own - theirs:+.1f} |" for own, theirs in pairs))


if __name__ == "__main__":
    main()
