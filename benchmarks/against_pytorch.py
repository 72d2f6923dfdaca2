"""Time opspec on CPU tensors against the faster of PyTorch eager and `torch.compile`.

    python benchmarks/against_pytorch.py [softmax] [attention] [memory] [--rounds N]

Times are of one forward and one backward pass in float32. Each round runs all three contenders,
so a change in the machine's load falls on them alike. The memory table needs Linux.
"""

import os

# NumPy asks for huge pages by default. Without them PyTorch would lose on page faults alone.
os.environ["THP_MEM_ALLOC_ENABLE"] = "1"

import argparse
import multiprocessing
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

import opspec

Shape = tuple[int, ...]

SOFTMAX_SHAPES: list[Shape] = [
    (1, 32, 4, 512, 512),
    (1, 32, 4, 509, 509),
    (1, 48, 4, 384, 384),
    (1, 21, 3, 700, 701),
    (2, 16, 8, 256, 1000),
]
ATTENTION_SHAPES: list[Shape] = [
    (4, 12, 512, 64),
    (4, 12, 509, 64),
    (3, 10, 601, 72),
    (8, 12, 384, 64),
    (2, 12, 1024, 64),
]
MEMORY_LENGTHS = [2048, 4096, 8192, 16384]
MEMORY_HEADS, MEMORY_DEPTH = 4, 64


class Problem(NamedTuple):
    op: str
    arrays: list[Tensor]
    options: dict[str, Any]
    pytorch: Callable[..., Tensor]


def softmax_problem(shape: Shape) -> Problem:
    def pytorch(x: Tensor, mask: Tensor, bias: Tensor) -> Tensor:
        return torch.softmax(x + bias + mask, dim=-1)

    batch, groups, heads, rows, width = shape
    mask = torch.randn(batch, groups, 1, 1, width)
    bias = torch.randn(batch, 1, heads, rows, width, requires_grad=True)
    x = torch.randn(shape, requires_grad=True)
    return Problem("softmax", [x], {"mask": mask, "bias": bias}, pytorch)


def attention_problem(shape: Shape) -> Problem:
    def pytorch(q: Tensor, k: Tensor, v: Tensor, causal: bool) -> Tensor:
        return scaled_dot_product_attention(q, k, v, is_causal=causal)

    qkv = [torch.randn(shape, requires_grad=True) for _ in range(3)]
    return Problem("attention", qkv, {"causal": True}, pytorch)


def step(function: Callable[..., Tensor], problem: Problem, cotangent: Tensor) -> list[Tensor]:
    """The output and every gradient."""
    inputs = [*problem.arrays, *problem.options.values()]
    sources = [x for x in inputs if isinstance(x, Tensor) and x.requires_grad]
    output = function(*problem.arrays, **problem.options)
    return [output.detach(), *torch.autograd.grad(output, sources, cotangent)]


def time_rounds(problem: Problem, rounds: int) -> dict[str, list[float]]:
    """Each contender's milliseconds in each round, once their results have been compared."""
    torch.compiler.reset()
    contenders = {
        "opspec": opspec.get(problem.op),
        "eager": problem.pytorch,
        "compiled": torch.compile(problem.pytorch, fullgraph=True, dynamic=False),
    }
    cotangent = torch.randn(problem.arrays[0].shape)
    expected = step(problem.pytorch, problem, cotangent)
    for function in contenders.values():
        for got, wanted in zip(step(function, problem, cotangent), expected, strict=True):
            torch.testing.assert_close(got, wanted, rtol=0, atol=1e-5 * wanted.abs().max().item())
    del expected, got, wanted

    names = list(contenders)
    times: dict[str, list[float]] = {name: [] for name in names}
    for index in range(rounds):
        first = index % len(names)  # Each takes its turn at running first.
        for name in names[first:] + names[:first]:
            start = time.perf_counter()
            step(contenders[name], problem, cotangent)
            times[name].append(1e3 * (time.perf_counter() - start))
    return times


def print_speed(make: Callable[[Shape], Problem], shapes: list[Shape], rounds: int) -> None:
    print("| Shape | Kernel | opspec, ms | Eager, ms | Compiled, ms | Ratio | Quartiles |")
    print("|---|---|---|---|---|---|---|")
    for shape in shapes:
        problem = make(shape)
        times = time_rounds(problem, rounds)
        medians = {name: statistics.median(series) for name, series in times.items()}
        peer = min("eager", "compiled", key=medians.__getitem__)
        ratios = [theirs / ours for theirs, ours in zip(times[peer], times["opspec"], strict=True)]
        low, ratio, high = statistics.quantiles(ratios, n=4, method="inclusive")
        kernel = opspec.explain(problem.op, *problem.arrays, **problem.options).chosen
        columns = " | ".join(f"{median:.1f}" for median in medians.values())
        row = f"| {shape} | {kernel} | {columns} | {ratio:.2f} | {low:.2f} to {high:.2f} |"
        print(row, flush=True)


def resident_mib(field: str) -> float:
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(field)) / 1024


def attention_peak_mib(length: int) -> float:
    """How far one step raises this process's memory, inputs and gradients included."""

    def run(length: int) -> None:
        shape = (1, MEMORY_HEADS, length, MEMORY_DEPTH)
        step(opspec.get("attention"), attention_problem(shape), torch.randn(shape))

    run(256)  # Loads the kernels.
    before = resident_mib("VmRSS")
    run(length)
    return resident_mib("VmHWM") - before


def print_memory() -> None:
    print("| Length | Peak, MiB | KiB a token | All scores would take, MiB |")
    print("|---|---|---|---|")
    spawn = multiprocessing.get_context("spawn")
    # A process for each length, since a peak is never forgotten. The first only fills the
    # compiler's cache, because compiling has a peak of its own.
    with ProcessPoolExecutor(1, mp_context=spawn, max_tasks_per_child=1) as pool:
        pool.submit(attention_peak_mib, 256).result()
        for length in MEMORY_LENGTHS:
            peak = pool.submit(attention_peak_mib, length).result()
            scores = MEMORY_HEADS * length * length * 4 / 2**20
            print(f"| {length} | {peak:.0f} | {1024 * peak / length:.1f} | {scores:.0f} |")


def main() -> None:
    tables = ["softmax", "attention", "memory"]
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("tables", nargs="*", help=f"any of {', '.join(tables)}; by default, all")
    parser.add_argument("--rounds", type=int, default=15, help="timed rounds for each shape")
    arguments = parser.parse_args()
    chosen, rounds = arguments.tables or tables, arguments.rounds
    if not set(chosen) <= set(tables):
        parser.error(f"choose tables from {', '.join(tables)}; got {', '.join(chosen)}")
    if rounds < 2:
        parser.error(f"--rounds must be at least 2, got {rounds}")

    torch.manual_seed(0)
    print(f"PyTorch {torch.__version__}, {torch.get_num_threads()} threads")
    print("Ratio: the faster peer's time over opspec's, as the median of the rounds.")
    if "softmax" in chosen:
        print("\nSoftmax with a mask and a learned bias\n")
        print_speed(softmax_problem, SOFTMAX_SHAPES, rounds)
    if "attention" in chosen:
        print("\nCausal attention\n")
        print_speed(attention_problem, ATTENTION_SHAPES, rounds)
    if "memory" in chosen:
        print(f"\nCausal attention on (1, {MEMORY_HEADS}, length, {MEMORY_DEPTH})\n")
        print_memory()


if __name__ == "__main__":
    main()
