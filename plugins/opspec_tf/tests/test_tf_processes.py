"""A cold start, several devices, and a SavedModel. They share one process, to start it once."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

RELOAD = """
import json, sys
sys.modules["opspec"] = sys.modules["opspec_tf"] = None
import tensorflow as tf

model, x = tf.saved_model.load(sys.argv[1]), tf.reshape(tf.sin(tf.range(24.0)), (2, 3, 4))
with tf.GradientTape() as tape:
    loss = model(x, tf.ones((2, 3), tf.int32))
found = [tensor.numpy().tolist() for tensor in (loss, *tape.gradient(loss, list(model.weights)))]
try:
    model(x, tf.ones((3, 2), tf.int32))
except tf.errors.InvalidArgumentError as error:
    print(json.dumps([found, error.message]))
"""


def run(*arguments):
    environment = {name: value for name, value in os.environ.items() if not name.startswith("TF_")}
    command = [sys.executable, *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, env=environment, timeout=300)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout), done.stderr


@pytest.fixture(scope="module")
def fresh(tmp_path_factory):
    directory = tmp_path_factory.mktemp("model")
    found, stderr = run(Path(__file__).with_name("fresh_process.py"), directory)
    return {**found, "stderr": stderr, "directory": directory}


def test_a_cold_start_inside_a_graph_is_quiet(fresh):
    # The one remark is MirroredStrategy's, on being run eagerly.
    assert [line for line in fresh["stderr"].splitlines() if "MirroredStrategy" not in line] == []


def test_a_saved_model_runs_differentiates_and_checks_sizes_without_opspec(fresh, near):
    (found, message), _ = run("-c", RELOAD, fresh["directory"])
    near(list(map(np.array, found)), list(map(np.array, fresh["saved_model"])), tolerance=1e-6)
    assert "linear_cross_entropy: labels must have shape" in message
    assert "[labels has shape] [3 2]" in message


def test_only_calls_that_are_wholly_on_the_cpu_reach_the_simd_kernels(fresh):
    assert fresh["devices"] == [None, "it does not run on xla_cpu", "bias is on xla_cpu:0"]


def test_adamw_steps_each_mirrored_copy_once(fresh):
    expected = np.array([1.0, 2.0])
    for _ in range(3):
        expected = expected * (1 - 0.1 * 0.01) - [0.1, -0.1]
    for params, steps in fresh["mirrored"]:
        np.testing.assert_allclose(params, [expected] * 2, rtol=1e-5)
        assert steps == [3, 3]


def test_the_simd_kernels_get_tensorflows_thread_count(fresh):
    assert fresh["threads"] == 1
