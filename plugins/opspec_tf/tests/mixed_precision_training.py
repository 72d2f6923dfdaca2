"""A user's program: it trains under mixed precision, saves the model, and resumes.

`python mixed_precision_training.py FOLDER` records its results, and some of the files it saves.
Each folder in `releases/` is such a record, made by that release with the oldest supported Keras.
"""

import itertools
import json
import shutil
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path

import keras
import numpy as np

import opspec
from opspec_tf import layers, optimizers

RUNS = [
    "-".join(words)
    for words in itertools.product(
        ("mixed_float16", "mixed_bfloat16"), ("scaled", "unscaled"), ("auto", "manual")
    )
]
SAVED_RUNS = ["mixed_float16-scaled-auto", "mixed_float16-unscaled-auto"]
FILES = ("keras", "weights.h5")

X, Y, START = np.random.default_rng(0).normal(size=(3, 2, 2)).astype("float32")
# In float16 the first step overflows. The scale then falls to 256, and grows every other step.
SCALING = opspec.LossScaling(initial_scale=2.0**40, backoff_factor=2**-32, growth_interval=2)


@contextmanager
def policy_of(run):
    keras.config.set_dtype_policy(run.split("-")[0])
    try:
        yield
    finally:
        keras.config.set_dtype_policy("float32")


def compiled(run):
    _, scaling, auto_scale_loss = run.split("-")
    model = keras.Sequential([keras.Input((2,)), layers.Linear(2, 2)])
    model.layers[0].weight.assign(START)
    model.layers[0].bias.assign([0.0, 0.0])
    optimizer = optimizers.AdamW(0.1, loss_scaling=SCALING if scaling == "scaled" else None)
    options = {} if auto_scale_loss == "auto" else {"auto_scale_loss": False}
    model.compile(optimizer, "mse", jit_compile=False, **options)
    return model


def trained(model, steps):
    model.fit(X, Y, epochs=steps, shuffle=False, verbose=0)
    optimizer = model.optimizer
    variables = [*model.trainable_weights, *optimizer.variables]
    return {
        "optimizer": type(optimizer).__name__,
        "loss_scale": float(optimizer.loss_scale) if hasattr(optimizer, "loss_scale") else None,
        "variables": [v.numpy().ravel().tolist() for v in variables],
    }


def resumed(run, path):
    with policy_of(run):
        if path.suffix == ".keras":
            return trained(keras.saving.load_model(path), 2)
        model = compiled(run)
        model.optimizer.build(model.trainable_variables)
        model.load_weights(path)
        return trained(model, 2)


def results(run, folder):
    with policy_of(run):
        model = compiled(run)
        found = {"trained": trained(model, 4)}
    model.save(folder / f"{run}.keras")
    model.save_weights(folder / f"{run}.weights.h5")
    return found | {file: resumed(run, folder / f"{run}.{file}") for file in FILES}


if __name__ == "__main__":
    record = Path(sys.argv[1])
    with tempfile.TemporaryDirectory() as folder:
        lines = [f'"{run}": {json.dumps(results(run, Path(folder)))}' for run in RUNS]
        for run, file in itertools.product(SAVED_RUNS, FILES):
            shutil.copy(Path(folder, f"{run}.{file}"), record)
    (record / "results.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")
