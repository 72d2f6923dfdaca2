"""What other systems lack, taken away here. None of this is evidence from such a system."""

import ctypes
import os
import signal
import subprocess
import sys
import tomllib
from pathlib import Path
from shutil import copy
from types import SimpleNamespace

import pytest
from packaging.requirements import Requirement

import opspec
from opspec._dispatch import registry
from opspec_conformance._bench import machine
from opspec_conformance._runner import processes, scenario_worker

ROOT = Path(__file__).parent.parent


def requirements(plugin, extra=None):
    about = tomllib.loads((ROOT / "plugins" / plugin / "pyproject.toml").read_text())["project"]
    lines = about["optional-dependencies"][extra] if extra else about["dependencies"]
    return [Requirement(line) for line in lines]


@pytest.mark.parametrize(
    ("version", "is_allowed"),
    [("2.11.0a0+git1234567", True), ("2.11.0.dev20260101", True), ("2.10.1", False)],
)
def test_a_vendors_build_of_pytorch_is_kept(version, is_allowed):
    (torch,) = (each for each in requirements("opspec_torch") if each.name == "torch")
    assert torch.specifier.contains(version, prereleases=True) == is_allowed


@pytest.mark.parametrize(
    ("processor", "package"),
    [
        ("x86_64", "tensorflow-cpu"),
        ("AMD64", "tensorflow-cpu"),
        ("aarch64", "tensorflow"),
        ("arm64", "tensorflow"),
    ],
)
def test_each_processor_gets_a_tensorflow_that_is_built_for_it(processor, package):
    platform = {"platform_machine": processor}
    wanted = [r.name for r in requirements("opspec_tf", "cpu") if r.marker.evaluate(platform)]
    assert wanted == [package]


def test_make_conform_leaves_out_a_framework_that_make_test_insists_on(tmp_path):
    copy(ROOT / "Makefile", tmp_path)
    (tmp_path / "pyproject.toml").touch()
    installer = 'case "$*" in *paddle*) exit 1;; esac'
    programs = {"pip": installer, "uv": installer, "opspec": 'echo "ran $*"'}
    (tmp_path / ".venv/bin").mkdir(parents=True)
    for name, script in programs.items():
        (tmp_path / ".venv/bin" / name).write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / ".venv/bin" / name).chmod(0o755)

    def make(target):
        command = ["make", "--silent", target, "PYTHON=true", "ARGS="]
        return subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)

    for _ in range(2):
        done = make("conform")
        assert (done.returncode, done.stdout.splitlines()[-1]) == (0, "ran conform")
        assert "Left out: Paddle" in done.stderr
        assert done.stderr.count("Left out") == 1
    assert "ran" not in (done := make("test")).stdout
    assert done.returncode != 0


def test_a_benchmark_runs_without_linuxs_memory_counters(monkeypatch):
    monkeypatch.setattr(os, "access", lambda *_: False)
    monkeypatch.delattr(ctypes, "CDLL")
    steps = []
    assert machine.peak_memory(lambda: steps.append(1), registry.framework("numpy"), "cpu") is None
    assert steps == [1]


def test_a_cluster_is_joined_without_proc(monkeypatch):
    joined = []
    engine = SimpleNamespace(join=lambda *place: joined.append(place))
    with monkeypatch.context() as patch:
        patch.setattr(scenario_worker, "_engine", engine, raising=False)
        patch.setattr(signal, "signal", lambda *_: None)
        patch.setattr(sys, "platform", "darwin")
        patch.delattr(os, "listdir")
        scenario_worker.join(0, [1, 2])
    assert joined == [(0, [1, 2])]


def test_a_death_is_described_without_sigkill(monkeypatch):
    monkeypatch.delattr(signal, "SIGKILL")
    assert processes._death(-signal.SIGTERM).startswith("Terminated")


@pytest.mark.parametrize("op", ["quantize_fp8", "fp8_linear"])
def test_fp8_is_declined_on_apples_gpus(op):
    x = opspec.ArrayInfo((16, 16), "float32", "mps:0")
    contract = registry.contract(op)
    call = opspec.Call(op, contract.bind((x, 1.0 if op == "quantize_fp8" else x), {}))
    reasons = {b.declines(call) for b in registry.kernels("torch") if b.kernel.op == op}
    assert reasons == {"it does not run on mps", "Apple's GPUs have no fp8"}
