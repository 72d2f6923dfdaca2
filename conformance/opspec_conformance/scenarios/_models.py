"""Layers, weights and metrics that several scenarios use."""

from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from opspec import namespace
from opspec._base.trees import Array
from opspec._training.compositional import CompositionalPlan
from opspec._training.engine import Batch, Values
from opspec._training.multi_head import MultiHeadPlan
from opspec._training.plan import LayerPlan, LinearPlan

BETAS = float(np.float32(0.9)), float(np.float32(0.999))
"""AdamW's defaults, as float32. Frameworks round them at different points, which would show."""

_PLANS: dict[str, type[LayerPlan]] = {
    "linear": LinearPlan,
    "multi_head": MultiHeadPlan,
    "compositional": CompositionalPlan,
}


def squared_error(outputs: Array, targets: Array) -> Array:
    return _mean_of_each(namespace(outputs).square(outputs - targets))


def absolute_error(outputs: Array, targets: Array) -> Array:
    return _mean_of_each(namespace(outputs).abs(outputs - targets))


def weighted_output(outputs: Array, targets: Array) -> Array:
    return _mean_of_each(outputs * targets)


def binary_accuracy(outputs: Array, targets: Array) -> Array:
    xp = namespace(outputs)
    return _mean_of_each(xp.astype(xp.equal(outputs > 0.5, targets > 0.5), xp.float32))


def _mean_of_each(x: Array) -> Array:
    return namespace(x).mean(x, axis=tuple(range(1, len(x.shape))))


def uniform(rng: np.random.Generator, *shape: int, high: float = 1.0) -> NDArray[Any]:
    return rng.random(shape, np.float32) * np.float32(high)


def normal(rng: np.random.Generator, *shape: int, deviation: float = 1.0) -> NDArray[Any]:
    return rng.standard_normal(shape, np.float32) * np.float32(deviation)


def linear(width: int, out_width: int) -> dict[str, Any]:
    return {"name": "linear", "width": width, "out_width": out_width}


def unit_scale_weights(rng: np.random.Generator, layers: Sequence[Mapping[str, Any]]) -> Values:
    """Weights that keep activations and attention scores near 1, and biases that are not zero."""
    weights = {}
    for index, layer in enumerate(layers):
        options = {key: value for key, value in layer.items() if key != "name"}
        plan = _PLANS.get(layer["name"])
        for name, (shape, kind, _) in plan.of(**options).parameters().items() if plan else ():
            deviation = shape[0] ** -0.5 if kind == "weight" else 0.1
            weights[f"{index}.{name}"] = normal(rng, *shape, deviation=deviation) + (kind == "gain")
    return weights


def perceptron(
    rng: np.random.Generator, widths: Sequence[int], activation: str | None
) -> tuple[list[dict[str, Any]], Values]:
    """Linear layers with Glorot-uniform weights and zero biases, and `activation` between them."""
    layers: list[dict[str, Any]] = []
    weights = {}
    for rows, columns in pairwise(widths):
        if layers and activation:
            layers.append({"name": activation})
        limit = (6 / (rows + columns)) ** 0.5
        weights[f"{len(layers)}.weight"] = (2 * uniform(rng, rows, columns) - 1) * limit
        weights[f"{len(layers)}.bias"] = np.zeros(columns, np.float32)
        layers.append(linear(rows, columns))
    return layers, weights


def batched(inputs: NDArray[Any], targets: NDArray[Any], size: int) -> list[Batch]:
    starts = range(0, len(inputs), size)
    return [(inputs[start : start + size], targets[start : start + size]) for start in starts]
