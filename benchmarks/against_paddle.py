"""Time opspec on CPU tensors against Paddle's own operators, eagerly and in a `to_static` graph.

    GLIBC_TUNABLES=glibc.malloc.hugetlb=1 python benchmarks/against_paddle.py [TABLE ...]

Times are of one forward and one backward pass in float32. NumPy asks for huge pages by default;
without that setting Paddle would lose on page faults alone. Paddle's BLAS is given every core.
"""

import argparse
import statistics
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import paddle
from paddle import Tensor
from paddle.nn import functional
from paddle.static.amp.amp_nn import check_finite_and_unscale

import opspec
from opspec_conformance._bench.rounds import ratio, time_rounds
from opspec_conformance._runner.processes import cores
from opspec_paddle.optimizer import AdamW

SOFTMAX_SHAPES = [(1, 16, 4, 512, 512), (1, 21, 3, 350, 701), (2, 8, 4, 256, 1000)]
ATTENTION_SHAPES = [(2, 12, 512, 64), (3, 10, 301, 72), (1, 12, 1024, 64)]
ROWS, WIDTH, HEADS = 1024, 768, 12


class Problem(NamedTuple):
    label: str
    arrays: list[Tensor]
    ours: Callable[..., Any]
    theirs: Callable[..., Any]
    is_comparable: bool = True
    """False where the results are random, or written in place."""


def constant(*shape: int) -> Tensor:
    return paddle.to_tensor(np.random.default_rng().standard_normal(shape, "float32"))


def learned(*shape: int, scale: float = 1.0) -> Tensor:
    tensor = constant(*shape) * scale
    tensor.stop_gradient = False
    return tensor


def softmax_problem(shape: tuple[int, ...]) -> Problem:
    batch, groups, heads, rows, width = shape
    mask, bias = constant(batch, groups, 1, 1, width), learned(batch, 1, heads, rows, width)
    return Problem(
        f"`softmax`, mask and bias, {shape}",
        [learned(*shape), mask, bias],
        lambda x, mask, bias: opspec.get("softmax")(x, mask=mask, bias=bias),
        lambda x, mask, bias: functional.softmax(x + bias + mask),
    )


def attention_problem(shape: tuple[int, ...]) -> Problem:
    def theirs(*qkv: Tensor) -> Tensor:
        # Paddle's first step is to transpose them back, so it works on the same dense memory.
        qkv = tuple(x.transpose((0, 2, 1, 3)) for x in qkv)
        return functional.scaled_dot_product_attention(*qkv, is_causal=True).transpose((0, 2, 1, 3))

    ours = partial(opspec.get("attention"), causal=True)
    return Problem(f"`attention`, causal, {shape}", [learned(*shape) for _ in "qkv"], ours, theirs)


def mha_problem() -> Problem:
    layer = paddle.nn.MultiHeadAttention(WIDTH, HEADS, bias_attr=False)

    def theirs(x: Tensor, *weights: Tensor) -> Tensor:
        for linear, weight in zip(layer.children(), weights, strict=True):
            vars(linear)["weight"] = weight
        return layer(x)

    return Problem(
        f"`mha`, {(2, 128, WIDTH)}",
        [learned(2, 128, WIDTH), *(learned(WIDTH, WIDTH, scale=0.03) for _ in range(4))],
        lambda x, *weights: opspec.get("mha")(x, opspec.MhaWeights(*weights), heads=HEADS),
        theirs,
    )


def adamw_problem() -> Problem:
    def ours(p: Tensor, g: Tensor, m: Tensor, v: Tensor, step: Tensor, *_: Tensor) -> None:
        opspec.get("adamw")([p], [g], [m], [v], step)

    def theirs(p: Tensor, g: Tensor, m: Tensor, v: Tensor, _: Tensor, *rest: Tensor) -> None:
        # What `paddle.optimizer.AdamW` puts in a graph.
        lr, *powers = rest
        options = (0.9, 0.999, 1e-8, 1.0, 0.01, True, False, 1000, False, False, False)
        paddle._C_ops.adamw_(p, g, lr, m, v, None, *powers, None, None, *options)

    state = [constant(ROWS, 4 * WIDTH).abs() for _ in range(4)]
    scalars = [paddle.zeros([], "int64"), *(paddle.full([1], v) for v in (1e-3, 0.9, 0.999))]
    return Problem("`adamw`", [*state, *scalars], ours, theirs, is_comparable=False)


def graph_problems() -> Iterator[Problem]:
    def problem(op: str, arrays: list[Tensor], theirs: Any, **options: Any) -> Problem:
        return Problem(f"`{op}`", arrays, partial(opspec.get(op), **options), theirs)

    x, vector, scale = learned(ROWS, WIDTH), learned(WIDTH), paddle.full([], 8.0)
    yield problem("linear", [x, learned(WIDTH, WIDTH), vector], functional.linear)
    yield problem("swiglu", [x, learned(ROWS, WIDTH)], functional.swiglu)
    dropout = problem("dropout", [x], partial(functional.dropout, p=0.1), rate=0.1)
    yield dropout._replace(is_comparable=False)
    yield adamw_problem()
    yield problem(
        "layer_norm",
        [x, vector, learned(WIDTH)],
        lambda x, weight, bias: functional.layer_norm(x, WIDTH, weight, bias),
    )
    yield problem("gelu", [x], functional.gelu)
    yield softmax_problem((1, 4, 4, 256, 256))
    yield attention_problem((2, HEADS, 256, 64))
    yield mha_problem()
    labels = paddle.randint(WIDTH, shape=[ROWS])
    yield problem("cross_entropy", [x, labels], functional.cross_entropy)
    yield problem(
        "quantize_fp8",
        [x.detach(), scale],
        lambda x, scale: ((x * scale).astype("float8_e4m3fn"), x.abs().max()),
    )
    yield Problem(
        "`unscale_gradients`",
        [x.detach(), scale],
        lambda g, scale: opspec.get("unscale_gradients")([g], scale),
        lambda g, scale: check_finite_and_unscale([g.clone()], scale),
    )


def optimizer_problem(count: int, shape: tuple[int, ...]) -> Problem:
    def step_of(kind: Any) -> Callable[[], None]:
        parameters = [paddle.create_parameter(shape, "float32") for _ in range(count)]
        for parameter in parameters:
            parameter.grad = constant(*shape)
        return kind(parameters=parameters).step

    label = f"`AdamW.step`, {count} of {shape}"
    return Problem(label, [], step_of(AdamW), step_of(paddle.optimizer.AdamW), is_comparable=False)


def in_graph(function: Callable[..., Any]) -> Callable[..., Any]:
    call = paddle.jit.marker.unified(lambda arrays: function(*arrays))

    def outermost(arrays: list[Tensor]) -> Any:
        return call(arrays)

    graph = paddle.jit.to_static(outermost, full_graph=True)
    return lambda *arrays: graph(list(arrays))


def stepper(function: Callable[..., Any], arrays: list[Tensor]) -> Callable[[], list[Tensor]]:
    """A function that gives the outputs and every gradient."""
    sources = [x for x in arrays if not x.stop_gradient]
    if not sources:
        return lambda: paddle.utils.flatten(function(*arrays))
    output = function(*arrays)
    cotangent = paddle.sin(paddle.arange(float(output.size))).reshape(output.shape)

    def step() -> list[Tensor]:
        output = function(*arrays)
        return [output, *paddle.grad(output, sources, cotangent)]

    return step


def print_row(problem: Problem, rounds: int, wrap: Callable[..., Any] = lambda f: f) -> None:
    ours, theirs = (stepper(wrap(f), problem.arrays) for f in (problem.ours, problem.theirs))
    for pair in zip(ours(), theirs(), strict=True):
        if problem.is_comparable:
            got, wanted = (x.astype("float32").numpy() for x in pair)
            np.testing.assert_allclose(got, wanted, rtol=0, atol=1e-4 * abs(wanted).max())
    times = time_rounds({"opspec": ours, "Paddle": theirs}, rounds)
    medians = " | ".join(f"{statistics.median(series):.1f}" for series in times.values())
    print(
        f"| {problem.label} | {medians} | {ratio(times['opspec'], times['Paddle'])} |", flush=True
    )


def main() -> None:
    tables = ["eager", "adamw", "graphs"]
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("tables", nargs="*", help=f"any of {', '.join(tables)}; by default, all")
    parser.add_argument("--rounds", type=int, default=15, help="timed rounds for each row")
    arguments = parser.parse_args()
    chosen, rounds = arguments.tables or tables, arguments.rounds
    if not set(chosen) <= set(tables):
        parser.error(f"choose tables from {', '.join(tables)}; got {', '.join(chosen)}")
    if rounds < 2:
        parser.error(f"--rounds must be at least 2, got {rounds}")

    threads = cores()
    paddle.base.core.set_num_threads(threads)
    print(f"Paddle {paddle.__version__}, {threads} threads")
    print("Ratio: Paddle's time over opspec's, as the median of the rounds.")
    header = "| Call | opspec, ms | Paddle, ms | Ratio | Quartiles |\n|---|---|---|---|---|"
    if "eager" in chosen:
        print(f"\nEager\n\n{header}")
        for shape in SOFTMAX_SHAPES:
            print_row(softmax_problem(shape), rounds)
        for size in ATTENTION_SHAPES:
            print_row(attention_problem(size), rounds)
    if "adamw" in chosen:
        print(f"\nThe optimisers\n\n{header}")
        print_row(optimizer_problem(64, (WIDTH, WIDTH)), rounds)
        print_row(optimizer_problem(2000, (WIDTH,)), rounds)
    if "graphs" in chosen:
        print(f"\nIn a graph, on {ROWS} rows of {WIDTH} unless stated\n\n{header}")
        for problem in graph_problems():
            print_row(problem, rounds, in_graph)


if __name__ == "__main__":
    main()
