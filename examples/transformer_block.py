"""One transformer block, written once, on NumPy, PyTorch, TensorFlow and Paddle.

    python examples/transformer_block.py [torch] [tensorflow] [paddle]

The frameworks are imported in the order given. Each one's output is compared with NumPy's, and its
gradients with those of the first framework.
"""

import sys
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

import opspec

BATCH, LENGTH, WIDTH, HEADS, HIDDEN = 2, 192, 64, 4, 160
TOLERANCE = 1e-5

Arrays = dict[str, NDArray[np.float32]]

rms_norm, linear, rotary = opspec.get("rms_norm"), opspec.get("linear"), opspec.get("rotary")
attention, swiglu = opspec.get("attention"), opspec.get("swiglu")


def block(x: Any, weights: Mapping[str, Any]) -> Any:
    """A block of Llama: causal attention with rotary positions, then a gated feed-forward."""
    xp = opspec.namespace(x)
    batch, length, width = x.shape
    depth = width // HEADS
    frequencies = xp.asarray(
        [10000 ** (-pair / depth) for pair in range(0, depth, 2)], dtype=x.dtype
    )
    angles = xp.expand_dims(xp.arange(length, dtype=x.dtype), axis=1) * frequencies
    cos, sin = xp.cos(angles), xp.sin(angles)

    packed = linear(rms_norm(x, weights["attention_norm"]), weights["qkv"])
    packed = xp.reshape(packed, (batch, length, 3, HEADS, depth))
    q, k, v = xp.unstack(xp.permute_dims(packed, (2, 0, 3, 1, 4)))
    attended = attention(rotary(q, cos, sin), rotary(k, cos, sin), v, causal=True)
    joined = xp.reshape(xp.permute_dims(attended, (0, 2, 1, 3)), (batch, length, width))
    x = x + linear(joined, weights["output"])

    normal = rms_norm(x, weights["feed_norm"])
    gated = swiglu(linear(normal, weights["gate"]), linear(normal, weights["up"]))
    return x + linear(gated, weights["down"])


def on_torch(arrays: Arrays, cotangent: NDArray[np.float32]) -> Arrays:
    import torch

    leaves = {name: torch.tensor(array, requires_grad=True) for name, array in arrays.items()}
    y = block(leaves["x"], leaves)
    gradients = torch.autograd.grad(y, list(leaves.values()), torch.tensor(cotangent))
    return {"y": y.detach().numpy()} | {
        n: g.numpy() for n, g in zip(leaves, gradients, strict=True)
    }


def on_tensorflow(arrays: Arrays, cotangent: NDArray[np.float32]) -> Arrays:
    import tensorflow as tf

    leaves = {name: tf.Variable(array) for name, array in arrays.items()}
    with tf.GradientTape() as tape:
        y = block(leaves["x"], leaves)
    gradients = tape.gradient(y, leaves, tf.constant(cotangent))
    return {"y": y.numpy()} | {name: gradient.numpy() for name, gradient in gradients.items()}


def on_paddle(arrays: Arrays, cotangent: NDArray[np.float32]) -> Arrays:
    import paddle

    leaves = {name: paddle.to_tensor(array, stop_gradient=False) for name, array in arrays.items()}
    y = block(leaves["x"], leaves)
    gradients = paddle.grad(y, list(leaves.values()), paddle.to_tensor(cotangent))
    return {"y": y.numpy()} | {n: g.numpy() for n, g in zip(leaves, gradients, strict=True)}


RUNS: dict[str, Callable[[Arrays, NDArray[np.float32]], Arrays]] = {
    "torch": on_torch,
    "tensorflow": on_tensorflow,
    "paddle": on_paddle,
}


def random_arrays() -> tuple[Arrays, NDArray[np.float32]]:
    rng = np.random.default_rng(0)
    x, cotangent = rng.standard_normal((2, BATCH, LENGTH, WIDTH), np.float32)
    maps = {
        "qkv": (WIDTH, 3 * WIDTH),
        "output": (WIDTH, WIDTH),
        "gate": (WIDTH, HIDDEN),
        "up": (WIDTH, HIDDEN),
        "down": (HIDDEN, WIDTH),
    }
    weights = {name: rng.normal(0, shape[0] ** -0.5, shape) for name, shape in maps.items()}
    weights |= {name: rng.normal(1, 0.1, WIDTH) for name in ("attention_norm", "feed_norm")}
    return {"x": x} | {name: w.astype(np.float32) for name, w in weights.items()}, cotangent


def main(frameworks: list[str]) -> None:
    if not set(frameworks) <= set(RUNS):
        sys.exit(f"Choose from {', '.join(RUNS)}; got {', '.join(frameworks)}.")
    arrays, cotangent = random_arrays()
    expected = {"y": block(arrays["x"], arrays)}
    for name in frameworks:
        found = RUNS[name](arrays, cotangent)
        expected = found | expected
        errors = {
            key: abs(found[key] - want).max() / abs(want).max() for key, want in expected.items()
        }
        output, gradients = errors.pop("y"), np.max(list(errors.values()))
        print(f"{name:<10}  output within {output:.1e}, gradients within {gradients:.1e}")
        if not (output < TOLERANCE and gradients < TOLERANCE):
            sys.exit(f"{name} differs by more than {TOLERANCE} of the largest value.")


if __name__ == "__main__":
    main(sys.argv[1:] or list(RUNS))
