"""Record what a release promises, in a new folder of `tests/releases/`.

Run it at the release's commit, as `python scripts/freeze_release.py COMMIT`.
"""

import pickle
import shutil
import sys
from pathlib import Path
from typing import Any

import keras
import numpy as np
import paddle
import torch

import opspec
import opspec_paddle.nn
import opspec_tf.layers
import opspec_torch.nn
import opspec_torch.optim

TESTS = Path(__file__).parent.parent / "tests"
X = np.random.default_rng(0).standard_normal((2, 3, 4), np.float32)
LAYERS: list[tuple[str, dict[str, Any]]] = [
    ("Linear", {}),
    ("MultiHeadAttention", {"causal": True, "input_norm": True}),
    ("CompositionalAttention", {"scorer": "nonlinear"}),
]


def layers(module: Any, x: Any) -> list[tuple[Any, Any, Any]]:
    """Each of a framework's layers, with an input and its output."""
    made = [getattr(module, kind)(4, 2, **options) for kind, options in LAYERS]
    return [(layer, X.tolist(), layer(x).numpy().tolist()) for layer in made]


def optimizer() -> tuple[Any, Any]:
    """An optimiser after one step, and its parameter after a second."""
    param = torch.ones(3, dtype=torch.bfloat16, requires_grad=True)
    adamw = opspec_torch.optim.AdamW([param], lr=0.1, loss_scaling=opspec.LossScaling())
    pickles = []
    for _ in range(2):
        adamw.zero_grad()
        adamw.scale_loss(param.float().square().sum()).backward()  # type: ignore[no-untyped-call]
        adamw.step()
        pickles.append(pickle.dumps(adamw))
    return pickle.loads(pickles[0]), param.tolist()


def main(commit: str) -> None:
    with torch.no_grad():
        samples: dict[str, Any] = {"torch-layers": layers(opspec_torch.nn, torch.tensor(X))}
    samples["keras-layers"] = layers(opspec_tf.layers, keras.ops.array(X))
    samples["paddle-layers"] = layers(opspec_paddle.nn, paddle.to_tensor(X))
    samples["torch-optimizer"] = optimizer()
    folder = TESTS / "releases" / commit
    folder.mkdir()  # It fails if the release is frozen already.
    shutil.copy(TESTS / "public_api.txt", folder)
    for name, sample in samples.items():
        (folder / f"{name}.pickle").write_bytes(pickle.dumps(sample))


if __name__ == "__main__":
    main(sys.argv[1])
