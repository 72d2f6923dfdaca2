import os
import subprocess
import sys
import textwrap

import pytest


@pytest.fixture
def run_python(tmp_path):
    """Run a script in a new process, with `plugins` (name to source) installed."""

    def run(script, plugins=(), **environment):
        for name, source in dict(plugins).items():
            header = "import numpy as np, opspec\nfrom opspec.plugin import *\n"
            (tmp_path / f"plugin_{name}.py").write_text(header + textwrap.dedent(source))
            info = tmp_path / f"plugin_{name}-1.dist-info"
            info.mkdir(exist_ok=True)
            (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {name}\nVersion: 1\n")
            (info / "entry_points.txt").write_text(f"[opspec]\n{name} = plugin_{name}\n")
        paths = filter(None, [str(tmp_path), os.environ.get("PYTHONPATH")])
        done = subprocess.run(
            [sys.executable, "-c", textwrap.dedent(script)],
            env=os.environ | {"PYTHONPATH": os.pathsep.join(paths)} | environment,
            capture_output=True,
            text=True,
            timeout=300,
        )
        assert done.returncode == 0, done.stderr
        return done

    return run
