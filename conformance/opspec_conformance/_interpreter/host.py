"""What the code around a launch asks of Triton: a device, and a tuned configuration."""

import sys
from typing import Any

from triton.backends.compiler import GPUTarget
from triton.backends.driver import DriverBase
from triton.runtime import Autotuner, driver

from opspec_conformance._interpreter.handles import Method, wrap

_WARP_SIZE = 32
_MULTIPROCESSORS = 4
"""Few, so that a persistent kernel loops even over a small input."""


def mend() -> None:
    driver.set_active(_InterpreterDriver())
    wrap(Autotuner, "prune_configs", _keeping_the_first)
    Autotuner._bench = lambda *_, **__: [0.0]  # Older versions time even a single one.


def _keeping_the_first(prune: Method) -> Method:
    """Timings of the interpreter mean nothing, and would change the verdict from run to run."""
    return lambda tuner, arguments: list(prune(tuner, arguments))[:1]


class _InterpreterDriver(DriverBase):  # type: ignore[misc]
    """One device, the CPU. It claims no vendor, so that kernels take their portable paths."""

    @property
    def utils(self) -> "_InterpreterDriver":
        return self

    @classmethod
    def is_active(cls) -> bool:
        return True

    def get_current_target(self) -> Any:
        return GPUTarget("cpu", 0, _WARP_SIZE)

    def get_active_torch_device(self) -> Any:
        return sys.modules["torch"].device("cpu") if "torch" in sys.modules else "cpu"

    def get_current_device(self) -> int:
        return 0

    def get_current_stream(self, device: object = None) -> int:
        return 0

    def get_device_properties(self, device: object = None) -> dict[str, int]:
        """The interpreter has no limits. These are an A100's, for code that sizes its blocks."""
        return {
            "multiprocessor_count": _MULTIPROCESSORS,
            "max_shared_mem": 166_912,
            "max_num_regs": 65_536,
            "warpSize": _WARP_SIZE,
        }

    def get_benchmarker(self) -> Any:
        raise NotImplementedError("the interpreter cannot time a kernel")

    def map_python_to_cpp_type(self, ty: str) -> str:
        raise NotImplementedError("the interpreter compiles nothing")
