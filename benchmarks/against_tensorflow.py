"""Time opspec on CPU tensors against TensorFlow's and Keras's own operators.

    python benchmarks/against_tensorflow.py [eager] [graph] [adamw] [--op NAME] [--rounds N]

Times are in float32, of one forward and one backward pass or of one optimiser step. Each round
runs every candidate, so a change in the machine's load falls on them alike.
"""

import argparse
import statistics
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import keras
import tensorflow as tf
from tensorflow import Tensor

import opspec
from opspec_conformance._bench.rounds import ratio, time_rounds

Shape = tuple[int, ...]

SCORES, HEADS, ROWS, CLASSES = (4, 12, 512, 512), (4, 12, 512, 64), (4, 512, 768), 8192
ADAMW_LISTS = ((64, (768, 768)), (2000, (64,)))


class Problem(NamedTuple):
    op: str
    label: str
    arrays: Sequence[Tensor]
    """The differentiable ones. The first has the batch axis."""
    ours: Callable[..., Tensor]
    theirs: Callable[..., Tensor]
    their_arrays: Sequence[Tensor] = ()
    """The same in the peer's layout, if that differs."""


def normal(*shapes: Shape) -> list[Tensor]:
    return [tf.random.normal(shape) for shape in shapes]


def masked_softmax(shape: Shape) -> Problem:
    softmax, mask = opspec.get("softmax"), tf.random.uniform((shape[0], 1, *shape[2:])) < 0.9
    hidden = tf.where(mask, 0.0, -1e9)  # Adding is faster than the `where` of Keras's layer.
    return Problem(
        "softmax",
        f"mask and bias, {shape}",
        normal(shape, (1, *shape[1:])),
        lambda x, bias: softmax(x, mask=mask, bias=bias),
        lambda x, bias: tf.nn.softmax(x + bias + hidden),
    )


def causal_attention(shape: Shape) -> Problem:
    qkv = normal(shape, shape, shape)
    hidden = -1e9 * (1 - tf.linalg.band_part(tf.ones((shape[2], shape[2])), -1, 0))

    # Faster than `keras.ops.dot_product_attention`, which transposes and selects.
    def theirs(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        scores = tf.matmul(q * shape[3] ** -0.5, k, transpose_b=True)
        return tf.matmul(tf.nn.softmax(scores + hidden), v)

    ours = partial(opspec.get("attention"), causal=True)
    return Problem("attention", f"causal, {shape}", qkv, ours, theirs)


def eager_problems() -> Iterator[Problem]:
    yield from map(masked_softmax, [(8, 12, 128, 128), SCORES])
    yield from map(causal_attention, [(8, 12, 128, 64), HEADS])


def graph_problems() -> Iterator[Problem]:
    def problem(op: str, theirs: Any, *shapes: Shape, label: str = "", **options: Any) -> Problem:
        ours = partial(opspec.get(op), **options)
        return Problem(op, f"{label}{shapes[0]}", normal(*shapes), ours, theirs)

    width, scores, heads = ROWS[-1:], (2, *SCORES[1:]), (2, *HEADS[1:])
    labels = tf.random.uniform((512,), maxval=CLASSES, dtype=tf.int64)
    seed = tf.constant([1, 2])

    def dense(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        return tf.nn.bias_add(tf.tensordot(x, weight, 1), bias)

    def loss(logits: Tensor) -> Tensor:
        return tf.reduce_mean(tf.nn.sparse_softmax_cross_entropy_with_logits(labels, logits))

    yield problem("softmax", tf.nn.softmax, scores)
    yield masked_softmax(scores)
    yield causal_attention(heads)
    yield mha((2, 256, 768), 12)
    yield problem("linear", dense, ROWS, width * 2, width)
    yield problem("layer_norm", keras.ops.layer_normalization, ROWS, width, width)
    yield problem("rms_norm", keras.ops.rms_normalization, ROWS, width)
    yield problem("gelu", tf.nn.gelu, ROWS)
    tanh = partial(tf.nn.gelu, approximate=True)
    yield problem("gelu", tanh, ROWS, label="tanh, ", approximate=True)
    yield problem("swiglu", lambda gate, up: tf.nn.silu(gate) * up, ROWS, ROWS)
    yield problem("cross_entropy", loss, (512, CLASSES), labels=labels)
    yield problem("dropout", partial(tf.nn.dropout, rate=0.1), ROWS, rate=0.1)
    stateless = partial(tf.nn.experimental.stateless_dropout, rate=0.1, seed=seed)
    yield problem("dropout", stateless, ROWS, label="seeded, ", rate=0.1, seed=seed[0])


def mha(shape: Shape, heads: int) -> Problem:
    width = shape[-1]
    layer = keras.layers.MultiHeadAttention(heads, width // heads, use_bias=False)
    layer.build(shape, shape)

    def ours(x: Tensor, *weights: Tensor) -> Tensor:
        return opspec.get("mha")(x, opspec.MhaWeights(*weights), heads=heads, causal=True)

    def theirs(x: Tensor, *weights: Tensor) -> Tensor:
        return layer.stateless_call(weights, [], x, x, use_causal_mask=True)[0]

    (x,), weights = normal(shape), [tf.identity(weight) for weight in layer.weights]
    matrices = [tf.reshape(weight, (width, width)) for weight in weights]
    return Problem("mha", f"causal, {shape}", [x, *matrices], ours, theirs, [x, *weights])


def both_passes(
    function: Callable[..., Tensor], arrays: Sequence[Tensor], wrap: Callable[..., Any]
) -> Callable[[], object]:
    def step(cotangent: Tensor, *arrays: Tensor) -> object:
        with tf.GradientTape() as tape:
            tape.watch(arrays)
            y = function(*arrays)
        return y, tape.gradient(y, arrays, cotangent)

    arguments = tf.random.normal(function(*arrays).shape), *arrays
    return partial(wrap(step, arguments), *arguments)


def eagerly(step: Any, arguments: Sequence[Tensor]) -> Any:
    return step


def compiled(step: Any, arguments: Sequence[Tensor]) -> Any:
    return tf.function(step, jit_compile=True, autograph=False)


def traced(step: Any, arguments: Sequence[Tensor]) -> Any:
    return tf.function(step, autograph=False).get_concrete_function(*arguments)


def traced_for_any_batch(step: Any, arguments: Sequence[Tensor]) -> Any:
    batch = arguments[1].shape[:1]
    specs = [
        tf.TensorSpec((None, *x.shape[1:]) if x.shape[:1] == batch else x.shape) for x in arguments
    ]
    return traced(step, specs)


def print_row(
    title: str, candidates: Mapping[str, Callable[[], object]], rounds: int, *pairs: tuple[str, str]
) -> None:
    time_rounds(candidates, 1)  # Tracing and compiling.
    is_serial = tf.config.threading.get_intra_op_parallelism_threads() == 1
    times = time_rounds(candidates, rounds, time.process_time if is_serial else time.perf_counter)
    medians = [f"{statistics.median(found):.1f}" for found in times.values()]
    ratios = [str(ratio(times[ours], times[theirs])) for ours, theirs in pairs]
    print("|", " | ".join([title, *medians, *ratios]), "|", flush=True)


def print_header(*columns: str) -> None:
    print("\n|", " | ".join(columns), "|\n" + "|---" * len(columns) + "|")


def print_eager(ops: Sequence[str], rounds: int) -> None:
    ratios = ("Against eager", "Quartiles", "Against XLA", "Quartiles")
    print_header("Eager call", "opspec, ms", "Eager, ms", "XLA, ms", *ratios)
    for p in eager_problems():
        if not ops or p.op in ops:
            candidates = {
                "ours": both_passes(p.ours, p.arrays, eagerly),
                "eager": both_passes(p.theirs, p.arrays, eagerly),
                "xla": both_passes(p.theirs, p.arrays, compiled),
            }
            print_row(
                f"`{p.op}`, {p.label}", candidates, rounds, ("ours", "eager"), ("ours", "xla")
            )


def print_graph(ops: Sequence[str], rounds: int, wrap: Callable[..., Any]) -> None:
    print_header("In a graph", "opspec, ms", "TensorFlow, ms", "Ratio", "Quartiles")
    for p in graph_problems():
        if not ops or p.op in ops:
            candidates = {
                "ours": both_passes(p.ours, p.arrays, wrap),
                "theirs": both_passes(p.theirs, p.their_arrays or p.arrays, wrap),
            }
            print_row(f"`{p.op}`, {p.label}", candidates, rounds, ("ours", "theirs"))


def print_adamw(count: int, shape: Shape, rounds: int) -> None:
    # The gradients are variables too: passing thousands of arguments would take longer than a step.
    values = normal(*[shape] * count)
    grads, params, theirs = ([tf.Variable(x) for x in values] for _ in range(3))
    exp_avgs, exp_avg_sqs = ([tf.Variable(tf.zeros(shape)) for _ in grads] for _ in range(2))
    step, optimizer = tf.Variable(0), keras.optimizers.AdamW()
    optimizer.build(theirs)
    steps = {
        "ours": lambda: opspec.get("adamw")(params, grads, exp_avgs, exp_avg_sqs, step),
        "theirs": lambda: optimizer.apply(list(map(tf.convert_to_tensor, grads)), theirs),
    }
    for mode, wrap in (("eager", eagerly), ("in a graph", traced)):
        candidates = {name: wrap(run, []) for name, run in steps.items()}
        print_row(f"{count} of {shape}, {mode}", candidates, rounds, ("ours", "theirs"))


def main() -> None:
    tables = ["eager", "graph", "adamw"]
    modes = {"known": traced, "unknown": traced_for_any_batch, "xla": compiled}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("tables", nargs="*", help=f"any of {', '.join(tables)}; by default, all")
    parser.add_argument("--op", action="append", default=[], help="only this operator")
    parser.add_argument("--rounds", type=int, default=9, help="timed rounds for each row")
    parser.add_argument(
        "--graphs", choices=modes, default="known", help="a known batch, an unknown one, or XLA"
    )
    parser.add_argument(
        "--one-thread", action="store_true", help="and count CPU time, which suits a busy machine"
    )
    arguments = parser.parse_args()
    chosen, rounds = arguments.tables or tables, arguments.rounds
    if not set(chosen) <= set(tables):
        parser.error(f"choose tables from {', '.join(tables)}; got {', '.join(chosen)}")
    if rounds < 2:
        parser.error(f"--rounds must be at least 2, got {rounds}")

    if arguments.one_thread:
        tf.config.threading.set_intra_op_parallelism_threads(1)
        tf.config.threading.set_inter_op_parallelism_threads(1)

    print(f"TensorFlow {tf.__version__}, Keras {keras.__version__}")
    print("A ratio is the peer's time over opspec's, as the median of the rounds.")
    if "eager" in chosen:
        print_eager(arguments.op, rounds)
    if "graph" in chosen:
        print_graph(arguments.op, rounds, modes[arguments.graphs])
    if "adamw" in chosen:
        print_header("`adamw` on", "opspec, ms", "Keras, ms", "Ratio", "Quartiles")
        for count, shape in ADAMW_LISTS:
            print_adamw(count, shape, rounds)


if __name__ == "__main__":
    main()
