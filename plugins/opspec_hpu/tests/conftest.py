import os
import subprocess
import sys
from pathlib import Path

import pytest

STAND_IN = Path(__file__).with_name("stand_in")


@pytest.fixture
def python():
    """Run Python in a process of its own, since PyTorch cannot forget a device."""

    def run(*arguments, device=None, lazy=False):
        environment = os.environ | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
        if device is not None:
            path = os.pathsep.join(filter(None, [str(STAND_IN), os.environ.get("PYTHONPATH")]))
            environment |= {
                "PYTHONPATH": path,
                "STAND_IN_DEVICE": device,
                "PT_HPU_LAZY_MODE": str(int(lazy)),
            }
        command = [sys.executable, *map(str, arguments)]
        return subprocess.run(command, env=environment, capture_output=True, text=True, timeout=900)

    return run
