import os
import signal
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

PLUGIN = """
import ctypes, os, time
import numpy as np
import opspec
from opspec.plugin import Unavailable, hookimpl

def right(x):
    return opspec.get("softmax", backend="reference")(x)

def kernel(function, **options):
    return opspec.Kernel(
        "softmax", function, framework="numpy", devices=["cpu"], dtypes=["float32"], **options
    )

{body}

@hookimpl
def opspec_backends():
    return [opspec.Backend({name!r}, kernels, api_version=1)]
"""


class Installation:
    """A folder of plugins, and the `opspec` command run beside them."""

    def __init__(self, folder):
        self.folder = folder
        path = os.pathsep.join(filter(None, [str(folder), os.environ.get("PYTHONPATH")]))
        self.environment = os.environ | {"PYTHONPATH": path, "COLUMNS": "80"}

    def add(self, name, body):
        """Install a plugin whose `body` defines `kernels`."""
        source = PLUGIN.format(name=name, body=textwrap.dedent(body))
        (self.folder / f"plugin_{name}.py").write_text(source)
        info = self.folder / f"plugin_{name}-1.dist-info"
        info.mkdir(exist_ok=True)
        (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: plugin-{name}\nVersion: 1\n")
        (info / "entry_points.txt").write_text(f"[opspec]\n{name} = plugin_{name}\n")

    def start(self, *arguments):
        return subprocess.Popen(
            [Path(sys.executable).with_name("opspec"), *arguments],
            cwd=self.folder,
            env=self.environment,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            start_new_session=True,
            # A shell has its background jobs ignore Ctrl-C, and their children inherit that.
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
        )

    def run(self, *arguments):
        """The exit status, and the output on one line."""
        with self.start(*arguments) as process:
            self.output, _ = process.communicate(timeout=300)
        return process.returncode, " ".join(self.output.split())


@pytest.fixture
def installation(tmp_path):
    return Installation(tmp_path)
