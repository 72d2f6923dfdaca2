"""A Paddle model, built from a framework-neutral `Training`."""

from collections.abc import Mapping
from typing import Any

import paddle

from opspec.plugin import Training
from opspec_paddle import nn


class _Subclassed(paddle.nn.Layer):
    def __init__(self, *layers: paddle.nn.Layer) -> None:
        super().__init__()
        for index, layer in enumerate(layers):
            self.add_sublayer(str(index), layer)

    def forward(self, x: Any) -> Any:
        for layer in self.children():
            x = layer(x)
        return x


def model_of(training: Training) -> paddle.nn.Layer:
    """The model, with parameters that the caller has yet to set."""
    kind = _Subclassed if training.subclassed else paddle.nn.Sequential
    return kind(*(_layer(config, training.parameter_dtype) for config in training.layers))


def adamw_options(training: Training) -> dict[str, Any]:
    given = dict(training.optimizer_options)
    if "betas" in given:
        given["beta1"], given["beta2"] = given.pop("betas")
    return {"epsilon" if name == "eps" else name: value for name, value in given.items()}


def _layer(config: Mapping[str, Any], dtype: str) -> paddle.nn.Layer:
    name, options = config["name"], {key: x for key, x in config.items() if key != "name"}
    if name in ("relu", "sigmoid"):
        return paddle.nn.ReLU() if name == "relu" else paddle.nn.Sigmoid()
    if name == "linear":
        return nn.Linear(**options, dtype=dtype)
    return nn.build_attention({**config, "dtype": dtype})
