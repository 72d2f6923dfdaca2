"""A GPT-2 block, ported to Paddle."""

import math
from collections.abc import Iterator
from typing import Any

import paddle
import torch
from torch import Tensor, nn

from .pair import Pair

WIDTH, HEADS = 16, 2


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.first_norm, self.second_norm = nn.LayerNorm(WIDTH), nn.LayerNorm(WIDTH)
        self.qkv, self.out = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)
        self.up, self.down = nn.Linear(WIDTH, 4 * WIDTH), nn.Linear(4 * WIDTH, WIDTH)

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = self.qkv(self.first_norm(x)).unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        heads = nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.out(heads.transpose(1, 2).flatten(2))
        return x + self.down(nn.functional.gelu(self.up(self.second_norm(x)), approximate="tanh"))


class PaddleBlock(paddle.nn.Layer):  # type: ignore[misc]
    def __init__(self, approximates_gelu: bool) -> None:
        super().__init__()
        layers = paddle.nn
        self.first_norm, self.second_norm = layers.LayerNorm(WIDTH), layers.LayerNorm(WIDTH)
        self.qkv, self.out = layers.Linear(WIDTH, 3 * WIDTH), layers.Linear(WIDTH, WIDTH)
        self.up, self.down = layers.Linear(WIDTH, 4 * WIDTH), layers.Linear(4 * WIDTH, WIDTH)
        self.gelu = layers.GELU(approximates_gelu)

    def forward(self, x: Any) -> Any:
        if x.dtype != paddle.float32 and x.place.is_cpu_place():
            raise NotImplementedError("Paddle has no 16-bit arithmetic on a CPU")
        batch, length, _ = x.shape
        packed = self.qkv(self.first_norm(x)).reshape([batch, length, 3, HEADS, -1])
        q, k, v = packed.transpose([2, 0, 3, 1, 4]).unbind()
        scores = paddle.matmul(q, k, transpose_y=True) / math.sqrt(WIDTH // HEADS)
        hidden = paddle.triu(paddle.full([length, length], -math.inf), 1)
        heads = paddle.nn.functional.softmax(scores + hidden) @ v
        x = x + self.out(heads.transpose([0, 2, 1, 3]).flatten(2))
        return x + self.down(self.gelu(self.up(self.second_norm(x))))


def pairs(dtype: str) -> Iterator[Pair]:
    reference, args = Block(), (torch.randn(2, 7, WIDTH),)
    keywords = {"framework": "paddle"}
    yield Pair("GPT-2 block", reference, PaddleBlock(True), args, keywords)
    yield Pair("fault: the exact gelu", reference, PaddleBlock(False), args, keywords)
