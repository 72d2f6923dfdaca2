"""Running a Keras layer or a `tf.Module` on other weights, under PyTorch's names and layouts.

The values are written to the module's own variables, since a `tf.function` has captured those.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf
from keras import layers
from tensorflow import Tensor

from opspec_tf import private_api

_MODULES = (keras.Layer, tf.Module)
_NAMES = {
    **dict.fromkeys(["kernel", "gamma", "embeddings"], "weight"),
    "beta": "bias",
    "moving_mean": "running_mean",
    "moving_variance": "running_var",
}
_OUTPUTS_LAST = (
    *(layers.Dense, layers.Conv1D, layers.Conv2D, layers.Conv3D),
    *(layers.Conv1DTranspose, layers.Conv2DTranspose, layers.Conv3DTranspose),
)


class _Held(NamedTuple):
    variable: tf.Variable
    axes: list[int]
    """Which of PyTorch's axes each of its own is."""
    compute_dtype: str | None


def tensors_of(function: object) -> dict[str, Tensor]:
    """Weights in the order of their attributes, then batch norms' statistics."""
    return {
        name: tf.transpose(held.variable, np.argsort(held.axes).astype(np.int32))
        for name, held in _held(function).items()
    }


@contextmanager
def swapping(function: object) -> Iterator[Callable[[Mapping[str, Tensor]], None]]:
    held = _held(function)
    seeds = _owner(function).variables if isinstance(_owner(function), keras.Layer) else []
    variables = [*(each.variable for each in held.values()), *map(private_api.underlying, seeds)]
    saved = [(variable, variable.read_value()) for variable in variables]

    def swap_in(state: Mapping[str, Tensor]) -> None:
        for name, tensor in state.items():
            variable, axes, compute_dtype = held[name]
            dtype = tensor.dtype.name
            if tensor.dtype != variable.dtype and compute_dtype not in (None, dtype):
                raise NotImplementedError(
                    f"the layer of {name} computes in {compute_dtype}. For {dtype}, build it with "
                    "that dtype policy"
                )
            values = tf.cast(tf.transpose(tensor, tf.constant(axes, tf.int32)), variable.dtype)
            variable.assign(values)
            private_api.pass_gradient_on(variable, values)

    try:
        yield swap_in
    finally:
        for variable, values in saved:
            variable.assign(values)


def _owner(function: Any) -> Any:
    while isinstance(function, partial):
        function = function.func
    return getattr(function, "__self__", function)  # As for `layer.call`.


def _held(function: object) -> dict[str, _Held]:
    owner, found = _owner(function), {}
    for path, module, variable in (
        _walk(owner, (), owner, set()) if isinstance(owner, _MODULES) else ()
    ):
        axes = list(range(len(variable.shape)))
        if isinstance(module, _OUTPUTS_LAST) and variable.name == "kernel":
            axes = [*axes[2:], 1, 0]
        if type(module).__module__.startswith("keras."):
            renamed = (*path[:-1], _NAMES.get(variable.name, variable.name))
            path = path if ".".join(renamed) in found else renamed
        compute_dtype = getattr(module, "compute_dtype", None)
        found[".".join(path)] = _Held(private_api.underlying(variable), axes, compute_dtype)
    return dict(sorted(found.items(), key=lambda item: "running_" in item[0]))


def _walk(
    value: Any, path: tuple[str, ...], module: Any, seen: set[int]
) -> Iterator[tuple[tuple[str, ...], Any, Any]]:
    """Each variable once, with its path and the module that holds it."""
    if isinstance(value, (tf.Variable, keras.Variable, *_MODULES)):
        if id(private_api.underlying(value)) in seen:
            return
        seen.add(id(private_api.underlying(value)))
    if isinstance(value, tf.Variable | keras.Variable):
        yield path, module, value
    module = value if isinstance(value, _MODULES) else module
    for key, child in _children(value):
        yield from _walk(child, (*path, str(key)), module, seen)


def _children(value: Any) -> Iterator[tuple[Any, Any]]:
    if isinstance(value, Mapping):
        yield from value.items()
    elif isinstance(value, list | tuple):
        yield from enumerate(value)
    elif isinstance(value, _MODULES):
        if isinstance(value, keras.Sequential):
            yield from enumerate(value.layers)
        elif isinstance(value, keras.Model) and isinstance(value, keras.Function):
            yield from ((layer.name, layer) for layer in value.layers)
        yield from private_api.own_attributes(value).items()
