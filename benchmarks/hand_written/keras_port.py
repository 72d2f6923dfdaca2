"""A ConvNeXt block, ported to Keras."""

from collections.abc import Iterator
from typing import Any

import keras
import torch
from torch import Tensor, nn

from .pair import Pair

WIDTH = 8


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.depthwise = nn.Conv2d(WIDTH, WIDTH, 3, padding=1, groups=WIDTH)
        self.norm = nn.LayerNorm(WIDTH, eps=1e-6)
        self.up, self.down = nn.Linear(WIDTH, 4 * WIDTH), nn.Linear(4 * WIDTH, WIDTH)
        self.scale = nn.Parameter(torch.full([WIDTH], 0.1))

    def forward(self, x: Tensor) -> Tensor:
        """`x` has its channels last."""
        mixed = self.depthwise(x.permute(0, 3, 1, 2)).permute(0, 2, 3, 1)
        return x + self.scale * self.down(nn.functional.gelu(self.up(self.norm(mixed))))


class KerasBlock(keras.Layer):  # type: ignore[misc]
    def __init__(self, dtype: str, **norm: float) -> None:
        super().__init__(dtype=dtype)
        self.depthwise = keras.layers.DepthwiseConv2D(3, padding="same", dtype=dtype)
        self.norm = keras.layers.LayerNormalization(**norm, dtype=dtype)
        self.up = keras.layers.Dense(4 * WIDTH, "gelu", dtype=dtype)
        self.down = keras.layers.Dense(WIDTH, dtype=dtype)
        self.scale = self.add_weight([WIDTH])

    def call(self, x: Any) -> Any:
        return x + self.scale * self.down(self.up(self.norm(self.depthwise(x))))


def pairs(dtype: str) -> Iterator[Pair]:
    reference, args = Block(), (torch.randn(2, 5, 6, WIDTH),)
    keywords = {"framework": "tf"}
    yield Pair("ConvNeXt block", reference, KerasBlock(dtype, epsilon=1e-6), args, keywords)
    yield Pair("fault: Keras's default epsilon", reference, KerasBlock(dtype), args, keywords)
