"""Train a small transformer in float32, bfloat16 and fp8, and plot the three loss curves.

    python examples/train_in_three_precisions.py [--steps N] [--plot FILE]

It learns to predict the next byte of the Python language reference, which comes with Python.
All three runs start from the same weights and see the same batches.
"""

import argparse
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
import torch
from matplotlib.figure import Figure
from torch import Tensor

import opspec
from opspec_torch import nn, optim

BATCH, LENGTH, WIDTH, HEADS, LAYERS, BYTES = 16, 64, 96, 4, 2, 256
SMOOTHING = 20

gelu, layer_norm = opspec.get("gelu"), opspec.get("layer_norm")
cross_entropy = opspec.get("cross_entropy")


class Block(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.attention = nn.MultiHeadAttention(WIDTH, HEADS, causal=True, input_norm=True)
        self.up, self.down = nn.Linear(WIDTH, 4 * WIDTH), nn.Linear(4 * WIDTH, WIDTH)

    def forward(self, x: Tensor) -> Tensor:
        x = x + self.attention(x)
        return x + self.down(gelu(self.up(layer_norm(x))))


class Model(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.bytes = torch.nn.Embedding(BYTES, WIDTH)
        self.places = torch.nn.Parameter(torch.randn(LENGTH, WIDTH))
        self.blocks = torch.nn.Sequential(*(Block() for _ in range(LAYERS)))
        self.head = nn.Linear(WIDTH, BYTES)

    def forward(self, text: Tensor) -> Tensor:
        return self.head(layer_norm(self.blocks(self.bytes(text) + self.places)))


def train(text: Tensor, precision: str, steps: int) -> list[float]:
    torch.manual_seed(0)
    model = Model()
    optimizer = optim.AdamW(model.parameters(), lr=5e-3, betas=(0.9, 0.95))
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps, 5e-4)
    recipe, losses = opspec.DelayedScaling(history=16), []
    for starts in torch.randint(len(text) - LENGTH, (steps, BATCH, 1)):
        windows = text[starts + torch.arange(LENGTH + 1)]
        with (
            torch.autocast("cpu", torch.bfloat16, enabled=precision != "float32"),
            opspec.fp8_autocast(recipe, enabled=precision == "fp8"),
        ):
            logits = model(windows[:, :-1])
        loss = cross_entropy(logits.float(), windows[:, 1:])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        schedule.step()
        losses.append(loss.item())
    return losses


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--plot", type=Path, default=Path("losses.svg"))
    arguments = parser.parse_args()
    if arguments.steps < 1:
        parser.error(f"--steps must be at least 1, got {arguments.steps}")
    text = torch.tensor(list(" ".join(" ".join(topics.values()).split()).encode()))

    figure = Figure(figsize=(7, 3.5), layout="constrained")
    axes = figure.add_subplot(xlabel="step", ylabel="loss, nats a byte")
    span = min(SMOOTHING, arguments.steps)
    for precision, style in {"float32": "-", "bfloat16": "--", "fp8": ":"}.items():
        means = np.convolve(train(text, precision, arguments.steps), np.ones(span) / span, "valid")
        print(f"{precision:<9} {means[-1]:.3f} over the last {span} steps")
        axes.plot(span + np.arange(len(means)), means, style, label=precision)
    axes.legend(title=f"Mean of {span} steps")
    figure.savefig(arguments.plot)


if __name__ == "__main__":
    main()
